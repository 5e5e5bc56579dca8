"""Probability measures with finitely many atoms."""

from mtt.measure._batches import alike, mixture, stack
from mtt.measure._dead import (
    ORDINARY,
    finite_gradient,
    heaviest,
    largest,
    sanitise_points,
    saturation,
)
from mtt.measure._frame import Frame, frame
from mtt.measure._geometry import Geometry, Period, check_directions, with_directions
from mtt.measure._jit import Jitted, jit
from mtt.measure._measure import (
    Measure,
    centred,
    check_measure,
    padded,
    rows_as_atoms,
    sanitised,
    unchecked,
    with_size,
)
from mtt.measure._quadrature import quadrature
from mtt.measure._queries import (
    Function,
    QueryColumns,
    QueryFunction,
    Times,
    as_query_function,
    columns_of,
    query_function,
    time_of_each,
)
from mtt.measure._ragged import Draw, Indices, Ragged
from mtt.measure._rounding import (
    accurate_sum,
    canonical_order,
    coarse_part,
    nan_if_infinite,
    nearest_in_range,
    positive,
    power_of_two,
    safe_norm,
    square_root,
)
from mtt.measure._strata import Points, Strata, Weights
from mtt.measure._times import comparable, time_array, warn_if_the_past_underflows
from mtt.measure._validation import read_npz

__all__ = [
    "ORDINARY",
    "Draw",
    "Frame",
    "Function",
    "Geometry",
    "Indices",
    "Jitted",
    "Measure",
    "Period",
    "Points",
    "QueryColumns",
    "QueryFunction",
    "Ragged",
    "Strata",
    "Times",
    "Weights",
    "accurate_sum",
    "alike",
    "as_query_function",
    "canonical_order",
    "centred",
    "check_directions",
    "check_measure",
    "coarse_part",
    "columns_of",
    "comparable",
    "finite_gradient",
    "frame",
    "heaviest",
    "jit",
    "largest",
    "mixture",
    "nan_if_infinite",
    "nearest_in_range",
    "padded",
    "positive",
    "power_of_two",
    "quadrature",
    "query_function",
    "read_npz",
    "rows_as_atoms",
    "safe_norm",
    "sanitise_points",
    "sanitised",
    "saturation",
    "square_root",
    "stack",
    "time_array",
    "time_of_each",
    "unchecked",
    "warn_if_the_past_underflows",
    "with_directions",
    "with_size",
]
