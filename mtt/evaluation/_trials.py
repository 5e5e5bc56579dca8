"""Tries a model on examples, on the devices, and gathers the outcomes on the host."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._util import processes
from mtt.distributed import Layout
from mtt.evaluation._faults import FAULTS, Code, array_fault, measure_fault, refusal, target_fault
from mtt.evaluation._metrics import Outcomes, unstacked
from mtt.evaluation._outcome import (
    Guesses,
    Measures,
    Predictor,
    Rows,
    answers_queries,
    for_example,
    run,
)
from mtt.maps import as_pytree
from mtt.measure import Indices, Measure
from mtt.saving import digest
from mtt.tasks import (
    Example,
    Moving,
    Task,
    asks_at_atoms,
    by_atoms,
    corners,
    label,
    with_harmless_padding,
)
from mtt.transport import Unconverged, report, watched

R = TypeVar("R", Rows, Guesses)
Draw = Callable[[PyTree], tuple[Example, PRNGKeyArray]]  # an example, and a key for the domain

_DOMAIN_QUERIES = 256


class Trial(NamedTuple):
    """All that is learnt from one example, or from each of a batch."""

    rows: Rows | Guesses | None
    measures: Measures | None
    on_domain: Rows | None
    fault: Code
    weights: Float[Array, " n"]  # of the context
    mark: Float[Array, ""]  # a sum of its points, which tells one context from another


Each = Callable[[PyTree, PyTree], tuple[Trial, Unconverged]]  # takes the model and the inputs


class Trials:
    """Whatever cannot be computed is `None` in a trial, and its reason goes into `omitted`."""

    def __init__(
        self, model: Predictor, task: Task | None, layout: Layout, omitted: dict[str, str]
    ) -> None:
        self._model = model
        self._task = task
        self._layout = layout
        self._omitted = omitted
        self._on_examples = self._compile(_stored)

    def on_draws(self, keys: PRNGKeyArray, n: int | None) -> Trial:
        """On a fresh example of n atoms for each pair of keys."""
        task = self._task
        assert task is not None

        def draw(pair: PRNGKeyArray) -> tuple[Example, PRNGKeyArray]:
            return task._draw(pair[0], n), pair[1]

        return self._checked(self._compile(draw), draw, keys, np.arange(len(keys)))

    def on_examples(self, batch: Example, numbers: Indices, key: PRNGKeyArray) -> Trial:
        """On stored examples, which errors name by these numbers."""
        inputs = batch, jnp.broadcast_to(key, len(numbers))
        return self._checked(self._on_examples, _stored, inputs, numbers)

    def _compile(self, draw: Draw) -> Each:
        """Each device tries one example at a time, so that memory does not grow with them."""
        layout = self._layout

        @watched
        def one(model: Predictor, entry: PyTree) -> Trial:
            example, key = draw(entry)
            return self._try(model, by_atoms(example, layout.split), key)

        return layout.jit(lambda model, inputs: layout.map(one, model, inputs, in_turn=True))

    def _checked(self, each: Each, draw: Draw, inputs: PyTree, numbers: Indices) -> Trial:
        layout = self._layout
        model = as_pytree(layout.fitted(self._model))
        if layout.spans_hosts:
            processes.agree({"model": digest(model), "seed, count or data set": digest(inputs)})
        trials, unconverged = jax.tree.map(np.asarray, each(*layout.place((model, inputs))))
        report(unconverged)
        if trials.fault.any():
            row = np.flatnonzero(trials.fault)[0]
            raise ValueError(f"Example {numbers[row]} {FAULTS[trials.fault[row]]}.")
        for row in _rows_with_nan(trials)[:1]:
            entry = jax.tree.map(lambda x, row=row: jnp.asarray(x[row]), inputs)
            cause = refusal(self._model, lambda entry=entry: run(self._model, draw(entry)[0]))
            if cause:
                raise ValueError(f"The model refuses example {numbers[row]}. {cause}")
        return trials

    def _try(self, model: Predictor, example: Example, key: PRNGKeyArray) -> Trial:
        mu = example.mu
        outcome = run(model, example)
        faults = jnp.stack([measure_fault(example), array_fault(example), target_fault(outcome)])
        trial = Trial(None, None, None, faults.max(), mu.weights, mu.points.sum())
        if isinstance(outcome, Measures):
            self._omitted["mean_error"] = "the target is a measure, with no value at a point"
            return trial._replace(measures=outcome)
        if outcome.classes or not answers_queries(for_example(model, example)):
            self._omitted["wasserstein"] = "the target is a class or a number, with no pushforward"
            return trial._replace(rows=Guesses.of(outcome) if outcome.classes else outcome)
        return trial._replace(
            rows=outcome,
            measures=self._pushforwards(model, example, outcome),
            on_domain=self._on_domain(model, example, key),
        )

    def _pushforwards(self, model: Predictor, example: Example, rows: Rows) -> Measures | None:
        """Λ(μ, ·)♯μ and Λ*(μ, ·)♯μ."""
        if not asks_at_atoms(example):
            if self._task is None or self._task.target is None:
                source = "data set" if self._task is None else "task"
                self._omitted["wasserstein"] = f"the {source} has no targets at the atoms"
                return None
            rows = self._at(None, model, example)
        mu = example.mu
        return Measures(mu.with_points(rows.prediction), mu.with_points(rows.target))

    def _on_domain(self, model: Predictor, example: Example, key: PRNGKeyArray) -> Rows | None:
        """At uniform points of the domain, and uniform times if the context moves."""
        task, mu = self._task, example.mu
        if task is None or task.domain is None:
            self._omitted["domain_error"] = "the task has no domain"
            return None
        if task.target is None:
            self._omitted["domain_error"] = "the task has no target beyond its examples"
            return None
        is_moving = isinstance(task.sample, Moving)
        if example.queries.times is not None and not is_moving:
            self._omitted["domain_error"] = "the queries have times, and the domain has none"
            return None
        low, high = corners(task.domain, mu)
        x = jax.random.uniform(key, (_DOMAIN_QUERIES, mu.dim), minval=low, maxval=high)
        if is_moving:
            times = jax.random.uniform(jax.random.fold_in(key, 1), (_DOMAIN_QUERIES,))
            return self._at(Measure(x, times=times), model, example)
        return self._at(x, model, example)

    def _at(
        self, x: Float[Array, "m d"] | Measure | None, model: Predictor, example: Example
    ) -> Rows:
        """The model and the task's target at other queries."""
        assert self._task is not None
        assert self._task.target is not None
        rows = run(model, label(self._task.target, Example(example.mu, x, given=example.given)))
        assert isinstance(rows, Rows)
        return rows


