"""New sizes and second fits compile nothing, no cache goes stale, and a slow call says so."""

import functools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import compilations, randomised
from oracles import assert_close

import mtt
from mtt._jax._reuse import reusing_jit
from mtt._util import _duration as duration
from mtt._util._padding import padded_size, padded_sizes
from mtt.training._optimizers import DefaultOptimizer, optimizer_of


def cloud(size, seed=0, timed=False):
    rng = np.random.default_rng([size, seed])
    points, weights = rng.normal(size=(size, 2)), rng.exponential(size=size)
    points[1], weights[1] = np.nan, 0
    return mtt.Measure(points, weights, times=rng.integers(0, 9, size) if timed else None)


@functools.cache
def network(kind=mtt.GeometricTransformer, out_dim=2, **options):
    return randomised(kind(2, out_dim, width=8, depth=1, rngs=nnx.Rngs(0), **options))


CALLS = {
    "push": lambda mu, nu, x: network(standardize=True).push(mu),
    "call": lambda mu, nu, x: network(mtt.Transformer, covariates=1).given([1.0])(mu, x),
    "causal": lambda mu, nu, x: network(causal=True)(mu, x, times=4),
    "flow": lambda mu, nu, x: mtt.Flow(network(mtt.DeepSets), steps=2, method="euler")(mu, x),
    "readout": lambda mu, nu, x: mtt.Readout(network(standardize=True))(mu),
    "reweighting": lambda mu, nu, x: mtt.Reweighting(network(out_dim=1))(mu).weights,
    "error bars": lambda mu, nu, x: mtt.ErrorBars(network(standardize=True))(mu, x),
    "moments": lambda mu, nu, x: (mu.covariance(), mu.integrate(jnp.sin), mu.push(jnp.cos).mean()),
    "wasserstein": lambda mu, nu, x: mtt.wasserstein(mu, nu),
    "sinkhorn": lambda mu, nu, x: mtt.wasserstein(mu, nu, exact=False),
    "divergence": lambda mu, nu, x: mtt.sinkhorn_divergence(mu, nu),
    "sliced": lambda mu, nu, x: mtt.sliced_wasserstein(mu, nu),
    "energy": lambda mu, nu, x: mtt.energy_distance(mu, nu, unbiased=True),
    "compress": lambda mu, nu, x: mtt.compress(mu, 5),
}


@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_compile_nothing_and_values_are_those_without_padding(name):
    def arguments(size):
        x = np.random.default_rng(size).normal(size=(size - 3, 2))
        return cloud(size, timed=name == "causal"), cloud(size + 2, seed=1), x

    call = CALLS[name]
    first = call(*arguments(23))
    unpadded = jax.jit(call)(*arguments(23))
    jax.tree.map(assert_close, first, unpadded)
    with compilations() as names:
        for size in (9, 30, 61):
            call(*arguments(size))
    assert names == []


def test_there_are_few_sizes_and_little_waste():
    sizes = np.array([padded_size(n) for n in range(1, 20_000)])
    growth = sizes / np.arange(1, 20_000)
    assert len(set(sizes)) < 30
    assert growth.min() == 1
    assert growth[256:].max() < 1.5
    assert growth[8192:].max() < 1.125


def test_an_error_names_the_users_measure():
    for model in (network(), mtt.Flow(network())):
        with pytest.raises(ValueError, match="3 atoms in ℝ³"):
            model.push(mtt.Measure(np.eye(3)))


def test_a_changed_model_gives_its_new_answer():
    model, mu = mtt.DeepSets(2, 2, width=8, depth=1, rngs=nnx.Rngs(0)), cloud(5)
    before = model.push(mu).points
    model.output.bias[...] += 1
    assert_close(model.push(mu).points, before + 1)
    model.residual = True
    assert_close(model.push(mu).points[2:], before[2:] + 1 + mu.points[2:])


def test_a_users_code_is_neither_padded_nor_cached():
    seen, factor = [], [1]

    class Scale(mtt.Mixer):
        def summarize(self, mu):
            seen.append(np.asarray(mu.weights).size)
            return mu.mean()

        def answer(self, summary, x, times=None):
            return factor[0] * x

    mu = mtt.Measure([[1, 2], [3, 4]])
    mlp = mtt.MLP(2, 2, activation=lambda x: factor[0] * x, rngs=nnx.Rngs(0))
    models = mtt.Pointwise(jnp.abs) @ Scale(), mlp
    before = [model.push(mu).points for model in models]
    factor[0] = 3
    for model, images in zip(models, before, strict=True):
        assert_close(model.push(mu).points, 3 * images)
    assert seen == [2, 2]


def test_a_flow_follows_a_change_in_its_field():
    rate = [1.0]
    flow = mtt.Flow(mtt.Pointwise(lambda x: rate[0] * x))
    mu = mtt.Measure([[1.0]])
    for rate[0] in (1.0, 2.0):
        assert_close(flow.push(mu).points, [[np.exp(rate[0])]], 1e-4)
        assert_close(jax.jit(lambda mu: flow.push(mu))(mu).points, [[np.exp(rate[0])]], 1e-4)


