"""`Dataset`: a finite set of examples."""

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from mtt._util import check_counts, describe, real_array
from mtt.measure import Indices, Measure, Ragged
from mtt.tasks._columns import (
    check_pairing,
    check_values,
    column_of,
    with_computed_targets,
    with_listed_targets,
    with_queries,
)
from mtt.tasks._storage import StoredExamples

PerMeasure = Iterable[PyTree] | ArrayLike
Holdout = float | Sequence[int] | ArrayLike | Literal["all"]


@final
class Dataset:
    """A finite set of examples, split into training examples and held-out ones.

    `mtt.fit` draws from the training examples, and `mtt.evaluate` scores the held-out ones. The
    measures stay on the host at their own sizes. Each batch pads them to one size with dead atoms,
    so that training compiles once.

    Args:
        measures: The inputs, of any sizes: a sequence, a batch, or what `mtt.read_table` returns.
        targets: A target for each measure: a number, a vector, a class as an integer, a `Measure`,
            or an array (m, d′) with a row for each query. Or a function, as for `mtt.Task`, which
            is applied to each whole measure. With an objective of your own, the targets may be
            dicts, or absent. Listed measures count as random samples if each has equal weights.
        given: A condition for each measure: a number, a vector, a `Measure` of any size, or a
            pytree of these. It may also be a dict of such sequences.
        max_atoms: The most atoms that a measure has in a batch. A larger one is subsampled by
            weight, afresh in each batch. This holds for queries, targets and conditions too.
        queries: The queries for each measure, as an array (m, d) or a `Measure`. The default is
            the measure's weighted atoms.
        holdout: The share of the examples to hold out at random, or their indices, or "all".
        seed: The seed of the random split.
        fingerprint: A text by which a checkpoint recognises this data set, in place of its bits.
            Give one if you compute the data again on each machine, as processors round differently,
            and change it whenever the data change.

    Attributes:
        train: The indices of the training examples.
        test: The indices of the held-out examples.
        examples: The stored examples. `examples.batch(indices, rng)` returns some of them as one
            padded `mtt.Example`, where the NumPy generator `rng` draws any subsamples.
        has_exact_targets: Whether a function computed the targets and no training example is
            subsampled, so that the targets hold no noise.

    >>> import numpy as np
    >>> import mtt
    >>> measures = [mtt.Measure(np.ones((n, 1))) for n in range(1, 11)]
    >>> mtt.Dataset(measures, targets=np.arange(10) % 2)
    Dataset(8 to train on, 2 held out, of up to 10 atoms in dimension 1)
    """

    def __init__(
        self,
        measures: Iterable[Measure] | Ragged,
        targets: PerMeasure | Callable[..., PyTree] | Ragged | None = None,
        given: PerMeasure | Ragged | None = None,
        max_atoms: int | None = None,
        *,
        queries: PerMeasure | None = None,
        holdout: Holdout = 0.2,
        seed: int = 0,
        fingerprint: str | None = None,
    ) -> None:
        if not isinstance(fingerprint, str | None):
            raise ValueError(f"fingerprint must be a text, got {describe(fingerprint)}.")
        self.fingerprint = fingerprint
        if max_atoms is not None:
            check_counts(max_atoms=max_atoms)
            max_atoms = int(max_atoms)
        mu = Ragged.of(measures)
        self.train, self.test = _split(len(mu), holdout, seed)

        examples = StoredExamples(mu, max_atoms=max_atoms)
        if queries is measures:
            examples = replace(examples, x_as="mu")
        elif queries is not None:
            examples = with_queries(examples, queries)
        if given is not None:
            examples = replace(examples, given=column_of(given, len(mu), "given"))
        if callable(targets):
            examples = with_computed_targets(examples, targets)
        elif targets is not None:
            examples = with_listed_targets(examples, targets)
        check_values(examples)
        check_pairing(examples)
        self.examples = replace(examples, exact=examples.has_exact_measures(callable(targets)))
        self.has_exact_targets = callable(targets) and not examples.subsampled(self.train)

    @functools.cached_property
    def measures(self) -> Measure:
        """All the inputs as one batch, padded to the largest. It is built when first read."""
        mu = self.examples.mu
        whole = mu.sample(np.arange(len(mu)), int(mu.sizes.max()), np.random.default_rng(0))
        return jax.tree.map(jnp.asarray, mu.batch(whole))

    def __repr__(self) -> str:
        mu = self.examples.mu
        return (
            f"Dataset({len(self.train)} to train on, {len(self.test)} held out, "
            f"of up to {mu.sizes.max()} atoms in dimension {mu.dim})"
        )


def _split(count: int, holdout: Holdout, seed: int) -> tuple[Indices, Indices]:
    """Return the indices of the training examples, and those of the held-out ones."""
    if isinstance(holdout, str) and holdout == "all":
        return np.arange(0), np.arange(count)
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
            f"least one of the {count} examples to train on. Got {describe(holdout)}. For a data "
            'set that is only to be scored, pass "all".'
        )
    return np.setdiff1d(np.arange(count), test), test.astype(int)
