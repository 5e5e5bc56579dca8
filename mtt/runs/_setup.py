"""Settles a run before anything is written: its question, its split, and its choices in words."""

import re
from collections.abc import Sequence

import numpy as np

from mtt.runs._data import Data, Question, Table
from mtt.runs._folder import Run
from mtt.runs._plan import Plan, Request, choose
from mtt.runs._ranges import Ranges
from mtt.saving._arrays import digest
from mtt.tables._groups import Columns, Groups, Key
from mtt.tables._names import NUMBER, Names, check_distinct, listed, names_of

_MOST_TESTED = 2000  # groups
MOST_VALIDATED = 256
_FAR = 1000  # typical distances from the median


def question_of(
    columns: Columns, target: Names | None, label: str | None, target_table: Table | None
) -> Question:
    """From a user's arguments."""
    targets, labels = names_of(target, "target"), names_of(label, "label")
    if len(labels) > 1:
        raise ValueError(several_labels(labels))
    if bool(targets) + len(labels) + (target_table is not None) != 1:
        raise ValueError(
            "Give exactly one of a target (a value for each row), a label (one for each group) "
            "and a target table (a measure for each group)."
        )
    if not columns.group:
        raise ValueError("Name at least one group column, which tells the measures apart.")
    check_distinct(points=columns.points, weight=columns.weights, target=targets, label=labels)
    check_distinct(group=columns.group, target=targets)
    if targets:
        return Question(columns, "rows", targets)
    if labels:
        return Question(columns, "label", labels)
    return Question(columns, "measure", ())


def several_labels(labels: Sequence[str]) -> str:
    """What to tell a user who names more than one."""
    return (
        f"A label is one column, got {len(labels)}: {listed(labels, 5)}. Fit a run for each, or "
        "join classes into one column. Several numbers can be targets, repeated on a group's rows."
    )


def _split(keys: list[Key], request: Request) -> dict[str, list[Key]]:
    """Whole groups. Those that choose the checkpoint are not those that the figures come from."""
    count, share = len(keys), request.holdout
    tested = min(max(round(share * count), share > 0), _MOST_TESTED)
    if tested >= count:
        groups = "1 group" if count == 1 else f"{count} groups"
        raise ValueError(
            f"Holding out {tested} of the {groups} leaves none to train "
            "on. Check the group columns, or lower holdout, if need be to 0."
        )
    validated = min(tested, MOST_VALIDATED, (count - tested) // 3)
    order = np.random.default_rng(request.seed).permutation(count)
    test, validation, train = np.split(order, [tested, tested + validated])
    parts = {"test": test, "validation": validation, "train": train}
    return {name: [keys[i] for i in np.sort(groups)] for name, groups in parts.items()}


def part(data: Data, keys: list[Key]) -> Data:
    """The groups that have these keys."""
    return data.take(np.array([data.inputs.numbers[key] for key in keys]))


def planned(data: Data, request: Request, notes: list[str], files: list[str]) -> Run:
    """The run that a request makes of the data. `files` are the checksums of the tables' files."""
    split = _split(data.inputs.names, request)
    train = part(data, split["train"])
    plan = choose(train, request, notes)
    words = [
        *_data_in_words(data),
        *_other_reading(data, request),
        *_far_values(train.inputs),
        *notes,
        *_plan_in_words(data, request, plan, split),
    ]
    return Run(
        data.question, request, _checksum(data), plan, split, words, files, Ranges.of(train.inputs)
    )


def _checksum(data: Data) -> str:
    arrays = [np.frombuffer(repr(data.inputs.spellings).encode(), np.uint8)]
    for column in (data.inputs, data.y):
        if isinstance(column, Groups):
            arrays += [column.starts, column.points, column.shares]
        else:
            arrays.append(column)
    return digest(arrays)


def _data_in_words(data: Data) -> list[str]:
    question, inputs, _ = data
    low, high = inputs.sizes.min(), inputs.sizes.max()
    span = f"{low:,} to {high:,}" if low < high else f"{high:,}"
    target = "a measure for each group"
    if question.targets:
        what = f"{len(question.classes)} classes" if question.classes else "numbers"
        each = "row" if question.kind == "rows" else "group"
        target = f"{', '.join(question.targets)}, as {what} for each {each}"
    return [
        f"Data: {len(inputs.points):,} rows in {len(inputs):,} groups of {span} rows.",
        f"Points: {', '.join(question.columns.points)}.",
        f"Target: {target}.",
    ]


def _plan_in_words(
    data: Data, request: Request, plan: Plan, split: dict[str, list[Key]]
) -> list[str]:
    loss = plan.loss
    if loss in ("w1", "w2"):
        loss += ", which is exact on a line"
    training = f"{request.steps:,} steps on {plan.batch_size} groups each"
    if data.inputs.sizes.max() > request.max_atoms:
        training += f", as fresh subsamples of at most {request.max_atoms:,} rows"
    return [
        f"Loss: {loss}.",
        f"Groups: {len(split['train']):,} to train on, {len(split['validation']):,} to choose the "
        f"best checkpoint, and {len(split['test']):,} held out for the figures.",
        f"Model: depth {request.depth}, width {request.width} and heads {request.heads}, on "
        f"scaled columns with {plan.octaves} octaves of Fourier features.",
        f"Training: {training}.",
    ]


def _other_reading(data: Data, request: Request) -> list[str]:
    """Whole numbers may be amounts or codes, so say how to have them read the other way."""
    question = data.question
    if request.loss or len(question.targets) != 1:
        return []
    if question.classes is not None:
        numeric = all(re.fullmatch(NUMBER, name) for name in question.classes)
        return ["If they are amounts, and no classes, choose the loss squared."] if numeric else []
    codes = (data.y == data.y.round()).all() and len(np.unique(data.y)) <= 50
    return ["If they are codes of classes, choose the loss cross-entropy."] if codes else []


def _far_values(inputs: Groups) -> list[str]:
    """A far value sets its column's scale, in which the network can hardly tell the rest apart."""
    notes = []
    for name, column in zip(inputs.columns.points, inputs.points[inputs.shares > 0].T, strict=True):
        values = np.unique(column)
        distances = np.abs(values - np.median(values))
        if distances.max() > _FAR * np.median(distances):
            notes.append(
                f"The column {name!r} holds {values[distances.argmax()]:.10g}, so far from its "
                "other values that they will look alike. If it is a code for a missing value, "
                "remove those rows. Otherwise consider a logarithm."
            )
    return notes
