"""A task with finitely many examples."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from mtt._util.checks import describe, first, real_array, written_in_jax
from mtt.measure import Measure, stack
from mtt.measure._batches import alike
from mtt.measure._measure import sanitised
from mtt.tasks._example import Example, as_queries, label


@final
class Dataset:
    """A finite task. `fit` sees the training examples, and `evaluate` the held-out ones.

    Args:
        measures: The inputs, of any sizes, as a sequence or a batch.
        targets: One for each measure: a number, a vector, a class as an integer, a `Measure`, or
            an array (m, d′) with a row for each query. Or a function, as for `mtt.Task`, which is
            then applied once to each measure, padded with dead atoms to the largest size.
        queries: For each measure, its queries, as an array (m, d) or a `Measure`. The default is
            the measure's weighted atoms.
        holdout: The share of the examples to hold out at random, or else their indices.
        seed: Chooses the random share.

    Attributes:
        measures: All the inputs, as a batch.
        train: The indices of the training examples.
        test: The indices of the held-out examples.

    >>> measures = [mtt.Measure(np.ones((n, 1))) for n in range(1, 11)]
    >>> mtt.Dataset(measures, targets=np.arange(10) % 2)
    Dataset(8 to train on, 2 held out, of up to 10 atoms in dimension 1)
    """

    def __init__(
        self,
        measures: Iterable[Measure],
        targets: Any,
        *,
        queries: Any = None,
        holdout: float | Sequence[int] | ArrayLike = 0.2,
        seed: int = 0,
    ) -> None:
        inputs = alike(measures)
        self.measures = stack(inputs)
        self.train, self.test = _split(len(inputs), holdout, seed)
        asked = None
        if queries is not None:
            pairs = zip(_one_each(queries, inputs, "queries"), inputs, strict=True)
            asked = [as_queries(x, mu) for x, mu in pairs]
        if callable(targets):
            examples = _apply(targets, self.measures, stack(asked) if asked else None)
        else:
            examples = _pair(_one_each(targets, inputs, "targets"), self.measures, inputs, asked)
        _check_examples(examples)
        self._examples = examples

    @classmethod
    def _of(cls, examples: Example, holdout: Any, seed: int) -> "Dataset":
        """From a batch of examples that are known to be valid."""
        dataset = object.__new__(cls)
        dataset.measures, dataset._examples = examples.mu, examples
        dataset.train, dataset.test = _split(examples.mu.batch_shape[0], holdout, seed)
        return dataset

    def _take(self, indices: Int[np.ndarray, " count"]) -> Example:
        return jax.tree.map(lambda array: array[indices], self._examples)

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self.train)} to train on, {len(self.test)} held out, "
            f"of up to {self.measures.size} atoms in dimension {self.measures.dim})"
        )


def _one_each(values: Any, inputs: list[Measure], name: str) -> list[Any]:
    if isinstance(values, Measure):
        values = alike(values)
    try:
        entries = list(np.asarray(values) if isinstance(values, jax.Array) else values)
    except TypeError:
        raise ValueError(
            f"{name} must have one entry for each measure, got {describe(values)}."
        ) from None
    if len(entries) != len(inputs):
        raise ValueError(f"{len(inputs)} measures need {len(inputs)} {name}, got {len(entries)}.")
    return entries


def _split(count: int, holdout: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(holdout, numbers.Real):
        share = float(holdout)
        valid = 0 <= share < 1
        size = max(round(share * count), share > 0) if valid else 0
        test = np.sort(np.random.default_rng(seed).permutation(count)[:size])
    else:
        test = np.unique(real_array(holdout, "holdout"))
        valid = not test.size or (test.dtype.kind in "iu" and test[0] >= 0 and test[-1] < count)
    if not valid or len(test) >= count:
        raise ValueError(
            f"holdout must be a share in [0, 1), or indices from 0 to {count - 1}, and leave at "
            f"least one of the {count} examples to train on. Got {describe(holdout)}."
        )
    return np.setdiff1d(np.arange(count), test), test.astype(int)


def _apply(target: Callable[..., Any], measures: Measure, queries: Measure | None) -> Example:
    with written_in_jax("A data set's target runs", "Or compute the targets, and pass a list."):
        return jax.lax.map(lambda pair: label(target, *pair), (measures, queries))


def _pair(
    targets: list[Any], batch: Measure, inputs: list[Measure], asked: list[Measure] | None
) -> Example:
    batch = sanitised(batch)
    if isinstance(targets[0], Measure):
        return Example(batch, None, stack(targets), on_atoms=False)
    values = [np.asarray(real_array(y, f"targets[{i}]")) for i, y in enumerate(targets)]
    if asked is None and values[0].ndim < 2:
        for i, y in enumerate(values):
            if y.shape != values[0].shape:
                raise ValueError(
                    f"targets[0] has shape {values[0].shape}, but targets[{i}] has {y.shape}. "
                    "For a value at each atom, pass columns, as in y[:, None]."
                )
        return Example(batch, None, _on_device(np.stack(values)), on_atoms=False)

    queries = batch if asked is None else sanitised(stack(asked))
    rows = np.zeros(
        (len(values), queries.size, *values[0].shape[1:]),
        np.result_type(*{y.dtype for y in values}),
    )
    for i, (y, x) in enumerate(zip(values, asked or inputs, strict=True)):
        if y.shape != (x.size, *rows.shape[2:]):
            raise ValueError(
                f"targets[{i}] needs a row for each of its {x.size} queries, so the shape "
                f"{(x.size, *rows.shape[2:])}, got {y.shape}."
            )
        rows[i, : x.size] = y
    return Example(batch, queries, _on_device(rows), on_atoms=asked is None)


def _on_device(targets: np.ndarray) -> Array:
    """The targets in JAX, which would wrap large integers in silence."""
    narrow = jax.dtypes.canonicalize_dtype(targets.dtype)
    if targets.dtype.kind in "iu" and (wrapped := targets.astype(narrow) != targets).any():
        raise ValueError(
            f"targets[{first(wrapped)[0]}] holds {targets[first(wrapped)]}, which does not fit "
            f"{narrow}. Number classes from 0, and pass other targets as floats."
        )
    return jnp.asarray(targets)


def _check_examples(examples: Example) -> None:
    y, owner = examples.y, examples.queries
    if isinstance(y, Measure):
        y, owner = y.points, y
    named: list[tuple[str, Array, Measure | None]] = [("target", y, owner)]
    if examples.queries is not None:
        named.insert(0, ("query", examples.queries.points, examples.queries))
    for name, array, owner in named:
        bad = ~np.isfinite(array)
        if owner is not None and bad.shape[:2] == owner.weights.shape:
            bad[np.asarray(owner.weights) == 0] = False
        if bad.any():
            raise ValueError(
                f"Example {first(bad)[0]} has the {name} {array[first(bad)]}. "
                "Make it finite, or leave that example out."
            )
