"""Converts what a user passes as `Transformer(mixer=)` to the one form that a block calls."""

import functools
import inspect
from collections.abc import Callable

from flax import nnx

from mtt._util import describe
from mtt.maps import InContextMap, require_map
from mtt.saving import parameters_of

MixerKind = Callable[..., InContextMap]  # (width, heads, causal=, skip=, kernel=, rngs=)

_OPTIONS = "causal", "skip", "kernel", "rngs"


def in_full_form(kind: MixerKind) -> MixerKind:
    """Wrap a class that may lack some of the arguments (width, heads, causal, skip, kernel, rngs).

    The result takes all of them, and passes on those that the class has. A keyword that is fixed
    with `functools.partial` wins.
    """
    if isinstance(kind, nnx.Module) or not callable(kind):
        raise ValueError(
            f"mixer must be a class such as mtt.Attention, as each block builds its own, got "
            f"{describe(kind)}. Set its other arguments with functools.partial."
        )
    name = getattr(kind, "__name__", "mixer")
    fixed = getattr(kind, "keywords", {})
    parameters = _parameters(kind)
    free = [p for p in parameters if p.name not in fixed]
    receives = _receivers(name, free)
    has_sizes = {"width", "heads"} & set(receives.values())
    sizes_by_position = not has_sizes and any(p.kind is p.VAR_POSITIONAL for p in free)
    has_own_kernel = any(p.name == "kernel" and p.default is not p.empty for p in free)
    # A class may take any keyword and ignore it, so only one that is named counts.
    takes_causal = any(p.name == "causal" for p in parameters)

    def build(width: int, heads: int, **options: object) -> InContextMap:
        values = {"width": width, "heads": heads, **options}
        keywords = {parameter: values[argument] for parameter, argument in receives.items()}
        if has_own_kernel and options["kernel"] is None:
            del keywords["kernel"]
        sizes = (width, heads) if sizes_by_position else ()
        mixer = kind(*sizes, **keywords | fixed)
        require_map(mixer, "What mixer builds")
        if options["causal"] and not (takes_causal or getattr(mixer, "causal", False)):
            raise ValueError(
                f"causal=True needs a causal mixer, and {name} takes no argument causal. Give it "
                "one, and let a query see only the atoms whose time is at most its own."
            )
        return mixer

    return build


def _parameters(kind: MixerKind) -> list[inspect.Parameter]:
    """List what a call takes. For a module's class, `inspect` would describe flax's metaclass."""
    if isinstance(kind, functools.partial):
        return _parameters(kind.func)[len(kind.args) :]
    if isinstance(kind, type):
        return parameters_of(kind)
    return list(inspect.signature(kind).parameters.values())


def _receivers(name: str, parameters: list[inspect.Parameter]) -> dict[str, str]:
    """Map the names of a class's parameters to the arguments of the full form that they get."""
    receives = {}
    for p in parameters:
        may_be_width = p.default is p.empty or p.name in ("token_dim", "width")
        if p.kind is p.VAR_POSITIONAL:
            continue
        if p.kind is p.VAR_KEYWORD:
            receives |= {option: option for option in _OPTIONS}
        elif p.name in _OPTIONS:
            receives[p.name] = p.name
        elif p.name.endswith("heads"):
            receives[p.name] = "heads"
        elif may_be_width and "width" not in receives.values():
            receives[p.name] = "width"
        elif p.default is p.empty:
            taker = next(x for x, argument in receives.items() if argument == "width")
            raise ValueError(
                f"{name} needs the argument {p.name}. A block gives the width to {taker}, which "
                "comes first, and otherwise only heads, causal, skip, kernel and rngs. Set other "
                "arguments with functools.partial."
            )
    return receives
