"""Builds the mixer of one block, from a class that need not take all of `Attention`'s arguments."""

import functools
import inspect
from collections.abc import Callable

from flax import nnx

from mtt._util import describe
from mtt.kernels import Kernel
from mtt.maps import InContextMap, check_map
from mtt.saving import parameters_of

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
    parameters = [p for p in _parameters(kind) if p.name not in chosen]
    options: dict[str, object] = {"causal": causal, "skip": False, "rngs": rngs}
    if kernel is not None or any(p.name == "kernel" and p.default is p.empty for p in parameters):
        options["kernel"] = kernel
    sizes = dict.fromkeys((p.name for p in parameters if p.name.endswith("heads")), heads)
    sizes |= dict.fromkeys(_width_parameter(parameters, [*options, *sizes]), width)

    arguments = []
    keywords = {}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments = [] if sizes else [width, heads]
        elif parameter.kind is parameter.VAR_KEYWORD:
            keywords = options | keywords
        elif parameter.name in options | sizes:
            keywords[parameter.name] = (options | sizes)[parameter.name]
        elif parameter.default is parameter.empty:
            raise ValueError(
                f"{name} needs the argument {parameter.name}, and a block gives only the "
                "width, heads, causal, skip, kernel and rngs. Set it with functools.partial."
            )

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


def _width_parameter(parameters: list[inspect.Parameter], taken: list[str]) -> list[str]:
    """The first that has no default, or else one named for the width. There may be none."""
    free = [p for p in parameters if p.name not in taken]
    needed = [p.name for p in free if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    named = [p.name for p in free if p.name in ("token_dim", "width")]
    return (needed or named)[:1]


def _accepts_causal(kind: MixerKind) -> bool:
    """By name, since a class may take any keyword and ignore it."""
    return any(parameter.name == "causal" for parameter in _parameters(kind))
