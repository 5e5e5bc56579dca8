"""Settles a run before anything is written: its split, and its choices in words."""

import numpy as np

from mtt._util import listed
from mtt.measure import Indices
from mtt.runs._data import Data
from mtt.runs._question import Question
from mtt.runs._request import Request
from mtt.runs._run import Run
from mtt.sklearn import Setup, set_up
from mtt.tables import Groups, column_names, is_number

_MOST_TESTED = 2000  # families


def planned(data: Data, request: Request, notes: list[str], files: list[str]) -> tuple[Run, Setup]:
    """Return the run that a request makes of the data. `files` are the tables' checksums."""
    train, test = _split(data, request)
    setup = set_up(data.examples().take(train), request.settings)
    folds = []
    if setup.folds is not None:
        folds = [data.keys(train[setup.folds == fold]) for fold in np.unique(setup.folds)]
    split = {"train": data.keys(train), "test": data.keys(test)}
    words = [
        *_data_in_words(data),
        *_given_in_words(data.question),
        *_other_reading(data, request),
        *notes,
        _split_in_words(data, len(folds), len(split["test"])),
        *setup.words,
    ]
    relatives = [] if data.relatives is None else np.unique(data.relatives[train]).tolist()
    return Run(data.question, request, data.checksum, split, folds, relatives, words, files), setup


def _split(data: Data, request: Request) -> tuple[Indices, Indices]:
    """Return the examples for the estimator, and those that `holdout` keeps from it."""
    families, share = np.unique(data.families), request.holdout or 0
    tested = min(max(round(share * len(families)), int(share > 0)), _MOST_TESTED)
    if tested == len(families):
        what = "groups" if data.question.related is None else f"values of {data.question.related!r}"
        raise ValueError(
            f"holdout={share:g} takes all the {what}, of which there are {len(families)}, and "
            "leaves none to train on. Check the group columns, or leave holdout out."
        )
    order = np.random.default_rng(request.settings.seed).permutation(families)
    if data.question.kind == "label" and data.question.classes is not None:
        order = _with_classes_in_turn(order, data)
    is_tested = np.isin(data.families, order[:tested])
    return np.flatnonzero(~is_tested), np.flatnonzero(is_tested)


def _with_classes_in_turn(families: Indices, data: Data) -> Indices:
    """Reorder the families, so that any first few of them hold each class in its proportion."""
    known, firsts = np.unique(data.families, return_index=True)
    classes = np.asarray(data.y)[firsts[np.searchsorted(known, families)]].ravel()
    places = np.empty(len(families))
    for name in np.unique(classes):
        count = np.count_nonzero(classes == name)
        places[classes == name] = (np.arange(count) + 0.5) / count
    return families[np.argsort(places, kind="stable")]


def _data_in_words(data: Data) -> list[str]:
    question = data.question
    sizes = data.groups.sizes
    if question.targets:
        what = f"{len(question.classes)} classes" if question.classes else "numbers"
        each = "row" if question.kind == "rows" else "group"
        target = f"{', '.join(question.targets)}, as {what} for each {each}"
    elif len(data.owners) > len(sizes):
        target = f"{len(data.owners):,} measures of {_span(data.y)}, by group and condition"
    else:
        target = f"a measure of {_span(data.y)} for each group"
    points = column_names.in_brief(question.columns.points[: question.columns.space])
    if question.control is not None:
        value, column, _ = question.control
        target += f", from the rows whose {column} is not {value!r}"
    if question.compensate:
        points += ", compensated by each file's spillover matrix"
    if question.arcsinh is not None:
        points += f", each as arcsinh(x / {question.arcsinh:g}), in the figures too"
    if question.columns.features:
        points += f", with the features {column_names.in_brief(question.columns.features)}"
    return [
        f"Data: {sizes.sum():,} rows in {len(sizes):,} groups of {_span(data.groups)}.",
        f"Points: {points}.",
        f"Target: {target}.",
    ]


def _span(groups: Groups) -> str:
    low, high = groups.sizes.min(), groups.sizes.max()
    return f"{low:,} to {high:,} rows" if low < high else f"{high:,} rows"


def _given_in_words(question: Question) -> list[str]:
    words = [
        f"Given: {name}, as {'a number' if classes is None else f'one of {listed(classes, 8)}'}."
        for name, classes in question.given
    ]
    if question.descriptors is not None:
        words[0] += f" Each is described by {listed(question.descriptors.names, 8)}."
    return words


def _split_in_words(data: Data, folds: int, tested: int) -> str:
    question = data.question
    words = f"Groups: {folds} folds decide the blend." if folds else "Groups: too few for folds."
    if tested:
        words += f" Another {tested:,} groups are held out for the figures."
    elif folds:
        words += " They also give the figures, each from methods and a blend that never saw it."
    if data.holds_out_treatments:
        words += f" Each value of {question.related} is held out from all the groups at once."
    elif question.related is not None:
        words += f" Those with the same {question.related} stay together."
    return words


def _other_reading(data: Data, request: Request) -> list[str]:
    """Whole numbers may be amounts or codes, so say how to have them read the other way."""
    question = data.question
    if request.settings.loss or len(question.targets) != 1:
        return []
    if question.classes is not None:
        numeric = is_number(question.classes).all()
        return ["If they are amounts, and no classes, choose the loss squared."] if numeric else []
    codes = (data.y == data.y.round()).all() and len(np.unique(data.y)) <= 50
    return ["If they are codes of classes, choose the loss cross-entropy."] if codes else []
