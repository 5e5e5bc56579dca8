"""Gradients under `shard_map`. Devices are fixed when JAX starts, so this runs as a new process."""

import subprocess
import sys

import jax
import numpy as np
from oracles import assert_close, attention_gradients

import mtt
from mtt.kernels._layer import layer


def test_the_gradients_in_shared_arrays_are_summed_over_the_devices():
    program = f"import runpy, sys; sys.path = {sys.path}; runpy.run_path({__file__!r})['check']()"
    subprocess.run([sys.executable, "-c", program], check=True)


def check():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    rng = np.random.default_rng(0)
    x, k, v = rng.normal(size=(3, 6, 1, 2)).astype("f")
    matrix, w = rng.normal(size=(2, 2)).astype("f"), rng.random(6).astype("f")

    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices(), ("rows",)),
        in_specs=(jax.P("rows"), jax.P()),
        out_specs=jax.P("rows"),
    )
    def both_kernels(x, shared):
        matrix, *context = shared
        q = layer(x[:, 0], matrix)[0][:, None]
        return mtt.attend(q, *context) + mtt.attend(q, *context, kernel=mtt.kernels.Tiled())

    gradients = jax.jit(jax.grad(lambda shared: both_kernels(x, shared).sum()))((matrix, k, v, w))
    dq, *others = attention_gradients(np.full(x.shape, 2), x @ matrix, k, v, w)
    for actual, right in zip(gradients, [x[:, 0].T @ dq[:, 0], *others], strict=True):
        assert_close(actual, right)
