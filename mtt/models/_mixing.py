"""Builds the mixer of one block, from a class that need not take all of `Attention`'s arguments."""

import functools
import inspect
from collections.abc import Callable

from flax import nnx

from mtt._util.checks import describe
from mtt._util.registry import parameters_of
from mtt.kernels import Kernel
from mtt.maps import InContextMap
from mtt.maps._base import check_map

MixerKind = Callable[..., InContextMap]


def build_mixer(
    kind: MixerKind, width: int, heads: int, causal: bool, kernel: Kernel | None, rngs: nnx.Rngs
) -> InContextMap:
    """kind(width, heads, causal=causal, skip=False, kernel=kernel, rngs=rngs), as far as it can."""
    if isinstance(kind, nnx.Module) or not callable(kind):
        raise ValueError(
            f"mixer must be a class such as mtt.Attention, as each block builds its own, got "
            f"{describe(kind)}. Set its other arguments with functools.partial."
        )
    name = getattr(kind, "__name__", "mixer")

    chosen = getattr(kind, "keywords", {})  # a partial's own arguments win
    options = {"causal": causal, "skip": False, "kernel": kernel, "rngs": rngs}
    named = options | {"token_dim": width, "width": width, "heads": heads}
    sizes = [width, heads]  # for parameters that have other names and no default
    arguments = []
    keywords = {}
    for parameter in _parameters(kind):
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments = sizes
        elif parameter.kind is parameter.VAR_KEYWORD:
            keywords = options | keywords
        elif parameter.name in named:
            keywords[parameter.name] = named[parameter.name]
            sizes = sizes[1:]
        elif parameter.default is parameter.empty and parameter.name not in chosen:
            if not sizes or parameter.kind is parameter.KEYWORD_ONLY:
                raise ValueError(
                    f"{name} needs the argument {parameter.name}, and a block gives only the "
                    "width, heads, causal, skip, kernel and rngs. Set it with functools.partial."
                )
            keywords[parameter.name] = sizes[0]
            sizes = sizes[1:]

    mixer = kind(*arguments, **keywords | chosen)
    check_map(mixer, "What mixer builds")
    if causal and not getattr(mixer, "causal", False) and not _accepts_causal(kind):
        raise ValueError(
            f"causal=True needs a causal mixer, and {name} takes no argument causal. Give it "
            "one, and let a query see only the atoms whose time is at most its own."
        )
    return mixer


def _parameters(kind: MixerKind) -> list[inspect.Parameter]:
    """`inspect.signature` of a module's class would be that of flax's metaclass."""
    if isinstance(kind, functools.partial):
        return _parameters(kind.func)[len(kind.args) :]
    if isinstance(kind, type):
        return parameters_of(kind)
    return list(inspect.signature(kind).parameters.values())


def _accepts_causal(kind: MixerKind) -> bool:
    """By name, since a class may take any keyword and ignore it."""
    return any(parameter.name == "causal" for parameter in _parameters(kind))
