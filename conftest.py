"""Set-up shared by the tests and by the examples in docstrings and docs."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, settings

import mtt

os.environ.setdefault("MPLBACKEND", "Agg")
jax.config.update("jax_default_matmul_precision", "highest")  # GPUs round products by default
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(jax=jax, jnp=jnp, np=np, nnx=nnx, mtt=mtt)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
