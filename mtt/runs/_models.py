"""Stores a predictor as the model that `mtt.load` returns, with the rest in its manifest."""

from pathlib import Path

import jax.numpy as jnp

from mtt._util import processes
from mtt.maps import Chain, Model, Pointwise
from mtt.saving import describe_model, load, named_arrays, read_manifest, remove_model, write_model
from mtt.sklearn import Predictor, Rescale


def write_predictor(folder: Path, predictor: Predictor, arcsinh: float | None) -> None:
    """Write it to a folder that is held."""
    model = _in_tables_units(predictor, arcsinh)
    if processes.on_leader(folder.exists):  # an unfinished run may have left a model, in any state
        processes.on_leader(lambda: remove_model(folder))
    arrays = named_arrays(model)
    write_model(folder.absolute(), describe_model(model), arrays, predictor=predictor.as_json())


def predictor_in(folder: Path) -> Predictor:
    """Read what `write_predictor` wrote."""
    return Predictor.from_json(read_manifest(folder)["predictor"], load(folder))


def _in_tables_units(predictor: Predictor, arcsinh: float | None) -> Model:
    coding, layers = predictor.coding, [predictor.in_users_units()]
    if arcsinh is not None:
        layers = [Pointwise(Rescale(1 / arcsinh)), Pointwise(jnp.arcsinh), *layers]
        if coding.head in ("pushforward", "flow"):
            layers += [Pointwise(jnp.sinh), Pointwise(Rescale(arcsinh))]
    return coding.with_head(Chain(*layers))
