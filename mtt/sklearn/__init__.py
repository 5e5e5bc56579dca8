"""Estimators for scikit-learn, whose samples are measures."""

from mtt.sklearn import _saved as _saved
from mtt.sklearn._embedding import MeasureEmbedding
from mtt.sklearn._estimators import MeasureClassifier, MeasureRegressor

__all__ = ["MeasureClassifier", "MeasureEmbedding", "MeasureRegressor"]
