"""Kernels, distances and targets beside NumPy, and a training run beside its known error."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from mtt import kernels, tasks, transport
from mtt.cli._check import _references as reference
from mtt.cli._check._references import Cloud
from mtt.cli._check._rows import Check, Found
from mtt.evaluation import evaluate
from mtt.kernels import library
from mtt.measure import Measure
from mtt.models import GeometricTransformer
from mtt.theory import compile_integral
from mtt.training import fit

# Errors are shares of the largest true value. A rounded product would give 5e-4 or more.
_FLOAT32, _BFLOAT16 = 5e-5, 2**-5
_KNOWN_ERRORS = {2000: 2.9e-4, 100: 1.6e-2}  # on the density, after so many steps on a CPU


def accuracy_checks(tiny: bool) -> Iterator[Check]:
    """All but the kernels and the training run at the precision that JAX is set to."""
    yield from _kernels(*((70, 90) if tiny else (1100, 4200)))  # more than an accelerator's tile
    yield from _distances(20 if tiny else 500)
    yield from _targets(20 if tiny else 500)
    yield Check("compiled theorem", _theorem, 1e-4)
    steps = min(_KNOWN_ERRORS) if tiny else max(_KNOWN_ERRORS)
    limit = 2 * _KNOWN_ERRORS[steps]
    name = f"mean error on the density after {steps:,} steps"
    yield Check(f"{name}, in full precision", lambda: _training(steps, "highest"), limit)
    if jax.default_backend() != "cpu":
        yield Check(f"{name}, by default", lambda: _training(steps, None), limit, is_advisory=True)


def _error(found: ArrayLike, true: ArrayLike) -> float:
    return float(np.abs(np.asarray(found, float) - true).max() / np.abs(true).max())


def _drawn(seed: int, *shape: int) -> np.ndarray:
    """Uniform in [−1, 1], and the same in float32 as in float64."""
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32).astype(float)


def _kernels(m: int, n: int) -> Iterator[Check]:
    chosen: dict[str, kernels.Kernel | None] = {
        "default": None,
        "dense": kernels.Dense(),
        "tiled": kernels.Tiled(),
        "ring": kernels.Ring(Mesh(np.array(jax.devices()), ("atoms",))),
        "flash": kernels.Flash(),
    }
    if jax.default_backend() == "cpu":
        chosen |= {f"fused, {name}": kernels.Fused(name) for name in library().instruction_sets}
    elif not kernels.cuda_problem():
        chosen["fused, CUDA"] = kernels.Fused()
    for name, kernel in chosen.items():
        limit = _BFLOAT16 if name == "flash" else _FLOAT32
        for causal in (False, True):
            measure = functools.partial(_attention, kernel, m, n, 16, causal)
            yield Check(f"attention, {name}{', causal' * causal}", measure, limit)
    scalar = functools.partial(_attention, kernels.Scalar(), m, n, 1, False)
    yield Check("attention, scalar", scalar, _FLOAT32)


def _attention(kernel: kernels.Kernel | None, m: int, n: int, size: int, causal: bool) -> Found:
    """On two heads, with a third of the keys dead."""
    q, g = 2 * _drawn(0, m, 2, size), _drawn(1, m, 2, 8)
    k, v = 2 * _drawn(2, n, 2, size), _drawn(3, n, 2, 8)
    w = np.exp(2 * _drawn(4, n)) * (np.arange(n) % 3 != 1)
    times = np.linspace(n // 4, n, m).astype(int), np.arange(n)
    visible = times[1] <= times[0][:, None] if causal else np.ones((m, n), bool)

    @jax.jit
    def run(g: Array, *qkvw: Array) -> list[Array]:
        def attend(q: Array, k: Array, v: Array, w: Array) -> tuple[Array, Array]:
            when = times if causal else (None, None)
            return kernels.attend(q, k, v, w, *when, kernel=kernel, return_log_mass=True)

        out, pullback, log_mass = jax.vjp(attend, *qkvw, has_aux=True)
        *dqkv, dw = pullback(g)
        return [out, log_mass, *dqkv, qkvw[-1] * dw]

    with jax.default_matmul_precision("highest"):
        found = run(*(array.astype(np.float32) for array in (g, q, k, v, w)))
    errors = np.array(list(map(_error, found, reference.attention(q, k, v, w, visible, g))))
    return Found(errors.max(), f"values {errors[:2].max():.1e}, gradients {errors[2:].max():.1e}")


def _cloud(seed: int, n: int, scale: float = 1) -> Cloud:
    weights = np.exp(_drawn(seed + 1, n))
    return Cloud(scale * _drawn(seed, n, 3), weights / weights.sum())


def _compared(
    name: str, found: Callable[[], ArrayLike], true: Callable[[], ArrayLike], limit: float
) -> Check:
    return Check(name, lambda: Found(_error(found(), true())), limit)


def _distances(n: int) -> Iterator[Check]:
    a, b = _cloud(0, n), _cloud(2, n, scale=0.5)
    x, y = a.points, b.points
    yield _compared(
        "wasserstein",
        lambda: transport.wasserstein(Measure(x), Measure(y), exact=False),
        lambda: reference.matched(x, y),
        0.02,
    )
    yield _compared(
        "wasserstein, on a line",
        lambda: transport.wasserstein(Measure(x[:, :1]), Measure(y[:, :1]), exact=False),
        lambda: reference.matched(x[:, :1], y[:, :1]),
        _FLOAT32,
    )
    yield _compared(
        "sliced_wasserstein",
        lambda: transport.sliced_wasserstein(Measure(x), Measure(y), directions=8, key=1),
        lambda: reference.sliced(x, y, np.array(jax.random.normal(jax.random.key(1), (8, 3)))),
        _FLOAT32,
    )
    yield _compared(
        "sinkhorn_divergence",
        lambda: transport.sinkhorn_divergence(Measure(*a), Measure(*b), relative_epsilon=0.2),
        lambda: reference.divergence(a, b, 0.2),
        2e-4,
    )
    yield _compared(
        "energy_distance",
        lambda: transport.energy_distance(Measure(*a), Measure(*b)),
        lambda: reference.energy(a, b),
        _FLOAT32,
    )
    yield _compared("covariance", lambda: Measure(*a).covariance(), lambda: a.covariance, _FLOAT32)


def _targets(n: int) -> Iterator[Check]:
    mu, nu, x = _cloud(0, n), _cloud(2, n), _drawn(4, 32, 3)
    cases: list[tuple[tasks.Target, Callable[[], np.ndarray]]] = [
        (tasks.KernelIntegral(jnp.dot), lambda: x @ mu.mean[:, None]),
        (tasks.Density(0.3), lambda: reference.density(mu, x, 0.3)),
        (tasks.MeanShift(0.3), lambda: reference.mean_shift(mu, x, 0.3)),
        (tasks.CDF(), lambda: reference.cdf(mu, x)),
        (tasks.Quantile(), lambda: reference.quantiles(mu, x)),
        (tasks.Standardize(), lambda: reference.standardised(mu, x)),
        (tasks.Whiten(), lambda: reference.whitened(mu, x)),
        (tasks.EntropicMap(Measure(*nu), 0.3), lambda: reference.entropic_map(mu, x, nu, 0.3)),
    ]
    for target, true in cases:
        found = functools.partial(jax.jit(target.__call__), Measure(*mu), x)
        yield _compared(f"target {type(target).__name__}", found, true, _FLOAT32)


def _theorem() -> Found:
    """The absolute error of a transformer that is built to compute ∫ exp(xy) dμ(y)."""
    model = compile_integral(lambda x, y: jnp.exp(x @ y), -np.ones(1), np.ones(1), tolerance=1e-4)
    x, y = _drawn(0, 32, 1), _drawn(1, 64, 1)
    return Found(np.abs(np.asarray(model(Measure(y), x))[:, 0] - np.exp(x @ y.T).mean(1)).max())


def _training(steps: int, precision: str | None) -> Found:
    task = tasks.Task(tasks.GaussianMixtures(dim=2), tasks.Density())
    model = GeometricTransformer(2, 1, width=32, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision(precision):
        model = fit(model, task, steps, progress=False).model
    report = evaluate(model, task, count=128, sizes=[])
    return Found(report["domain_error"], f"{_KNOWN_ERRORS[steps]:.2g} is known")
