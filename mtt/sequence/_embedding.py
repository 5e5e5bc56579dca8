"""The first layer: from an id or features, and a position, to a token."""

from typing import Literal, TypeVar, final, get_args

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Real

from mtt._jax import highest_precision
from mtt._util import (
    AnyArray,
    check_counts,
    check_rngs,
    describe,
    first,
    initial,
    is_traced,
)
from mtt.maps import Conditioned, InContextMap, Points, Times, affine, as_context, query_function
from mtt.measure import Measure
from mtt.models import input_layer
from mtt.sequence._atoms import check_ids, in_table
from mtt.sequence._positions import as_floats, waves
from mtt.sequence._tokenizer import Tokenizer

Positions = Literal["sinusoidal", "learned", "appended", None]
Coordinates = TypeVar("Coordinates", bound=AnyArray)

_EXACT = 2**24  # a float32 holds every whole number up to this


@final
class Embedding(InContextMap):
    """The first layer of a sequence model, which turns each atom and its position into a token.

    The token is a row of a table, or a linear map of the features, plus a vector for the position.
    Give either `vocabulary` or `features`, and pass the embedding to an `Encoder` or a `Decoder`.

    An id or a position that has no row in its table is refused. Under `jax.jit`, where values are
    not known, it gives NaN.

    Args:
        width: The dimension of the tokens.
        vocabulary: The number of ids, for the atoms of `tokens`.
        features: The number of real features of each atom, for a series or an image.
        positions: "sinusoidal" adds `sinusoids`, and "learned" a row of a table. "appended" makes
            the position one more input of the linear layer. `None` leaves it out.
        length: The rows of a learned table. Positions must be whole numbers below it.
        axes: With 0, an atom's position is its time. Otherwise it is that many coordinates after
            the features, as `patches` has two. Each axis gets a table, or a share of the width.
        segments: The number of segments that a token may belong to, if they are told apart.
        tokenizer: A `Tokenizer`, which lets a model take and return text.
        padding: The id that pads sequences, if there is one. `encode` and `pool` give it weight 0
            and no position. A measure in which it has weight is refused.
        exact_angles: Whether sinusoids stay accurate at large positions, such as timestamps. If
            not, each angle is one product in float32, as in most other libraries.
        rngs: The source of the initial parameters.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> embedding = mtt.sequence.Embedding(16, features=2, rngs=nnx.Rngs(0))
    >>> embedding.push(mtt.Measure(np.ones((3, 2)), times=[0.1, 0.25, 4])).points.shape
    (3, 16)
    """

    def __init__(
        self,
        width: int,
        *,
        vocabulary: int | None = None,
        features: int | None = None,
        positions: Positions = "sinusoidal",
        length: int | None = None,
        axes: int = 0,
        segments: int = 0,
        tokenizer: Tokenizer | None = None,
        padding: int | None = None,
        exact_angles: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.width = width
        self.vocabulary = vocabulary
        self.features = features
        self.positions = positions
        self.length = length
        self.axes = axes
        self.segments = segments
        self.tokenizer = tokenizer
        self.padding = padding
        self.exact_angles = exact_angles
        check_rngs(rngs)
        self._check_settings()

        def normal(scale: float, *shape: int) -> nnx.Param[Array]:
            return nnx.Param(initial.normal(scale)(rngs.params(), shape))

        if vocabulary is not None:
            self.table = normal(1, vocabulary, width)
        if features is not None:
            self.linear = input_layer(features, width, rngs)
        if segments:
            self.segment_table = normal(1, segments, width)
        if length is not None:
            self.position_table = normal(1, max(axes, 1), length, width)
        if positions == "appended":
            self.slope = normal(0.1, max(axes, 1), width)  # the linear layer's rows for positions

    def _check_settings(self) -> None:
        sizes = {"vocabulary": self.vocabulary, "features": self.features, "length": self.length}
        given = {name: size for name, size in sizes.items() if size is not None}
        check_counts(width=self.width, **given)
        check_counts(least=0, axes=self.axes, segments=self.segments)
        by_id = self.vocabulary is not None
        if by_id == (self.features is not None):
            raise ValueError("Give either vocabulary=, for ids, or features=, for vectors.")
        if self.positions not in get_args(Positions):
            raise ValueError(
                f"positions must be one of {get_args(Positions)}, got {describe(self.positions)}."
            )
        if (self.positions == "learned") == (self.length is None):
            raise ValueError('positions="learned" needs length=, and the other kinds take none.')
        needs_ids = self.segments or self.tokenizer
        if (self.axes and by_id) or (needs_ids and not by_id):
            raise ValueError("axes= needs features=, and segments= or tokenizer= need vocabulary=.")
        if (self.vocabulary or 0) > _EXACT:  # a point holds its id as a float32
            raise ValueError(f"A vocabulary has at most 2²⁴ ids, got {self.vocabulary}.")
        if self.padding is not None:
            check_counts(least=0, padding=self.padding)
            if self.padding >= (self.vocabulary or 0):
                raise ValueError(
                    f"padding={self.padding} must be an id below vocabulary={self.vocabulary}."
                )
        if self.width < self.axes:
            raise ValueError(f"{self.axes} axes need at least that width, got {self.width}.")
        if not isinstance(self.tokenizer, Tokenizer | None):
            raise ValueError(f"tokenizer must be a Tokenizer, got {describe(self.tokenizer)}.")

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return the embedding as a function of rows, and the pushforward of μ by it."""
        mu = as_context(mu)
        f = query_function(Embedding._embed, mu.dim, self)
        return f, mu.with_points(self._embed(mu.points, mu.times, mu.weights))

    def _embed(self, x: Points, times: Times, weights: Array | None = None) -> Points:
        """Return the tokens of atoms, which come with weights, or of queries, which do not."""
        self._check(x, times, weights)
        dead = jnp.zeros(x.shape[0], bool) if weights is None else weights == 0
        if self.features is None:
            y = _look_up(self.table[...], x[:, 0], dead)
        else:
            y = affine(self.linear, x[:, : self.features])
        if self.padding is not None and weights is not None:
            is_live_padding = (x[:, 0] == self.padding) & ~dead
            y = jnp.where(is_live_padding[:, None], jnp.nan, y)
        if self.segments:
            segments = x[:, 1] if x.shape[1] == 2 else jnp.zeros(x.shape[0])
            y += _look_up(self.segment_table[...], segments, dead)
        if self.positions is None:
            return y
        return y + self._position(self._places(x, times), dead).astype(y.dtype)

    @highest_precision  # or a GPU would merge the appended positions 2,048 and 2,049
    def _position(self, places: Real[Array, "m axes"], dead: Bool[Array, " m"]) -> Points:
        """Return the vector that each atom gains from its position."""
        if self.positions == "learned":
            pairs = zip(self.position_table[...], places.T, strict=True)
            return jnp.stack([_look_up(table, place, dead) for table, place in pairs]).sum(0)
        inexact = (places > _EXACT) | (places < -_EXACT) | jnp.isnan(places)
        places = jnp.where(dead[:, None] & inexact, 0, places)
        if self.positions == "appended":
            return as_floats(places) @ self.slope[...]
        shares = [len(part) for part in np.array_split(np.arange(self.width), places.shape[1])]
        pairs = zip(places.T, shares, strict=True)
        return jnp.hstack([waves(t, share, self.exact_angles) for t, share in pairs])

    def _places(self, x: Coordinates, times: Coordinates | None) -> Coordinates:
        """Return the atoms' positions: their last coordinates if there are axes, or their times."""
        if self.axes:
            return x[..., self.features :]  # pyright: ignore[reportReturnType]
        if times is None:
            raise ValueError(
                f"{self.positions} positions need times. Pass mtt.Measure(..., times=...) or "
                "mtt.sequence.tokens(ids), and times= along with any queries."
            )
        return times[..., None]  # pyright: ignore[reportReturnType]

    def _check(self, x: AnyArray, times: AnyArray | None, weights: AnyArray | None) -> None:
        """Refuse live atoms that have no embedding, as far as their values are known."""
        self._check_dimension(x.shape[-1])
        if is_traced(weights):
            return
        live = np.ones(x.shape[:-1], bool) if weights is None else np.asarray(weights) != 0
        # Under jit, even a slice of a JAX constant would be traced.
        if not is_traced(x):
            x = np.asarray(x)
            self._check_ids(x, live)
            if weights is not None:
                self._check_padding(x, live)
        if times is not None and not is_traced(times):
            times = np.asarray(times)
        if self.positions is not None:
            self._check_positions(self._places(x, times), live)

    def _check_dimension(self, dim: int) -> None:
        if self.features is None:
            allowed = (1, 2) if self.segments else (1,)
            what = "the atoms of mtt.sequence.tokens(ids)"
        else:
            allowed = (self.features + self.axes,)
            what = f"{self.features} features"
            if self.axes:
                what += f" and then {self.axes} coordinates of position"
        if dim not in allowed:
            raise ValueError(f"The embedding takes {what}, got points of dimension {dim}.")

    def _check_ids(self, x: np.ndarray, live: np.ndarray) -> None:
        if self.vocabulary is None:
            return
        check_ids(np.where(live, x[..., 0], 0), self.vocabulary, "the vocabulary")
        if x.shape[-1] == 2:
            segments = np.where(live, x[..., 1], 0)
            check_ids(segments, self.segments, "the table of segments", "segment")

    def _check_padding(self, x: np.ndarray, live: np.ndarray) -> None:
        if self.padding is None:
            return
        bad = live & (x[..., 0] == self.padding)
        if bad.any():
            raise ValueError(
                f"The padding id {self.padding} at index {list(first(bad))} has weight. Make the "
                f"measure with tokens(ids, ids != {self.padding}), or pass encode the ids alone."
            )

    def _check_positions(self, places: AnyArray, live: np.ndarray) -> None:
        if is_traced(places):
            return
        places = np.where(live[..., None], places, 0)
        if self.length is not None:
            _check_places(places, self.length)
        elif self.positions == "appended" or not self.exact_angles:
            as_floats(places)  # for its refusal of what would be rounded


def _check_places(places: np.ndarray, length: int) -> None:
    """Refuse positions that have no row in a learned table of this length."""
    if places.max(initial=0) >= length:
        raise ValueError(
            f"The sequence is longer than the learned table of {length} positions: it reaches "
            f"position {places.max():.15g}, counting from 0. Cut it, or use sinusoidal positions."
        )
    bad = ~np.asarray(in_table(places, length))
    if bad.any():
        raise ValueError(
            f"Learned positions are whole numbers from 0 to {length - 1}, got "
            f"{places[first(bad)]:g}. For real times, use sinusoidal or appended positions."
        )


def _look_up(table: Float[Array, "rows d"], index: Real[Array, " m"], dead: Array) -> Points:
    """Return rows of a table. A live atom that has no row gets NaN, and a dead one row 0."""
    known = in_table(index, len(table))
    rows = table[jnp.where(known, index, 0).astype(jnp.int32)]
    return jnp.where((known | dead)[:, None], rows, jnp.nan)
