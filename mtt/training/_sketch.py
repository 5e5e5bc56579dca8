"""Recognises a model's arrays, though another processor has rounded them differently.

One seed gives initial parameters whose last bits depend on the processor, so a checksum cannot
tell whether two calls began with the same model.
"""

import jax
import numpy as np
from jaxtyping import PyTree

from mtt.saving import bare

Sketch = list[list[float]]  # for each array, its norm and its product with a fixed vector

_CLOSE = 1e-5  # relative to an array's norm, and about 100 roundings in float32


def sketch_of(tree: PyTree) -> Sketch:
    """Return two numbers for each array, which change little if the array does."""
    sketch = []
    for leaf in jax.tree.leaves(tree):
        values = bare(leaf).real.astype(np.float64).ravel()
        values[~np.isfinite(values)] = 0
        probe = np.cos(np.arange(values.size))
        sketch.append([float(np.linalg.norm(values)), float(values @ probe)])
    return sketch


def are_close(first: Sketch, second: Sketch) -> bool:
    """Return whether two sketches differ by no more than rounding explains."""
    if len(first) != len(second):
        return False
    ours, theirs = np.array(first), np.array(second)
    norms = ours[:, :1]
    return bool((abs(ours - theirs) <= _CLOSE * norms).all())
