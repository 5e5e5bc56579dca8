"""Estimators for scikit-learn, whose samples are measures.

This is the one layer of mtt that makes choices from data. `mtt.runs` calls it too, through the
names that are imported here and are not in `__all__`.
"""

from mtt.sklearn import _saved as _saved
from mtt.sklearn._data._examples import Condition as Condition
from mtt.sklearn._data._examples import Examples as Examples
from mtt.sklearn._data._examples import Given as Given
from mtt.sklearn._data._examples import Kind as Kind
from mtt.sklearn._data._examples import Schema as Schema
from mtt.sklearn._data._examples import one_hot as one_hot
from mtt.sklearn._data._ranges import Ranges as Ranges
from mtt.sklearn._data._samples import Atoms as Atoms
from mtt.sklearn._data._samples import Samples as Samples
from mtt.sklearn._data._samples import concatenated as concatenated
from mtt.sklearn._data._samples import in_float32 as in_float32
from mtt.sklearn._data._scale import Rescale as Rescale
from mtt.sklearn._data._scale import Scale as Scale
from mtt.sklearn._density import PretrainedDensity
from mtt.sklearn._dynamics._courses import Courses as Courses
from mtt.sklearn._dynamics._courses import Outlook as Outlook
from mtt.sklearn._dynamics._courses import check_width as check_width
from mtt.sklearn._dynamics._estimator import MeasureDynamics
from mtt.sklearn._dynamics._estimator import as_times as as_times
from mtt.sklearn._dynamics._forecaster import Forecaster as Forecaster
from mtt.sklearn._dynamics._learning import DynamicsSetup as DynamicsSetup
from mtt.sklearn._dynamics._learning import evaluate_dynamics as evaluate_dynamics
from mtt.sklearn._dynamics._learning import learn_dynamics as learn_dynamics
from mtt.sklearn._embedding import MeasureEmbedding
from mtt.sklearn._estimators import MeasureClassifier, MeasureRegressor
from mtt.sklearn._influence import decision as decision
from mtt.sklearn._influence import influences as influences
from mtt.sklearn._learning._learn import Learnt as Learnt
from mtt.sklearn._learning._learn import learn as learn
from mtt.sklearn._learning._learn import set_up as set_up
from mtt.sklearn._learning._objective import NamedLoss as NamedLoss
from mtt.sklearn._learning._setup import Setup as Setup
from mtt.sklearn._learning._training import Workspace as Workspace
from mtt.sklearn._learning._training import resumed as resumed
from mtt.sklearn._maps._moved import Moved as Moved
from mtt.sklearn._maps._moved import row_blocks as row_blocks
from mtt.sklearn._migration import network_in as network_in
from mtt.sklearn._migration import of_one_network as of_one_network
from mtt.sklearn._predictor import Coding as Coding
from mtt.sklearn._predictor import Predictor as Predictor
from mtt.sklearn._predictor import as_json as as_json
from mtt.sklearn._scores import _effects as effects  # noqa: F401
from mtt.sklearn._scores._comparison import Comparison as Comparison
from mtt.sklearn._scores._judging import Predictions as Predictions
from mtt.sklearn._scores._scoring import compare as compare
from mtt.sklearn._scores._verdict import distance_for as distance_for
from mtt.sklearn._scores._verdict import mean_interval as mean_interval
from mtt.sklearn._settings import Settings as Settings
from mtt.sklearn._transport import MeasureTransport

__all__ = [
    "MeasureClassifier",
    "MeasureDynamics",
    "MeasureEmbedding",
    "MeasureRegressor",
    "MeasureTransport",
    "PretrainedDensity",
]
