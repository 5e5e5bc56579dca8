"""Helpers for tests that need a model."""

import jax
import numpy as np
import pytest

import mtt


def randomised(model, seed=0):
    """The model with noise on every parameter, so that no initial zero or one hides a fault."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + 0.2 * rng.normal(size=x.shape).astype(x.dtype), model)


def pretrained(name):
    """A model from the hub. Where it cannot be had, the test is skipped."""
    try:
        return mtt.sequence.from_pretrained(name)
    except ConnectionError as error:
        pytest.skip(f"{name} cannot be had: {error}")
