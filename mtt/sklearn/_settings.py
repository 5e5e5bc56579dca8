"""The settings that a user may give an estimator or a run."""

import math
import numbers
from typing import NamedTuple

from mtt._util import check_counts, describe
from mtt.sklearn._data._examples import Schema

_HEADS = "reweighting", "pushforward", "flow"
_OPTIONS = {"model": ("geometric", "plain"), "scale": ("column", "common")}
_COUNTS = "steps", "max_atoms", "width", "depth", "heads", "folds", "members", "space"


class Settings(NamedTuple):
    """The user's choices, where `None` leaves one to mtt. `mtt.fit_table` describes each."""

    head: str | None = None
    loss: str | None = None
    steps: int | None = None
    seed: int = 0
    max_atoms: int | None = None
    width: int | None = None
    depth: int | None = None
    heads: int = 4
    folds: int | None = None
    model: str | None = None
    scale: str | None = None
    noise: float | None = None
    members: int | None = None
    space: int | None = None
    components: int | None = None

    def checked(self, schema: Schema, dim: int | None) -> "Settings":
        """Return them in Python's own types, if they suit the targets and any number of columns."""
        _check_head_and_loss(schema, dim, self.head, self.loss)
        for name, options in _OPTIONS.items():
            if getattr(self, name) not in (None, *options):
                raise ValueError(f"{name} is {' or '.join(options)}, got {getattr(self, name)!r}.")
        check_counts(least=0, seed=self.seed)
        if self.seed >= 2**32:
            raise ValueError(f"seed must be below 2³², got {self.seed}.")
        if self.folds is not None:
            check_counts(least=2, folds=self.folds)
        noise = self.noise
        if noise is not None and not (isinstance(noise, numbers.Real) and 0 <= noise < math.inf):
            raise ValueError(f"noise must be a number from 0 up, got {describe(noise)}.")
        counts = {name: getattr(self, name) for name in _COUNTS if getattr(self, name) is not None}
        check_counts(**counts | {"heads": self.heads})
        whole = {name: int(value) for name, value in counts.items()}
        if dim is not None and whole.get("space", 0) > dim:
            raise ValueError(
                f"space={self.space} counts the leading columns that are a place, and X has {dim}."
            )
        if self.space not in (None, dim) and (self.model, self.head) == ("plain", "pushforward"):
            raise ValueError(
                'The plain transformer would move the features too. Choose head="flow", or the '
                "geometric model."
            )
        if self.components is not None:
            _check_components(self.components, dim, self.space)
            whole["components"] = int(self.components)
        noise = None if noise is None else float(noise)
        return self._replace(seed=int(self.seed), noise=noise, **whole)


def _check_components(components: int, dim: int | None, space: int | None) -> None:
    check_counts(least=0, components=components)
    if dim is not None and components >= dim:
        raise ValueError(
            f"components must be fewer than the {dim:,} columns, got {components:,}. With 0, the "
            "methods take the columns themselves."
        )
    if components and space not in (None, dim):
        raise ValueError("Components would mix the places with the features. Leave one out.")


def _check_head_and_loss(
    schema: Schema, dim: int | None, head: str | None, loss: str | None
) -> None:
    is_measure = schema.kind == "measure"
    if head is not None and not (is_measure and head in _HEADS):
        raise ValueError(
            f"A head is for a target table, and is {' or '.join(_HEADS)}, got {head!r}."
        )
    if head == "flow" and loss is not None:
        raise ValueError(f"The head flow trains by flow matching, and takes no loss, got {loss!r}.")
    if is_measure:
        on_a_line = ["w1", "w2"] if dim in (1, None) else []
        suitable = [*on_a_line, "sinkhorn", "energy"]
    elif len(schema.targets) == 1:
        suitable = ["squared", "absolute", "cross-entropy"]
    else:
        suitable = ["squared", "absolute"]
    if loss is not None and loss not in suitable:
        raise ValueError(f"The loss for this target is {' or '.join(suitable)}, got {loss!r}.")
