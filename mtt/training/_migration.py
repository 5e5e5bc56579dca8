"""Reads a checkpoint's entry "training" of an earlier revision as one of today's.

Revision 1 has no number, and less of the history. Revision 2 has today's fields, but some of its
calls took other steps than they take today.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mtt._util import Json
from mtt.measure import Measure, sanitised
from mtt.saving import RUN, digest
from mtt.tasks import Dataset, Task, asks_at_atoms, has_rows, label
from mtt.training._objectives import Objective, Supervised

REVISION = 3


class Call(NamedTuple):
    """What a migration must know of the call that resumes."""

    task: Task | Dataset
    objective: Objective
    is_fine_tuned: bool  # a `fine_tuning_rate` sets its default rate


def migrated(
    training: Json,
    parts: dict[str, np.ndarray],
    settings: dict[str, Json],
    call: Call,
    folder: Path,
) -> Json:
    """The entry at today's revision, for the call with these settings. `parts` changes with it."""
    revision = training.get("revision", 1)
    if revision > REVISION:
        raise ValueError(f"{folder} holds a checkpoint that is newer than this mtt. Upgrade mtt.")
    if revision == 1:
        training = _from_revision_1(training, parts, settings, call.task, folder)
    if revision < REVISION and _may_step_otherwise(call):
        # Its first steps cannot identify it, so its other settings must do that alone.
        training = training | {"replayable": False}
    return training


def _may_step_otherwise(call: Call) -> bool:
    """Whether the call meets a default that has changed since revision 2."""
    task, objective, is_fine_tuned = call
    if isinstance(task, Task):
        example = jax.eval_shape(task._draw, jax.random.key(0))
        has_even_queries = not (asks_at_atoms(example) or isinstance(example.x, Measure))
        has_subsampled_queries = False
    else:
        examples = task._examples
        example = examples.batch(task.train[:1], np.random.default_rng(0))
        has_even_queries = not np.ptp(examples.queries.shares)
        has_subsampled_queries = examples.x is not None and examples.subsampled(task.train) > 0
    has_own_loss = isinstance(objective, Supervised) and objective.loss is not None
    if isinstance(example.y, Measure):
        has_another_loss = not has_own_loss and not example._form.y_is_exact
    else:
        has_another_loss = has_own_loss and has_rows(example) and not has_even_queries
    return is_fine_tuned or has_subsampled_queries or has_another_loss


def _from_revision_1(
    training: Json,
    parts: dict[str, np.ndarray],
    settings: dict[str, Json],
    task: Task | Dataset,
    folder: Path,
) -> Json:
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
