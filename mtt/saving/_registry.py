"""The names under which classes and functions are saved. A saved model can call nothing else.

Users enter theirs with `register`. Each package of mtt enters its own in its `_saved.py`, with
`add_saved`. A name is part of the format: it stays when its class is moved or renamed.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast, overload

from flax import nnx

from mtt._util import describe
from mtt.saving._calls import remember_calls
from mtt.saving._contents import contents

Code = Callable[..., object]
T = TypeVar("T", bound=Code)
Value = TypeVar("Value")

# `import mtt` leaves these out, so they enter their classes only once they are imported. Each
# needs a library that a bare machine may lack.
_LAZY_PACKAGES = {"mtt.sklearn": "sklearn", "mtt.tables": "polars"}


class Entry(NamedTuple):
    """A class or a function, with the name under which it is saved."""

    name: str
    code: Code
    # For a built-in class, the constructor's arguments, which it keeps as attributes.
    attributes: tuple[str, ...] | None = None

    @property
    def is_builtin(self) -> bool:
        """Whether mtt entered it, rather than a user."""
        return self.attributes is not None


_BY_NAME: dict[str, Entry] = {}
_BY_IDENTITY: dict[int, Entry] = {}


@overload
def register(name: str) -> Callable[[T], T]: ...
@overload
def register(name: T) -> T: ...
def register(name: str | T) -> Callable[[T], T] | T:
    """Give a class or a function of your own a name, so that `load` needs no skeleton for it.

    `save` then writes the name and the constructor's arguments, and `load` calls the constructor
    again. No code is saved, so import the class before you load. Arguments may be numbers, text,
    arrays, `nnx.Rngs`, registered models, classes and functions, and lists or dicts of these.

    Args:
        name: A name that no other class has, such as "lab.Scale". A bare `@mtt.register` takes
            the name of the class. Running a definition again, as in a notebook, replaces it.

    Returns:
        A decorator that registers a class or a function, and returns it.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> import mtt
    >>> @mtt.register("lab.Scale")
    ... class Scale(mtt.Model):
    ...     def __init__(self, size):
    ...         self.factors = nnx.Param(jnp.ones(size))
    >>> mtt.save(Scale(3), "runs/scale")
    >>> mtt.load("runs/scale").factors.shape
    (3,)
    """
    if callable(name):
        return _register(getattr(name, "__name__", ""), name)
    if not isinstance(name, str) or not name:
        raise ValueError(f'name must be text, as in register("lab.Mine"), got {describe(name)}.')
    return functools.partial(_register, name)


def _register(name: str, code: T) -> T:
    """Enter a user's class or function, and return it."""
    _check_entry(name, code)
    if isinstance(code, type) and entry_of(code) is None:
        remember_calls(code)
    add(Entry(name, code))
    return cast(T, code)


def _check_entry(name: str, code: Code) -> None:
    """Refuse code that cannot be registered, and a name that other code has."""
    is_module = isinstance(code, type) and issubclass(code, nnx.Module)
    if not (is_module or inspect.isroutine(code)):
        raise ValueError(
            f"register takes a function, or a subclass of mtt.Model or nnx.Module, "
            f"got {describe(code)}."
        )
    earlier = entry_of(code)
    if earlier is not None and earlier.is_builtin:
        raise ValueError(f"mtt saves {_origin(code)} already, as {earlier.name!r}. Leave it out.")
    taken = _BY_NAME.get(name)
    if taken is not None and not _is_same_definition(taken.code, code):
        raise ValueError(
            f"The name {name!r} is registered for {_origin(taken.code)}, and another, "
            f"{_origin(code)}, cannot have it too. Choose another name."
        )


def add(entry: Entry) -> None:
    """Enter a class or a function, without any check."""
    _BY_NAME[entry.name] = entry
    _BY_IDENTITY[id(entry.code)] = entry


def entry_named(name: str) -> Entry | None:
    """Return the entry with this name, if there is one."""
    return look_up(_BY_NAME, name)


def look_up(table: dict[str, Value], name: str) -> Value | None:
    """Find a name in a table that mtt's packages fill, once all that may hold it are imported."""
    for package in _LAZY_PACKAGES:
        if name not in table and importlib.util.find_spec(_LAZY_PACKAGES[package]):
            importlib.import_module(package)
    return table.get(name)


def entry_of(code: object) -> Entry | None:
    """Return the entry of exactly this class or function, if there is one."""
    return _BY_IDENTITY.get(id(code))


def is_builtin(code: object) -> bool:
    """Return whether mtt has entered exactly this class or function."""
    entry = entry_of(code)
    return entry is not None and entry.is_builtin


def is_instance(value: object, *names: str) -> bool:
    """Return whether the value is an instance of a class that is saved under one of these names."""
    entries = map(entry_of, type(value).__mro__)
    return any(entry is not None and entry.name in names for entry in entries)


def _is_same_definition(earlier: Code, later: Code) -> bool:
    """Tell a definition that has run again, as in a notebook, from another of the same name."""
    origin = _origin(later)
    if origin != _origin(earlier) or "<lambda>" in origin:
        return False
    # A function that makes definitions can make different ones.
    return "<locals>" not in origin or _captured(earlier) == _captured(later)


def _captured(code: Code) -> object:
    """Return the values that a function, or the methods of a class, have closed over."""
    if not isinstance(code, type):
        return contents(code)
    members = [x for name, x in vars(code).items() if inspect.isfunction(x) or name[0] != "_"]
    return [contents(inspect.unwrap(x) if inspect.isfunction(x) else x) for x in members]


def _origin(code: object) -> str:
    """Return the module and the name with which the code was defined."""
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', code)}"
