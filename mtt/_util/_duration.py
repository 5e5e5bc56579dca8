"""Warns of a quadratic call that would take very long, before it starts."""

import os

import jax

from mtt._util._warn import warn

_PATIENCE = 900.0  # seconds for one call, of which a model makes several
_CORE, _ACCELERATOR = 3e10, 2e13  # operations a second, roughly as the kernels reach them


def warn_if_slow(what: str, operations: float, remedy: str, devices: int = 1) -> None:
    """Warn if so many floating-point operations would take very long on this machine."""
    if operations < _PATIENCE * _CORE:
        return
    if jax.default_backend() == "cpu":
        rate = _CORE * (os.cpu_count() or 1) * min(devices, jax.process_count())
    else:
        rate = _ACCELERATOR * devices
    seconds = operations / rate
    if seconds < _PATIENCE:
        return
    wait = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
    message = f"{what} takes quadratic time: roughly {wait} here. {remedy}"
    warn(message, RuntimeWarning)
