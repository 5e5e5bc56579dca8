"""How far predicted measures lie from the true ones, and how far true samples lie apart."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist, pdist, squareform

from mtt.evaluation import MeasurePair, evaluation_key, measure_pairs
from mtt.measure import Ragged
from mtt.sklearn._data._samples import Atoms, Samples, concatenated
from mtt.sklearn._maps._moved import Moved, components_of
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._scores._verdict import Errors
from mtt.tasks import Dataset, generator_for
from mtt.transport import wasserstein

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
    """Every method meets the same rows of each target.

    This is `mtt.energy_distance` in float64 on the host, where no size needs padding or compiling.
    """
    is_unbiased = are_samples(targets)

    def within(atoms: Atoms, is_sample: bool) -> float:
        x, weights = atoms
        total = weights @ squareform(pdist(x)) @ weights
        return total / (1 - weights @ weights) if is_sample and total else total

    def one(group: int) -> float:
        ours = _subsample(predicted, group, np.random.default_rng([0, group]))
        true = _subsample(targets, group, np.random.default_rng([1, group]))
        between = ours.weights @ cdist(ours.points, true.points) @ true.weights
        # A prediction with weights is a law and no sample, so its side needs no correction.
        is_sample = is_unbiased and not np.ptp(predicted.shares[predicted.span(group)])
        return 2 * between - within(ours, is_sample) - within(true, is_unbiased)

    return np.array(list(map(one, range(len(targets)))))


def _subsample(groups: Ragged, group: int, rng: np.random.Generator) -> Atoms:
    span = groups.span(group)
    atoms = Atoms(groups.points[span], groups.shares[span].astype(float)).live()
    rows, weights = atoms.some(MOST_ATOMS, rng)
    return Atoms(atoms.points[rows], weights)
