"""Shows a measure as a line of text, and in Jupyter as a picture."""

import itertools

import jax
import numpy as np
from jaxtyping import Array, Float

from mtt._util import is_traced, markup

_MOST_SHOWN = 4  # measures of a batch, in Jupyter
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def text(points: Array, weights: Array, times: Array | None) -> str:
    """Return the `repr` of the measure with these arrays."""
    if len(getattr(points, "shape", ())) < 2:  # JAX fills pytrees with other things too
        return f"Measure(points={points}, weights={weights}, times={times})"
    *batch, size, dim = points.shape
    parts = []
    if batch:
        parts.append(f"batch of {'×'.join(map(str, batch))}")
    atoms = "atom" if size == 1 else "atoms"
    parts.append(f"{size} {atoms} in ℝ{str(dim).translate(_SUPERSCRIPTS)}")
    if not batch and isinstance(points, jax.Array) and not is_traced(points, weights, times):
        parts += _summary(np.asarray(points, float), np.asarray(weights, float))
    if times is not None:
        parts.append("timed")
    return f"Measure({', '.join(parts)})"


def html(points: Array, weights: Array, times: Array | None) -> str | None:
    """Return that text with a picture of the atoms, or `None` if their values are unknown."""
    concrete = isinstance(points, jax.Array) and isinstance(weights, jax.Array)
    if is_traced(points, weights, times) or not concrete:
        return None  # Jupyter then shows the text
    pictures = [
        markup.atoms(np.asarray(points[index], float), np.asarray(weights[index], float))
        for index in itertools.islice(np.ndindex(points.shape[:-2]), _MOST_SHOWN)
    ]
    return markup.elements("pre", [text(points, weights, times)]) + " ".join(pictures)


def _summary(points: Float[np.ndarray, "n d"], weights: Float[np.ndarray, " n"]) -> list[str]:
    """List what a measure's `repr` says of its values."""
    parts = []
    live = weights != 0
    if not live.all():
        parts.append(f"{live.sum()} live")
    mass = weights.sum()
    if not abs(mass - 1) < 1e-3:  # arithmetic on the pytree has changed the weights
        parts.append(f"mass {mass:.4g}")
    with np.errstate(all="ignore"):
        mean = weights[live] @ points[live] / weights.sum()
    parts.append(f"mean {np.array2string(mean, precision=3, threshold=6, edgeitems=2)}")
    return parts
