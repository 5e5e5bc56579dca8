"""Stores models in folders and pickles, and opens those that older versions of mtt wrote.

A model is stored as a description: the names of its classes, their constructors' arguments, and its
arrays by path. This package knows no model. Each package above it enters its own in `_saved.py`.
"""

from mtt.saving._architecture import describe_model, named_arrays
from mtt.saving._arrays import bare, check_sharable, digest
from mtt.saving._builtin import add_saved
from mtt.saving._calls import parameters_of
from mtt.saving._checkpoints import REVISION, current_training, first_revision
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
from mtt.saving._holders import add_holder, taken_apart
from mtt.saving._manifest import MODEL, RUN, TRAINING, Manifest
from mtt.saving._matching import migrated, mismatch
from mtt.saving._migration import current_arrays, current_paths
from mtt.saving._model import load, save
from mtt.saving._pickling import unpickle_model
from mtt.saving._record_migration import MIGRATIONS, Fields, Make
from mtt.saving._records import add_pickled, refuse_old_pickle, unpickle_record
from mtt.saving._registry import is_builtin, register
from mtt.saving._upgrade import upgrade_pickle

__all__ = [
    "MIGRATIONS",
    "MODEL",
    "REVISION",
    "RUN",
    "TRAINING",
    "Fields",
    "Make",
    "Manifest",
    "add_holder",
    "add_pickled",
    "add_saved",
    "arrays_in",
    "bare",
    "check_destination",
    "check_sharable",
    "check_whole",
    "current_arrays",
    "current_paths",
    "current_training",
    "describe_model",
    "digest",
    "first_revision",
    "held",
    "holds_arrays",
    "is_builtin",
    "load",
    "migrated",
    "mismatch",
    "named_arrays",
    "parameters_of",
    "read_manifest",
    "refuse_old_pickle",
    "register",
    "remove_model",
    "save",
    "taken_apart",
    "unpickle_model",
    "unpickle_record",
    "upgrade_pickle",
    "write_model",
]
