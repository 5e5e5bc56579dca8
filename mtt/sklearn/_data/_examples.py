"""Measures, with what is to be predicted of them."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mtt.measure import Indices
from mtt.sklearn._data._samples import Atoms, Samples

# A target for each atom, a label for each group, or a measure for each group.
Kind = Literal["rows", "label", "measure"]
Given = Float[np.ndarray, "groups covariates"]  # a number as it is, or a class as a one-hot vector
# For labels an array, for rows a list of arrays, and for measures `Samples`. Numbers have a last
# axis for their columns, and classes are integers.
Targets = Any


def one_hot(places: Int[np.ndarray, " n"], count: int) -> Float[np.ndarray, "n count"]:
    """Encode each of `count` classes as zeros and a one."""
    return (places[:, None] == np.arange(count)).astype(float)


def stratified(classes: Int[np.ndarray, " n"], most: int) -> tuple[Indices, np.ndarray]:
    """Choose about `most` entries, and all those of a rare class.

    Returns:
        Their indices, and how many entries each stands for.
    """
    counts = np.bincount(classes)
    kept = (
        counts if len(classes) <= most else np.minimum(counts, most // np.count_nonzero(counts) + 1)
    )
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    ranks = np.arange(len(classes)) - (counts.cumsum() - counts)[classes[order]]
    chosen = np.sort(order[ranks < kept[classes[order]]])
    return chosen, counts[classes[chosen]] / kept[classes[chosen]]


class Condition(NamedTuple):
    """A column that the methods are given beside the measure, such as a drug or its dose."""

    name: str
    classes: tuple[str, ...] | None = None  # or else it holds numbers

    @property
    def width(self) -> int:
        """How many covariates it takes up."""
        return len(self.classes or [None])


class Schema(NamedTuple):
    """What is to be predicted, and under which conditions."""

    kind: Kind
    targets: tuple[str, ...] = ()  # the names of their columns
    classes: tuple[str, ...] | None = None  # or else the targets are numbers or measures
    given: tuple[Condition, ...] = ()

    @property
    def number_columns(self) -> Bool[np.ndarray, " covariates"]:
        """Which covariates are numbers, and not part of a class."""
        return np.array([c.classes is None for c in self.given for _ in range(c.width)], bool)

    @property
    def spans(self) -> list[tuple[Condition, slice]]:
        """Each condition, with the covariates that it takes up."""
        ends = np.cumsum([c.width for c in self.given], dtype=int).tolist()
        return [(c, slice(end - c.width, end)) for c, end in zip(self.given, ends, strict=True)]


class Examples(NamedTuple):
    """Measures with their targets. An input recurs once for each of its target measures."""

    schema: Schema
    inputs: Samples
    y: Targets
    given: Given
    families: Int[np.ndarray, " examples"]  # equal for examples that must be held out together
    weights: Float[np.ndarray, " examples"]  # positive

    @property
    def count(self) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The number of examples."""
        return len(self.inputs)

    @property
    def family_count(self) -> int:
        """The number of independent pieces of evidence."""
        return len(np.unique(self.families))

    @property
    def flat_y(self) -> np.ndarray:
        """The labels, or else the targets of all atoms, one group after another."""
        return np.concatenate(self.y) if self.schema.kind == "rows" else self.y

    @property
    def owners(self) -> Indices:
        """The example that each row of predictions belongs to. A label is one row."""
        return np.repeat(
            np.arange(self.count), 1 if self.schema.kind == "label" else self.inputs.sizes
        )

    @property
    def row_shares(self) -> Float[np.ndarray, " rows"]:
        """The share that each row of predictions has in its example."""
        if self.schema.kind == "label":
            return np.ones(self.count)
        return np.concatenate([atoms.weights for atoms in self.inputs.groups])

    @property
    def row_weights(self) -> Float[np.ndarray, " rows"]:
        """What each row of predictions counts for among all examples."""
        return self.row_shares * self.weights[self.owners] / self.weights.sum()

    def by_example(self, values: Float[np.ndarray, "rows k"]) -> Float[np.ndarray, "examples k"]:
        """Average the values of each example's rows."""
        if self.schema.kind == "label":
            return values
        firsts = self.inputs.sizes.cumsum() - self.inputs.sizes
        return np.add.reduceat(self.row_shares[:, None] * values, firsts)

    def take(self, indices: Indices) -> "Examples":
        """Select examples."""
        if self.schema.kind == "rows":
            y = [self.y[i] for i in indices]
        else:
            y = self.y.take(indices) if self.schema.kind == "measure" else self.y[indices]
        given, families, weights = (
            self.given[indices],
            self.families[indices],
            self.weights[indices],
        )
        return Examples(self.schema, self.inputs.take(indices), y, given, families, weights)

    def dense(self) -> "Examples":
        """Return the same examples, with no sparse group among them."""
        y = self.y.dense() if self.schema.kind == "measure" else self.y
        return self._replace(inputs=self.inputs.dense(), y=y)

    def some_families(self, sizes: Int[np.ndarray, " examples"], budget: int) -> Indices:
        """Choose examples at random, a family at a time, until their sizes reach the budget."""
        if sizes.sum() <= budget:
            return np.arange(self.count)
        rng = np.random.default_rng(0)
        families = np.unique(self.families, return_inverse=True)[1]
        # A few huge families must not crowd out the rest, so they give only some of their examples.
        turns = rng.integers(np.ceil(np.bincount(families, sizes) * 10 / budget)[families])
        order = np.lexsort((rng.permutation(families.max() + 1)[families], turns))
        return np.sort(order[sizes[order].cumsum() <= budget])

    def thinned(self, atoms: int, kept: Indices | None = None) -> "Examples":
        """Subsample each group to at most so many atoms. A label needs its whole group.

        The result is that of `take(kept)` afterwards, but no other group is copied.
        """
        kept = np.arange(self.count) if kept is None else kept
        some = self.take(kept)
        if self.schema.kind == "label":
            return some
        inputs, rows = _thinned(self.inputs, atoms, kept, seed=0)
        if self.schema.kind == "rows":
            return some._replace(inputs=inputs, y=[y[r] for y, r in zip(some.y, rows, strict=True)])
        return some._replace(inputs=inputs, y=_thinned(self.y, atoms, kept, seed=1)[0])


def _thinned(
    samples: Samples, size: int, kept: Indices, seed: int
) -> tuple[Samples, list[Indices]]:
    """Return the subsamples of the kept groups, and their rows."""
    rng = np.random.default_rng(seed)
    draws = [atoms.some(size, rng) for atoms in samples.groups]

    def drawn(group: int) -> Atoms:
        atoms, (rows, weights) = samples.groups[group], draws[group]
        return atoms if len(atoms.weights) <= size else Atoms(atoms.points[rows], weights)

    return replace(samples.take(kept), groups=list(map(drawn, kept))), [draws[i][0] for i in kept]
