"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.saving import MIGRATIONS, add_holder, add_pickled, add_saved
from mtt.sklearn._data._examples import Condition, Schema
from mtt.sklearn._data._ranges import Ranges
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._data._scale import Rescale, Scale
from mtt.sklearn._density import PretrainedDensity
from mtt.sklearn._dynamics import _choice
from mtt.sklearn._dynamics._estimator import MeasureDynamics
from mtt.sklearn._dynamics._flows import Clock
from mtt.sklearn._dynamics._forecaster import Forecaster, StoredMethods, Units
from mtt.sklearn._dynamics._methods import Methods
from mtt.sklearn._embedding import MeasureEmbedding
from mtt.sklearn._encoder import Encoder, Roots
from mtt.sklearn._estimators import MeasureClassifier, MeasureRegressor
from mtt.sklearn._isometry import Isometry
from mtt.sklearn._maps import _regression as regression
from mtt.sklearn._maps._blend import Blend, Tempered, WithinRange
from mtt.sklearn._maps._pooled import Pooled
from mtt.sklearn._maps._reduction import ColumnTransport, OnComponents, Reduction
from mtt.sklearn._maps._regressors import Affine, Forest, KernelExpansion, Nearest, OnDirections
from mtt.sklearn._maps._summaries import Abundances, KernelMeans, Moments, Quantiles
from mtt.sklearn._maps._warp import BothScales, Warp
from mtt.sklearn._migration import (
    with_a_predictor,
    without_components,
    without_groups,
    without_space,
)
from mtt.sklearn._predictor import Coding, Predictor
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._transport import MeasureTransport

add_saved("Blend", Blend, "members weights bias used keeps_spread")
add_saved("Tempered", Tempered, "body unit")
add_saved("WithinRange", WithinRange, "steps ranges space")
add_saved("OnComponents", OnComponents, "reduction body moves c")
add_saved("Reduction", Reduction, "centre units axes ranges transport shares")
add_saved(
    "ColumnTransport",
    ColumnTransport,
    "means effects slopes conditions weights noise factors power",
)
add_saved("Rescale", Rescale, "factor")
add_saved("Pooled", Pooled, "body readout sharpness is_pointwise c")
add_saved("Regression", regression.Regression, "summary regressor rule c")
add_saved("EachRow", regression.EachRow, "scales regressor")
add_saved("Shift", regression.Shift)
add_saved("ShiftAndScale", regression.ShiftAndScale)
add_saved("ShiftAndStretch", regression.ShiftAndStretch)
add_saved("FollowNeighbours", regression.FollowNeighbours, "metric power")
add_saved("Resample", regression.Resample, "axis")
add_saved("Tilt", regression.Tilt, "histogram")
add_saved("Affine", Affine, "centre matrix level")
add_saved("KernelExpansion", KernelExpansion, "centre factors supports duals level")
add_saved("OnDirections", OnDirections, "whitening regressor")
add_saved("Nearest", Nearest, "factors keys values")
add_saved("Forest", Forest, "roots columns thresholds children values depth")
add_saved("Moments", Moments, "features")
add_saved("Quantiles", Quantiles, "warp")
add_saved("Abundances", Abundances, "centres warp")
add_saved("KernelMeans", KernelMeans, "landmarks width warp")
add_saved("Warp", Warp, "table")
add_saved("BothScales", BothScales, "warp")
add_saved("DynamicsMethods", StoredMethods, "transformer field points weights")

add_holder("MeasureClassifier", MeasureClassifier)
add_holder("MeasureRegressor", MeasureRegressor)
add_holder("MeasureTransport", MeasureTransport)
add_holder("MeasureDynamics", MeasureDynamics)

MIGRATIONS["MeasureClassifier", 1] = MIGRATIONS["MeasureRegressor", 1] = with_a_predictor
MIGRATIONS["MeasureClassifier", 2] = MIGRATIONS["MeasureRegressor", 2] = without_space
MIGRATIONS["MeasureTransport", 1] = without_space
MIGRATIONS["MeasureClassifier", 3] = MIGRATIONS["MeasureRegressor", 3] = without_components
MIGRATIONS["MeasureTransport", 2] = without_components
MIGRATIONS["Comparison", 1] = without_groups

add_pickled("MeasureClassifier", MeasureClassifier, version=4)
add_pickled("MeasureRegressor", MeasureRegressor, version=4)
add_pickled("MeasureTransport", MeasureTransport, version=3)
add_pickled("PretrainedDensity", PretrainedDensity)
add_pickled("Coding", Coding, version=2)  # 1 had no space, and takes its default
add_pickled("Comparison", Comparison, version=2)
add_pickled("Condition", Condition)
add_pickled("Predictor", Predictor, version=2)  # 1 had no reduction, and takes its default
add_pickled("Ranges", Ranges)
add_pickled("Scale", Scale)
add_pickled("Schema", Schema)
add_pickled("MeasureEmbedding", MeasureEmbedding)
add_pickled("ShapeEncoder", Encoder)
add_pickled("Roots", Roots)
add_pickled("Isometry", Isometry)
add_pickled("MeasureDynamics", MeasureDynamics)
add_pickled("Forecaster", Forecaster)
add_pickled("ForecasterUnits", Units)
add_pickled("ForecasterMethods", Methods)
add_pickled("ForecasterChoice", _choice.Choice)
add_pickled("ForecasterPair", _choice.Pair)
add_pickled("Clock", Clock)
add_pickled("Atoms", Atoms)
