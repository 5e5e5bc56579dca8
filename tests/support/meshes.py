"""Meshes of the four simulated devices, and what a compiled program puts on each."""

import re

import jax
import numpy as np
from jax.sharding import AxisType


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes), devices=devices
    )


def shapes_on_a_device(compiled):
    """The shape of every array in one device's program."""
    found = re.findall(r"\b(?:pred|[fsu]\d+)\[([\d,]+)\]", compiled.as_text())
    return {tuple(map(int, shape.split(","))) for shape in found}


def holds_all(compiled, n):
    """The shapes that have an axis with room for all n atoms."""
    return {shape for shape in shapes_on_a_device(compiled) if any(size >= n for size in shape)}