def _stored(entry: tuple[Example, PRNGKeyArray]) -> tuple[Example, PRNGKeyArray]:
    example, key = entry
    return with_harmless_padding(example), key


def _rows_with_nan(trials: Trial) -> Indices:
    if isinstance(trials.rows, Guesses):
        values = trials.rows.cross_entropy
    elif trials.rows is not None:
        values = trials.rows.prediction
    else:
        assert trials.measures is not None
        values = trials.measures.prediction.points
    return np.flatnonzero(np.isnan(np.asarray(values)).reshape(len(trials.fault), -1).any(1))


def outcomes_of(batches: list[Trial]) -> Outcomes:
    """The trials of several batches, which may differ in size, without their padding."""
    atoms = np.concatenate([np.count_nonzero(trials.weights, axis=-1) for trials in batches])

    def live(rows: R) -> R:
        weights = np.asarray(rows.weights, float) / len(atoms)
        return jax.tree.map(lambda array: array[weights > 0], rows._replace(weights=weights))

    def joined(parts: list[PyTree]) -> PyTree:
        if parts[0] is None:
            return None
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *map(live, parts))

    pairs = [pair for trials in batches if trials.measures for pair in unstacked(trials.measures)]
    rows = joined([trials.rows for trials in batches])
    on_domain = joined([trials.on_domain for trials in batches])
    return Outcomes(rows, pairs, on_domain, atoms)
