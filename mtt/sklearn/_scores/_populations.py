"""How far predicted measures lie from the true ones, and how far true samples lie apart."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from mtt._util import next_power_of_two
from mtt.evaluation import MeasurePair, evaluation_key, measure_pairs
from mtt.measure import Measure, Ragged
from mtt.sklearn._data._samples import Atoms, Samples, concatenated
from mtt.sklearn._maps._moved import Moved, components_of
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._scores._verdict import Errors
from mtt.tasks import Dataset, generator_for
from mtt.transport import energy_distance, wasserstein

MOST_ATOMS = 1024  # in an energy distance
MOST_TRANSPORTED = 512  # in a linear program
_THREADS = 4
_FEWEST_HALVED = 4  # atoms
_MOST_ENTRIES = 10**8  # of one method's predictions in very many columns
_FEWEST_SCORED = 32  # atoms of each of those


def as_scored(predicted: object, reduction: Reduction | None) -> Ragged:
    """Return predicted measures where their distances are measured: in any components."""
    if isinstance(predicted, Ragged):
        return predicted
    assert isinstance(predicted, list)
    assert reduction is not None
    affordable = _MOST_ENTRIES // (len(predicted) * len(reduction.centre))
    size = int(np.clip(affordable, _FEWEST_SCORED, MOST_ATOMS))

    def reduced(group: Moved) -> Atoms:
        group = group.thinned(size)
        columns = Samples([Atoms(group.points(), group.atoms.weights)], [0])
        return components_of(reduction, columns).groups[0]

    return concatenated(list(map(reduced, predicted)))


def distances(predicted: Ragged, targets: Ragged) -> Errors:
    """W₁, W₂ and the energy distance of each pair."""
    max_atoms = MOST_TRANSPORTED if targets.dim > 1 else None
    held_out = Dataset(targets, targets, max_atoms=max_atoms, holdout="all")
    rng = generator_for(evaluation_key(0))  # the subsamples that `evaluate` would draw
    pairs = measure_pairs(predicted, held_out, rng)

    def exact(pair: MeasurePair) -> list[float]:
        return [float(wasserstein(*pair, p, exact=True)) for p in (1, 2)]

    with ThreadPoolExecutor(_THREADS) as pool:  # the linear programs are most of a small run's time
        w1, w2 = np.transpose(list(pool.map(exact, pairs)))
    return {"W1": w1, "W2": w2, "energy": energy_distances(predicted, targets)}


def spread_ratio(predicted: Ragged, targets: Ragged) -> float:
    """Of the mean spreads. A measure's is the root of its total variance."""
    ours, true = (float(_spreads(groups).sum()) for groups in (predicted, targets))
    if not true:
        return np.inf if ours else 1.0
    return ours / true


def column_spread_ratios(predicted: Ragged, targets: Ragged) -> Float[np.ndarray, " d"]:
    """Return that of each column on its own, or 1 where the truth has no spread."""
    ours, true = (groups.deviations().sum(0) for groups in (predicted, targets))
    return np.divide(ours, true, out=np.ones_like(true), where=true > 1e-9 * true.max())


def are_samples(groups: Ragged) -> bool:
    """Rows of equal weights are taken to be independent draws, if none of them is dead."""
    return groups.are_samples and bool(groups.shares.all())


def halves(targets: Ragged) -> tuple[Ragged, Ragged] | None:
    """Two samples of each target that share no row, if the targets are samples."""
    if not are_samples(targets) or targets.sizes.min() < _FEWEST_HALVED:
        return None
    shuffled = np.lexsort((np.random.default_rng(0).random(len(targets.points)), targets.owners))

    def half(rows: np.ndarray) -> Ragged:
        sizes = np.bincount(targets.owners[rows])
        starts = np.r_[0, sizes.cumsum()]
        shares = np.repeat(1 / sizes, sizes)
        return replace(targets, starts=starts, points=targets.points[rows], shares=shares)

    return half(shuffled[::2]), half(shuffled[1::2])


def _spreads(groups: Ragged) -> Float[np.ndarray, " groups"]:
    return np.linalg.norm(groups.deviations(), axis=1)


def energy_distances(predicted: Ragged, targets: Ragged) -> Float[np.ndarray, " groups"]:
    """Every method meets the same rows of each target."""
    size = min(int(max(predicted.sizes.max(), targets.sizes.max())), MOST_ATOMS)
    size = next_power_of_two(size)  # so that few programs serve all

    def one(group: int, centre: np.ndarray) -> float:
        mu = _subsample(predicted, group, size, centre, np.random.default_rng([0, group]))
        nu = _subsample(targets, group, size, centre, np.random.default_rng([1, group]))
        energy = energy_distance(mu, nu, unbiased=are_samples(targets))
        if are_samples(targets) and np.ptp(predicted.shares[predicted.span(group)]):
            # A prediction with weights is a law and no sample, so its side needs no correction.
            energy -= energy_distance(mu, mu, unbiased=True) / 2
        return float(energy)

    return np.array([one(*pair) for pair in enumerate(targets.mean(targets.points))])


def _subsample(
    groups: Ragged, group: int, size: int, centre: np.ndarray, rng: np.random.Generator
) -> Measure:
    """Of exactly this size, and centred before float32 rounds it."""
    span = groups.span(group)
    if groups.sizes[group] > size and np.ptp(groups.shares[span]) == 0:
        # A row that was drawn twice would bias the estimate.
        return Measure(rng.choice(groups.points[span], size, replace=False) - centre)
    (rows,), (weights,) = groups.sample(np.array([group]), size, rng)
    return Measure(groups.points[rows] - centre, weights)
