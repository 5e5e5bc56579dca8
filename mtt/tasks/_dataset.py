"""A task with finitely many examples."""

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
    labelled,
    queries_of,
    with_targets,
)
from mtt.tasks._example import Form
from mtt.tasks._storage import Examples

PerMeasure = Iterable[PyTree] | ArrayLike
Holdout = float | Sequence[int] | ArrayLike | Literal["all"]


@final
class Dataset:
    """A finite task. `fit` sees the training examples, and `evaluate` the held-out ones.

    The measures stay on the host at their own sizes. Each batch pads them to one size with dead
    atoms, so training compiles once.

    Args:
        measures: The inputs, of any sizes: a sequence, a batch, or what `read_table` returns.
        targets: One for each measure: a number, a vector, a class as an integer, a `Measure`, or
            an array (m, d′) with a row for each query. Or a function, as for `mtt.Task`, which is
            then applied to each whole measure. An objective of your own needs none, or may have
            dicts. Listed measures count as random samples if each has equal weights.
        given: For each measure its condition: a number, a vector, a `Measure` of any size, or a
            pytree of these. Or a dict of such sequences.
        max_atoms: The most atoms that a measure has in a batch. A larger one is subsampled by
            weight, afresh each time. This holds for queries, targets and conditions too.
        queries: For each measure, its queries, as an array (m, d) or a `Measure`. The default is
            the measure's weighted atoms.
        holdout: The share of the examples to hold out at random, or their indices, or "all".
        seed: Chooses the random share.

    Attributes:
        train: The indices of the training examples.
        test: The indices of the held-out examples.

    >>> import numpy as np
    >>> import mtt
    >>> measures = [mtt.Measure(np.ones((n, 1))) for n in range(1, 11)]
    >>> mtt.Dataset(measures, targets=np.arange(10) % 2)
    Dataset(8 to train on, 2 held out, of up to 10 atoms in dimension 1)
    """

    _is_exact = False  # for one that was pickled without it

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
    ) -> None:
        if max_atoms is not None:
            check_counts(max_atoms=max_atoms)
            max_atoms = int(max_atoms)
        mu = Ragged.of(measures)
        self.train, self.test = _split(len(mu), holdout, seed)

        form = Form(x_is_atoms=queries is measures, y_has_rows=False)
        examples = Examples(mu, None, None, None, form, False, max_atoms)
        if queries is not None and not form.x_is_atoms:
            x, x_is_array = queries_of(queries, mu)
            examples = replace(examples, x=x, x_is_array=x_is_array)
        if given is not None:
            examples = replace(examples, given=column_of(given, len(mu), "given"))
        if callable(targets):
            examples = labelled(examples, targets)
        elif targets is not None:
            examples = with_targets(examples, targets)
        check_values(examples)
        check_pairing(examples)
        form = examples.form._replace(y_is_exact=examples.has_exact_measures(callable(targets)))
        self._examples = replace(examples, form=form)
        self._target = targets if callable(targets) else None
        # A function's targets hold no noise, unless the model sees only a sample of its measure.
        self._is_exact = callable(targets) and not examples.subsampled(self.train)

    @functools.cached_property
    def measures(self) -> Measure:
        """All the inputs as one batch. It is padded to the largest, and so made on demand."""
        mu = self._examples.mu
        whole = mu.sample(np.arange(len(mu)), int(mu.sizes.max()), np.random.default_rng(0))
        return jax.tree.map(jnp.asarray, mu.batch(whole))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_target": None}  # it has been applied, and may not pickle

    def __repr__(self) -> str:
        mu = self._examples.mu
        return (
            f"Dataset({len(self.train)} to train on, {len(self.test)} held out, "
            f"of up to {mu.sizes.max()} atoms in dimension {mu.dim})"
        )


def _split(count: int, holdout: Holdout, seed: int) -> tuple[Indices, Indices]:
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
