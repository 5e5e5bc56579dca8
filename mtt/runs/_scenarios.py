"""The conditions to predict under, and whether training saw their like."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from mtt._util import warn
from mtt.runs._given import as_column, covariates, unseen
from mtt.runs._question import Condition, Given
from mtt.runs._ranges import ROUNDING
from mtt.runs._run import Run
from mtt.tables import Groups, RawTable, column_names, listed


class Scenario(NamedTuple):
    """A condition for each group, as covariates and as the columns to write."""

    covariates: Given
    columns: dict[str, pl.Series]


def scenarios(
    run: Run, cells: RawTable, inputs: Groups, chosen: dict[str, Given | None]
) -> list[Scenario]:
    """Every combination of the chosen values, beside those that the table holds."""
    options: list[list[Given]] = []
    for condition, span in _spans(run):
        name = condition.name
        values = chosen.get(name)
        if name in cells.columns and name not in chosen:
            own = [covariates(cells, condition, inputs)]
        else:
            if values is None:
                values = _all_classes(condition, run.given_ranges.high[span])
            own = [np.broadcast_to(row, (len(inputs), len(row))) for row in values]
        _check(run, condition, span, np.vstack(own))
        options.append(own)

    def scenario(parts: tuple[Given, ...]) -> Scenario:
        columns = {}
        for condition, values in zip(run.question.given, parts, strict=True):
            if condition.name in chosen or condition.name not in inputs.columns.group:
                columns[column_names.make_unique(condition.name, inputs.columns.names)] = as_column(
                    condition, values
                )
        return Scenario(np.hstack([np.empty((len(inputs), 0)), *parts]), columns)

    return list(map(scenario, itertools.product(*options)))


def check_trained(run: Run, given: Given) -> None:
    """Refuse a class that training never saw, and warn of a number outside its range."""
    for condition, span in _spans(run):
        _check(run, condition, span, given[:, span])


def _spans(run: Run) -> Iterator[tuple[Condition, slice]]:
    start = 0
    for condition in run.question.given:
        yield condition, slice(start, start + condition.width)
        start += condition.width


def _all_classes(condition: Condition, highest: list[float]) -> Given:
    if condition.classes is None:
        raise ValueError(
            f"The run needs a number for {condition.name!r}. Give the table that column, or pass "
            f"--given {condition.name}=VALUE (in Python, given={{{condition.name!r}: VALUE}})."
        )
    return np.eye(condition.width)[np.flatnonzero(highest)]


def _check(run: Run, condition: Condition, span: slice, values: Given) -> None:
    name, classes = condition
    low, high = (np.array(ends[span]) for ends in run.given_ranges)
    if classes is not None:
        new = values.any(0) & (high == 0)  # which only held-out groups had
        if new.any():
            seen = itertools.compress(classes, high)
            raise ValueError(f"For {name!r}, {unseen(classes[new.argmax()], seen)}")
        return
    margin = ROUNDING * np.maximum(abs(low), abs(high))
    outside = np.unique(values[(values < low - margin) | (values > high + margin)])
    if len(outside):
        warn(
            f"Training saw {name!r} from {low.item():.10g} to {high.item():.10g}, and it is given "
            f"as {listed(outside.tolist(), 5)}. These predictions may be far off."
        )
