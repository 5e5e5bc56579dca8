"""Helpers for tests that need a model."""

import contextlib
import errno
import math
import os
import re
import resource
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import mtt


def randomised(model, seed=0):
    """The model with noise on every parameter, so that no initial zero or one hides a fault."""
    rng = np.random.default_rng(seed)

    def perturbed(leaf):
        if isinstance(leaf, nnx.Variable) and not isinstance(leaf, nnx.Param):  # such as units
            return leaf
        return jax.tree.map(lambda x: x + 0.2 * rng.normal(size=x.shape).astype(x.dtype), leaf)

    return jax.tree.map(perturbed, model, is_leaf=lambda leaf: isinstance(leaf, nnx.Variable))


def array_shapes(f, *arguments):
    """The shapes of all the arrays in the program of f, which is never run."""
    program = jax.jit(f).lower(*arguments).as_text()
    shapes = set(re.findall(r"tensor<([\dx]+)x[a-z]", program))
    return [tuple(map(int, shape.split("x"))) for shape in shapes]


def largest_array(f, *arguments):
    return max(map(math.prod, array_shapes(f, *arguments)))


def pretrained(name):
    """A model from the hub. Where it cannot be had, the test is skipped."""
    try:
        return mtt.sequence.from_pretrained(name)
    except ConnectionError as error:
        pytest.skip(f"{name} cannot be had: {error}")


@contextlib.contextmanager
def without_room(cause, monkeypatch):
    """A real cap of 1,000 bytes on a file, or a disk that fills as a file is moved or flushed."""

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        if cause == "File too large":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        else:
            patch.setattr(shutil, "move", full)
            patch.setattr(os, "fsync", full)
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def compilations():
    """The names of the functions that are compiled meanwhile."""
    names = []

    def listener(event, _, **details):
        if "backend_compile" in event:
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def lowered(f, *arguments, platform="cuda"):
    """The program for a device that this machine need not have."""
    return jax.jit(f).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
