"""Kantorovich's linear program, solved by POT on the host, in NumPy and float64.

This module says when it can be used. Each of the others builds on those before it:

    _simplex     POT's network simplex, with column generation for large problems
    _rounding    repairs of what rounding does to an optimal plan
    _distance    W_p and its gradient
    _coupling    the exact `Coupling`

POT and SciPy are slow to import, so each function imports them when it is called.
"""

import functools
import importlib.util

import jax

from mtt._jax import is_outermost
from mtt._util import MissingExtra
from mtt.measure import Measure

_MOST_ATOMS = 2**15  # in both measures together. The simplex takes about a minute for so many.
# Sinkhorn has no gradient to offer for large measures, so there the simplex may take minutes.
_MOST_PAIRS_FOR_A_GRADIENT = 2**30
_MOST_ATOMS_FOR_A_GRADIENT = 2**19  # even against a few atoms, the time is quadratic


@functools.cache
def has_pot() -> bool:
    """Return whether POT is installed. mtt depends on it, but an offline machine may lack it."""
    return importlib.util.find_spec("ot") is not None


def check_pot() -> None:
    """Refuse `exact=True` if POT is missing."""
    if not has_pot():
        raise MissingExtra("exact=True needs POT. Leave it out, or run: pip install pot")


def is_affordable(n: int, m: int, with_gradient: bool = False) -> bool:
    """Return whether `exact=None` may solve exactly between measures of n and m atoms."""
    if with_gradient:
        fits = n * m <= _MOST_PAIRS_FOR_A_GRADIENT and n + m <= _MOST_ATOMS_FOR_A_GRADIENT
    else:
        fits = n + m <= _MOST_ATOMS
    return fits and has_pot()


def is_plain_call(mu: Measure, nu: Measure) -> bool:
    """Return whether no JAX transformation is under way, and this process holds all the atoms."""
    arrays = [x for x in jax.tree.leaves((mu, nu)) if isinstance(x, jax.Array)]
    return is_outermost() and all(x.is_fully_addressable for x in arrays)
