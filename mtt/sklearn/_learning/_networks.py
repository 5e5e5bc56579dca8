"""The networks for each kind of target, and the data sets that they train on."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import next_power_of_two
from mtt.maps import MLP, Chain, Flow, InContextMap, Model, Pointwise
from mtt.measure import Indices, Ragged
from mtt.models import GeometricTransformer, Pushforward, Readout, Reweighting, Transformer
from mtt.sklearn._data._importance import by_rarity, reduced
from mtt.sklearn._data._samples import Atoms, Samples, concatenated, in_float32
from mtt.sklearn._data._scale import Scale
from mtt.sklearn._learning._objective import NamedLoss
from mtt.sklearn._learning._plan import Plan
from mtt.sklearn._learning._problem import Problem
from mtt.sklearn._maps._blend import Blend, WithinRange
from mtt.sklearn._maps._outputs import influences
from mtt.sklearn._maps._pooled import Pooled
from mtt.tasks import Dataset

_LEARNING_RATE = 6e-3
_POOLING_LEARNING_RATE = 1e-2
_MOST_SPATIAL = 8  # columns in which a geometric head measures distance
_POOLED = 16  # the number of functions f in log ∫ exp(f) dμ
_POOLING_WIDTH = 32
_POOLING_ATOMS = 1024  # of a group, in one step of the pooling network
_POOLING_ENTRIES_PER_STEP = 2**18
_KEPT_ATOMS = 16_384  # of a group with a label, from which the steps draw
# Of the midpoint rule. The paths are nearly straight, and the out-of-fold scores are those of these
# very steps.
_FLOW_STEPS = 4


Network = GeometricTransformer | Transformer


def transformer(plan: Plan, dim: int, out_dim: int, covariates: int, seed: int) -> Network:
    """Build an untrained transformer."""
    kind = Transformer
    if plan.model == "geometric":
        # Among many columns, all atoms are about equally far apart, and distances only cost time.
        space = min(dim, _MOST_SPATIAL**2 // dim)
        kind = functools.partial(GeometricTransformer, space=space)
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


class _Lesson:
    """What the lessons share: the examples of one fold, and the options of `fit`."""

    def __init__(self, problem: Problem, train: Indices) -> None:
        self.problem, self.plan = problem, problem.plan
        self.examples = problem.examples.take(train)
        self.dim, self.covariates = self.examples.inputs.dim, self.examples.given.shape[1]
        self.max_atoms = self.plan.max_atoms
        self.options: dict[str, object] = {
            "objective": NamedLoss(self.plan.loss, self.examples.schema.kind == "label"),
            "batch_size": self.plan.batch_size,
            "optimizer": "soap",
            "learning_rate": _LEARNING_RATE,
        }

    def dataset_of(self, inputs: Ragged, targets: Ragged | np.ndarray | list) -> Dataset:
        examples = self.examples
        extras = {"weight": examples.weights / examples.weights.mean()}
        if self.covariates:
            extras["covariates"] = examples.given
        if self.plan.noise:
            extras["noise"] = np.full(examples.count, self.plan.noise)
        return Dataset(in_float32(inputs), targets, extras, self.max_atoms, holdout=0)

    def warped(self, samples: Samples) -> Ragged:
        measures = samples.ragged()
        return replace(measures, points=self.problem.warp(measures.points))

    def after_warp(self, gamma: InContextMap) -> InContextMap:
        return Chain(Pointwise(self.problem.warp), gamma)

    @functools.cached_property
    def target_scale(self) -> Scale | None:
        """The fold's own, so that its network knows nothing of the targets that it holds out."""
        if self.examples.schema.classes is not None:
            return None
        return Scale.of(self.examples.flat_y[self.examples.row_shares > 0])

    def scaled(self, y: np.ndarray) -> np.ndarray:
        return y if self.target_scale is None else self.target_scale(y)

    def unscaled(self, gamma: InContextMap) -> InContextMap:
        if self.target_scale is None:
            return gamma
        centre, spread = map(np.array, self.target_scale)
        return Blend.of([gamma], spread[None], centre)


class ForRows(_Lesson):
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


class Bags:
    """The warped atoms of all groups that the networks for labels draw from, and their rarity."""

    def __init__(self, problem: Problem) -> None:
        self._samples = reduced(problem.examples.inputs, max(_KEPT_ATOMS, problem.plan.max_atoms))
        self.groups = [Atoms(problem.warp(x).astype("f"), w) for x, w in self._samples]
        self.rarity = functools.cache(lambda group: by_rarity(self.groups[group]))


