"""Finds the principal components of examples that have very many columns."""

import numpy as np
from jaxtyping import Float
from scipy import sparse
from sklearn.decomposition import PCA

from mtt._util import MANY_COLUMNS, Matrix, dense, is_sparse, stored_values
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._ranges import extremes
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._maps._moved import components_of
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._settings import Settings

_COMPONENTS = 50
_ROWS = 2000, 10_000  # that the axes are fitted to, at least and at most
_ENTRIES = 4 * 10**7  # stored in those rows
_WIDEST = 4  # a column's range, in median ranges, beyond which it must be in another unit


def component_count(examples: Examples, settings: Settings) -> int:
    """Return how many components the methods work on, or 0 if they take the columns themselves."""
    if settings.components is not None:
        return settings.components
    has_features = settings.space not in (None, examples.inputs.dim)
    return _COMPONENTS * (examples.inputs.dim >= MANY_COLUMNS and not has_features)


def reduction_of(examples: Examples, count: int, scale: str | None) -> Reduction:
    """Fit the components. The centre and the units depend on the inputs alone."""
    ends = extremes(examples.inputs)
    rows = _some_rows(_distinct(examples, with_targets=False))
    centre, widths = rows.mean(0), np.ptp(ends, axis=0)
    units = np.ones(len(centre))
    if scale == "column":
        variances = Atoms(rows, np.full(rows.shape[0], 1 / rows.shape[0])).variances()
        units = np.where((widths > 0) & (variances > 0), np.sqrt(variances), 1)
    elif scale is None and widths.any():
        units = np.maximum(widths / (_WIDEST * np.median(widths[widths > 0])), 1)
    if examples.schema.kind == "measure":
        ends = np.vstack([ends, extremes(examples.y)])
    ranges = np.array([ends.min(0), ends.max(0)])
    axes = _axes(examples, units.astype("f"), count)
    return Reduction(centre.astype("f"), units.astype("f"), axes.astype("f"), ranges.astype("f"))


def refitted(reduction: Reduction, examples: Examples) -> Reduction:
    """Return as many components, with their axes fitted to these examples alone."""
    axes = _axes(examples, np.asarray(reduction.units), reduction.axes.shape[1]).astype("f")
    return Reduction(reduction.centre, reduction.units, axes, reduction.ranges)


def reduced(examples: Examples, reduction: Reduction) -> Examples:
    """Put the components in the place of the columns."""
    y = components_of(reduction, examples.y) if examples.schema.kind == "measure" else examples.y
    return examples._replace(inputs=components_of(reduction, examples.inputs), y=y)


def _axes(examples: Examples, units: np.ndarray, count: int) -> Float[np.ndarray, "d count"]:
    """Target measures count too, as a response may lie along no axis of the inputs."""
    rows = _some_rows(_distinct(examples, with_targets=True)) @ sparse.diags_array(1.0 / units)
    axes, found = np.zeros((len(units), count)), min(count, min(rows.shape) - 1)
    if found and _varies(rows):
        pca = PCA(found, svd_solver="arpack", random_state=0).fit(rows)
        axes[:, :found] = np.asarray(pca.components_).T
    return axes


def _varies(rows: Matrix) -> bool:
    return bool(dense(rows.max(0) != rows.min(0)).any())


def _distinct(examples: Examples, with_targets: bool) -> list[Atoms]:
    """Return each population once, though an input recurs for each of its targets."""
    groups = list(examples.inputs.groups)
    if with_targets and examples.schema.kind == "measure":
        groups += examples.y.groups
    return list({id(atoms): atoms for atoms in groups}.values())


def _some_rows(groups: list[Atoms]) -> Matrix:
    """Draw up to equally many rows from each group, in float64."""
    entries = sum(stored_values(atoms.points).size for atoms in groups)
    per_row = max(entries / sum(len(atoms.weights) for atoms in groups), 1)
    count, rng = int(np.clip(_ENTRIES / per_row, *_ROWS)), np.random.default_rng(0)
    chosen = [groups[i].live() for i in np.sort(rng.permutation(len(groups))[:count])]
    parts = [x.points[x.some(count // len(chosen), rng)[0]].astype(float) for x in chosen]
    if any(map(is_sparse, parts)):
        return sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    return np.vstack(parts)
