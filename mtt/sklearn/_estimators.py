"""The classifier and the regressor. Pickles of mtt 0.1 look for them in this module."""

from collections.abc import Mapping
from typing import Literal, Self, final

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from mtt._util import Json, warn
from mtt.sklearn._base import Seed, check_length, weights_of
from mtt.sklearn._data._arguments import Conditions, Measures, by_key, samples_of
from mtt.sklearn._data._examples import Schema
from mtt.sklearn._influence import decision
from mtt.sklearn._values import OfValues, PerGroup, is_per_atom, targets_of_atoms


@final
class MeasureClassifier(ClassifierMixin, OfValues):
    """Predicts a class for each measure, such as a sample of cells, or for each of its atoms.

    X is a list with an array (atoms, features), a sparse matrix, a frame, an AnnData or a `Measure`
    for each group. The estimator fits a transformer and several simpler methods on folds of the
    groups. Their predictions for groups that they did not see decide how each is calibrated and
    how much it counts. A setting that is `None` is chosen from the data, as `mtt fit` does.

    Args:
        space: How many leading columns are a place, in which the transformer measures distance.
            The default is the `points` of a table that was read with `features`.
        components: How many principal components the methods work on. The default is 50 for 500
            columns or more, and otherwise 0, which means the columns themselves.
        steps: The number of updates of each network.
        width: The dimension of the transformer's tokens.
        depth: The number of its blocks.
        heads: The heads in each block.
        folds: The number of folds, by default 5.
        members: How many networks to train and average in each fold.
        noise: The strength s of dropout on the features, which keeps each with chance 1 / (1 + s²).
        max_atoms: The most atoms of a group in one step of the transformer.
        scale: "column" gives each feature its own scale, and "common" keeps distances.
        model: "geometric", or the paper's "plain" transformer.
        class_weight: A weight for each class, or "balanced" to make all classes count the same.
        random_state: Decides the folds, the initial parameters and the batches.

    Attributes:
        classes_: The classes, in order.
        comparison_: An `mtt.Comparison` with the out-of-fold figures of each method and of the
            blend, each method's share in the blend, and the verdict on the transformer.
        model_: The blend as a model in JAX, in the units of X. It returns logits.
        n_features_in_: The number of features.
        feature_names_in_: Their names, if X held frames.

    >>> import numpy as np
    >>> import mtt
    >>> bags = list(np.random.default_rng(0).normal(size=(20, 6, 1)))
    >>> bags[::2] = [5 * bag for bag in bags[::2]]
    >>> classifier = mtt.sklearn.MeasureClassifier(steps=20, width=8, depth=1, folds=2)
    >>> classifier.fit(bags, ["wide", "narrow"] * 10).predict([[[-7.0], [0.0], [6.0]]]).tolist()
    ['wide']
    """

    def __init__(
        self,
        *,
        space: int | None = None,
        components: int | None = None,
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
        class_weight: Mapping[object, float] | Literal["balanced"] | None = None,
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
        """Learn from measures and their classes.

        Args:
            X: The measures.
            y: A class for each measure, or a list with an array of its atoms' classes for each.
            groups: A value for each measure, such as its donor. Measures that share one are only
                ever held out together.
            given: A condition for each measure: numbers or names of classes, as one column, a
                table, a frame or a dict of columns.
            sample_weight: How much each measure counts.
        """
        samples = samples_of(X)
        y = by_key(y, samples)
        has_rows = np.ndim(y if hasattr(y, "shape") else 0) == 2 and np.shape(y)[1] > 1
        per_atom = has_rows or is_per_atom(y, samples)
        flat = column_or_1d(
            np.concatenate(targets_of_atoms(y, samples)) if per_atom else y, warn=True
        )
        check_classification_targets(flat)
        classes, codes = np.unique(flat, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold two classes or more, got {classes.tolist()}.")
        codes = codes.astype(np.int32)

        weights = weights_of(sample_weight, samples)
        class_weight = self.get_params()["class_weight"]
        if per_atom and class_weight is not None:
            raise ValueError("class_weight is for one class for each group. Leave it out.")
        if per_atom:
            codes = np.split(codes, samples.sizes.cumsum()[:-1])
        else:
            check_length(codes, len(samples), "y")
            weights = weights * compute_class_weight(class_weight, classes=classes, y=flat)[codes]
        schema = Schema("rows" if per_atom else "label", ("y",), tuple(map(str, classes)))
        self._fit(schema, samples, codes, groups, given, weights)
        self.classes_ = classes
        return self

    def predict(self, X: Measures, given: Conditions = None, method: str | None = None) -> PerGroup:
        """Return the likeliest class of each group, or a list with those of each group's atoms.

        Args:
            X: The measures.
            given: Their conditions, if `fit` had any. A single value stands for all the groups.
            method: A name in `comparison_.figures`, to use that method alone and not the blend.
        """
        logits, samples = self._rows(X, given, method)
        return self._by_group(self.classes_[logits.argmax(1)], samples)

    def predict_proba(
        self, X: Measures, given: Conditions = None, method: str | None = None
    ) -> PerGroup:
        """Return the calibrated probabilities of `classes_`. The arguments are `predict`'s."""
        logits, samples = self._rows(X, given, method)
        return self._by_group(softmax(logits, axis=1), samples)

    def decision_function(
        self, X: Measures, given: Conditions = None, method: str | None = None
    ) -> PerGroup:
        """Return the log-odds of the second of two classes. For more, return centred logits."""
        logits, samples = self._rows(X, given, method)
        return self._by_group(decision(logits), samples)

    def score(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        X: Measures,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        given: Conditions = None,
    ) -> float:
        """Return the accuracy. Within a group, each atom counts by its weight."""
        logits, samples = self._rows(X, given, None)
        true, weights = self._flat(y, samples, sample_weight)
        return float(accuracy_score(true, self.classes_[logits.argmax(1)], sample_weight=weights))

    def influence(
        self, X: Measures, given: Conditions = None
    ) -> list[Float[np.ndarray, "atoms *classes"]]:
        """Return how fast `decision_function` changes as a group's mass moves to each atom.

        A random forest has no slope. If it predicts alone, the slopes are the pooling network's.
        """
        return list(map(decision, self._influences(X, given)))

    def _as_json(self) -> Json:
        values = self.classes_.astype(str) if self.classes_.dtype.kind == "M" else self.classes_
        classes = {"values": values.tolist(), "dtype": self.classes_.dtype.str}
        return super()._as_json() | {"classes": classes}

    def _restore(self, saved: Json) -> None:
        self.classes_ = np.array(saved["classes"]["values"], saved["classes"]["dtype"])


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
        space: int | None = None,
        components: int | None = None,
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
        """Return how fast `predict` changes as a group's mass moves to each atom.

        A random forest has no slope. If it predicts alone, the slopes are the pooling network's.
        """
        return [each.reshape(-1, *self._shape) for each in self._influences(X, given)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _as_json(self) -> Json:
        return super()._as_json() | {"shape": list(self._shape)}

    def _restore(self, saved: Json) -> None:
        self._shape = tuple(saved["shape"])
