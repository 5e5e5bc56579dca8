"""The two networks that predict a label, and the subsamples that they train on."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import next_power_of_two
from mtt.maps import MLP, InContextMap, Model
from mtt.measure import Indices
from mtt.models import Readout
from mtt.sklearn._data._importance import by_rarity, reduced
from mtt.sklearn._data._samples import Atoms, concatenated
from mtt.sklearn._learning._networks import FoldLesson, transformer
from mtt.sklearn._learning._problem import Problem
from mtt.sklearn._maps._outputs import influences
from mtt.sklearn._maps._pooled import Pooled
from mtt.tasks import Dataset

_POOLING_LEARNING_RATE = 1e-2
_POOLED = 16  # the number of functions f in log ∫ exp(f) dμ
_POOLING_WIDTH = 32
_POOLING_ATOMS = 1024  # of a group, in one step of the pooling network
_POOLING_ENTRIES_PER_STEP = 2**18
_KEPT_ATOMS = 16_384  # of a group with a label, from which the steps draw


class Bags:
    """The warped atoms of all groups that the networks for labels draw from, and their rarity."""

    def __init__(self, problem: Problem) -> None:
        self._samples = reduced(problem.examples.inputs, max(_KEPT_ATOMS, problem.plan.max_atoms))
        self.groups = [Atoms(problem.warp(x).astype("f"), w) for x, w in self._samples]
        self.rarity = functools.cache(lambda group: by_rarity(self.groups[group]))


class ForLabels(FoldLesson):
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
        body = self.after_warp(pooled.body)
        return self.unscaled(Pooled(body, pooled.readout, pooled.sharpness, self.is_pointwise))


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
