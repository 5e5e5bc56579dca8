"""Measures a model's errors on a task."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from mtt._jax import unrounded
from mtt._util import as_key, check_counts, describe, warn
from mtt.distributed import Layout, without_set_mesh
from mtt.evaluation._metrics import (
    Figures,
    Metrics,
    Outcomes,
    column_metrics,
    row_metrics,
    transport_metrics,
)
from mtt.evaluation._outcome import Predictor, Rows, check_model, check_task
from mtt.evaluation._predictions import are_predictions, outcomes_of_predictions
from mtt.evaluation._report import Report
from mtt.evaluation._trials import Trial, Trials, outcomes_of
from mtt.measure import Ragged
from mtt.tasks import Dataset, Moving, Task, generator_for
from mtt.theory import worst_case, worst_causal_case
from mtt.transport import check_order

_UNUSED_STEP = 2**32 - 1  # fit never gets this far, so it never draws these examples


@without_set_mesh
@unrounded
def evaluate(
    model: Predictor | Iterable[PyTree] | ArrayLike | Ragged,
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
        model: An in-context map or a head, or a plain function of (mu, x) or of mu. Or, to
            score another method alike, its prediction for each example that a `Dataset` holds
            out, in the form of the targets.
        task: The source of examples.
        count: How many measures to draw from a `Task`, at each size.
        sizes: Other numbers of atoms to try, if the sampler takes `n=`. The default is a quarter
            of the sampler's own size and four times it.
        p: The order of the Wasserstein distance.
        seed: An integer or a key. No seed gives examples that `fit` drew.
        search: Whether to look for the worst input in the task's domain too, with
            `mtt.theory.worst_case`, or `worst_causal_case` if the sampler is `Moving`.
        mesh: The devices, as for `fit`. Any number of examples can be split.

    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: x + 0.5)
    >>> report = mtt.evaluate(mtt.Pointwise(lambda x: x), task, count=4, sizes=[])
    >>> round(report["mean_error"], 4), round(report["wasserstein"], 4)
    (0.5, 0.5)
    """
    if not (isinstance(task, Dataset) and are_predictions(model)):
        check_model(model)
    check_task(task)
    key = evaluation_key(seed)
    check_counts(count=count)
    if sizes is not None:
        if not np.iterable(sizes):
            raise ValueError(f"sizes must be a list of numbers of atoms, got {describe(sizes)}.")
        check_counts(**{f"sizes[{i}]": n for i, n in enumerate(sizes)})
    check_order(p)
    layout = Layout.of(mesh, model)

    if isinstance(task, Dataset):
        return _on_held_out(model, task, p, key, search, layout)
    model = cast(Predictor, model)
    report = _on_fresh(model, task, count, sizes, p, key, layout)
    if search:
        return _with_search(report, model, task, key)
    return report


def evaluation_key(seed: int | PRNGKeyArray) -> PRNGKeyArray:
    """A key that no step of training has."""
    return jax.random.fold_in(as_key(seed), _UNUSED_STEP)


def _on_held_out(
    model: object, data: Dataset, p: float, key: PRNGKeyArray, search: bool, layout: Layout
) -> Report:
    if not len(data.test):
        raise ValueError(f"{data} has nothing to evaluate on. Make it with holdout > 0.")
    omitted: dict[str, str] = {}
    rng = generator_for(key)
    is_model = not are_predictions(model)
    if is_model:
        name = type(model).__name__
        trials = Trials(cast(Predictor, model), None, layout, omitted)
        chunks = data._examples.chunks(data.test, rng)
        outcomes = outcomes_of([trials.on_examples(batch, places, key) for places, batch in chunks])
    else:
        name = "Predictions"
        outcomes = outcomes_of_predictions(model, data, rng, omitted)
    subsampled = data._examples.subsampled(data.test)
    if subsampled and (is_model or outcomes.pairs):
        omitted["whole measures"] = f"max_atoms subsamples {subsampled} of the examples"
    omitted["by_size"] = "a data set has only its own sizes"
    if search:
        omitted["searched_error"] = "a data set has no target beyond its examples"
    return _report(name, outcomes, {}, p, omitted, with_ott=is_model)


