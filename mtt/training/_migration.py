"""Reads a checkpoint's entry "training" of revision 1, which has no number, as revision 2."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from mtt._util.files import Json
from mtt.measure._measure import sanitised
from mtt.saving._arrays import digest
from mtt.saving._manifest import RUN
from mtt.tasks import Dataset, Task
from mtt.tasks._labelling import label

REVISION = 2


def migrated(
    training: Json,
    parts: dict[str, np.ndarray],
    settings: dict[str, Json],
    task: Task | Dataset,
    folder: Path,
) -> Json:
    """The entry at today's revision, for the call with these settings. `parts` changes with it."""
    revision = training.get("revision", 1)
    if revision > REVISION:
        raise ValueError(f"{folder} holds a checkpoint that is newer than this mtt. Upgrade mtt.")
    if revision == REVISION:
        return training

    training = training | {"recorded": [], "scored": [], "replayable": True}
    saved = training["settings"]
    if saved.keys() == {"data set"} and RUN.is_in(folder.parent):
        # Such a run drew other batches, so no step can be replayed. Its run.json vouches for it.
        training |= {"settings": settings, "replayable": False}
    elif isinstance(task, Dataset) and saved["data set"] == _padded_digest(task):
        training["settings"] = saved | {"data set": settings["data set"]}

    # Without validation, each checkpoint had a score of NaN.
    scores = parts.pop("scores", np.empty((0, 2)))
    if "best/0" in parts:
        parts["scores"] = scores
        training["best_loss"] = float(np.nanmin(scores[:, 1]))
    return training


def _padded_digest(data: Dataset) -> str:
    """Revision 1 knew a data set by its training examples, each padded to the largest."""
    examples = data._examples
    everything = np.arange(len(examples.mu))
    if data._target is None:
        batch = examples.batch(everything, np.random.default_rng(0))
        mu, y = sanitised(batch.mu), batch.y
        queries = None
        if examples.form.y_has_rows:
            queries = sanitised(jax.vmap(lambda example: example.queries)(batch))
            y[np.arange(queries.size) >= examples.queries.sizes[:, None]] = 0
    else:
        target = data._target
        bare = replace(examples, y=None, form=examples.form._replace(y_has_rows=False))
        batch = bare.batch(everything, np.random.default_rng(0))
        batch = jax.lax.map(lambda example: label(target, example), batch)
        mu, y = batch.mu, batch.y
        queries = None
        if batch._form.y_has_rows:
            queries = jax.vmap(lambda example: example.queries)(batch)
    return digest(jax.tree.map(lambda array: np.asarray(array)[data.train], (mu, queries, y)))
