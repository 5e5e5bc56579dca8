"""Stores a predictor as the model that `mtt.load` returns, with the rest in its manifest."""

from pathlib import Path

import jax.numpy as jnp
from flax import nnx

from mtt._util import Json, processes
from mtt.maps import Chain, Model, Pointwise
from mtt.saving import (
    describe_model,
    load,
    named_arrays,
    read_manifest,
    remove_model,
    taken_apart,
    write_model,
)
from mtt.sklearn import Forecaster, MeasureDynamics, Predictor, Rescale


def write_predictor(folder: Path, predictor: Predictor, arcsinh: float | None) -> None:
    """Write it to a folder that is held."""
    _write(folder, _in_tables_units(predictor, arcsinh), predictor=predictor.as_json())


def write_dynamics(folder: Path, dynamics: MeasureDynamics) -> None:
    """Write an estimator to a folder that is held, as `mtt.save` would."""
    model, entries = taken_apart(dynamics)
    assert isinstance(model, nnx.Module)
    _write(folder, model, **entries)


def _write(folder: Path, model: nnx.Module, **entries: Json) -> None:
    if processes.on_leader(folder.exists):  # an unfinished run may have left a model, in any state
        processes.on_leader(lambda: remove_model(folder))
    write_model(folder.absolute(), describe_model(model), named_arrays(model), **entries)


def predictor_in(folder: Path) -> Predictor:
    """Read what `write_predictor` wrote."""
    return Predictor.from_json(read_manifest(folder)["predictor"], load(folder))


def forecaster_in(folder: Path) -> Forecaster:
    """Read what `write_dynamics` wrote."""
    return load(folder).forecaster


def _in_tables_units(predictor: Predictor, arcsinh: float | None) -> Model:
    coding, layers = predictor.coding, [predictor.in_users_units()]
    if arcsinh is not None:
        layers = [Pointwise(Rescale(1 / arcsinh)), Pointwise(jnp.arcsinh), *layers]
        if coding.head in ("pushforward", "flow"):
            layers += [Pointwise(jnp.sinh), Pointwise(Rescale(arcsinh))]
    return coding.with_head(Chain(*layers))
