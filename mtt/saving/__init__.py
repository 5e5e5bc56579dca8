"""One manifest and one atomic folder, for models, checkpoints and runs."""

from mtt._util import register
from mtt.saving._architecture import describe_model, named_arrays
from mtt.saving._arrays import bare, check_sharable, digest
from mtt.saving._folder import (
    arrays_in,
    check_destination,
    check_whole,
    held,
    holds_arrays,
    read_manifest,
    remove_model,
    write_model,
)
from mtt.saving._manifest import MODEL, RUN, Manifest
from mtt.saving._migration import migrated
from mtt.saving._model import TRAINING, load, save

__all__ = [
    "MODEL",
    "RUN",
    "TRAINING",
    "Manifest",
    "arrays_in",
    "bare",
    "check_destination",
    "check_sharable",
    "check_whole",
    "describe_model",
    "digest",
    "held",
    "holds_arrays",
    "load",
    "migrated",
    "named_arrays",
    "read_manifest",
    "register",
    "remove_model",
    "save",
    "write_model",
]
