"""`MeasureTransport`: the estimator whose targets are measures."""

from typing import Self, final

import numpy as np
from jaxtyping import ArrayLike

from mtt._util import stored_values
from mtt.measure import Measure, Ragged
from mtt.sklearn._base import MeasureEstimator, Seed, check_length, weights_of
from mtt.sklearn._data._arguments import Conditions, Measures, samples_of, with_columns
from mtt.sklearn._data._examples import Schema
from mtt.sklearn._data._samples import Atoms, Samples
from mtt.sklearn._scores._populations import as_scored, energy_distances


@final
class MeasureTransport(MeasureEstimator):
    """Predicts a measure from a measure, such as a population of cells after a treatment.

    The atoms of an input and of its target need not be paired, nor equally many. The estimator
    fits simple methods, such as shifts, and a transformer that goes on from the best of them. It
    blends them by their distances to the targets of groups that they did not see. No predicted atom
    leaves the range of the real ones, unless its input does.

    Args:
        space: How many leading columns are a place, which moves. The others are carried along, and
            the targets must have them too. The default is the `points` of a table that was read
            with `features`, and otherwise all columns.
        head: "flow" or "pushforward" move the atoms, and "reweighting" changes their weights. The
            default is "reweighting" if the targets lie on the atoms of their inputs, and otherwise
            "flow", or on a line "pushforward".
        loss: For a head that is no flow: "sinkhorn" or "energy", or on a line "w1" or "w2".
        components: How many principal components the methods work on. The default is 50 for 500
            columns or more, and otherwise 0, which means the columns themselves.
        steps: The number of updates of each network.
        width: The dimension of the transformer's tokens.
        depth: The number of its blocks.
        heads: The attention heads in each block.
        folds: The number of folds, by default 5.
        members: How many networks to train and average in each fold.
        noise: The deviation of a random shift, by which training moves an input with its target.
        max_atoms: The most atoms of a group in one step.
        scale: "column" gives each feature its own scale, and "common" keeps distances.
        model: "geometric", or the paper's "plain" transformer.
        random_state: Decides the folds, the initial parameters and the batches.

    Attributes:
        comparison_: The out-of-fold figures of each method and of the blend.
        model_: The blend as a model in JAX, in the units of X.

    >>> import numpy as np
    >>> import mtt
    >>> before = list(np.random.default_rng(0).normal(size=(6, 50, 1)))
    >>> transport = mtt.sklearn.MeasureTransport(steps=10, width=8, depth=1, folds=2)
    >>> (nu,) = transport.fit(before, [x + 3 for x in before]).predict([[[-1.0], [1.0]]])
    >>> round(nu.mean().item())
    3
    """

    def __init__(
        self,
        *,
        space: int | None = None,
        components: int | None = None,
        head: str | None = None,
        loss: str | None = None,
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
        targets: Measures,
        groups: ArrayLike | None = None,
        given: Conditions = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from pairs of measures. The other arguments are `MeasureClassifier.fit`'s.

        Repeat an input in X for each of its targets. Equal inputs are held out together.
        """
        samples = samples_of(X)
        if groups is None:
            groups = _equal_inputs(samples)
        weights = weights_of(sample_weight, samples)
        self._fit(Schema("measure"), samples, _targets(targets, samples), groups, given, weights)
        return self

    def predict(
        self, X: Measures, given: Conditions = None, method: str | None = None
    ) -> list[Measure]:
        """Return a measure for each group, with an atom for each atom of the input, in order.

        The arguments are those of `MeasureClassifier.predict`.
        """
        predicted, _ = self._predict(X, given, method)
        if isinstance(predicted, list):
            return [Measure(group.points(), group.atoms.weights) for group in predicted]
        assert isinstance(predicted, Ragged)
        return [Measure(*atoms) for atoms in Samples.of(predicted).groups]

    def score(
        self,
        X: Measures,
        targets: Measures,
        sample_weight: ArrayLike | None = None,
        given: Conditions = None,
    ) -> float:
        """Return minus the mean energy distance to the targets, so that more is better.

        If the methods work on components, the distance is measured in those.
        """
        predicted, samples = self._predict(X, given, None)
        true = self._predictor.reduced(_targets(targets, samples)).ragged()
        distances = energy_distances(as_scored(predicted, self._predictor.reduction), true)
        return -float(np.average(distances, weights=weights_of(sample_weight, samples)))


def _targets(targets: Measures, inputs: Samples) -> Samples:
    samples = samples_of(targets, "targets")
    check_length(samples, len(inputs), "targets")
    if set(samples.keys) == set(inputs.keys):  # two tables may list their groups in any order
        places = {key: place for place, key in enumerate(samples.keys)}
        samples = samples.take(np.array([places[key] for key in inputs.keys]))
    return with_columns(samples, inputs.dim, inputs.columns, "targets", "X has")


def _equal_inputs(samples: Samples) -> np.ndarray:
    """Number the inputs so that equal ones share a number."""

    def contents(atoms: Atoms) -> int:
        places = getattr(atoms.points, "indices", np.zeros(0))  # of a sparse matrix
        return hash(
            tuple(x.tobytes() for x in (stored_values(atoms.points), places, atoms.weights))
        )

    numbers: dict[int, int] = {}
    hashes = samples.of_each(contents)
    return np.array([numbers.setdefault(one, len(numbers)) for one in hashes])
