"""Matrices of many columns, such as genes, which may be sparse."""

from typing import Any

import numpy as np
from jaxtyping import Real

Matrix = Any  # a NumPy array or a SciPy CSR array, with a row for each atom

# From so many columns on, a matrix stays as it is stored, and the estimators find components.
MANY_COLUMNS = 500


def is_sparse(matrix: Matrix) -> bool:
    """Return whether SciPy stores it as sparse. This does not import SciPy."""
    return hasattr(matrix, "tocsr")


def dense(matrix: Matrix) -> Real[np.ndarray, "n d"]:
    """Return a matrix as a NumPy array. One that is dense already is not copied."""
    return matrix.toarray() if is_sparse(matrix) else np.asarray(matrix)


def stored_values(matrix: Matrix) -> Real[np.ndarray, "..."]:
    """Return the entries of a matrix, without the zeros that a sparse one leaves out."""
    return matrix.data if is_sparse(matrix) else matrix
