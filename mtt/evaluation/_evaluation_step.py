"""Runs a model on a batch of examples on the devices, and gathers the results on the host."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._util import processes
from mtt.distributed import Layout
from mtt.evaluation._faults import FAULTS, Code, array_fault, measure_fault, refusal, target_fault
from mtt.evaluation._metrics import Results, Scores
from mtt.evaluation._outcome import (
    MeasurePair,
    Predictor,
    Rows,
    answers_queries,
    for_example,
    predict,
)
from mtt.maps import as_pytree
from mtt.measure import Geometry, Indices, Measure
from mtt.saving import digest
from mtt.tasks import Example, Moving, Task, by_atoms, corners, label
from mtt.transport import report, watched

_DOMAIN_QUERIES = 256


class StepOutput(NamedTuple):
    """What is measured on one example, or on each of a batch. What does not apply is `None`."""

    scores: Scores | None
    pair: MeasurePair | None
    on_domain: Scores | None
    fault: Code
    weights: Float[Array, " n"]  # of the context
    checksum: Float[Array, ""]  # of the context's points, to tell whether the examples differ


class EvaluationStep:
    """Evaluates a model on batches. It notes in `omitted` what it cannot measure, and why.

    `example_of` makes an example from its source, which is a key for a task, and a stored example
    for a data set. Each device takes one example at a time, which bounds the memory.
    """

    def __init__(
        self,
        model: Predictor,
        example_of: Callable[[PyTree], Example],
        task: Task | None,
        layout: Layout,
        omitted: dict[str, str],
        geometry: Geometry,
    ) -> None:
        @watched
        def one(model: Predictor, entry: PyTree) -> StepOutput:
            source, key = entry
            return self._measure(model, by_atoms(example_of(source), layout.split), key)

        self._model = model
        self._example_of = example_of
        self._task = task
        self._layout = layout
        self._omitted = omitted
        self._geometry = geometry
        self._step = layout.jit(lambda model, inputs: layout.map(one, model, inputs, in_turn=True))

    def __call__(self, sources: PyTree, keys: PRNGKeyArray, numbers: Indices) -> StepOutput:
        """Evaluate a batch, with a key for each example's queries on the domain.

        A faulty example, or one that the model refuses, raises an error that gives its number.
        """
        inputs = sources, keys
        layout = self._layout
        model = as_pytree(layout.fitted(self._model))
        if layout.spans_hosts:
            processes.agree({"model": digest(model), "seed, count or data set": digest(inputs)})
        output, unconverged = jax.tree.map(np.asarray, self._step(*layout.place((model, inputs))))
        report(unconverged)
        if output.fault.any():
            row = np.flatnonzero(output.fault)[0]
            raise ValueError(f"Example {numbers[row]} {FAULTS[output.fault[row]]}.")

        row = _first_with_nan(output)
        if row is not None:
            source = jax.tree.map(lambda x: jnp.asarray(x[row]), sources)
            cause = refusal(lambda: _scored(predict(self._model, self._example_of(source))))
            if cause:
                raise ValueError(f"The model refuses example {numbers[row]}. {cause}")
        return output

    def _measure(self, model: Predictor, example: Example, key: PRNGKeyArray) -> StepOutput:
        """Measure all that applies on one example."""
        mu = example.mu
        outcome = predict(model, example, geometry=self._geometry)
        faults = jnp.stack([measure_fault(example), array_fault(example), target_fault(outcome)])
        output = StepOutput(None, None, None, faults.max(), mu.weights, mu.points.sum())
        scores = _scored(outcome)
        if isinstance(scores, MeasurePair):
            self._omitted["mean_error"] = "the target is a measure, with no value at a point"
            return output._replace(pair=scores)
        if scores.are_classes or not answers_queries(for_example(model, example)):
            self._omitted["wasserstein"] = "the target is a class or a number, with no pushforward"
            return output._replace(scores=scores)
        return output._replace(
            scores=scores,
            pair=self._pushforwards(model, example, scores),
            on_domain=self._on_domain(model, example, key),
        )

    def _pushforwards(
        self, model: Predictor, example: Example, scores: Scores
    ) -> MeasurePair | None:
        """Return Λ(μ, ·)♯μ and Λ*(μ, ·)♯μ, if the target is known at the atoms."""
        if not example.queries_are_atoms:
            if self._task is None or self._task.target is None:
                source = "data set" if self._task is None else "task"
                self._omitted["wasserstein"] = f"the {source} has no targets at the atoms"
                return None
            mu, width = example.mu, example.queries.dim
            places = mu.with_points(mu.points[:, :width]) if width < mu.dim else None
            scores = self._at(places, model, example)
        mu = example.mu
        estimate = mu.with_points(scores.estimate.reshape(mu.size, -1))
        return MeasurePair(estimate, mu.with_points(scores.target.reshape(mu.size, -1)))

    def _on_domain(self, model: Predictor, example: Example, key: PRNGKeyArray) -> Scores | None:
        """Score uniform points of the domain, at uniform times if the context moves."""
        task, mu = self._task, example.mu
        if task is None or task.domain is None:
            self._omitted["domain_error"] = "the task has no domain"
            return None
        if task.target is None:
            self._omitted["domain_error"] = "the task has no target beyond its examples"
            return None
        if example.queries.dim < mu.dim:
            self._omitted["domain_error"] = "the queries are places, and the domain has features"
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
    ) -> Scores:
        """Score the model against the task's target at other queries than the example's."""
        assert self._task is not None
        assert self._task.target is not None
        example = label(self._task.target, Example(example.mu, x, given=example.given))
        rows = predict(model, example, geometry=self._geometry)
        assert isinstance(rows, Rows)
        return Scores.of(rows)


def _scored(outcome: Rows | MeasurePair) -> Scores | MeasurePair:
    return Scores.of(outcome) if isinstance(outcome, Rows) else outcome


def _first_with_nan(output: StepOutput) -> int | None:
    """Find the first example of a batch whose prediction or scores hold NaN."""
    if output.scores is not None:
        arrays = [output.scores.estimate, *output.scores.metrics.values()]
    else:
        assert output.pair is not None
        is_live = output.pair.prediction.weights != 0
        arrays = [np.where(is_live[..., None], output.pair.prediction.points, 0)]
    has_nan = np.any([np.isnan(x).reshape(len(x), -1).any(1) for x in arrays], axis=0)
    return int(has_nan.argmax()) if has_nan.any() else None


def gathered(batches: list[StepOutput]) -> Results:
    """Join the outputs of several batches, which may differ in size, and drop their padding."""
    atoms = np.concatenate([np.count_nonzero(batch.weights, axis=-1) for batch in batches])

    def live(scores: Scores) -> Scores:
        weights = np.asarray(scores.weights, float) / len(atoms)
        return jax.tree.map(lambda array: array[weights > 0], scores._replace(weights=weights))

    def joined(parts: list[PyTree]) -> Scores | None:
        if parts[0] is None:
            return None
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *map(live, parts))

    pairs = [
        jax.tree.map(lambda array, row=row: array[row], batch.pair)
        for batch in batches
        if batch.pair is not None
        for row in range(len(batch.fault))
    ]
    scores = joined([batch.scores for batch in batches])
    on_domain = joined([batch.on_domain for batch in batches])
    if scores is None:
        return Results(None, pairs, on_domain, atoms)
    rows = [np.count_nonzero(batch.scores.weights, axis=-1) for batch in batches if batch.scores]
    return Results(scores, pairs, on_domain, atoms, np.concatenate(rows))
