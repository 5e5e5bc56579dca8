"""What the estimators share: their settings, their fitting, and how they are saved."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any, Self

import numpy as np
from flax import nnx
from jaxtyping import ArrayLike, Float
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from mtt._util import Json, describe, real_array, warn
from mtt.distributed import Layout
from mtt.maps import Model
from mtt.sklearn._data._arguments import (
    Conditions,
    Measures,
    by_key,
    conditions_of,
    covariates_of,
    samples_of,
    with_columns,
)
from mtt.sklearn._data._examples import Examples, Given, Schema, Targets
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._learning._learn import learn, set_up
from mtt.sklearn._learning._training import Workspace
from mtt.sklearn._predictor import Predictor
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._judging import Predictions
from mtt.sklearn._settings import Settings

Seed = int | np.random.RandomState | None


class OfMeasures(BaseEstimator):
    """The base of every estimator whose samples are measures."""

    n_features_in_: int
    feature_names_in_: np.ndarray

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True  # groups of equal sizes
        return tags

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Keep each argument of the constructor as an attribute, as scikit-learn requires."""
        vars(self).update({name: arguments[name] for name in self._get_param_names()})

    def _settings_as_json(self) -> Json:
        return {name: _setting_as_json(x) for name, x in self.get_params().items()}

    def _keep_features(self, samples: Samples) -> None:
        self.n_features_in_ = samples.dim
        vars(self).pop("feature_names_in_", None)
        if samples.columns is not None:
            self.feature_names_in_ = np.array(samples.columns, object)

    def _samples(self, X: Measures) -> Samples:
        """Check X, and put its columns in the order that `fit` saw."""
        check_is_fitted(self, "n_features_in_")
        return self._in_order(samples_of(X), "X")

    def _in_order(self, samples: Samples, name: str) -> Samples:
        check_is_fitted(self, "n_features_in_")
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        fitted = f"{type(self).__name__} was fitted on"
        return with_columns(samples, self.n_features_in_, names, name, fitted)


class MeasureEstimator(OfMeasures):
    """The base of the estimators that learn from targets."""

    comparison_: Comparison
    _predictor: Predictor

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    @property
    def model_(self) -> Model:
        """The blend as a model in JAX, in the user's units. `given(c)` sets its condition."""
        check_is_fitted(self, "n_features_in_")
        return self._predictor.coding.with_head(self._predictor.in_users_units())

    def _fit(
        self,
        schema: Schema,
        samples: Samples,
        y: Targets,
        groups: ArrayLike | None,
        given: Conditions,
        weights: Float[np.ndarray, " groups"],
    ) -> None:
        count = len(samples)
        groups, given = by_key(groups, samples), by_key(given, samples)
        chosen = {name: x for name, x in self.get_params().items() if name in Settings._fields}
        if chosen["space"] is None:
            chosen["space"] = samples.space
        seed = check_random_state(self.get_params()["random_state"]).randint(2**31)
        settings = Settings(seed=seed, **chosen).checked(schema, samples.dim)
        schema = schema._replace(given=conditions_of(given, count))
        covariates = covariates_of(given, schema.given, count)
        examples = Examples(schema, samples, y, covariates, _families(groups, count), weights)

        learnt = learn(set_up(examples.take(np.flatnonzero(weights)), settings), Workspace())
        self._predictor = learnt.predictor
        self.comparison_ = learnt.comparison()
        self._keep_features(samples)
        for doubt in learnt.doubts:
            warn(doubt)

    def _checked(self, X: Measures, given: Conditions) -> tuple[Samples, Given]:
        samples = self._samples(X)
        covariates = covariates_of(
            by_key(given, samples), self._predictor.coding.schema.given, len(samples)
        )
        self._predictor.check(samples, covariates)
        return samples, covariates

    def _predict(
        self, X: Measures, given: Conditions, method: str | None
    ) -> tuple[Predictions, Samples]:
        samples, covariates = self._checked(X, given)
        return self._predictor.predict(samples, covariates, method, Layout()), samples

    def as_model(self) -> tuple[Model, Json]:
        """Return what `mtt.save` stores: `model_`, and all else as JSON."""
        return self.model_, self._as_json()

    @classmethod
    def from_model(cls, model: nnx.Module, saved: Json) -> Self:
        """Return the estimator that `as_model` took apart."""
        settings = saved["settings"].items()
        estimator = cls(**{name: dict(x) if isinstance(x, list) else x for name, x in settings})
        estimator._predictor = Predictor.from_json(saved["predictor"], model)
        estimator.comparison_ = Comparison(**saved["comparison"])
        estimator.n_features_in_ = estimator._predictor.dim
        if saved["features"]:
            estimator.feature_names_in_ = np.array(saved["features"], object)
        estimator._restore(saved)
        return estimator

    def _as_json(self) -> Json:
        return {
            "settings": self._settings_as_json(),
            "predictor": self._predictor.as_json(),
            "comparison": dataclasses.asdict(self.comparison_),
            "features": list(getattr(self, "feature_names_in_", ())),
        }

    def _restore(self, saved: Json) -> None:
        """Read what a subclass has added in `_as_json`."""


def _setting_as_json(value: object) -> Json:
    """A dict becomes its items, whose keys keep their types. A random generator is left out."""
    if isinstance(value, Mapping):
        return [list(map(_setting_as_json, item)) for item in value.items()]
    if isinstance(value, np.random.RandomState):
        return None
    return value.item() if isinstance(value, np.generic) else value


def check_length(values: Sized, count: int, name: str) -> None:
    """Refuse an argument that does not have an entry for each group."""
    if len(values) != count:
        raise ValueError(f"X has {count} groups, but {name} has {len(values)} entries.")


def weights_of(sample_weight: ArrayLike | None, samples: Samples) -> Float[np.ndarray, " groups"]:
    """Check how much each group counts."""
    count, sample_weight = len(samples), by_key(sample_weight, samples)
    if sample_weight is None:
        return np.ones(count)
    weights = np.asarray(real_array(sample_weight, "sample_weight"), float)
    if weights.shape != (count,) or not (
        np.isfinite(weights).all() and weights.min() >= 0 < weights.max()
    ):
        raise ValueError(
            f"sample_weight must be {count} finite numbers, none negative and not all zero, got "
            f"{describe(weights)}."
        )
    return weights


def _families(groups: ArrayLike | None, count: int) -> np.ndarray:
    if groups is None:
        return np.arange(count)
    values = np.asarray(groups)
    if values.shape != (count,):
        raise ValueError(f"X has {count} groups, but groups= has the shape {values.shape}.")
    return np.unique(values.astype(str), return_inverse=True)[1]
