"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.sklearn._embedding import MeasureEmbedding
from mtt.sklearn._encoder import Encoder, Roots
from mtt.sklearn._estimators import MeasureClassifier, MeasureRegressor
from mtt.sklearn._isometry import Isometry

add_pickled("MeasureClassifier", MeasureClassifier)
add_pickled("MeasureRegressor", MeasureRegressor)
add_pickled("MeasureEmbedding", MeasureEmbedding)
add_pickled("ShapeEncoder", Encoder)
add_pickled("Roots", Roots)
add_pickled("Isometry", Isometry)
