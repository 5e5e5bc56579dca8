"""The conditions to predict under."""

import itertools
from typing import NamedTuple

import numpy as np
import polars as pl

from mtt.runs._given import as_column, covariates
from mtt.sklearn import Condition, Given, Predictor
from mtt.tables import Groups, RawTable, column_names


class Scenario(NamedTuple):
    """A condition for each group, as covariates and as the columns to write."""

    covariates: Given
    columns: dict[str, pl.Series]


def scenarios(
    predictor: Predictor, cells: RawTable, inputs: Groups, chosen: dict[str, Given | None]
) -> list[Scenario]:
    """Every combination of the chosen values, beside those that the table holds."""
    options: list[list[Given]] = []
    schema = predictor.coding.schema
    for condition, span in schema.spans:
        name = condition.name
        values = chosen.get(name)
        if name in cells.columns and name not in chosen:
            own = [covariates(cells, condition, inputs)]
        else:
            if values is None:
                values = _all_classes(condition, predictor.given_ranges.high[span])
            own = [np.broadcast_to(row, (len(inputs), len(row))) for row in values]
        options.append(own)

    def scenario(parts: tuple[Given, ...]) -> Scenario:
        columns = {}
        for condition, values in zip(schema.given, parts, strict=True):
            if condition.name in chosen or condition.name not in inputs.columns.group:
                columns[column_names.make_unique(condition.name, inputs.columns.names)] = as_column(
                    condition, values
                )
        return Scenario(np.hstack([np.empty((len(inputs), 0)), *parts]), columns)

    return list(map(scenario, itertools.product(*options)))


def _all_classes(condition: Condition, highest: list[float]) -> Given:
    if condition.classes is None:
        raise ValueError(
            f"The run needs a number for {condition.name!r}. Give the table that column, or pass "
            f"--given {condition.name}=VALUE (in Python, given={{{condition.name!r}: VALUE}})."
        )
    return np.eye(condition.width)[np.flatnonzero(highest)]