def test_a_flow_of_a_users_field_compiles_once_under_grad_and_vmap():
    rate = [1.0]
    flow = mtt.Flow(mtt.Pointwise(lambda x: rate[0] * jax.nn.relu(x)), steps=1, method="euler")

    def end(x):
        return flow.push(mtt.Measure(x.reshape(1, 1))).points.sum()

    def results():
        return jax.grad(end)(jnp.ones(())), jax.vmap(end)(jnp.ones(2))[0]

    for rate[0] in (1.0, 2.0):
        assert results() == (1 + rate[0], 1 + rate[0])
        with compilations() as names:
            results()
        assert names == []


def test_fields_that_differ_only_in_their_derivatives_are_told_apart():
    for slope in (2.0, 3.0):
        field = jax.custom_jvp(lambda x: x)
        field.defjvps(lambda tangent, *_, slope=slope: slope * tangent)
        flow = mtt.Flow(mtt.Pointwise(field), steps=1, method="euler")
        gradient = jax.grad(lambda x, flow=flow: flow.push(mtt.Measure(x)).points.sum())
        assert gradient(jnp.ones((1, 1))) == 1 + slope


def test_a_model_may_hold_what_jit_cannot_take():
    mu = cloud(5)
    model = mtt.MLP(2, 2, rngs=nnx.Rngs(0))
    before = model.push(mu).points
    model.classes = np.array(["a", "b"])
    assert_close(model.push(mu).points, before)


def test_a_few_centres_are_not_padded_to_many():
    assert padded_sizes([3000, 3]) == [3072, 4]


def test_compress_draws_the_same_with_the_older_random_streams():
    with jax.threefry_partitionable(False):
        unpadded = jax.jit(lambda mu: mtt.compress(mu, 5))(cloud(23))
        jax.tree.map(assert_close, mtt.compress(cloud(23), 5), unpadded)


def test_a_result_stays_on_the_device_of_its_measure():
    device = jax.devices()[-1]
    mu = jax.device_put(cloud(5), device)
    assert network().push(mu).points.devices() == {device}


def test_the_named_schedules_are_those_of_optax():
    up, down = optax.linear_schedule(0.1 / 3, 0.1, 2), optax.linear_schedule(0.1, 0, 38)
    schedules = {
        "adamw": optax.warmup_cosine_decay_schedule(0.1 / 5, 0.1, 4, 40),
        "soap": optax.join_schedules([up, down], [2]),
    }
    for name, schedule in schedules.items():
        default = DefaultOptimizer.of(mtt.FitDefaults(), fine_tuning_rate=None)
        ours = optimizer_of(name, 0.1, default, first=0, steps=40)()
        theirs = optimizer_of(name, schedule, default, first=0, steps=40)()

        def updates(optimizer):
            def step(state, _):
                return optimizer.update(jnp.ones(()), state, jnp.zeros(()))[::-1]

            return jax.lax.scan(step, optimizer.init(jnp.zeros(())), length=42)[1]

        assert_close(updates(ours), updates(theirs), 1e-7)


class Constant(mtt.InContextMap):
    def __init__(self):
        self.value = nnx.Param(jnp.zeros(1))

    def condition(self, mu, key=None):
        def f(x, times=None):
            return 0 * x + self.value[...]

        return f, mu.with_points(f(mu.points))


def sample(key):
    return mtt.Measure(jax.random.normal(key, (3, 1)))


def test_a_second_fit_compiles_nothing():
    def fit(steps=4, **options):
        task = mtt.Task(sample, lambda mu, x: x - mu.mean())  # a new function each time
        model = mtt.Transformer(1, 1, width=4, depth=1, rngs=nnx.Rngs(options.get("seed", 0)))
        options |= {"optimizer": "soap", "validation": task, "progress": False}
        return tuple(mtt.fit(model, task, steps, **options).history["loss"][:4])

    first = fit()
    with compilations() as names:
        others = [fit(seed=1), fit(learning_rate=0.1), fit(steps=50)]
        assert fit() == first
    assert names == []
    assert len({first, *others}) == 4


LEVEL = 1.0


