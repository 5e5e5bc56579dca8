"""Settles a run before anything is written: its question, its split, and its choices in words."""

import re
from typing import Any

import numpy as np

from mtt.runs._data import Data, Question
from mtt.runs._folder import Run
from mtt.runs._plan import Request, choose
from mtt.saving._arrays import digest
from mtt.tables._groups import Columns, Groups, Key
from mtt.tables._names import NUMBER, check_distinct, names_of

_MOST_TESTED, MOST_VALIDATED = 2000, 256  # groups


def question_of(columns: Columns, target: Any, label: Any, target_table: Any) -> Question:
    """From a user's arguments."""
    targets, labels = names_of(target, "target"), names_of(label, "label")
    if bool(targets) + len(labels) + (target_table is not None) != 1:
        raise ValueError(
            "Give exactly one of a target (a value for each row), a label (one for each group) "
            "and a target table (a measure for each group)."
        )
    if not columns.group:
        raise ValueError("Name at least one group column, which tells the measures apart.")
    check_distinct(points=columns.points, weight=columns.weights, target=targets, label=labels)
    check_distinct(group=columns.group, target=targets)
    return Question(
        columns, "rows" if targets else "label" if labels else "measure", targets + labels
    )


def _split(keys: list[Key], request: Request) -> dict[str, list[Key]]:
    """Whole groups. Those that choose the checkpoint are not those that the figures come from."""
    count, share = len(keys), request.holdout
    tested = min(max(round(share * count), share > 0), _MOST_TESTED)
    if tested >= count:
        raise ValueError(
            f"Holding out {tested} of the {count} group{'s' * (count > 1)} leaves none to train "
            "on. Check the group columns, or lower holdout, if need be to 0."
        )
    validated = min(tested, MOST_VALIDATED, (count - tested) // 3)
    order = np.random.default_rng(request.seed).permutation(count)
    parts = zip(
        ("test", "validation", "train"), np.split(order, [tested, tested + validated]), strict=True
    )
    return {name: [keys[i] for i in np.sort(groups)] for name, groups in parts}


def part(data: Data, keys: list[Key]) -> Data:
    """The groups that have these keys."""
    return data.take(np.array([data.inputs.numbers[key] for key in keys]))


def planned(data: Data, request: Request, notes: list[str], files: list[str]) -> Run:
    """The run that a request makes of the data. `files` are the checksums of the tables' files."""
    question, inputs, y = data
    split = _split(inputs.names, request)
    plan = choose(part(data, split["train"]), request, notes)
    low, high = inputs.sizes.min(), inputs.sizes.max()
    span = f"{low:,} to {high:,}" if low < high else f"{high:,}"
    wanted = {
        "rows": "for each row",
        "label": "for each group",
        "measure": "a measure for each group",
    }
    what = f"{len(question.classes)} classes" if question.classes else "numbers"
    named = f"{', '.join(question.targets)}, as {what} " * bool(question.targets)
    words = [
        f"Data: {len(inputs.points):,} rows in {len(inputs):,} groups of {span} rows.",
        f"Points: {', '.join(question.columns.points)}.",
        f"Target: {named}{wanted[question.kind]}.",
        *_other_reading(data, request),
        *notes,
        f"Loss: {plan.loss}{', which is exact on a line' * plan.loss.startswith('w')}.",
        f"Groups: {len(split['train']):,} to train on, {len(split['validation']):,} to choose the "
        f"best checkpoint, and {len(split['test']):,} held out for the figures.",
        f"Model: depth {request.depth}, width {request.width} and heads {request.heads}, on "
        f"scaled columns with {plan.octaves} octaves of Fourier features.",
        f"Training: {request.steps:,} steps on {plan.batch_size} groups each"
        + f", as fresh subsamples of at most {plan.atoms:,} rows" * int(high > plan.atoms)
        + ".",
    ]
    parts = [inputs, y] if isinstance(y, Groups) else [inputs]
    arrays = [(x.starts, x.points, x.shares) for x in parts] + [y] * (len(parts) == 1)
    keys = np.frombuffer(repr(inputs.names).encode(), np.uint8)
    return Run(question, request, digest([keys, arrays]), plan, split, words, files)


def _other_reading(data: Data, request: Request) -> list[str]:
    """Whole numbers may be amounts or codes, so say how to have them read the other way."""
    question = data.question
    if request.loss or len(question.targets) != 1:
        return []
    if question.classes is not None:
        numeric = all(re.fullmatch(NUMBER, name) for name in question.classes)
        return ["If they are amounts, and no classes, choose the loss squared."] * numeric
    codes = (data.y == data.y.round()).all() and len(np.unique(data.y)) <= 50
    return ["If they are codes of classes, choose the loss cross-entropy."] if codes else []
