"""A device neither branches in attention, nor calls the host, nor is read at each step."""

import functools
import os
import re
import signal
import subprocess
import sys
import textwrap

import chex
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import lowered
from kernel_checks import check, draw
from meshes import mesh_of

import mtt
from mtt.kernels import Tiled
from mtt.training import _loop, _trainer
from mtt.training._signals import deferred

MU, NU = map(mtt.Measure, np.random.default_rng(0).normal(size=(2, 9, 2)))


def attention(kernel, size=4, causal=False, dtype="f"):
    def loss(q, w):
        times = (jnp.arange(len(w)),) * 2 if causal else ()
        return mtt.attend(q, q, q, w, *times, kernel=kernel).sum()

    q, w = jax.ShapeDtypeStruct((9000, 2, size), dtype), jax.ShapeDtypeStruct((9000,), dtype)
    return jax.grad(loss, (0, 1)), q, w


def branches(program):
    """JAX lowers a choice of platform to a case with one arm, after one whose arms are both 0."""
    second_arms = re.findall(r"}, {\n(.*\n.*)", program)
    zero = r"\s*\S+ = stablehlo.constant dense<0> : \S+\s+stablehlo.return \S+ : tensor<i32>"
    return program.count("stablehlo.if") + sum(not re.fullmatch(zero, x) for x in second_arms)


def in_loops(jaxpr, inside=False):
    """The names of all operations within loops, leaving out what only a CPU runs."""
    for equation in jaxpr.eqns:
        if inside:
            yield equation.primitive.name
        parts = list(jax.extend.core.jaxprs_in_params(equation.params))
        if "branches_platforms" in equation.params:
            parts = parts[-1:]
        for part in parts:
            yield from in_loops(part, inside or equation.primitive.name in ("scan", "while"))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["default", "tiled", "ring"])
def test_attention_has_no_branch_on_an_accelerator(kind, causal):
    kernels = {"tiled": mtt.kernels.Tiled(), "ring": mtt.kernels.Ring(mesh_of(atoms=2))}
    gradient, *arguments = attention(kernels.get(kind), causal=causal)
    for platform in ("cuda", "tpu"):
        assert branches(lowered(gradient, *arguments, platform=platform)) == 0
    looped = set(in_loops(jax.make_jaxpr(gradient)(*arguments).jaxpr))
    assert looped & {"cond", "dot_general"} == {"dot_general"}


def test_a_branch_would_be_noticed():
    assert branches(lowered(*attention(mtt.kernels.Tiled()), platform="cpu")) > 0


@pytest.mark.slow
def test_scalar_heads_branch_once_in_each_pass():
    assert branches(lowered(*attention(None, size=1))) == 2


def test_the_tiles_are_those_of_the_platform_that_is_lowered_for(float64):
    assert "2x1000x1000xf64" in lowered(*attention(None, dtype="d"))
    assert "2x1000x1000xf64" not in lowered(*attention(None, dtype="d"), platform="cpu")


@pytest.mark.parametrize("causal", [False, True])
def test_the_path_without_branches_is_right(causal, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, default, **_: default(*xs))
    g, q, k, v, w = draw(7, 13)
    w[3:9] = 0
    times = (np.arange(7) - 1, np.arange(13)) if causal else ()
    check(Tiled(3, 2), g, q, k, v, w, *times)  # sizes that no other test has compiled
    right = mtt.attend(q, k, v, w, *times, kernel=Tiled(3, 2))
    k[4], v[5] = np.nan, np.inf
    np.testing.assert_array_equal(mtt.attend(q, k, v, w, *times, kernel=Tiled(3, 2)), right)


@pytest.mark.parametrize("distance", [mtt.sinkhorn_divergence, mtt.wasserstein])
def test_a_loss_exports_as_it_is_called_by_default(distance):
    program = jax.export.export(jax.jit(jax.grad(distance)), platforms=["cuda"])(MU, NU)
    assert "callback" not in program.mlir_module()


hasty = functools.partial(mtt.sinkhorn_divergence, max_iterations=1)


def line():
    return mtt.MLP(2, 2, (), rngs=nnx.Rngs(0))


