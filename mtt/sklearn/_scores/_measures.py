"""Sets the methods' predicted measures side by side."""

import math
from dataclasses import replace

import numpy as np

from mtt.measure import Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._maps._moved import components_of
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._effects import (
    EFFECT_CORRELATION,
    FEWEST_COLUMNS,
    effect_correlation,
    most_changed,
    predicted_effect,
    true_effect,
)
from mtt.sklearn._scores._judging import Predictions, Score, comparison_of
from mtt.sklearn._scores._populations import (
    MOST_ATOMS,
    MOST_TRANSPORTED,
    as_scored,
    column_spread_ratios,
    distances,
    halves,
    spread_ratio,
)
from mtt.sklearn._scores._verdict import (
    BLEND,
    TRANSFORMER,
    Errors,
    distance_for,
    mean_interval,
)

_COLUMN_SPREADS = 0.5, 2
_INSPECTED_GROUPS = 20
_INSPECTED_ATOMS = 256


def compare_measures(
    examples: Examples,
    loss: str,
    predicted: dict[str, Predictions],
    notes: list[str],
    shares: dict[str, float],
    reduction: Reduction | None,
) -> Comparison:
    """Do what `compare` does, with each group's own figures and their intervals too."""
    targets = (
        examples.y.dense() if reduction is None else components_of(reduction, examples.y)
    ).ragged()
    measures = {method: as_scored(y, reduction) for method, y in predicted.items()}
    each = {method: distances(y, targets) for method, y in measures.items()}
    if examples.inputs.dim >= FEWEST_COLUMNS:
        for method, correlations in _effect_correlations(examples, predicted).items():
            each[method][EFFECT_CORRELATION] = correlations

    def score(each: Errors, ours: Ragged, true: Ragged) -> Score:
        means = {
            x: float(np.average(values, weights=examples.weights)) for x, values in each.items()
        }
        deciding = distance_for(true.dim, loss)
        return Score(means | {"spread": spread_ratio(ours, true)}, {deciding: each[deciding]})

    used = measures.get(BLEND, measures[TRANSFORMER])
    on_columns = (
        _on_columns(examples, used, targets)
        if reduction is None
        else _on_many_columns(examples, predicted[BLEND])
    )
    notes = [*notes, *on_columns, *_on_subsamples(used, targets)]
    scores = {method: score(each[method], y, targets) for method, y in measures.items()}
    two_samples = halves(targets)
    return replace(
        comparison_of(examples, scores, notes, shares),
        floor=score(distances(*two_samples), *two_samples).figures if two_samples else {},
        by_group={
            name: {method: {x: float(own[x][i]) for x in own} for method, own in each.items()}
            for i, name in enumerate(examples.y.titles)
        },
        intervals=_intervals(examples, each) if examples.family_count > 1 else {},
    )


def _effect_correlations(examples: Examples, predicted: dict[str, Predictions]) -> Errors:
    """Return each method's correlation for each group."""
    correlations = {method: np.empty(examples.count) for method in predicted}
    for i in range(examples.count):
        true = true_effect(examples.inputs, examples.y, i)
        for method, y in predicted.items():
            assert not isinstance(y, np.ndarray)
            ours = predicted_effect(examples.inputs, y, i)
            correlations[method][i] = effect_correlation(ours, true)
    return correlations


def _intervals(examples: Examples, each: dict[str, Errors]) -> dict[str, dict[str, list[float]]]:
    weights = examples.weights / examples.weights.mean()

    def interval(values: np.ndarray) -> list[float]:
        mean = np.mean(weights * values)
        return list(mean_interval(mean + weights * (values - mean), examples.families)[1:])

    return {method: {x: interval(own[x]) for x in own} for method, own in each.items()}


def _on_columns(examples: Examples, predicted: Ragged, targets: Ragged) -> list[str]:
    """The total spread would hide a column in small units."""
    ratios = column_spread_ratios(predicted, targets)
    low, high = _COLUMN_SPREADS
    return [
        f"In the column {examples.inputs.name_of(j)}, the predictions have {ratios[j]:.2g} times "
        "the true spread."
        for j in np.flatnonzero((ratios < low) | (ratios > high))[:5]
    ]


def _on_many_columns(examples: Examples, predicted: Predictions) -> list[str]:
    """The components leave out each column's own noise, which a treatment may change too."""
    assert isinstance(predicted, list)
    spreads, zeros = np.zeros(2), np.zeros(2)
    groups = range(0, examples.count, math.ceil(examples.count / _INSPECTED_GROUPS))
    for i in groups:
        true, ours = examples.y.groups[i], predicted[i].thinned(_INSPECTED_ATOMS)
        columns = most_changed(true_effect(examples.inputs, examples.y, i))
        for side, atoms in enumerate([Atoms(ours.points(), ours.atoms.weights), true]):
            spreads[side] += np.sqrt(atoms.variances()[columns]).sum()
            zeros[side] += (1 - atoms.weights @ (atoms.points != 0).sum(1) / atoms.dim) / len(
                groups
            )
    notes = [
        "The distances and the spread are measured in the principal components. In the columns "
        f"that change most, the predictions have {spreads[0] / (spreads[1] or 1):.2f} times the "
        "true spread."
    ]
    if zeros[1] > 0.01:
        notes.append(
            f"{zeros[0]:.0%} of the predicted values are zero, and {zeros[1]:.0%} of the true."
        )
    return notes


def _on_subsamples(predicted: Ragged, targets: Ragged) -> list[str]:
    largest = max(targets.live_sizes.max(), predicted.live_sizes.max())
    if targets.dim == 1 or largest <= MOST_TRANSPORTED:
        return []
    return [
        f"W1 and W2 are between subsamples of at most {MOST_TRANSPORTED:,} atoms, and the energy "
        f"distance of at most {MOST_ATOMS:,}. That alone keeps W1 and W2 above 0."
    ]
