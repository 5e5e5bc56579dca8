"""A whole training step exports for GPUs and TPUs, in memory linear in the atoms."""

import functools
import math
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import mtt

pytestmark = pytest.mark.slow

ATOMS = 16_384  # several of an accelerator's tiles
MODELS = {
    "plain": {},
    "causal": {"causal": True},
    "scalar heads": {"heads": 4},
    "flash": {"kernel": mtt.kernels.Flash()},
    "dense": {"kernel": mtt.kernels.Dense()},
}


@functools.cache  # so that the platforms share one trace
def training(name):
    """An Adam step on a batch of two measures, and its arguments."""
    options = {"width": 4, "depth": 1, "heads": 1} | MODELS[name]
    graph, parameters = nnx.split(mtt.Transformer(2, 2, **options, rngs=nnx.Rngs(0)))
    adam = optax.adam(1e-3)

    def loss(parameters, points, weights, times):
        mu = mtt.Measure(points, weights, times=times)
        nu = nnx.merge(graph, parameters).push(mu)
        return nu.weights @ ((nu.points - points) ** 2).sum(-1)

    @jax.jit
    def step(parameters, state, *batch):
        losses = jax.vmap(loss, (None, 0, 0, 0))
        gradient = jax.grad(lambda parameters: losses(parameters, *batch).mean())(parameters)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(parameters, updates), state

    batch = [jax.ShapeDtypeStruct((2, ATOMS, *rest), np.float32) for rest in [(2,), (), ()]]
    return step, (parameters, jax.eval_shape(adam.init, parameters), *batch)


def exported(name, platform, **options):
    step, arguments = training(name)
    return jax.export.export(step, platforms=[platform], **options)(*arguments).mlir_module()


def custom_calls(program):
    return set(re.findall(r'custom_call @"?([\w$.]+)', program))


def largest_array(program):
    """Its number of entries, so that a square cut into tiles counts too."""
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", program))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["plain", "causal", "scalar heads"])
def test_a_training_step_exports(name, platform):
    program = exported(name, platform)
    assert not custom_calls(program)
    assert largest_array(program) < ATOMS**2


def test_a_training_step_exports_with_splash():
    program = exported("flash", "tpu")
    assert custom_calls(program) == {"tpu_custom_call"}
    assert largest_array(program) < ATOMS**2


def test_a_square_would_be_noticed():
    assert largest_array(exported("dense", "cuda")) >= ATOMS**2


@pytest.mark.cpu
def test_a_call_for_the_cpu_would_be_noticed(fused):
    step, arguments = training("plain")
    assert custom_calls(step.lower(*arguments).as_text()) >= {"mtt_forward", "mtt_backward"}
    assert not custom_calls(exported("plain", "cpu"))
