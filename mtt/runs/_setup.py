"""Settles a run before anything is written: its split, its plan, and its choices in words."""

import numpy as np

from mtt.runs._data import Data
from mtt.runs._plan import Plan, choose
from mtt.runs._question import Question
from mtt.runs._ranges import Ranges
from mtt.runs._request import Request
from mtt.runs._run import Run
from mtt.runs._split import Folds, Split, split_of
from mtt.saving import digest
from mtt.tables import Groups, is_number, listed

_FAR = 1000  # typical distances from the median


def planned(data: Data, request: Request, notes: list[str], files: list[str]) -> Run:
    """The run that a request makes of the data. `files` are the checksums of the tables' files."""
    split, folds = split_of(data, request)
    train = data.part(split["train"])
    plan = choose(train, request, notes)
    words = [
        *_data_in_words(data),
        *_given_in_words(data.question),
        *_other_reading(data, request),
        *_far_values(train.inputs),
        *notes,
        *_plan_in_words(data, plan, _split_in_words(data.question, split, folds)),
    ]
    return Run(
        question=data.question,
        request=request,
        data=_checksum(data),
        plan=plan,
        split=split,
        folds=folds,
        notes=words,
        files=files,
        ranges=Ranges.of(train.inputs.points[train.inputs.shares > 0]),
        given_ranges=Ranges.of(train.given),
    )


def _checksum(data: Data) -> str:
    arrays = [np.frombuffer(repr(data.inputs.spellings).encode(), np.uint8)]
    for column in (data.inputs, data.y):
        if isinstance(column, Groups):
            arrays += [column.starts, column.points, column.shares]
        else:
            arrays.append(column)
    if data.question.given or data.question.related:
        arrays += [data.given, data.families]
    return digest(arrays)


def _data_in_words(data: Data) -> list[str]:
    question = data.question
    sizes = np.array(list(dict(zip(data.inputs.names, data.inputs.sizes, strict=True)).values()))
    low, high = sizes.min(), sizes.max()
    span = f"{low:,} to {high:,}" if low < high else f"{high:,}"
    if question.targets:
        what = f"{len(question.classes)} classes" if question.classes else "numbers"
        each = "row" if question.kind == "rows" else "group"
        target = f"{', '.join(question.targets)}, as {what} for each {each}"
    elif len(data.inputs) > len(sizes):
        target = f"{len(data.inputs):,} measures, by group and condition"
    else:
        target = "a measure for each group"
    points = ", ".join(question.columns.points)
    if question.compensate:
        points += ", compensated by each file's spillover matrix"
    if question.arcsinh is not None:
        points += f", each as arcsinh(x / {question.arcsinh:g}), in the figures too"
    return [
        f"Data: {sizes.sum():,} rows in {len(sizes):,} groups of {span} rows.",
        f"Points: {points}.",
        f"Target: {target}.",
    ]


def _given_in_words(question: Question) -> list[str]:
    return [
        f"Given: {name}, as {'a number' if classes is None else f'one of {listed(classes, 8)}'}."
        for name, classes in question.given
    ]


def _split_in_words(question: Question, split: Split, folds: Folds) -> str:
    if folds:
        words = (
            f"Groups: {len(folds)} folds give the figures, each from a model that never saw it. "
            f"The model that is saved trains on all {len(split['train']):,}."
        )
    else:
        words = (
            f"Groups: {len(split['train']):,} to train on, {len(split['validation']):,} to choose "
            f"the best checkpoint, and {len(split['test']):,} held out for the figures."
        )
    if question.related is not None:
        words += f" Those with the same {question.related} stay together."
    return words


def _plan_in_words(data: Data, plan: Plan, groups: str) -> list[str]:
    loss = plan.loss
    if loss in ("w1", "w2"):
        loss += ", which is exact on a line"
    model = f"{plan.model}, with depth {plan.depth}, width {plan.width} and heads {plan.heads}"
    if plan.members > 1:
        model = f"the mean of {plan.members} networks, each {model}"
    scale = "one scale for all" if plan.scale == "common" else "a scale for each"
    if plan.squash:
        scale += ", then tanh"
    training = f"{plan.steps:,} steps of {plan.optimizer} on {plan.batch_size} groups each"
    if data.inputs.sizes.max() > plan.max_atoms:
        training += f", as fresh subsamples of at most {plan.max_atoms:,} rows"
    if plan.noise:
        training += f", with noise {plan.noise:.2g}"
    return [
        f"Loss: {loss}.",
        groups,
        f"Columns: {scale}, and {plan.octaves} octaves of Fourier features.",
        f"Model: {model}.",
        f"Training: {training}.",
    ]


def _other_reading(data: Data, request: Request) -> list[str]:
    """Whole numbers may be amounts or codes, so say how to have them read the other way."""
    question = data.question
    if request.loss or len(question.targets) != 1:
        return []
    if question.classes is not None:
        numeric = is_number(question.classes).all()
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
