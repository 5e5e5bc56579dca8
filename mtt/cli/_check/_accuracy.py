"""Kernels, distances and targets beside NumPy."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from mtt import kernels, tasks, transport
from mtt.cli._check import _references as reference
from mtt.cli._check._references import Cloud, drawn, error
from mtt.cli._check._rows import FLOAT32, Check, Found
from mtt.kernels import library
from mtt.measure import Measure
from mtt.theory import compile_integral

_TENSORFLOAT32, _BFLOAT16 = 2**-7, 2**-5


def accuracy_checks(tiny: bool) -> Iterator[Check]:
    """All but the kernels run at the precision that JAX is set to."""
    yield from _kernels(*((70, 90) if tiny else (1100, 4200)))  # more than an accelerator's tile
    yield from _distances(20 if tiny else 500)
    yield from _targets(20 if tiny else 500)
    yield Check("compiled theorem", _theorem, 1e-4)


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
    for name, kernel in chosen.items():
        limit = _BFLOAT16 if name == "flash" else FLOAT32
        for causal in (False, True):
            measure = functools.partial(_attention, kernel, m, n, causal=causal)
            yield Check(f"attention, {name}{', causal' * causal}", measure, limit)
    yield Check("attention, scalar", lambda: _attention(kernels.Scalar(), m, n, size=1), FLOAT32)
    default = functools.partial(_attention, None)
    yield Check("attention, with places", lambda: default(m, n, size=10, space=2), FLOAT32)
    yield Check("attention, with few queries", lambda: default(5, 10 * n), FLOAT32)
    if kernels.has_cuda():
        rounded = functools.partial(default, m, n, precision="default")
        yield Check("attention, with rounded products", rounded, _TENSORFLOAT32)


def _attention(
    kernel: kernels.Kernel | None,
    m: int,
    n: int,
    size: int = 16,
    space: int = 0,
    causal: bool = False,
    precision: str = "highest",
) -> Found:
    """On two heads, with a third of the keys dead."""
    q, g = 2 * drawn(0, m, 2, size), drawn(1, m, 2, 8)
    k, v = 2 * drawn(2, n, 2, size), drawn(3, n, 2, 8)
    w = np.exp(2 * drawn(4, n)) * (np.arange(n) % 3 != 1)
    times = np.linspace(n // 4, n, m).astype(int), np.arange(n)
    visible = times[1] <= times[0][:, None] if causal else np.ones((m, n), bool)

    @jax.jit
    def run(g: Array, *qkvw: Array) -> list[Array]:
        def attend(q: Array, k: Array, v: Array, w: Array) -> tuple[Array, Array]:
            when = times if causal else (None, None)
            return kernels.attend(q, k, v, w, *when, kernel, space=space, return_log_mass=True)

        out, pullback, log_mass = jax.vjp(attend, *qkvw, has_aux=True)
        *dqkv, dw = pullback(g)
        return [out, log_mass, *dqkv, qkvw[-1] * dw]

    with jax.default_matmul_precision(precision):
        found = run(*(array.astype(np.float32) for array in (g, q, k, v, w)))
    errors = np.array(list(map(error, found, reference.attention(q, k, v, w, visible, g, space))))
    return Found(errors.max(), f"values {errors[:2].max():.1e}, gradients {errors[2:].max():.1e}")


def _cloud(seed: int, n: int, scale: float = 1) -> Cloud:
    weights = np.exp(drawn(seed + 1, n))
    return Cloud(scale * drawn(seed, n, 3), weights / weights.sum())


def _compared(
    name: str, found: Callable[[], ArrayLike], true: Callable[[], ArrayLike], limit: float
) -> Check:
    return Check(name, lambda: Found(error(found(), true())), limit)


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
        FLOAT32,
    )
    yield _compared(
        "sliced_wasserstein",
        lambda: transport.sliced_wasserstein(Measure(x), Measure(y), directions=8, key=1),
        lambda: reference.sliced(x, y, np.array(jax.random.normal(jax.random.key(1), (8, 3)))),
        FLOAT32,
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
        FLOAT32,
    )
    yield _compared("covariance", lambda: Measure(*a).covariance(), lambda: a.covariance, FLOAT32)


def _targets(n: int) -> Iterator[Check]:
    mu, nu, x = _cloud(0, n), _cloud(2, n), drawn(4, 32, 3)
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
        yield _compared(f"target {type(target).__name__}", found, true, FLOAT32)


def _theorem() -> Found:
    """The absolute error of a transformer that is built to compute ∫ exp(xy) dμ(y)."""
    model = compile_integral(lambda x, y: jnp.exp(x @ y), -np.ones(1), np.ones(1), tolerance=1e-4)
    x, y = drawn(0, 32, 1), drawn(1, 64, 1)
    return Found(np.abs(np.asarray(model(Measure(y), x))[:, 0] - np.exp(x @ y.T).mean(1)).max())
