"""Measures a model's errors on a task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from mtt._util.checks import check_counts, describe
from mtt._util.warn import warn
from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout, without_set_mesh
from mtt.evaluation import _metrics
from mtt.evaluation._outcome import (
    FAULTS,
    Guesses,
    Measures,
    Rows,
    answers_queries,
    check_call,
    fault,
    refusal,
    run,
)
from mtt.evaluation._report import Report
from mtt.maps._base import as_pytree
from mtt.saving._arrays import digest
from mtt.tasks import Dataset, Task
from mtt.tasks._example import Example, label
from mtt.theory import worst_case
from mtt.transport._distances import check_order

_DOMAIN_QUERIES = 256
_UNUSED_STEP = 2**32 - 1  # fit never gets this far, so it never draws these examples


class _Trial(NamedTuple):
    """All that is learnt from one example."""

    rows: Rows | Guesses | None
    measures: Measures | None
    on_domain: Rows | None
    fault: Array
    weights: Array  # of the context
    mark: Array  # a sum of its points, which tells one context from another


@without_set_mesh
def evaluate(
    model: Any,
    task: Task | Dataset,
    *,
    count: int = 64,
    sizes: Sequence[int] | None = None,
    p: float = 2,
    seed: int | PRNGKeyArray = 0,
    search: bool = False,
    mesh: Mesh | None = None,
) -> Report:
    """Measure a model on fresh examples of a `Task`, or on all that a `Dataset` holds out.

    Args:
        model: An in-context map or a head, or a plain function of (mu, x) or of mu.
        task: The source of examples.
        count: How many measures to draw from a `Task`, at each size.
        sizes: Other numbers of atoms to try, if the sampler takes `n=`. The default is a quarter
            of the sampler's own size and four times it.
        p: The order of the Wasserstein distance.
        seed: An integer or a key. No seed gives examples that `fit` drew.
        search: Whether to look for the worst input in the task's domain too, with
            `mtt.theory.worst_case`.
        mesh: The devices, as for `fit`. Any number of examples can be split.

    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: x + 0.5)
    >>> report = mtt.evaluate(mtt.Pointwise(lambda x: x), task, count=4, sizes=[])
    >>> round(report["mean_error"], 4), round(report["wasserstein"], 4)
    (0.5, 0.5)
    """
    key = jax.random.fold_in(check_call(model, task, seed), _UNUSED_STEP)
    if sizes is not None and not np.iterable(sizes):
        raise ValueError(f"sizes must be a list of numbers of atoms, got {describe(sizes)}.")
    check_counts(
        count=count, **{f"sizes[{i}]": n for i, n in enumerate(() if sizes is None else sizes)}
    )
    check_order(p)
    layout = Layout.of(mesh, model)
    omitted: dict[str, str] = {}

    if isinstance(task, Dataset):
        if not len(task.test):
            raise ValueError(f"{task} has nothing to evaluate on. Make it with holdout > 0.")
        held_out = task._take(task.test)
        trials = _trials(model, held_out, lambda x: (x, key), None, layout, omitted)
        omitted["by_size"] = "a data set has only its own sizes"
        if search:
            omitted["searched_error"] = "a data set has no target beyond its examples"
        return _report(model, trials, {}, p, omitted)

    def at_size(n: int | None) -> _Trial:
        keys = jax.random.split(key, (count, 2))
        return _trials(model, keys, lambda x: (task._draw(x[0], n), x[1]), task, layout, omitted)

    trials = at_size(None)
    drawn = map(np.asarray, jax.tree.leaves(trials._replace(on_domain=None)))
    if count > 1 and all((array == array[0]).all() for array in drawn):
        warn(
            f"All {count} examples are the same, so these figures say nothing of other measures. "
            "Draw with the key that sample receives. For one fixed example, pass count=1."
        )
    if not task._resizable:
        omitted["by_size"] = "the task's sampler takes no size n="
        sizes = []
    elif sizes is None:
        own = trials.weights.shape[-1]
        sizes = [max(own // 4, 1), 4 * own]
    report = _report(model, trials, {int(n): at_size(int(n)) for n in sizes}, p, omitted)
    return _with_search(report, model, task, key) if search else report


def _with_search(report: Report, model: Any, task: Task, key: PRNGKeyArray) -> Report:
    """The search needs what the errors on the domain need."""
    if task.domain is None or "domain_error" not in report.metrics:
        cause = report.omitted.get("domain_error", "the target is not numbers at each query")
        return replace(report, omitted=report.omitted | {"searched_error": cause})
    dim = jax.eval_shape(task._draw, key).mu.dim
    low, high = (np.broadcast_to(corner, dim) for corner in task.domain)
    found = worst_case(model, task.target, low, high, seed=key)
    return replace(
        report, metrics=report.metrics | {"searched_error": found.error}, worst_case=found
    )


def _trials(
    model: Any,
    inputs: Any,
    draw: Callable[[Any], tuple[Example, PRNGKeyArray]],
    task: Task | None,
    layout: Layout,
    omitted: dict[str, str],
) -> _Trial:
    """Each device tries one example at a time, so that memory does not grow with their number."""

    def one(model: Any, x: Any) -> _Trial:
        example, key = draw(x)
        return _try(model, example.by_atoms(layout.split), task, key, omitted)

    held = as_pytree(layout.fitted(model))
    if layout.spans_hosts:
        processes.agree({"model": digest(held), "seed, count or data set": digest(inputs)})
    every = layout.jit(lambda model, xs: layout.map(one, model, xs, in_turn=True))
    trials = layout.local(every(*layout.place((held, inputs))))
    if (faults := np.asarray(trials.fault)).any():
        row = np.flatnonzero(faults)[0]
        raise ValueError(f"Example {row} {FAULTS[faults[row]]}.")
    outcome = trials.rows or trials.measures
    values = outcome.cross_entropy if isinstance(outcome, Guesses) else outcome.prediction
    predicted = np.asarray(jax.tree.leaves(values)[0])
    if (bad := np.isnan(predicted).reshape(len(predicted), -1).any(1)).any():
        row = int(bad.argmax())
        if cause := refusal(model, draw(jax.tree.map(lambda x: x[row], inputs))[0]):
            raise ValueError(f"The model refuses example {row}. {cause}")
    return trials


def _try(
    model: Any, example: Example, task: Task | None, key: PRNGKeyArray, omitted: dict[str, str]
) -> _Trial:
    """Whatever cannot be computed is `None`, with its reason added to `omitted`."""
    mu, outcome = example.mu, run(model, example)
    trial = _Trial(None, None, None, fault(example, outcome), mu.weights, mu.points.sum())
    if isinstance(outcome, Measures):
        omitted["mean_error"] = "the target is a measure, with no value at a point"
        return trial._replace(measures=outcome)
    trial = trial._replace(rows=Guesses.of(outcome) if outcome.classes else outcome)
    if not answers_queries(model) or outcome.classes:
        omitted["wasserstein"] = "the target is a class or a number, with no pushforward"
        return trial

    if example.on_atoms:
        at_atoms: Any = outcome
    elif task is not None:
        at_atoms = run(model, label(task.target, mu))
    else:
        at_atoms = None
        omitted["wasserstein"] = "the data set has no targets at the atoms"
    if at_atoms is not None:
        trial = trial._replace(measures=Measures(*map(mu.with_points, at_atoms[:2])))

    if task is None or task.domain is None:
        omitted["domain_error"] = "the task has no domain"
    elif example.queries is not None and example.queries.times is not None:
        omitted["domain_error"] = "the queries have times, and the domain has none"
    else:
        low, high = (jnp.asarray(corner, float) for corner in task.domain)
        if not {low.size, high.size} <= {1, mu.dim}:
            raise ValueError(f"The domain {task.domain} does not have the dimension of {mu}.")
        x = jax.random.uniform(key, (_DOMAIN_QUERIES, mu.dim), minval=low, maxval=high)
        trial = trial._replace(on_domain=run(model, label(task.target, mu, x)))
    return trial


def _report(
    model: Any, trials: _Trial, resized: dict[int, _Trial], p: float, omitted: dict[str, str]
) -> Report:
    def score(trials: _Trial, where: str = "") -> tuple[dict[str, float], np.ndarray]:
        figures, errors = {}, np.empty(0)
        if trials.measures is not None:
            figures, missing, distances = _metrics.transport_figures(trials.measures, p)
            omitted.update({name + where: reason for name, reason in missing.items()})
            errors = errors if distances is None else distances
        if trials.on_domain is not None:
            wide, _ = _metrics.row_figures(trials.on_domain)
            ends = {"domain_error": wide["mean_error"], "worst_domain_error": wide["worst_error"]}
            figures = ends | figures
        if trials.rows is not None:
            at_queries, errors = _metrics.row_figures(trials.rows)
            figures = at_queries | figures
        return {name: float(value) for name, value in figures.items()}, errors

    metrics, errors = score(trials)
    by_size = {n: score(trials, f" at n = {n}")[0] for n, trials in sorted(resized.items())}
    if "mean_error" in metrics and "relative_mse" not in metrics:
        omitted["relative_mse"] = "the targets do not vary"
    atoms = np.count_nonzero(trials.weights, axis=-1)
    span = str(atoms.min()) + (f" to {atoms.max()}" if np.ptp(atoms) else "")
    title = (
        f"{type(model).__name__} on {len(atoms)} measure{'s' * (len(atoms) > 1)} of {span} atoms"
    )
    outcomes: Any = trials.measures if trials.rows is None else trials.rows
    return Report(metrics, by_size, omitted, p, title, atoms.mean(), errors, outcomes)
