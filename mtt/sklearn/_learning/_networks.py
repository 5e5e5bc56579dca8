"""The transformers for rows and for measures, and the data sets that they train on."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt.maps import Chain, Flow, InContextMap, Model, Pointwise, Reweighting
from mtt.measure import Indices, Ragged
from mtt.models import GeometricTransformer, Pushforward, Transformer
from mtt.sklearn._data._samples import Samples, in_float32
from mtt.sklearn._data._scale import Scale
from mtt.sklearn._learning._objective import NamedLoss
from mtt.sklearn._learning._plan import Plan
from mtt.sklearn._learning._problem import Problem
from mtt.sklearn._maps._blend import Blend, WithinRange
from mtt.tasks import Dataset

_LEARNING_RATE = 6e-3
_MOST_SPATIAL = 8  # columns in which a geometric head measures distance
# Of the midpoint rule. The paths are nearly straight, and the out-of-fold scores are those of these
# very steps.
_FLOW_STEPS = 4


Network = GeometricTransformer | Transformer


def transformer(plan: Plan, dim: int, out_dim: int, covariates: int, seed: int) -> Network:
    """Build an untrained transformer."""
    kind = Transformer
    if plan.model == "geometric":
        # Among many columns, all atoms are about equally far apart, and distances only cost time.
        space = plan.space or min(dim, _MOST_SPATIAL**2 // dim)
        moves = plan.space is None and out_dim == dim and 0 < space < dim  # they are no features
        kind = functools.partial(GeometricTransformer, space=space, move_features=moves)
    network = kind(
        dim,
        out_dim,
        width=plan.width,
        depth=plan.depth,
        heads=plan.heads,
        residual=plan.head == "pushforward",
        covariates=covariates,
        rngs=nnx.Rngs(seed),
    )
    network.units.freeze()  # the data are scaled already
    return network


class FoldLesson:
    """What the lessons share: the examples of one fold, and the options of `fit`."""

    def __init__(self, problem: Problem, train: Indices) -> None:
        self.problem, self.plan = problem, problem.plan
        self.examples = problem.examples.take(train)
        self.dim, self.covariates = self.examples.inputs.dim, self.examples.given.shape[1]
        self.max_atoms = self.plan.max_atoms
        self.options: dict[str, object] = {
            "objective": NamedLoss(
                self.plan.loss, self.examples.schema.kind == "label", self.plan.space
            ),
            "batch_size": self.plan.batch_size,
            "optimizer": "soap",
            "learning_rate": _LEARNING_RATE,
        }

    def dataset_of(self, inputs: Ragged, targets: Ragged | np.ndarray | list) -> Dataset:
        """Return the data set, with the weights, the conditions and the noise of the examples."""
        examples = self.examples
        extras = {"weight": examples.weights / examples.weights.mean()}
        if self.covariates:
            extras["covariates"] = examples.given
        if self.plan.noise:
            extras["noise"] = np.full(examples.count, self.plan.noise)
        return Dataset(in_float32(inputs), targets, extras, self.max_atoms, holdout=0)

    def warped(self, samples: Samples) -> Ragged:
        """Return the measures with their points warped."""
        measures = samples.ragged()
        return replace(measures, points=self.problem.warp(measures.points))

    def after_warp(self, gamma: InContextMap) -> InContextMap:
        """Turn a map of warped points into one of scaled points."""
        return Chain(Pointwise(self.problem.warp), gamma)

    @functools.cached_property
    def target_scale(self) -> Scale | None:
        """The fold's own, so that its network knows nothing of the targets that it holds out."""
        if self.examples.schema.classes is not None:
            return None
        return Scale.of(self.examples.flat_y[self.examples.row_shares > 0])

    def scaled(self, y: np.ndarray) -> np.ndarray:
        """Return targets as the network learns them."""
        return y if self.target_scale is None else self.target_scale(y)

    def unscaled(self, gamma: InContextMap) -> InContextMap:
        """Undo that scale on the outputs of a map."""
        if self.target_scale is None:
            return gamma
        centre, spread = map(np.array, self.target_scale)
        return Blend.of([gamma], spread[None], centre)


class ForRows(FoldLesson):
    """The transformer that predicts a target for each atom."""

    def untrained(self, seed: int) -> Model:
        """Build the network."""
        return transformer(self.plan, self.dim, self.problem.out_dim, self.covariates, seed)

    def dataset(self, model: Model) -> Dataset:
        """Return the examples."""
        targets = [self.scaled(y).reshape(len(y), -1) for y in self.examples.y]
        return self.dataset_of(self.warped(self.examples.inputs), targets)

    def as_map(self, model: Model) -> InContextMap:
        """Return the map of scaled points."""
        assert isinstance(model, InContextMap)
        return self.unscaled(self.after_warp(model))


class ForReweighting(FoldLesson):
    """The transformer that changes the weights of a measure's atoms."""

    def untrained(self, seed: int) -> Model:
        """Build the network."""
        return Reweighting(transformer(self.plan, self.dim, 1, self.covariates, seed))

    def dataset(self, model: Model) -> Dataset:
        """Return the examples."""
        return self.dataset_of(self.examples.inputs.ragged(), in_float32(self.examples.y.ragged()))

    def as_map(self, model: Model) -> InContextMap:
        """Return the map of scaled points."""
        assert isinstance(model, Reweighting)
        return model.body


class ForTransport(FoldLesson):
    """The transformer that moves the atoms on from where a simple method has put them.

    Args:
        problem: The problem.
        train: The examples of the fold.
        start: The simple method, fitted to all of them.
        started: Where it puts the atoms of each, when it is fitted to other groups.
    """

    def __init__(
        self, problem: Problem, train: Indices, start: InContextMap, started: Ragged
    ) -> None:
        super().__init__(problem, train)
        self.start, self.started, self.ranges = start, started, problem.ranges(train)
        self.scale = Scale.of(self.examples.y.some_rows(4096, np.random.default_rng(0)))

    def untrained(self, seed: int) -> Model:
        """Build the network."""
        if self.plan.head == "pushforward":
            return Pushforward(transformer(self.plan, self.dim, self.dim, self.covariates, seed))
        field = transformer(self.plan, self.dim, self.dim, self.covariates + 1, seed)  # the time
        field.output.kernel[...] = jnp.zeros_like(field.output.kernel[...])  # so it starts at rest
        flow = Flow(
            field, steps=_FLOW_STEPS, method="midpoint", space=self.plan.space, time_dependent=True
        )
        return Pushforward(flow)

    def dataset(self, model: Model) -> Dataset:
        """Return the examples, in the scale of the fold's targets."""
        sides = self.started, self.examples.y.ragged()
        inputs, targets = (replace(side, points=self.scale(side.points)) for side in sides)
        return self.dataset_of(inputs, in_float32(targets))

    def as_map(self, model: Model) -> InContextMap:
        """Return the map of scaled points."""
        assert isinstance(model, Pushforward)
        into, back = (Pointwise(self.scale.layer(undo)) for undo in (False, True))
        return WithinRange(
            [self.start, Chain(into, model.body, back)], self.ranges, self.plan.space
        )