def sample(key):
    return mtt.Measure(jax.random.normal(key, (9, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective",
    [
        mtt.Supervised(hasty),
        lambda model, example, key: jax.vmap(hasty, (None, 0))(
            model.push(example.mu), mtt.stack([MU, NU])
        ).sum(),
    ],
)
def test_fit_tells_once_of_a_solve_that_did_not_converge(objective):
    task = mtt.Task(sample, lambda mu: NU)
    with pytest.warns(mtt.ConvergenceWarning, match="First at step 0.* in 1 iterations") as caught:
        mtt.fit(line(), task, 3, batch_size=2, objective=objective, progress=False)
    assert len(caught) == 1


@pytest.mark.slow
def test_a_solve_in_a_users_own_loop_cannot_warn_and_so_gives_nan():
    def objective(model, example, key):
        return jax.lax.map(lambda nu: hasty(model.push(example.mu), nu), mtt.stack([NU])).sum()

    with pytest.warns(RuntimeWarning, match="loss is nan"):
        mtt.fit(line(), mtt.Task(sample), 1, batch_size=2, objective=objective, progress=False)


@pytest.mark.slow
def test_a_targets_solve_is_reported_wherever_it_runs():
    def target(mu, x):
        return x * hasty(mu, NU)

    task, quiet = mtt.Task(sample, target), mtt.Task(sample, lambda mu, x: x)
    calls = {
        "First at step 0": lambda: mtt.fit(line(), task, 1, progress=False),
        "In validation": lambda: mtt.fit(line(), quiet, 1, validation=task, progress=False),
        "": lambda: mtt.evaluate(line(), task, count=2, sizes=[]),
        "^": lambda: mtt.Dataset([MU, MU], target),
    }
    for where, call in calls.items():
        with pytest.warns(mtt.ConvergenceWarning, match=f"{where}.*did not converge"):
            call()


DOUBLE = mtt.Task(sample, lambda mu, x: 2 * x)


@pytest.fixture
def far_ahead(monkeypatch):
    monkeypatch.setattr(_loop, "_AHEAD", 1e9)


def test_training_reads_only_when_something_is_due(far_ahead, monkeypatch):
    step, get, sent, read_at = _trainer.Trainer.step, jax.device_get, [], []

    class Unreadable:
        def __init__(self, reading):
            self.reading = reading

    def send(self, state, index):
        sent.append(index)
        following, reading = step(self, state, index)
        return following, Unreadable(reading)

    def read(readings):
        read_at.append(sent[-1])
        return get([x.reading for x in readings])

    monkeypatch.setattr(_trainer.Trainer, "step", send)
    monkeypatch.setattr(jax, "device_get", read)
    result = mtt.fit(line(), DOUBLE, 250, every=130, callback=lambda _: None, progress=False)
    assert read_at == [0, 100, 130, 230, 250]
    assert len(result.history["loss"]) == 250


def test_a_fault_within_a_stretch_keeps_the_last_good_model(far_ahead):
    descent = optax.sgd(lambda step: jnp.where(step == 37, jnp.nan, 0.1))
    with pytest.warns(RuntimeWarning, match="nan at step 38.*after 37 steps is kept"):
        result = mtt.fit(line(), DOUBLE, 90, optimizer=descent, progress=False)
    right = mtt.fit(line(), DOUBLE, 37, optimizer=descent, progress=False)
    chex.assert_trees_all_equal((result.model, result.history), (right.model, right.history))


@pytest.mark.slow
def test_sigterm_saves_a_checkpoint_and_then_ends_the_process(tmp_path):
    program = """
    import multiprocessing, signal, time, jax, mtt
    from flax import nnx
    task = mtt.Task(lambda key: mtt.Measure(jax.random.normal(key, (9, 2))), lambda mu, x: 2 * x)
    def callback(progress):
        if progress.step == 7:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start()
            time.sleep(0.5)
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # as a launcher may pass it on
    model = mtt.MLP(2, 2, (), rngs=nnx.Rngs(0))
    mtt.fit(model, task, 20, every=7, callback=callback, checkpoints="checkpoint")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == -signal.SIGTERM
    assert "The checkpoint has 7 steps" in done.stderr
    seen = []
    options = {"every": 7, "callback": lambda now: seen.append(now.step), "progress": False}
    mtt.fit(line(), DOUBLE, 20, checkpoints=tmp_path / "checkpoint", **options)
    assert seen == [7, 14, 20]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_is_not_lost_to_an_exception():
    def fail():
        with deferred([signal.SIGINT]):
            signal.raise_signal(signal.SIGINT)
            raise LookupError

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fail()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_users_own_handler_keeps_sigterm(tmp_path):
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append(1))

    def callback(progress):
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        result = mtt.fit(line(), DOUBLE, 2, callback=callback, checkpoints=tmp_path, progress=False)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert (result.stopped, caught) == (None, [1, 1])
