"""Pickles mtt's other objects, such as results and estimators, under a name and a version.

Such an object is called a record, as it is pickled as its fields. A pickle then holds no path of a
class, and `_record_migration.py` can bring old fields up to date.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx

from mtt.saving._record_migration import MIGRATIONS, Fields
from mtt.saving._registry import look_up

UNVERSIONED = 0  # the version of all that mtt 0.1 pickled


class _Record(NamedTuple):
    """How one class is pickled."""

    cls: type
    version: int


_BY_NAME: dict[str, _Record] = {}


def add_pickled(name: str, cls: type, fields: str = "", version: int = 1) -> None:
    """Have the instances of one of mtt's classes pickled under a stable name.

    Args:
        name: The name in the pickle. It must never change.
        cls: A named tuple, a flax variable, or any class that keeps its state in attributes.
        fields: The attributes to pickle, separated by spaces. By default, all are pickled.
        version: Raise it when the fields change, and add a step to `_record_migration.py`.
    """
    _BY_NAME[name] = _Record(cls, version)
    copyreg.pickle(cls, functools.partial(_reduce, name, version, fields.split()))
    if any(migrated == name for migrated, _ in MIGRATIONS):
        cls.__setstate__ = refuse_old_pickle


def refuse_old_pickle(instance: object, state: object) -> None:
    """Raise the error for a pickle of mtt 0.1, which sets the attributes of an object directly."""
    raise ValueError(
        f"mtt 0.1 wrote this pickle, and the class {type(instance).__name__} has changed since. "
        "Convert the file once, with: mtt upgrade OLD.pkl --out NEW.pkl"
    )


def is_record(cls: type) -> bool:
    """Return whether exactly this class is pickled as a record."""
    return any(record.cls is cls for record in _BY_NAME.values())


def record_named(name: str) -> _Record | None:
    """Return the record with this name, if any package of mtt has entered one."""
    return look_up(_BY_NAME, name)


def _reduce(
    name: str, version: int, names: list[str], instance: Any
) -> tuple[Callable[..., object], tuple[str, int, Fields]]:
    """Tell `pickle` and `copy` how to make an instance again."""
    if names:
        fields = {field: getattr(instance, field) for field in names}
    elif isinstance(instance, nnx.Variable):
        fields = {"value": instance.get_value()}
    elif isinstance(instance, tuple):
        fields = instance._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    else:
        fields = dict(instance.__getstate__() or {})
    return unpickle_record, (name, version, fields)


def unpickle_record(name: str, version: int, fields: Fields) -> Any:
    """Make the object that a pickle describes. Pickles call this by name, so it must not move."""
    record = record_named(name)
    if record is None or version > record.version:
        raise ValueError(f"This pickle holds a {name} that is newer than this mtt. Upgrade mtt.")
    for step in range(version, record.version):
        if (name, step) in MIGRATIONS:
            fields = MIGRATIONS[name, step](fields, unpickle_record)
    if issubclass(record.cls, tuple | nnx.Variable):
        return record.cls(**fields)
    instance = object.__new__(record.cls)  # its constructor would check or normalise once more
    vars(instance).update(fields)
    return instance


unpickle_record.__module__ = "mtt.saving"
