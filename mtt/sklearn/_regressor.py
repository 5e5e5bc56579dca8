"""`MeasureRegressor`: the estimator whose targets are numbers."""

from typing import Self, final

import numpy as np
from jaxtyping import ArrayLike, Float
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array

from mtt._util import Json, warn
from mtt.sklearn._base import Seed, check_length, weights_of
from mtt.sklearn._data._arguments import Conditions, Measures, by_key, samples_of
from mtt.sklearn._data._examples import Schema
from mtt.sklearn._values import OfValues, PerGroup, is_per_atom, targets_of_atoms


@final
class MeasureRegressor(RegressorMixin, OfValues):
    """Predicts a number, or several, for each measure or for each of its atoms.

    It works as `MeasureClassifier` does, and has the same settings but `class_weight`.

    Attributes:
        comparison_: The out-of-fold figures of each method and of the blend.
        model_: The blend as a model in JAX, in the units of X and y.

    >>> import numpy as np
    >>> import mtt
    >>> bags = list(np.random.default_rng(0).uniform(0, 10, size=(20, 4, 1)))
    >>> regressor = mtt.sklearn.MeasureRegressor(steps=20, width=8, depth=1, folds=2)
    >>> labels = [10 * bag.mean() for bag in bags]
    >>> regressor.fit(bags, labels).predict([[[2], [4]]]).round().tolist()
    [30.0]
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        heads: int = 4,
        folds: int | None = None,
        members: int | None = None,
        noise: float | None = None,
        max_atoms: int | None = None,
        scale: str | None = None,
        model: str | None = None,
        random_state: Seed = 0,
    ) -> None:
        self._keep(locals())

    def fit(
        self,
        X: Measures,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        given: Conditions = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from measures and their numbers. The other arguments are `MeasureClassifier.fit`'s.

        y is an array (groups,) or (groups, k) of labels. For a target at each atom, it is a list
        with an array (atoms,) or (atoms, k) for each group.
        """
        samples = samples_of(X)
        y = by_key(y, samples)
        per_atom = is_per_atom(y, samples)
        flat = np.concatenate(targets_of_atoms(y, samples)) if per_atom else y
        flat = np.asarray(check_array(flat, ensure_2d=False, input_name="y"), float)
        numbers = flat.reshape(len(flat), -1)
        if not per_atom and numbers.shape[1] > 1 and (samples.sizes == numbers.shape[1]).all():
            warn(
                f"y is read as {numbers.shape[1]} labels for each group, though each group has as "
                "many atoms. For a target at each atom, pass list(y)."
            )
        names = tuple(f"y{j}" for j in range(numbers.shape[1]))
        targets = np.split(numbers, samples.sizes.cumsum()[:-1]) if per_atom else numbers
        check_length(targets, len(samples), "y")
        schema = Schema("rows" if per_atom else "label", names)
        self._fit(schema, samples, targets, groups, given, weights_of(sample_weight, samples))
        self._shape = flat.shape[1:]
        return self

    def predict(self, X: Measures, given: Conditions = None, method: str | None = None) -> PerGroup:
        """Return the numbers in the form that y had. The arguments are the classifier's."""
        numbers, samples = self._rows(X, given, method)
        return self._by_group(numbers.reshape(-1, *self._shape), samples)

    def score(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        X: Measures,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        given: Conditions = None,
    ) -> float:
        """Return R². Within a group, each atom counts by its weight."""
        numbers, samples = self._rows(X, given, None)
        true, weights = self._flat(y, samples, sample_weight)
        return float(r2_score(true, numbers, sample_weight=weights))

    def influence(
        self, X: Measures, given: Conditions = None
    ) -> list[Float[np.ndarray, "atoms *k"]]:
        """Return how fast `predict` changes as a group's mass moves to each atom."""
        return [each.reshape(-1, *self._shape) for each in self._influences(X, given)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _as_json(self) -> Json:
        return super()._as_json() | {"shape": list(self._shape)}

    def _restore(self, saved: Json) -> None:
        self._shape = tuple(saved["shape"])