def _on_fresh(
    model: Predictor,
    task: Task,
    count: int,
    sizes: Iterable[int] | None,
    p: float,
    key: PRNGKeyArray,
    layout: Layout,
) -> Report:
    omitted: dict[str, str] = {}
    trials = Trials(model, task, layout, omitted)
    keys = jax.random.split(key, (count, 2))
    own = trials.on_draws(keys, None)
    if count > 1 and _all_alike(own):
        warn(
            f"All {count} examples are the same, so these figures say nothing of other measures. "
            "Draw with the key that sample receives. For one fixed example, pass count=1."
        )
    if not task._resizable:
        omitted["by_size"] = "the task's sampler takes no size n="
        sizes = []
    elif sizes is None:
        size = own.weights.shape[-1]
        sizes = [max(size // 4, 1), 4 * size]
    resized = {int(n): outcomes_of([trials.on_draws(keys, int(n))]) for n in sizes}
    return _report(type(model).__name__, outcomes_of([own]), resized, p, omitted, with_ott=True)


def _all_alike(trials: Trial) -> bool:
    arrays = jax.tree.leaves(trials._replace(on_domain=None))
    return all((array == array[0]).all() for array in arrays)


def _with_search(report: Report, model: Predictor, task: Task, key: PRNGKeyArray) -> Report:
    """The search needs what the errors on the domain need, and no condition."""

    def without(cause: str) -> Report:
        return replace(report, omitted=report.omitted | {"searched_error": cause})

    if task.domain is None or task.target is None or "domain_error" not in report._own.ready:
        return without(
            report.omitted.get("domain_error", "the target is not numbers at each query")
        )
    example = jax.eval_shape(task._draw, key)
    if example.given is not None:
        return without("the search does not vary a condition")
    low, high = (np.broadcast_to(corner, example.mu.dim) for corner in task.domain)
    if isinstance(task.sample, Moving):
        speed, start_mass = task.sample.speed, task.sample.start_mass
        found = worst_causal_case(
            model, task.target, low, high, speed=speed, start_mass=start_mass, seed=key
        )
    else:
        found = worst_case(model, task.target, low, high, seed=key)
    ready = report._own.ready | {"searched_error": found.error}
    return replace(report, _own=report._own._replace(ready=ready), worst_case=found)


def _report(
    name: str,
    own: Outcomes,
    resized: dict[int, Outcomes],
    p: float,
    omitted: dict[str, str],
    with_ott: bool,
) -> Report:
    def score(outcomes: Outcomes, where: str = "") -> tuple[Figures, np.ndarray]:
        """The metrics, and the errors to draw."""
        metrics: Metrics = {}
        errors, for_ott = np.empty(0), ()
        if outcomes.pairs:
            metrics, missing, errors, for_ott = transport_metrics(outcomes.pairs, p, with_ott)
            omitted.update({name + where: reason for name, reason in missing.items()})
        if outcomes.on_domain is not None:
            wide, _ = row_metrics(outcomes.on_domain)
            ends = {"domain_error": wide["mean_error"], "worst_domain_error": wide["worst_error"]}
            metrics = ends | metrics
        if outcomes.rows is not None:
            at_queries, errors = row_metrics(outcomes.rows)
            metrics = at_queries | metrics
        return Figures({name: float(value) for name, value in metrics.items()}, for_ott), errors

    figures, errors = score(own)
    by_size = {n: score(resized[n], f" at n = {n}")[0] for n in sorted(resized)}
    if "mean_error" in figures.ready and "relative_mse" not in figures.ready:
        omitted["relative_mse"] = "the targets do not vary"
    by_column = column_metrics(own.rows) if isinstance(own.rows, Rows) else []
    drawn = own.pairs if own.rows is None else own.rows
    title = _title(name, own.atoms)
    atoms = float(own.atoms.mean())
    return Report(figures, by_size, omitted, p, title, atoms, errors, drawn, by_column=by_column)


def _title(name: str, atoms: np.ndarray) -> str:
    measures = "1 measure" if len(atoms) == 1 else f"{len(atoms)} measures"
    span = f"{atoms.min()} to {atoms.max()}" if np.ptp(atoms) else f"{atoms.min()}"
    return f"{name} on {measures} of {span} atoms"
