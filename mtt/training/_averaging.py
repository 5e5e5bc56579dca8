"""The exponential moving average of the parameters, which `fit(ema=)` keeps."""

import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from mtt._util import describe
from mtt.saving import digest


class Averaging(NamedTuple):
    """The decay of an average, and the step at which it began."""

    decay: float
    since: int

    def updated(self, average: PyTree, parameters: PyTree, index: int) -> PyTree:
        """Take in a step. As in Adam's correction, what the average started from gets no weight."""
        log_decay = math.log(self.decay)
        count = jnp.float32(index + 1 - self.since)
        share = math.expm1(log_decay) / jnp.expm1(count * log_decay)
        return jax.tree.map(lambda a, p: a + share.astype(a.dtype) * (p - a), average, parameters)


class Averaged(NamedTuple):
    """What a later call needs to go on from a model that is an average."""

    latest: nnx.State  # the last step's parameters
    since: int
    fingerprint: str  # of the average, to notice if the user has changed it


def fingerprint(model: nnx.Module) -> str:
    """Return a digest of the model's parameters."""
    return digest(nnx.state(model, nnx.Param))


def averaging(
    ema: object, model: nnx.Module, earlier: Averaged | None, first: int
) -> tuple[Averaging | None, nnx.State | None]:
    """Return how to average, if at all, and any other parameters than the model's to train on."""
    is_decay = isinstance(ema, numbers.Real) and not isinstance(ema, bool) and 0 <= float(ema) < 1
    if not (ema is None or is_decay):
        raise ValueError(f"ema must be a decay in [0, 1), such as 0.99, got {describe(ema)}.")
    latest, since = None, first
    if earlier is not None and earlier.fingerprint == fingerprint(model):
        latest, since = earlier.latest, earlier.since
    return Averaging(float(ema), since) if ema else None, latest  # pyright: ignore[reportArgumentType]
