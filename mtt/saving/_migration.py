"""Gives a model that was built today the settings of an older one that a folder holds.

It changes the model and not the architecture, so that it reaches inside a user's own classes too.
"""

from typing import TypeVar

from flax import nnx

from mtt._util import settings_in_format_1
from mtt.maps import Chain, InContextMap
from mtt.saving._architecture import mismatch
from mtt.saving._manifest import Manifest

M = TypeVar("M", bound=nnx.Module)


def migrated(model: M, manifest: Manifest) -> M:
    """The model, or a copy with the settings of format 1 if the manifest's model has those."""
    older = _as_in_format_1(model)
    if older is model or manifest["format_version"] == 1:
        return older
    # A model that began in format 1 may have been saved again, as a resumed checkpoint is.
    architecture = manifest["architecture"]
    if mismatch(architecture, model) and not mismatch(architecture, older):
        return older
    return model


def _as_in_format_1(model: M) -> M:
    if not (_changes(model) or _nesting_chains(model)):
        return model
    copy = nnx.clone(model)
    for chain in _nesting_chains(copy):
        Chain.__init__(chain, *_opened(chain))
    for module, name, value in _changes(copy):
        setattr(module, name, value)
    return copy


def _changes(model: nnx.Module) -> list[tuple[nnx.Module, str, object]]:
    return [
        (module, name, value)
        for _, module in nnx.iter_modules(model)
        for name, value in settings_in_format_1(module).items()
        if getattr(module, name) != value
    ]


def _nesting_chains(model: nnx.Module) -> list[Chain]:
    """In format 1 a chain held no chain, not even one with methods of its own."""
    chains = (module for _, module in nnx.iter_modules(model) if isinstance(module, Chain))
    return [chain for chain in chains if any(isinstance(x, Chain) for x in chain.layers)]


def _opened(gamma: InContextMap) -> list[InContextMap]:
    if not isinstance(gamma, Chain):
        return [gamma]
    return [inner for layer in gamma.layers for inner in _opened(layer)]
