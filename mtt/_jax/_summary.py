"""Lets `nnx.tabulate` print a measure.

flax 0.12 fails on any pytree in a tuple that is not itself a list or a dict, as μ is in the
arguments (μ, x). It then leaves its own wrappers on every class of the model.
"""

from flax.nnx import summary
from jaxtyping import PyTree

_NESTING = "_unflatten_to_simple_structure"


def mend_tabulate() -> None:
    """Where flax cannot nest the leaves, list them by their paths. Other tables do not change."""
    nest = getattr(summary, _NESTING, None)
    if nest is None:
        return

    def nest_or_list(leaves: list[tuple[tuple[object, ...], object]], **options: PyTree) -> PyTree:
        try:
            return nest(leaves, **options)
        except (AssertionError, TypeError):
            return {".".join(map(str, path)): leaf for path, leaf in leaves}

    setattr(summary, _NESTING, nest_or_list)
