"""`MeasureDynamics`: the estimator that learns from snapshots in time."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self, final

import numpy as np
from flax import nnx
from jaxtyping import ArrayLike, Float
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from mtt._util import Json, describe, real_array, warn
from mtt.maps import Flow
from mtt.measure import Measure
from mtt.sklearn._base import OfMeasures, Seed
from mtt.sklearn._data._examples import Schema
from mtt.sklearn._data._samples import concatenated
from mtt.sklearn._dynamics._courses import Courses, Outlook, Times, courses_of, one_sample
from mtt.sklearn._dynamics._forecaster import Forecaster, StoredMethods
from mtt.sklearn._dynamics._learning import DynamicsSetup, learn_dynamics
from mtt.sklearn._dynamics._scoring import first_sample
from mtt.sklearn._learning._training import Workspace
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._populations import energy_distances
from mtt.sklearn._settings import Settings


@final
class MeasureDynamics(OfMeasures):
    """Learns how a population moves, spreads and grows, from samples of it at several times.

    No atom needs a partner at another time, and the samples may have any sizes. The estimator fits
    two flows with noise, a transformer and a field that ignores the measure. Beside them stand
    simple methods, which interpolate between the snapshots. It predicts by the method that is
    nearest to snapshots that it did not see, at held-out times or of held-out populations.

    Args:
        steps: The number of updates of each flow.
        width: The dimension of the networks' tokens.
        depth: The number of the transformer's blocks.
        heads: The attention heads in each block.
        folds: The number of folds, by default up to 3.
        max_atoms: The most atoms of a sample in one step.
        scale: "column" gives each feature its own scale, and "common" keeps distances.
        random_state: Decides the folds, the training and the noise of the predictions.

    Attributes:
        comparison_: The figures of each method on held-out snapshots. "blend" is the choice.
        model_: The better of the two flows, as an `mtt.Flow` in your units of space and time.

    >>> import numpy as np
    >>> import mtt
    >>> rng = np.random.default_rng(0)
    >>> series = [rng.normal(3 * t, 1, (200, 1)) for t in (0, 2)]
    >>> dynamics = mtt.sklearn.MeasureDynamics(steps=100, width=8).fit(series, times=[0, 2])
    >>> [round(mu.mean().item()) for mu in dynamics.predict(series[0], times=[0, 2])]
    [0, 6]
    """

    comparison_: Comparison
    _forecaster: Forecaster

    def __init__(
        self,
        *,
        steps: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        heads: int = 4,
        folds: int | None = None,
        max_atoms: int | None = None,
        scale: str | None = None,
        random_state: Seed = 0,
    ) -> None:
        self._keep(locals())

    def fit(
        self,
        series: Iterable[Any],
        times: ArrayLike | Sequence[Any],
        masses: ArrayLike | Sequence[Any] | None = None,
        groups: Sequence[object] | None = None,
    ) -> Self:
        """Learn from the snapshots of one population or of many.

        Args:
            series: `series[i][t]` is a sample of population i at `times[t]`: an array (n, d), a
                frame, a `Measure`, or `None` if it is missing. For one population, a list of its
                samples will do.
            times: The times, at any distances. Or a list of them for each population.
            masses: `masses[i][t]` is that population's total mass, such as its number of cells.
                Growth is learnt only from these, since a sample's size often means nothing.
            groups: A value for each population, such as its donor. Those that share it are only
                ever held out together.
        """
        courses = courses_of(series, times, masses, groups)
        chosen = {name: x for name, x in self.get_params().items() if name in Settings._fields}
        seed = check_random_state(self.get_params()["random_state"]).randint(2**31)
        settings = Settings(seed=seed, **chosen).checked(Schema("measure"), courses.samples.dim)
        setup = DynamicsSetup.of(courses, settings)
        for doubt in setup.doubts:
            warn(doubt)
        return self._with(*learn_dynamics(setup, Workspace()), courses)

    def predict(
        self,
        x: Measure | ArrayLike,
        times: ArrayLike,
        *,
        start: float | None = None,
        method: str | None = None,
    ) -> list[Measure]:
        """Return a measure for each time, with an atom for each atom of x, in order.

        An atom follows one random path through all the times, and its weight shows how it has
        grown. Repeat the rows of x to draw more paths.

        Args:
            x: One population's sample, at the first time of training or at `start`.
            times: The times to predict. One beyond the last time of training gives a warning.
            start: The time of x.
            method: A name in `comparison_`, such as "transformer", in place of the chosen method.
        """
        return [Measure(*atoms) for atoms in self._outlook(x, times, start, method).samples]

    def predict_mass(
        self,
        x: Measure | ArrayLike,
        times: ArrayLike,
        *,
        start: float | None = None,
        method: str | None = None,
    ) -> Float[np.ndarray, " times"]:
        """Return the total mass at each time, as a multiple of that of x.

        It is 1 if `fit` had no masses. The arguments are those of `predict`.
        """
        return np.exp(self._outlook(x, times, start, method).log_masses)

    def score(self, series: Iterable[Any], times: ArrayLike | Sequence[Any]) -> float:
        """Return minus the mean energy distance to the snapshots, so that more is better.

        Each population's later snapshots are predicted from its first.
        """
        courses = courses_of(series, times, None, None)
        courses = courses.with_samples(self._in_order(courses.samples, "series").groups)
        predicted, true = [], []
        for course in courses.each:
            outlook = self._outlook(
                Measure(*first_sample(course)), course.times[1:], course.times[0], None
            )
            predicted += outlook.samples
            true += course.samples[1:]
        return -float(energy_distances(concatenated(predicted), concatenated(true)).mean())

    @property
    def model_(self) -> Flow:
        """The better of the two flows, which runs from the first time of training to the last."""
        check_is_fitted(self, "n_features_in_")
        return self._forecaster.flow_in_users_units()

    def _outlook(
        self, x: Measure | ArrayLike, times: ArrayLike, start: float | None, method: str | None
    ) -> Outlook:
        samples = self._in_order(one_sample(x, "x"), "x")
        (first,) = as_times([self._forecaster.span[0] if start is None else start], "start")
        times = as_times(times, "times")
        self._forecaster.check(samples, [first], times)
        return self._forecaster.sound_outlook(next(iter(samples)), first, times, method)

    @property
    def forecaster(self) -> Forecaster:
        """The fitted methods, for `mtt.runs`."""
        return self._forecaster

    @classmethod
    def of(
        cls, settings: Settings, forecaster: Forecaster, scores: Comparison, courses: Courses
    ) -> Self:
        """Return the fitted estimator for what a run has learnt."""
        chosen = {
            name: x for name, x in settings._asdict().items() if name in cls._get_param_names()
        }
        return cls(**chosen, random_state=settings.seed)._with(forecaster, scores, courses)

    def _with(self, forecaster: Forecaster, scores: Comparison, courses: Courses) -> Self:
        self._forecaster = forecaster
        self.comparison_ = scores
        self._keep_features(courses.samples)
        return self

    def as_model(self) -> tuple[nnx.Module, Json]:
        """Return what `mtt.save` stores: the flows with the snapshots, and all else as JSON."""
        check_is_fitted(self, "n_features_in_")
        model, forecaster = self._forecaster.taken_apart()
        return model, {
            "settings": self._settings_as_json(),
            "forecaster": forecaster,
            "comparison": dataclasses.asdict(self.comparison_),
            "features": list(getattr(self, "feature_names_in_", ())),
        }

    @classmethod
    def from_model(cls, model: nnx.Module, saved: Json) -> Self:
        """Return the estimator that `as_model` took apart."""
        assert isinstance(model, StoredMethods)
        estimator = cls(**saved["settings"])
        estimator._forecaster = Forecaster.put_together(model, saved["forecaster"])
        estimator.comparison_ = Comparison(**saved["comparison"])
        estimator.n_features_in_ = model.points.shape[1]
        if saved["features"]:
            estimator.feature_names_in_ = np.array(saved["features"], object)
        return estimator


def as_times(times: Any, name: str) -> Times:
    """Check one time, or a list of them."""
    values = np.atleast_1d(np.asarray(real_array(times, name), float))
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite numbers, got {describe(times)}.")
    return values
