"""Conditions, from cells or from a user's choice to covariates, and back."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from mtt._util import describe, listed
from mtt.runs._question import Question
from mtt.runs._values import class_names, classes_in, numbered, per_group
from mtt.sklearn import Condition, Given, one_hot
from mtt.tables import Groups, RawTable, column_names, is_number, parse_numbers

_ONE_VALUE = "A condition is one value for each group. If it parts the group, add it to the group."


def settled(cells: RawTable, name: str, question: Question, is_described: bool) -> Condition:
    """It holds numbers if most of its values are numbers, so that a typing error is found."""
    is_described &= name == question.given_names[0]
    if cells.columns[name].dtype.is_numeric() and not is_described:
        return Condition(name)
    text = cells.text(name)
    if is_number(text.unique()).mean() > 0.5 and not is_described:
        return Condition(name)
    # Beside the control, one treatment is enough.
    fewest = 1 if question.control and name in question.control.treatments else 2
    return Condition(name, classes_in(class_names(text), name, fewest))


def covariates(cells: RawTable, condition: Condition, groups: Groups) -> Given:
    """Those of each group."""
    name, classes = condition
    if classes is None:
        values = parse_numbers(cells, [name])[name]
        return per_group(cells, name, groups, values, "condition", _ONE_VALUE)[:, None]
    text = class_names(cells.text(name), classes)
    places = numbered(text, classes)
    if places.min() < 0:
        index = int(places.argmin())
        cure = "For the known ones, leave the column out, or use --given (in Python, given=)."
        raise cells.error(index, name, f"{unseen(text[index], classes)} {cure}")
    return one_hot(per_group(cells, name, groups, places, "condition", _ONE_VALUE), len(classes))


def unseen(name: str, classes: Iterable[str]) -> str:
    """What to say of a class that training never saw."""
    return (
        f"training never saw the class {name!r:.80}, only {listed(list(classes), 10)}. A new one "
        "needs a run with --descriptors, and its row in that table."
    )


def as_column(condition: Condition, values: Given) -> pl.Series:
    """The cells that these covariates stand for."""
    if condition.classes is None:
        return pl.Series(values=values[:, 0])
    return pl.Series(values=condition.classes).gather(values.argmax(1))


def chosen_values(given: object, question: Question) -> dict[str, Given | None]:
    """From `predict_table`'s argument. `None` stands for all the classes."""
    conditions = question.given
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(
            f'given must map columns to values, as in {{"dose": [1, 10]}}, got {describe(given)}.'
        )
    if given and not conditions:
        raise ValueError("This run was trained without conditions, so none can be given.")
    places = column_names.find(
        list(given), [name for name, _ in conditions], "What the run is given"
    )
    return {
        conditions[place].name: None if values is None else _encoded(conditions[place], values)
        for place, values in zip(places, given.values(), strict=True)
    }


def _encoded(condition: Condition, values: object) -> Given:
    name, classes = condition
    texts = list(dict.fromkeys(str(value).strip() for value in np.ravel(np.array(values, object))))
    if not texts:
        raise ValueError(f"No value is given for {name!r}.")
    if classes is None:
        return np.array([[_number(name, text)] for text in texts])
    places = numbered(class_names(pl.Series(texts), classes), classes)
    if places.min() < 0:
        raise ValueError(f"For {name!r}, {unseen(texts[places.argmin()], classes)}")
    return one_hot(places, len(classes))


def _number(name: str, text: str) -> float:
    number = pl.Series([text]).cast(pl.Float64, strict=False).item()
    if number is None or not math.isfinite(number):
        raise ValueError(f"The condition {name!r} is a number, got {text!r:.80}.")
    return number
