"""`evaluate`: measures a model's errors on a task or a data set."""

import functools
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from mtt._jax import highest_precision
from mtt._util import as_key, check_counts, describe, warn
from mtt.distributed import Layout, without_set_mesh
from mtt.evaluation._evaluation_step import EvaluationStep, StepOutput, gathered
from mtt.evaluation._metrics import (
    LazyMetrics,
    Metrics,
    Results,
    column_metrics,
    mean_relative_l2,
    row_metrics,
    transport_metrics,
)
from mtt.evaluation._other_methods import are_predictions, results_of_predictions
from mtt.evaluation._outcome import Predictor, check_model, check_task
from mtt.evaluation._places import geometry_of
from mtt.evaluation._report import Report
from mtt.measure import Geometry, Ragged
from mtt.search import WorstCase, WorstCausalCase, worst_case, worst_causal_case
from mtt.tasks import Dataset, Moving, Task, generator_for, with_harmless_padding
from mtt.transport import check_order

_UNUSED_STEP = 2**32 - 1  # fit never gets this far, so it never draws these examples


@without_set_mesh
@highest_precision
def evaluate(
    model: Predictor | Iterable[PyTree] | ArrayLike | Ragged,
    task: Task | Dataset,
    *,
    count: int = 64,
    sizes: Sequence[int] | None = None,
    p: float = 2,
    seed: int | PRNGKeyArray = 0,
    search: bool = False,
    geometry: Geometry | None = None,
    mesh: Mesh | None = None,
) -> Report:
    """Measure a model's errors on fresh examples of a `Task`, or on those a `Dataset` holds out.

    The metrics depend on the prediction: Euclidean errors for numbers, accuracy and cross-entropy
    for classes, Wasserstein distances for measures, and whatever an `mtt.Prediction` adds.

    Args:
        model: An in-context map, a head, or a plain function of (mu, x) or of mu. To score another
            method in the same way, pass its prediction for each example that a `Dataset` holds
            out, in the form of the targets.
        task: The source of examples.
        count: How many examples to draw from a `Task`, at each size.
        sizes: Other numbers of atoms to try, if the sampler takes `n=`. The default is a quarter
            of the sampler's own size and four times it.
        p: The order of the Wasserstein distance.
        seed: An integer or a key. Whatever the seed, the examples are not those that `fit` drew.
        search: Whether to search the task's domain for the worst input too, with
            `mtt.theory.worst_case`, or with `worst_causal_case` if the sampler is `Moving`.
        geometry: The space in which predicted places are compared with their targets. The default
            is `model.output_geometry()`. Pass that to score another method in the same way.
        mesh: The devices, as for `mtt.fit`. Any number of examples can be split between them.

    Returns:
        A `Report`, which prints as a table. It also says what could not be measured, and why.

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
    if not isinstance(geometry, Geometry | None):
        raise ValueError(f"geometry must be an mtt.Geometry, got {describe(geometry)}.")
    layout = Layout.of(mesh, model)

    if isinstance(task, Dataset):
        geometry = geometry_of(model, task.examples.mu.dim, geometry)
        return _on_held_out(model, task, p, key, search, layout, geometry)
    geometry = geometry_of(model, jax.eval_shape(task.draw, key).mu.dim, geometry)
    return _on_fresh(cast(Predictor, model), task, count, sizes, p, key, search, layout, geometry)


def evaluation_key(seed: int | PRNGKeyArray) -> PRNGKeyArray:
    """Derive a key from the seed that no step of training uses."""
    return jax.random.fold_in(as_key(seed), _UNUSED_STEP)


def _on_held_out(
    model: object,
    data: Dataset,
    p: float,
    key: PRNGKeyArray,
    search: bool,
    layout: Layout,
    geometry: Geometry,
) -> Report:
    """Evaluate a model, or another method's predictions, on a data set's held-out examples."""
    if not len(data.test):
        raise ValueError(f"{data} has nothing to evaluate on. Make it with holdout > 0.")
    omitted: dict[str, str] = {}
    rng = generator_for(key)
    is_model = not are_predictions(model)
    if is_model:
        name = type(model).__name__
        step = EvaluationStep(
            cast(Predictor, model), with_harmless_padding, None, layout, omitted, geometry
        )
        results = gathered(
            [
                step(batch, jnp.broadcast_to(key, len(places)), places)
                for places, batch in data.examples.chunks(data.test, rng)
            ]
        )
    else:
        name = "Predictions"
        results = results_of_predictions(model, data, rng, omitted, geometry)
    subsampled = data.examples.subsampled(data.test)
    if subsampled and (is_model or results.pairs):
        omitted["whole measures"] = f"max_atoms subsamples {subsampled} of the examples"
    omitted["by_size"] = "a data set has only its own sizes"
    if search:
        omitted["searched_error"] = "a data set has no target beyond its examples"
    return _report(name, results, {}, p, geometry, omitted, with_ott=is_model)


def _on_fresh(
    model: Predictor,
    task: Task,
    count: int,
    sizes: Iterable[int] | None,
    p: float,
    key: PRNGKeyArray,
    search: bool,
    layout: Layout,
    geometry: Geometry,
) -> Report:
    """Evaluate a model on fresh examples, at the sampler's own size and at others."""
    omitted: dict[str, str] = {}
    draw_keys, domain_keys = jax.random.split(key, (count, 2)).T

    def at_size(n: int | None) -> StepOutput:
        step = EvaluationStep(
            model, functools.partial(task.draw, n=n), task, layout, omitted, geometry
        )
        return step(draw_keys, domain_keys, np.arange(count))

    own = at_size(None)
    if count > 1 and _all_alike(own):
        warn(
            f"All {count} examples are the same, so these metrics say nothing of other measures. "
            "Draw with the key that sample receives. For one fixed example, pass count=1."
        )
    if not task.is_resizable:
        omitted["by_size"] = "the task's sampler takes no size n="
        sizes = []
    elif sizes is None:
        size = own.weights.shape[-1]
        sizes = [max(size // 4, 1), 4 * size]
    resized = {int(n): gathered([at_size(int(n))]) for n in sizes}
    found = _search(model, task, key, own, omitted) if search else None
    name = type(model).__name__
    return _report(name, gathered([own]), resized, p, geometry, omitted, with_ott=True, found=found)


def _all_alike(output: StepOutput) -> bool:
    """Tell whether all examples of a batch are the same, as when a sampler ignores its key."""
    arrays = jax.tree.leaves(output._replace(on_domain=None))
    return all((array == array[0]).all() for array in arrays)


def _search(
    model: Predictor, task: Task, key: PRNGKeyArray, own: StepOutput, omitted: dict[str, str]
) -> WorstCase | WorstCausalCase | None:
    """Find the worst input by gradient ascent, or else note in `omitted` why there is none."""
    if task.domain is None or task.target is None or own.on_domain is None:
        cause = omitted.get("domain_error", "the target is not numbers at each query")
        omitted["searched_error"] = cause
        return None
    example = jax.eval_shape(task.draw, key)
    if example.given is not None:
        omitted["searched_error"] = "the search does not vary a condition"
        return None
    low, high = (np.broadcast_to(corner, example.mu.dim) for corner in task.domain)
    if not isinstance(task.sample, Moving):
        return worst_case(model, task.target, low, high, seed=key)
    speed, start_mass = task.sample.speed, task.sample.start_mass
    return worst_causal_case(
        model, task.target, low, high, speed=speed, start_mass=start_mass, seed=key
    )


def _report(
    name: str,
    own: Results,
    resized: dict[int, Results],
    p: float,
    geometry: Geometry,
    omitted: dict[str, str],
    with_ott: bool,
    found: WorstCase | WorstCausalCase | None = None,
) -> Report:
    """Compute the metrics at the task's own sizes and at each other one."""

    def relative_error(results: Results) -> Metrics:
        """Return the relative L² error, if the targets are functions, with values at queries."""
        scores, rows = results.scores, results.rows
        if scores is None or scores.are_classes or rows is None or rows.max() == 1:
            return {}
        if geometry.period is not None:  # a place on a torus has no size
            return {}
        value = mean_relative_l2(scores, rows)
        if value is None:
            omitted["relative_l2"] = "some example's targets are all zero"
        return {} if value is None else {"relative_l2": value}

    def score(results: Results, where: str = "") -> tuple[LazyMetrics, np.ndarray]:
        """Return the metrics, and the errors to draw."""
        metrics: Metrics = {}
        errors, for_ott = np.empty(0), ()
        if results.pairs:
            metrics, missing, errors, for_ott = transport_metrics(
                results.pairs, p, with_ott, geometry
            )
            omitted.update({name + where: reason for name, reason in missing.items()})
        if results.on_domain is not None:
            wide, _ = row_metrics(results.on_domain)
            ends = {"domain_error": wide["mean_error"], "worst_domain_error": wide["worst_error"]}
            metrics = ends | metrics
        if results.scores is not None:
            at_queries, errors = row_metrics(results.scores)
            metrics = at_queries | relative_error(results) | metrics
        return LazyMetrics({name: float(value) for name, value in metrics.items()}, for_ott), errors

    metrics, errors = score(own)
    if found is not None:
        metrics.ready["searched_error"] = found.error
    by_size = {n: score(resized[n], f" at n = {n}")[0] for n in sorted(resized)}
    if "mean_error" in metrics.ready and "relative_mse" not in metrics.ready:
        omitted["relative_mse"] = "the targets do not vary"
    by_column = [] if own.scores is None or own.scores.are_classes else column_metrics(own.scores)
    drawn = own.pairs if own.scores is None else own.scores
    title = _title(name, own.atoms)
    atoms = float(own.atoms.mean())
    return Report(metrics, by_size, omitted, p, title, atoms, errors, drawn, found, by_column)


def _title(name: str, atoms: np.ndarray) -> str:
    measures = "1 measure" if len(atoms) == 1 else f"{len(atoms)} measures"
    span = f"{atoms.min()} to {atoms.max()}" if np.ptp(atoms) else f"{atoms.min()}"
    return f"{name} on {measures} of {span} atoms"
