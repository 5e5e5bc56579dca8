"""Converts the pickles of mtt 0.1, which hold the paths and private attributes of its classes.

None of today's classes ever sees an old object. Each is read as an inert `_Old`, which pickles
itself as a versioned description. Loading that runs the usual migrations, and so reaches the
objects inside a user's lists, classes and pipelines too.
"""

import collections
import copyreg
import functools
import importlib.util
import io
import os
import pickle
import pickletools
from pathlib import Path
from typing import Any, ClassVar, Self

import jax

from mtt._util import replacing
from mtt.saving import _release
from mtt.saving._pickling import Description, Reduced, describe_call, reduce_model, unpickle_model
from mtt.saving._records import UNVERSIONED, record_named, unpickle_record
from mtt.saving._registry import entry_named, entry_of


def upgrade_pickle(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Convert a pickle of mtt 0.1 to one that this and all later versions of mtt can load.

    This is the command `mtt upgrade`. Call it from Python if the pickle holds classes or functions
    that your script or notebook defines. A pickle can run any code, so convert only your own files.

    Args:
        old: The pickle, which is never changed. It may hold models, estimators and results, also
            inside other objects. A file of `joblib.dump` will do if it is not compressed.
        new: The file to write, which must not exist. It appears whole or not at all.

    >>> import pickle
    >>> from pathlib import Path
    >>> import mtt
    >>> _ = Path("old.pkl").write_bytes(pickle.dumps({"cells": mtt.Measure([[0], [2]])}))
    >>> mtt.upgrade_pickle("old.pkl", "new.pkl")
    >>> pickle.loads(Path("new.pkl").read_bytes())
    {'cells': Measure(2 atoms in ℝ¹, mean [1.])}
    """
    old, new = Path(old).expanduser(), Path(new).expanduser()
    if new.exists():
        raise ValueError(f"{new} exists already, and nothing changed. Choose a new file.")
    if old.is_dir():
        raise ValueError(f"{old} is a folder, not a pickle. mtt.load opens a saved model as it is.")
    contents = old.read_bytes()
    try:
        with jax.enable_x64():  # or JAX would round the arrays that are float64
            converted = _converted(contents)
    except Exception as error:  # a pickle calls any code, so it can fail in any way
        raise ValueError(f"{old} cannot be upgraded: {_cause(error)} Nothing changed.") from error
    with replacing(new) as file:
        file.write(converted)


def _converted(contents: bytes) -> bytes:
    """Convert each of the objects that were dumped to a file."""
    if not contents:
        raise ValueError("it is empty.")
    is_joblibs = b"joblib.numpy_pickle" in contents  # it has raw arrays between the opcodes
    if not is_joblibs:
        _check_opcodes(contents)
    source, converted = io.BytesIO(contents), b""
    while source.tell() < len(contents):
        described = io.BytesIO()
        _Describer(described).dump(_read(source, is_joblibs))
        converted += pickle.dumps(pickle.loads(described.getvalue()))
    return converted


def _check_opcodes(contents: bytes) -> None:
    """Refuse a file that does not begin with a whole pickle, before any of it is run."""
    try:
        collections.deque(pickletools.genops(contents), maxlen=0)
    except ValueError as error:
        if not contents.startswith(pickle.PROTO):
            raise ValueError("it is not a pickle, or is a compressed one.") from None
        raise ValueError(f"it is truncated or damaged ({error}).") from None


def _cause(error: Exception) -> str:
    """Say why a pickle could not be converted."""
    if type(error) is ValueError:
        return str(error)
    return f"{type(error).__name__}: {error}."


class _Old:
    """Stands for an object of mtt 0.1. Each of that version's classes gets its own subclass."""

    name: ClassVar[str]
    subclass: ClassVar[type | None]  # a user's, if the object is an instance of that
    fields: dict[str, Any]

    def __new__(cls, *values: object) -> Self:
        instance = super().__new__(cls)
        instance.fields = dict(zip(_release.FIELDS.get(cls.name, "").split(), values, strict=False))
        return instance

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def __reduce__(self) -> Reduced:
        """Describe the object as today's pickles do, under the version that mtt 0.1 had."""
        name, fields = _release.in_todays_classes(self.name, self.fields, _old_object)
        if name in _release.REMOVED:
            return dict, (fields,)
        entry = None if name == "Tokenizer" else entry_named(name)
        if entry is None:
            return unpickle_record, (name, UNVERSIONED, fields)
        arguments = {key: fields[key] for key in entry.attributes or () if key in fields}
        description = describe_call(1, name, arguments)
        description["parts"] = _release.parts_among(fields)
        if self.subclass is not None:
            return _as_subclass, (description, self.subclass)
        return unpickle_model, (description,)


def _as_subclass(description: Description, subclass: type) -> object:
    """Build a model as mtt's own class, and then make it an instance of a user's subclass."""
    model = unpickle_model(description)
    object.__setattr__(model, "__class__", subclass)
    return model


@functools.cache
def _old_class(name: str, subclass: type | None = None) -> type[_Old]:
    """Return the class that stands for the one of this name, or for a user's subclass of it."""
    return type(name, (_Old,), {"name": name, "subclass": subclass})


def _old_object(name: str, fields: dict[str, Any]) -> _Old:
    """Return an object that stands for one of the named class, with these fields."""
    instance = _old_class(name)()
    instance.fields = fields
    return instance


def _read(source: io.BytesIO, is_joblibs: bool) -> object:
    """Read the next object of a file, with an `_Old` in the place of each object of mtt 0.1."""
    if not is_joblibs:
        return type("Unpickler", (_FindsOld, pickle.Unpickler), {})(source).load()
    from joblib.numpy_pickle import NumpyUnpickler

    unpickler = type("Unpickler", (_FindsOld, NumpyUnpickler), {})
    return unpickler("", source, ensure_native_byte_order=True).load()


class _FindsOld:
    """Makes an unpickler find stand-ins for the classes of mtt 0.1, and all others as usual."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "mtt" and module != "mtt.saving":
            return _stand_in(module, name)
        try:
            found = super().find_class(module, name)  # pyright: ignore[reportAttributeAccessIssue]
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"it needs {module}.{name}, which cannot be imported ({error}). Install that "
                "module or put it on PYTHONPATH. If a script or a notebook defines it, call "
                "mtt.upgrade_pickle(old, new) there."
            ) from None
        for base in found.__mro__ if isinstance(found, type) else ():
            entry = entry_of(base)
            # A chain has the attributes that it had, so its subclasses can restore themselves.
            if entry and copyreg.dispatch_table.get(base) is reduce_model and entry.name != "Chain":
                return _old_class(entry.name, found)
        return found


def _stand_in(module: str, old_name: str) -> object:
    """Return what takes the place of a class or a function of mtt 0.1."""
    package = module.removeprefix("mtt.").partition(".")[0]
    name = _release.NAMES.get((package, old_name), old_name)
    entry = entry_named(name)
    if entry is not None and entry.is_builtin:
        return _old_class(name) if isinstance(entry.code, type) else entry.code
    if name in _release.BLOCKS or name in _release.REMOVED or record_named(name):
        return _old_class(name)
    for public in ("mtt", f"mtt.{package}"):
        exports = importlib.import_module(public) if importlib.util.find_spec(public) else None
        if name in getattr(exports, "__all__", ()):
            return getattr(exports, name)
    raise ValueError(f"it holds {module}.{old_name}, which this version of mtt does not know.")


class _Describer(pickle.Pickler):
    """Writes today's class wherever an old one is itself a value, as in `mixer=Pool`."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) and issubclass(value, _Old):
            return _todays_class, (value.name, value.subclass)
        return NotImplemented


def _todays_class(name: str, subclass: type | None) -> object:
    """Return the user's subclass, or else the class that is saved or pickled under this name."""
    if subclass is not None:
        return subclass
    if entry := entry_named(name):
        return entry.code
    if record := record_named(name):
        return record.cls
    raise ValueError(f"it holds the class {name}, which mtt no longer has.")
