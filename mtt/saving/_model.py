"""`save` and `load`: a model to a folder, and back."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import AnyArray, Json, describe, processes, warn
from mtt.saving._architecture import CUSTOMISED, describe_model, named_arrays
from mtt.saving._arrays import check_sharable, digest, fits_jax
from mtt.saving._building import NeedsSkeleton, Unregistered, build_model
from mtt.saving._folder import arrays_in, check_destination, read_manifest, write_model
from mtt.saving._holders import Holder, put_together, taken_apart
from mtt.saving._matching import architecture_mismatch, migrated, shape_mismatch
from mtt.saving._migration import current_arrays


def save(model: nnx.Module | Holder, path: str | os.PathLike[str]) -> None:
    """Save a model to a folder that is new, empty, or holds a saved model, which is replaced.

    The save is atomic. It keeps neither the model's kernel nor any code. Under
    `jax.distributed` every process must call it, with the same model and folder.

    Args:
        model: Any flax module, or a fitted classifier, regressor or transport of `mtt.sklearn`.
            For code of your own in it, `load` will need a skeleton, unless you have given that
            code a name with `mtt.register`.
        path: The folder. It is made if need be.

    >>> from flax import nnx
    >>> import mtt
    >>> mtt.save(mtt.Transformer(2, 2, width=8, depth=1, rngs=nnx.Rngs(0)), "runs/a")
    >>> mtt.load("runs/a").width
    8
    """
    model, entries = taken_apart(model)
    if not isinstance(model, nnx.Module):
        raise ValueError(
            f"save takes a model and then a path, got {describe(model)} as the model. "
            "After fit, pass result.model."
        )
    folder = Path(path).expanduser().absolute()
    check_sharable(folder)
    processes.on_each(lambda: check_destination(folder))
    arrays = named_arrays(model)
    architecture = describe_model(model)
    if architecture.get("foreign", "").startswith(CUSTOMISED):
        warn(
            f"This {type(model).__name__} has parts or attributes that its constructor does not "
            "give it. To load it, you will have to build it again and pass it as skeleton=."
        )
    if not processes.alone():
        processes.agree({"model": digest(arrays)})
        processes.check_shared(folder)
    write_model(folder, architecture, arrays, **entries)


def load(path: str | os.PathLike[str], skeleton: nnx.Module | None = None) -> Any:
    """Load a saved model. No code from the folder is run.

    Args:
        path: The folder that `save` wrote, a run's folder, or one of `fit`'s checkpoints.
        skeleton: Needed only if the model holds code of your own that is not registered. Build the
            model as you did before, with any parameters. A copy of it gets the saved ones.

    Returns:
        The model, with `kernel=None` unless the skeleton has another. A model that an older mtt
        saved computes the same function as it did there. A saved estimator comes back as one.

    >>> import mtt
    >>> cube = mtt.Pointwise(lambda x: x**3)
    >>> mtt.save(cube, "runs/cube")
    >>> mtt.load("runs/cube", skeleton=cube).push(mtt.Measure([[2]]))
    Measure(1 atom in ℝ¹, mean [8.])
    """
    folder = Path(path).expanduser().absolute()
    manifest = processes.on_each(lambda: read_manifest(folder))
    if skeleton is None:
        model = _build(folder, manifest["architecture"])
    elif isinstance(skeleton, nnx.Module):
        model = skeleton
    else:
        raise ValueError(f"skeleton must be a model, got {describe(skeleton)}.")

    model = migrated(model, manifest)
    if shapes := shape_mismatch(manifest, model):
        name, saved, needed = shapes
        raise ValueError(f"At {name}, {folder} holds {saved}, but the model has {needed}.")
    if skeleton is not None and (change := architecture_mismatch(manifest, model)):
        raise ValueError(f"The skeleton is not the model that {folder} holds: {change}.")

    arrays = current_arrays(arrays_in(folder, manifest), manifest, model)
    placeholders = named_arrays(model)
    leaves = [_exactly(folder, name, arrays[name], like) for name, like in placeholders.items()]
    graph, state = nnx.split(model)
    model = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))
    return put_together(model, manifest)


def _build(folder: Path, architecture: Json) -> nnx.Module:
    """Build the model that a folder describes, or say what the user must do first."""
    try:
        return build_model(architecture)
    except NeedsSkeleton as error:
        raise ValueError(
            f"The model in {folder} holds code of your own ({error}), which is never saved. "
            "Build the model again, and call mtt.load(path, skeleton=model)."
        ) from None
    except Unregistered as error:
        raise ValueError(
            f"The model in {folder} cannot be built, as this process does not know {str(error)!r}. "
            "First import the module that registers it. If it is one of mtt's own, upgrade mtt."
        ) from None
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(
            f"The model in {folder} cannot be built: {error}. Upgrade mtt, or if the class is "
            "yours, let its constructor take the arguments that it took."
        ) from error


def _exactly(folder: Path, name: str, array: np.ndarray, like: AnyArray) -> AnyArray:
    """Move a saved array to JAX. One that JAX would round stays in NumPy, if `like` is there."""
    if fits_jax(array):
        return jnp.asarray(array)
    if isinstance(like, np.ndarray):
        return array
    raise ValueError(
        f"{folder} holds {name} in {array.dtype}, which JAX would round. "
        "First call jax.config.update('jax_enable_x64', True)."
    )