def test_a_fit_follows_every_change_in_what_a_function_reads(monkeypatch):
    array, held, slope = np.ones(1, "f"), {"number": 1.0, "then": jnp.abs}, [1.0]

    @jax.custom_vjp
    def steepened(x):
        return x

    steepened.defvjp(lambda x: (x, None), lambda _, g: (slope[0] * g,))

    def target(mu, x):
        def inside(total, _):
            return total + held["then"](LEVEL * held["number"] * array), None

        return 0 * x + jax.lax.scan(inside, jnp.zeros(1), length=1)[0]

    def loss(prediction, y):
        return (steepened(prediction) - y) ** 2 / 2

    task, sgd = mtt.Task(sample, target), optax.sgd(1.0)

    def one_step():
        result = mtt.fit(Constant(), task, 1, optimizer=sgd, loss=loss, progress=False)
        return result.model.value[...].item()

    assert one_step() == pytest.approx(1)
    array[0] = 2
    assert one_step() == pytest.approx(2)
    held["number"] = 3.0
    assert one_step() == pytest.approx(6)
    monkeypatch.setitem(globals(), "LEVEL", 5.0)
    assert one_step() == pytest.approx(30)
    held["then"] = jnp.negative
    assert one_step() == pytest.approx(-30)
    slope[0] = 7.0
    assert one_step() == pytest.approx(-210)


def test_programs_that_differ_only_within_are_told_apart():
    x, calls = jnp.arange(3.0), []
    for i in (1, 2):
        table = np.full(3, i, "f")
        inner = jax.jit(lambda x, table=table: x * table)
        assert_close(reusing_jit(lambda x, inner=inner: inner(x))(x), i * x)
        assert_close(reusing_jit(lambda x, i=i: x ** (i + 1))(x), x ** (i + 1))
        assert_close(
            reusing_jit(lambda a, b, i=i: (a - b, b - a)[i - 1])(x, 0 * x), (3 - 2 * i) * x
        )
        reusing_jit(lambda x, i=i: jax.debug.callback(lambda _: calls.append(i), x))(x)
    jax.effects_barrier()
    assert calls == [1, 2]


def test_a_program_that_calls_our_own_solver_on_the_host_is_reused():
    def distance(p):
        return reusing_jit(lambda mu, nu: mtt.wasserstein(mu, nu, p=p, exact=True))(mu, nu)

    mu, nu = mtt.Measure([[0, 0], [0, 0]]), mtt.Measure([[3, 4], [0, 1]])
    assert_close(distance(1), 3)
    assert_close(distance(2), 13**0.5)
    with compilations() as names:
        assert_close(distance(1), 3)
    assert names == []


def test_programs_that_differ_only_in_what_they_print_are_told_apart(capsys):
    for word in ("one", "two"):
        reusing_jit(lambda x, word=word: jax.debug.print(word + " {}", x))(1)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["one", "1", "two", "1"]


def test_a_network_with_a_users_mixer_runs_it_as_plain_python():
    sizes = []

    class Reads(mtt.Mixer):
        def __init__(self, *_, **__):
            pass

        def summarize(self, mu):
            sizes.append(len(np.asarray(mu.points)))
            return mu.mean()

        def answer(self, mean, x, times=None):
            return x - mean

    model = mtt.Transformer(2, 2, width=8, depth=1, mixer=Reads, rngs=nnx.Rngs(0))
    assert np.isfinite(model.push(cloud(5)).points).all()
    assert sizes == [5]


def huge(size=10**7):
    like = jax.ShapeDtypeStruct((size, 2), "f"), jax.ShapeDtypeStruct((size,), "f")
    return jax.eval_shape(mtt.Measure, *like)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda mu: network().push(mu), "push_by_coreset.*inducing=32"),
        (lambda mu: network(mtt.Transformer, mixer=mtt.mixers.Sigmoid).push(mu), "push_by_coreset"),
        (lambda mu: mtt.wasserstein(mu, mu), "sliced_wasserstein.*compress"),
        (lambda mu: mtt.sinkhorn_divergence(mu, mu), "sliced_wasserstein"),
        (lambda mu: mtt.optimal_transport(mu, mu), "sliced_wasserstein"),
        (lambda mu: mtt.energy_distance(mtt.Measure([[0, 0]]), mu), "sliced_wasserstein"),
    ],
)
def test_a_call_of_hours_says_so_before_it_starts(call, remedy, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(RuntimeWarning, match=f"10,000,000.*quadratic time.* hours.*{remedy}"):
        jax.eval_shape(call, huge())


def test_a_slow_call_names_the_users_sizes(monkeypatch):
    monkeypatch.setattr(duration, "_PATIENCE", 1e-12)
    attention = mtt.Attention(2, 1, key_dim=3, rngs=nnx.Rngs(0))
    for model in (attention, network(out_dim=3), mtt.Flow(attention, steps=1)):
        with pytest.raises(RuntimeWarning, match="70 queries and 70 atoms"):
            model.push(cloud(70))


def test_linear_calls_say_nothing():
    scalar_heads = mtt.Attention(2, 2, rngs=nnx.Rngs(0))
    with warnings.catch_warnings(action="error"):
        assert jax.eval_shape(network(inducing=4).push, huge()).size == 10**7
        assert jax.eval_shape(scalar_heads.push, huge()).size == 10**7
        assert jax.eval_shape(mtt.sliced_wasserstein, huge(), huge()).shape == ()
