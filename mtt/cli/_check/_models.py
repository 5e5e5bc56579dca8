"""Whole models: one beside NumPy, training beside its known errors, and a run that is saved."""

import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from mtt import tasks
from mtt.cli._check import _references as reference
from mtt.cli._check._references import Cloud, drawn, error
from mtt.cli._check._rows import FLOAT32, Check, Found
from mtt.cli._demo import digit_transport, trained_on_digits
from mtt.evaluation import evaluate
from mtt.measure import Measure
from mtt.models import GeometricTransformer
from mtt.saving import load, save
from mtt.training import fit

# The errors after so many steps on a CPU.
_DENSITY_ERRORS = {2000: 2.9e-4, 100: 1.6e-2}
_DEMO_ERRORS = {5000: 6.7e-3, 100: 4.7e-2}


def model_checks(tiny: bool) -> Iterator[Check]:
    """A training run fails if its error is twice that on a CPU."""
    steps = min(_DENSITY_ERRORS) if tiny else max(_DENSITY_ERRORS)
    limit = 2 * _DENSITY_ERRORS[steps]
    name = f"mean error on the density after {steps:,} steps"
    yield Check("geometric model", lambda: _geometric(40 if tiny else 600), FLOAT32)
    yield Check(f"{name}, in full precision", lambda: _density(steps, "highest"), limit)
    if jax.default_backend() != "cpu":
        yield Check(f"{name}, by default", lambda: _density(steps, None), limit, is_advisory=True)

    demo_steps = min(_DEMO_ERRORS) if tiny else max(_DEMO_ERRORS)
    name = f"the demo's mean W2 after {demo_steps:,} steps"
    yield Check(name, lambda: _demo(demo_steps), 2 * _DEMO_ERRORS[demo_steps])
    if importlib.util.find_spec("polars"):
        yield Check("a run's saved model", _saved_run, FLOAT32)


def _geometric(n: int) -> Found:
    """The images of the atoms, and a derivative in their points, in full precision."""
    model = GeometricTransformer(2, 2, depth=2, rngs=nnx.Rngs(0))
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    theta = {"/".join(map(str, path)): np.asarray(value[...], float) for path, value in flat}
    weights = np.exp(drawn(0, n))
    points, g = drawn(1, n, 2), drawn(2, n, 2)

    def push(points: Array) -> Array:
        return model.push(Measure(points, weights)).points

    @jax.jit
    def both_ways(points: Array) -> tuple[Array, Array]:
        out, pullback = jax.vjp(push, points)
        return out, *pullback(g.astype(out.dtype))

    def true(points: np.ndarray) -> np.ndarray:
        return reference.geometric_transformer(theta, Cloud(points, weights / weights.sum()))

    with jax.default_matmul_precision("highest"):
        out, gradient = map(np.asarray, both_ways(points.astype(np.float32)))
    direction, step = np.sign(gradient).astype(float), 1e-6  # so that no terms cancel
    slope = np.vdot(g, true(points + step * direction) - true(points - step * direction)) / (
        2 * step
    )
    errors = error(out, true(points)), error(np.vdot(gradient, direction), slope)
    return Found(np.max(errors), "values {:.1e}, gradients {:.1e}".format(*errors))


def _density(steps: int, precision: str | None) -> Found:
    task = tasks.Task(tasks.GaussianMixtures(dim=2), tasks.Density())
    model = GeometricTransformer(2, 1, width=32, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision(precision):
        model = fit(model, task, steps, progress=False).model
    report = evaluate(model, task, count=128, sizes=[])
    return Found(report["domain_error"], f"{_DENSITY_ERRORS[steps]:.2g} is known")


def _demo(steps: int) -> Found:
    """The error of the demo's model, after it has been saved and loaded."""
    digits = digit_transport()
    with tempfile.TemporaryDirectory() as folder:
        save(trained_on_digits(digits, steps, seed=0, progress=False).model, Path(folder, "model"))
        report = evaluate(load(Path(folder, "model")), digits.data)
    return Found(report["wasserstein_ott"], f"{_DEMO_ERRORS[steps]:.2g} is known")


def _saved_run() -> Found:
    """How far the model that `mtt.load` finds in a run is from what `mtt predict` writes."""
    import polars as pl

    from mtt.runs import fit_table, predict_table

    wells = 50 + 10 * drawn(0, 40, 8)
    table = pl.DataFrame({"well": np.arange(wells.size) // 8, "size": wells.ravel()})
    labelled = table.with_columns(largest=pl.col("size").max().over("well"))
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        fit_table(
            labelled,
            out=run,
            group="well",
            points="size",
            label="largest",
            steps=20,
            progress=False,
        )
        predicted, model = predict_table(run, table), load(run)
    with jax.default_matmul_precision("highest"):
        loaded = jax.vmap(model)(Measure(wells[..., None]))
    return Found(error(loaded[:, 0], predicted["largest"].to_numpy()))
