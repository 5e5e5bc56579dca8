"""Claim: memory per device falls as 1 / devices, and the bytes exchanged follow the cost model.

Each device is a process of its own, on loopback, so that the operating system can tell their memory
apart. They share the machine's cores, so times would mean nothing, and none are given.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
import tyro
from flax import nnx
from gauges import footprint_here
from racing import row
from traffic import traffic

import mtt

WIDTH, DEPTH, BATCH = 64, 3, 8


@dataclass(frozen=True)
class Config:
    """Take one Adam step on more and more processes."""

    atoms: int = 32_768
    """In the one measure that is split, or in the whole batch."""
    devices: tuple[int, ...] = (1, 2, 4, 8)


def loss(model: mtt.Transformer, mu: mtt.Measure) -> jax.Array:
    """The mean squared displacement."""
    return mu.with_points((model.push(mu).points - mu.points) ** 2).mean().sum()


def prepare(axis: str, atoms: int, address: str, devices: int, index: int) -> Callable[[], Any]:
    """A process's compiled step. It returns the loss, XLA's plan of memory, and the traffic."""
    jax.config.update("jax_platforms", "cpu")
    mtt.distributed.initialize(address, devices, index)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), (axis,))
    model, adam = (
        mtt.Transformer(2, 2, width=WIDTH, depth=DEPTH, rngs=nnx.Rngs(0)),
        optax.adam(1e-3),
    )
    points = np.random.default_rng(0).uniform(-1, 1, (atoms, 2))
    if axis == "atoms":
        model, objective = model.with_kernel(mtt.kernels.Ring(mesh)), loss
        data = mtt.distributed.shard(mtt.Measure(points), mesh)
    else:
        batch = mtt.Measure(points.reshape(BATCH, -1, 2))
        data = jax.device_put(batch, jax.NamedSharding(mesh, jax.P(axis)))

        @jax.shard_map(
            mesh=mesh, in_specs=(jax.P(), jax.P(axis)), out_specs=jax.P(), check_vma=False
        )
        def objective(model: Any, mu: mtt.Measure) -> jax.Array:
            return jax.lax.pmean(jax.vmap(functools.partial(loss, model))(mu).mean(), axis)

    def step(model: Any, moments: Any, data: mtt.Measure) -> Any:
        value, gradient = jax.value_and_grad(objective)(model, data)
        changes, moments = adam.update(gradient, moments)
        return value, optax.apply_updates(model, changes), moments

    arguments = model, adam.init(model), data  # pyright: ignore[reportArgumentType]
    compiled = jax.jit(step).lower(*arguments).compile()
    memory: Any = compiled.memory_analysis()
    planned = (
        memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    )
    sent = traffic(compiled.as_text() or "")
    return lambda: (float(jax.block_until_ready(compiled(*arguments))[0]), planned, sent)


def in_process(*arguments: Any) -> Any:
    """Measure, and leave the cluster together."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Gloo reports each connection
    try:
        return footprint_here(prepare, *arguments)
    finally:
        jax.distributed.shutdown()


def ring_bytes(atoms: int, devices: int) -> int:
    """The cost model: keys, values and weights go round twice, and two gradients once."""
    return 4 * DEPTH * atoms * (6 * WIDTH + 2) * (devices > 1)


def main(config: Config) -> None:
    """Print the table."""
    names = "Split", "Devices", "Planned MB", "Peak MB", "Passed on, MB", "Cost model, MB"
    row(*names, "Summed, MB", "Other bytes", "Loss", heading=True)
    for axis in ("atoms", "batch"):
        for devices in config.devices:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            work = functools.partial(in_process, axis, config.atoms, address, devices)
            spawn = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(devices, spawn) as pool:
                footprints = list(pool.map(work, range(devices)))
            value, planned, sent = footprints[0].result
            passed, summed = sent.pop("collective-permute", 0), sent.pop("all-reduce", 0)
            model = ring_bytes(config.atoms, devices) * (axis == "atoms")
            memory = f"{planned / 1e6:.0f}", f"{max(x.megabytes for x in footprints):.0f}"
            exchanged = *(f"{x / 1e6:.2f}" for x in (passed, model, summed)), str(sent.total())
            row(axis.capitalize(), str(devices), *memory, *exchanged, f"{value:.6f}")


if __name__ == "__main__":
    main(tyro.cli(Config))