class ForLabels(_Lesson):
    """The transformer that predicts a label. Its subsamples favour the atoms that stand out."""

    is_pointwise = False
    sharpest = 1.0  # a maximum over its few atoms would be unlike that over a whole group

    def __init__(self, problem: Problem, train: Indices, bags: Bags) -> None:
        super().__init__(problem, train)
        self.train, self.bags = train, bags
        self.pooled = max(_POOLED, problem.out_dim)
        # A size that is a power of two lets other folds, and other data, share the program.
        largest = max(len(atoms.weights) for atoms in bags.groups)
        self.whole_size = next_power_of_two(largest)

    def untrained(self, seed: int) -> Model:
        """Build the network, which at first predicts the same for every group."""
        sizes = self.pooled + self.covariates, self.problem.out_dim
        readout = nnx.Linear(*sizes, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(seed))
        sharpness = jnp.asarray(np.geomspace(1, self.sharpest, self.pooled), "f")
        return Readout(Pooled(self.body(seed), readout, sharpness, self.is_pointwise))

    def body(self, seed: int) -> InContextMap:
        """Build the map of the atoms."""
        return transformer(self.plan, self.dim, self.pooled, self.covariates, seed)

    def chances(self, model: Model, groups: Indices) -> Sequence[Sequence[np.ndarray]]:
        """Return, for each of these groups, the laws that its proposal mixes."""
        return [(self.bags.groups[i].weights, self.bags.rarity(i)) for i in groups]

    def dataset(self, model: Model) -> Dataset:
        """Weigh the atoms by the proposal, and add the column that corrects for that."""
        groups = {i: self.bags.groups[i] for i in self.train}
        large = np.array([i for i in groups if len(groups[i].weights) > self.max_atoms], int)
        proposals = dict(zip(large, self.chances(model, large), strict=True))
        drawn = []
        for i, (x, weights) in groups.items():
            proposal = np.mean(proposals.get(i, [weights]), axis=0)
            drawn.append(Atoms(np.c_[x, weights / proposal], proposal))
        x, weights = drawn[0]
        missing = max(min(self.whole_size, self.max_atoms) - len(weights), 0)
        drawn[0] = Atoms(np.pad(x, [(0, missing), (0, 0)], "edge"), np.pad(weights, (0, missing)))
        return self.dataset_of(concatenated(drawn), self.scaled(self.examples.y))

    def as_map(self, model: Model) -> InContextMap:
        """Return the map of scaled points."""
        pooled = _pooled_in(model)
        return self.unscaled(
            Pooled(
                self.after_warp(pooled.body), pooled.readout, pooled.sharpness, self.is_pointwise
            )
        )


class ForPooling(ForLabels):
    """The pooling network: a small perceptron of each atom, which reads whole groups.

    Its subsamples also favour the atoms that have the most influence on its own label.
    """

    is_pointwise = True

    def __init__(self, problem: Problem, train: Indices, bags: Bags) -> None:
        super().__init__(problem, train, bags)
        usual = next_power_of_two(math.ceil(np.quantile(problem.examples.inputs.sizes, 0.75)))
        self.max_atoms = min(usual, _POOLING_ATOMS)
        # So a single atom that stands out has a gradient from the first step, in any group.
        self.sharpest = 1 + 3 * math.log(usual)
        atoms_per_step = _POOLING_ENTRIES_PER_STEP // max(self.dim, _POOLING_WIDTH)
        batch_size = int(np.clip(atoms_per_step // self.max_atoms, 16, 64))
        self.options |= {
            "batch_size": batch_size,
            "optimizer": "adamw",
            "learning_rate": _POOLING_LEARNING_RATE,
        }

    def body(self, seed: int) -> InContextMap:
        """Build the perceptron."""
        rngs = nnx.Rngs(seed)
        return MLP(self.dim, self.pooled, _POOLING_WIDTH, activation=jax.nn.silu, rngs=rngs)

    def chances(self, model: Model, groups: Indices) -> Sequence[Sequence[np.ndarray]]:
        """Add each atom's influence to the laws of the proposal."""
        if not len(groups):
            return []
        measures = concatenated([self.bags.groups[i] for i in groups])
        found = measures.split(influences(_pooled_in(model), measures, self.problem.layout))
        pairs = zip(super().chances(model, groups), found, strict=True)
        return [(*others, influence) for others, influence in pairs]


def _pooled_in(model: Model) -> Pooled:
    assert isinstance(model, Readout)
    assert isinstance(model.body, Pooled)
    return model.body


class ForReweighting(_Lesson):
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


class ForTransport(_Lesson):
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
        return Pushforward(Flow(field, steps=_FLOW_STEPS, method="midpoint", time_dependent=True))

    def dataset(self, model: Model) -> Dataset:
        """Return the examples, in the scale of the fold's targets."""
        sides = self.started, self.examples.y.ragged()
        inputs, targets = (replace(side, points=self.scale(side.points)) for side in sides)
        return self.dataset_of(inputs, in_float32(targets))

    def as_map(self, model: Model) -> InContextMap:
        """Return the map of scaled points."""
        assert isinstance(model, Pushforward)
        into, back = (Pointwise(self.scale.layer(undo)) for undo in (False, True))
        return WithinRange([self.start, Chain(into, model.body, back)], self.ranges)
