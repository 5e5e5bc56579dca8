"""A class or some numbers for each measure, by the recipe of `mtt fit --label`."""

from typing import Self, final

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from mtt._util import next_power_of_two
from mtt.distributed import Layout
from mtt.maps import InContextMap
from mtt.measure import Measure
from mtt.runs import (
    Data,
    Question,
    Request,
    body_of,
    choose,
    in_users_units,
    outputs_at_atoms,
    scaled,
    train,
)
from mtt.sklearn._samples import Samples, groups_for, groups_of

_LEAST_PADDED = 32  # atoms


class _MeasureEstimator(BaseEstimator):
    def __init__(
        self,
        *,
        steps: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        heads: int = 4,
        members: int | None = None,
        noise: float | None = None,
        max_atoms: int | None = None,
        scale: str | None = None,
        model: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.steps = steps
        self.width = width
        self.depth = depth
        self.heads = heads
        self.members = members
        self.noise = noise
        self.max_atoms = max_atoms
        self.scale = scale
        self.model = model
        self.random_state = random_state

    def _train(self, samples: Samples, y: np.ndarray, classes: tuple[str, ...] | None) -> None:
        groups = groups_of(samples, padded=True)
        count = len(groups)
        if len(y) != count:
            raise ValueError(f"X has {count} groups, but y has {len(y)} labels.")
        targets = tuple(f"y{j}" for j in range(y[0].size))
        question = Question(groups.columns, "label", targets, classes)
        data = Data(question, groups, y, np.empty((count, 0)), np.arange(count))

        settings = {name: getattr(self, name) for name in _MeasureEstimator._get_param_names()}
        seed = check_random_state(settings.pop("random_state")).randint(2**31)
        request = Request(seed=seed, **settings).checked(question)
        plan = choose(data, request, [])
        self.model_ = in_users_units(question, plan, train(data, plan, seed).body)
        self.n_features_in_ = groups.dim
        self._plan = plan

    def _outputs(self, samples: Samples) -> Float[np.ndarray, "groups k"]:
        """F(μ), in the network's units."""
        groups = groups_for(self, samples)
        body, given = body_of(self.model_), np.empty((len(groups), 0))
        return groups.mean(outputs_at_atoms(body, self._plan, groups, given, Layout()))

    def _influences(self, samples: Samples) -> list[Float[np.ndarray, "n k"]]:
        """On those outputs."""
        groups = groups_for(self, samples)
        groups = scaled(groups, self._plan.inputs)
        body = body_of(self.model_)

        def one(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
            count = len(weights)
            missing = max(next_power_of_two(count), _LEAST_PADDED) - count
            points = np.pad(points, [(0, missing), (0, 0)], "edge")
            return np.asarray(_influence(body, points, np.pad(weights, (0, missing))), float)[
                :count
            ]

        return list(map(one, groups.split(groups.points), groups.split(groups.shares)))


@jax.jit
def _influence(
    body: InContextMap, points: Float[Array, "n d"], weights: Float[Array, " n"]
) -> Float[Array, "n k"]:
    """d/dε F((1 − ε)μ + εδₓ) at ε = 0, for each atom x. A measure normalises its weights."""
    return jax.jacrev(lambda weights: body.push(Measure(points, weights)).mean())(weights).T


@final
class MeasureClassifier(ClassifierMixin, _MeasureEstimator):
    """Predicts a class for each measure, such as a bag of instances or a sample of cells.

    X is a list with an array (atoms, features), or a `Measure`, for each group. The estimator
    scales the features itself. A setting that is `None` is chosen from the data, as `mtt fit` does.

    Args:
        steps: The number of updates of each network.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The heads in each block.
        members: How many networks to train and average.
        noise: The strength s of dropout on the features, which keeps each with chance 1 / (1 + s²).
        max_atoms: The most atoms of a group in one step.
        scale: "column" gives each feature its own scale, and "common" keeps distances.
        model: "geometric", or the paper's "plain" transformer.
        random_state: Decides the initial parameters and the batches.

    Attributes:
        classes_: The classes, in order.
        model_: The trained `Readout`, in the units of X. `mtt.save` can store it.

    >>> import numpy as np
    >>> import mtt
    >>> bags = [np.array([[0.0], [1.0]]), np.array([[0.0], [9.0]])]
    >>> classifier = mtt.sklearn.MeasureClassifier(steps=50, width=8, depth=1)
    >>> classifier.fit(bags, ["near", "far"]).predict([[[8.0], [0.0]]]).tolist()
    ['far']
    """

    def fit(self, X: Samples, y: ArrayLike) -> Self:
        """Train on groups and their classes."""
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold two classes or more, got {classes.tolist()}.")
        self._train(X, codes.astype(np.int32), tuple(map(str, classes)))
        self.classes_ = classes
        return self

    def predict(self, X: Samples) -> np.ndarray:
        """Each group's likeliest class."""
        logits = self._outputs(X)
        return self.classes_[logits.argmax(1)]

    def predict_proba(self, X: Samples) -> Float[np.ndarray, "groups classes"]:
        """The probabilities of `classes_`."""
        return softmax(self._outputs(X), axis=1)

    def decision_function(self, X: Samples) -> Float[np.ndarray, "groups *classes"]:
        """The log-odds of the second of two classes. For more, the logits less their mean."""
        return _decision(self._outputs(X))

    def influence(self, X: Samples) -> list[Float[np.ndarray, "atoms *classes"]]:
        """For each group, how fast `decision_function` changes as mass moves to each atom."""
        return list(map(_decision, self._influences(X)))


def _decision(logits: Float[np.ndarray, "n classes"]) -> Float[np.ndarray, "n *classes"]:
    if logits.shape[1] == 2:
        return logits[:, 1] - logits[:, 0]
    return logits - logits.mean(1, keepdims=True)


@final
class MeasureRegressor(RegressorMixin, _MeasureEstimator):
    """Predicts a number, or several, for each measure. Its settings are `MeasureClassifier`'s.

    Attributes:
        model_: The trained `Readout`, in the units of X and y.

    >>> import numpy as np
    >>> import mtt
    >>> bags = [np.array([[0.0], [2.0]]), np.array([[4.0], [6.0]])]
    >>> regressor = mtt.sklearn.MeasureRegressor(steps=200, width=8, depth=1)
    >>> regressor.fit(bags, [10, 50]).predict(bags).round().tolist()
    [10.0, 50.0]
    """

    def fit(self, X: Samples, y: ArrayLike) -> Self:
        """Train on groups and their numbers, of shape (groups,) or (groups, k)."""
        numbers = np.asarray(check_array(y, ensure_2d=False, input_name="y"), float)
        self._train(X, numbers.reshape(len(numbers), -1), None)
        self._shape = numbers.shape[1:]
        return self

    def predict(self, X: Samples) -> Float[np.ndarray, "groups *k"]:
        """Each group's numbers."""
        outputs = self._outputs(X)
        assert self._plan.y is not None
        return self._plan.y.undo(outputs).reshape(-1, *self._shape)

    def influence(self, X: Samples) -> list[Float[np.ndarray, "atoms *k"]]:
        """For each group, how fast `predict` changes as mass moves to each atom."""
        influences = self._influences(X)
        assert self._plan.y is not None
        spread = self._plan.y.spread
        return [(each * spread).reshape(-1, *self._shape) for each in influences]
