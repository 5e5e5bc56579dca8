"""Rounds the factors of products on a CPU, as accelerators do unless asked for full precision."""

import contextlib
from unittest import mock

import jax

# JAX's name for each setting, and the bits of mantissa that it keeps.
ROUNDINGS = {"tensorfloat32": 10, "bfloat16": 7}


@contextlib.contextmanager
def rounded(name):
    """The setting is part of the key of JAX's caches, so no other test gets these programs."""
    product = jax.lax.dot_general_p
    bind = product.bind

    def rounding(*factors, precision, **options):
        if precision != (jax.lax.Precision.HIGHEST,) * 2 and factors[0].dtype == "float32":
            factors = [jax.lax.reduce_precision(x, 8, ROUNDINGS[name]) for x in factors]
        return bind(*factors, precision=precision, **options)

    with jax.default_matmul_precision(name), mock.patch.object(product, "bind", rounding):
        yield
