"""Migrates the part of a checkpoint that only resuming reads: the manifest's entry "training".

| Revision | Differs from the next in that |
|---|---|
| 1 | It has no number, records no more than the loss and two norms, and hashes data otherwise. |
| 2 | Every target measure had a transport loss, and no model had a rate for fine-tuning. |
| 3 | AdamW was the default optimiser, gradients had no unit, and networks had none either. |

Raise the revision whenever a seeded call takes other steps than it did.
"""

from pathlib import Path

import numpy as np

from mtt._util import Json
from mtt.saving._manifest import RUN

REVISION = 4


def first_revision(training: Json) -> int:
    """Return the revision under which this training began, and whose defaults it keeps."""
    return training.get("first_revision", training.get("revision", 1))


def current_training(training: Json, parts: dict[str, np.ndarray], folder: Path) -> Json:
    """Return the entry with today's fields, and only those settings that can still be compared.

    `parts` holds the checkpoint's own arrays, and is brought up to date in place.
    """
    revision = training.get("revision", 1)
    if revision > REVISION:
        raise ValueError(f"{folder} holds a checkpoint that is newer than this mtt. Upgrade mtt.")
    if revision == 1:
        training = _from_revision_1(training, parts, folder)
    training = training | {"settings": dict(training["settings"])}
    training["settings"].pop("model", None)  # a hash, which "initial_model" has replaced
    if first_revision(training) < REVISION:
        # A later revision draws or orders these arrays differently.
        training["settings"].pop("result to go on from", None)
        training.pop("initial_model", None)
    return training


def _from_revision_1(training: Json, parts: dict[str, np.ndarray], folder: Path) -> Json:
    """Give an entry of revision 1 the fields of revision 2, without its hash of the data."""
    settings = {name: x for name, x in training["settings"].items() if name != "data set"}
    if not settings and not RUN.is_in(folder.parent):  # a run's settings are in its run.json
        settings = training["settings"]
    training = training | {"recorded": [], "scored": [], "settings": settings}

    # Without validation, each checkpoint had a score of NaN.
    scores = parts.pop("scores", np.empty((0, 2)))
    if "best/0" in parts:
        parts["scores"] = scores
        training["best_loss"] = float(np.nanmin(scores[:, 1]))
    return training
