"""The names under which classes and functions are saved. A saved model can call nothing else."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, overload

import jax
import numpy as np
from flax import nnx

from mtt._util._checks import describe
from mtt._util._contents import contents

Code = Callable[..., object]
T = TypeVar("T", bound=Code)

CALL = "_constructor_call"  # the attribute in which a module remembers its arguments


class Entry(NamedTuple):
    """A class or a function, and its name."""

    name: str
    code: Code
    # For mtt's own classes, the constructor's arguments, which are attributes of the same name.
    attributes: tuple[str, ...] | None = None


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
        name: One that no other class has, such as "lab.Scale". A bare `@mtt.register` takes the
            class's own. Running the same definition again, as in a notebook, replaces it.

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
    _enter(name, code)
    return code


def _enter(name: str, code: Code) -> None:
    if isinstance(code, type):
        suits = issubclass(code, nnx.Module)
    else:
        suits = inspect.isroutine(code)
    if not suits:
        raise ValueError(
            f"register takes a function, or a subclass of mtt.Model or nnx.Module, "
            f"got {describe(code)}."
        )
    earlier = entry_of(code)
    if earlier is not None and earlier.attributes is not None:
        raise ValueError(f"mtt saves {_origin(code)} already, as {earlier.name!r}. Leave it out.")
    taken = _BY_NAME.get(name)
    if taken is not None and not _is_same_definition(taken.code, code):
        raise ValueError(
            f"The name {name!r} is registered for {_origin(taken.code)}, and another, "
            f"{_origin(code)}, cannot have it too. Choose another name."
        )
    if isinstance(code, type) and earlier is None:
        _remember_calls(code)
    add(Entry(name, code))


def add(entry: Entry) -> None:
    """Enter a class or a function as it is."""
    _BY_NAME[entry.name] = entry
    _BY_IDENTITY[id(entry.code)] = entry


def add_saved(name: str, code: Code, attributes: str = "") -> None:
    """Enter one of mtt's own, with the constructor's arguments that it keeps as attributes."""
    add(Entry(name, code, tuple(attributes.split())))


def entry_named(name: str) -> Entry | None:
    """The entry of this name, if there is one."""
    return _BY_NAME.get(name)


def entry_of(code: object) -> Entry | None:
    """The entry of exactly this class or function, if there is one."""
    return _BY_IDENTITY.get(id(code))


def _is_same_definition(earlier: Code, later: Code) -> bool:
    """A notebook may run a definition again. A function that makes definitions makes others."""
    origin = _origin(later)
    if origin != _origin(earlier) or "<lambda>" in origin:
        return False
    return "<locals>" not in origin or _captured(earlier) == _captured(later)


def _captured(code: Code) -> object:
    if not isinstance(code, type):
        return contents(code)
    members = [x for name, x in vars(code).items() if inspect.isfunction(x) or name[0] != "_"]
    return [contents(inspect.unwrap(x) if inspect.isfunction(x) else x) for x in members]


def _origin(code: object) -> str:
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', code)}"


def parameters_of(cls: type) -> list[inspect.Parameter]:
    """The constructor's parameters, without self."""
    if cls.__init__ is object.__init__:
        return []
    return list(inspect.signature(cls.__init__).parameters.values())[1:]


@dataclass(frozen=True)
class Part:
    """Stands for an argument that is a module, by where its owner holds it."""

    path: tuple[object, ...] | None  # `None` if it does not hold it whole


@dataclass(frozen=True)
class _Call:
    """The arguments that a module did not keep under their own names.

    All calls are equal, so that two models of one shape are one kind of pytree.
    """

    arguments: dict[str, object] = field(compare=False)


def arguments_of(module: nnx.Module) -> dict[str, object]:
    """The arguments that would build a user's registered module again."""
    unkept = vars(module).get(CALL, _Call({})).arguments
    known = vars(module) | unkept
    return {p.name: known[p.name] for p in parameters_of(type(module)) if p.name in known}


def _remember_calls(cls: type[nnx.Module]) -> None:
    construct = cls.__init__
    signature = inspect.Signature(parameters_of(cls))
    if not signature.parameters:
        return

    @functools.wraps(construct)
    def construct_and_remember(self: nnx.Module, *arguments: object, **keywords: object) -> None:
        construct(self, *arguments, **keywords)
        if type(self) is not cls:
            return
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        unkept = {
            name: _outline(value, self)
            for name, value in call.arguments.items()
            if name not in vars(self) or vars(self)[name] is not value
        }
        setattr(self, CALL, _Call(unkept))

    cls.__init__ = construct_and_remember  # pyright: ignore[reportAttributeAccessIssue]


def _outline(value: object, owner: nnx.Module) -> object:
    """An argument without its arrays, which may be tracers, and whose values are saved anyway."""
    if isinstance(value, nnx.Rngs):
        return nnx.Rngs
    if isinstance(value, nnx.Module):
        paths = (path for path, part in nnx.iter_modules(owner) if part is value)
        return Part(next(paths, None))
    if isinstance(value, jax.Array | np.ndarray):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    if type(value) is list:
        return [_outline(entry, owner) for entry in value]
    if type(value) is tuple:
        return tuple(_outline(entry, owner) for entry in value)
    if type(value) is dict:
        return {key: _outline(entry, owner) for key, entry in value.items()}
    return value
