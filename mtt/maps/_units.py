"""The change of units between a user's data and the numbers that a network works with."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mtt._util import check_counts
from mtt.measure import Measure

OnHost = Float[np.ndarray, " d"]

_REACH = 4  # in a network's units, where most values lie within [−1, 1]


class Constant(nnx.Variable[Array]):
    """An array that is saved with a model. It is no `nnx.Param`, so no optimiser moves it."""


class Scaling(nnx.Module):
    """The map x ↦ (x − shift) / scale on each column. It starts as the identity."""

    def __init__(self, dim: int) -> None:
        self.shift = Constant(jax.device_put(np.zeros(dim, np.float32)))
        self.scale = Constant(jax.device_put(np.ones(dim, np.float32)))

    def __call__(self, x: Float[Array, "*m d"]) -> Float[Array, "*m d"]:
        """Convert x from the user's units to the network's."""
        shift, scale = self.of_columns(x.shape[-1])
        return ((x - shift) / scale).astype(x.dtype)

    def inverse(self, y: Float[Array, "*m d"]) -> Float[Array, "*m d"]:
        """Convert y from the network's units to the user's."""
        shift, scale = self.of_columns(y.shape[-1])
        return (shift + scale * y).astype(y.dtype)

    def of_columns(self, count: int) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """Return the shift and the scale of each of `count` columns, with no gradient."""
        return jax.lax.stop_gradient((self.shift[...], self.scale[...]))

    def allowed(self, shift: OnHost, scale: OnHost) -> tuple[OnHost, OnHost]:
        """Return the nearest shift and scale that the network's symmetry allows."""
        return shift, scale

    def set(self, shift: OnHost, scale: OnHost) -> None:
        """Replace the two arrays. They are float32, unless that would round the shift too much."""
        needs_float64 = (np.abs(shift) > 1e5 * scale).any() and jax.config.values["jax_enable_x64"]
        dtype = np.float64 if needs_float64 else np.float32
        self.shift = Constant(jax.device_put(np.asarray(shift, dtype)))
        self.scale = Constant(jax.device_put(np.asarray(scale, dtype)))


class VectorScaling(Scaling):
    """The same for rows that begin with vectors of any dimension, which each have one entry."""

    def __init__(self, dim: int, vectors: int) -> None:
        super().__init__(dim)
        self.vectors = vectors

    def of_columns(self, count: int) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        shift, scale = super().of_columns(count)
        entries = self._entries(count)
        return shift[entries], scale[entries]

    def allowed(self, shift: OnHost, scale: OnHost) -> tuple[OnHost, OnHost]:
        """Give each vector no shift, and a scale by which it is as long as a typical one in ℝ²."""
        entries = self._entries(len(shift))
        sizes = np.sqrt(np.bincount(entries, shift**2 + scale**2) / 2)[entries]
        is_vector = entries < self.vectors
        return np.where(is_vector, 0, shift), np.where(is_vector, sizes, scale)

    def set(self, shift: OnHost, scale: OnHost) -> None:
        _, first_columns = np.unique(self._entries(len(shift)), return_index=True)
        super().set(shift[first_columns], scale[first_columns])

    def _entries(self, count: int) -> Int[np.ndarray, " count"]:
        """Say which entry each of `count` columns belongs to."""
        entries = np.arange(self.shift.shape[0])
        d = 1 + (count - len(entries)) // max(self.vectors, 1)
        return entries.repeat(np.where(entries < self.vectors, d, 1))


class Units(nnx.Module):
    """A shift and a scale for each column of a network's points, covariates and outputs.

    A network learns best from numbers of about unit size. So each of mtt's networks holds one of
    these as its attribute `units`, and converts on the way in and on the way out:

        Λ(μ, x) = outputs.inverse(body(points♯μ, points(x)))

    New units are the identity. The network's first `fit` sets them from the training examples, and
    they never change after that. A module of your own gets the same if it holds them as `units`,
    passes its context through `context`, and converts its queries and outputs as above. It may
    also pass the converted points through `tempered`, as mtt's networks do at their first layer.

    Args:
        in_dim: The dimension of the points.
        out_dim: The dimension of the outputs.
        covariate_dim: The length of the network's vector of covariates.
        space: How many leading coordinates distance is measured in. They share one scale, so that
            distances keep their proportions.
        standardized: How many leading coordinates the network standardises for each measure by
            itself. Their units stay the identity.
        residual: Whether the output is a displacement, which the network adds to the query.
        vectors: For a network that turns with places of any dimension, the number of vectors with
            which its output begins. `in_dim` and `out_dim` then count the place and each vector as
            one. Those are scaled as a whole, and never shifted.

    Attributes:
        points: The conversion of atoms and queries. Like the next two, it has the arrays `shift`
            and `scale`. A call gives (x − shift) / scale, and `inverse` undoes that.
        covariates: The conversion of the covariates, or `None` if there are none.
        outputs: The conversion of the outputs.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> points = np.random.default_rng(0).normal(500, 40, (20, 8, 1))
    >>> data = mtt.Dataset(mtt.Measure(points), points / 1e6)
    >>> model = mtt.ContextFree(1, 1, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> units = mtt.fit(model, data, steps=1, progress=False).model.units
    >>> print(f"{units.points.shift[0]:.0e} {units.outputs.shift[0]:.0e}")
    5e+02 5e-04
    """

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        covariate_dim: int = 0,
        space: int = 0,
        standardized: int = 0,
        residual: bool = False,
        vectors: int | None = None,
    ) -> None:
        check_counts(in_dim=in_dim, out_dim=out_dim)
        check_counts(least=0, covariate_dim=covariate_dim, space=space, standardized=standardized)
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.covariate_dim = covariate_dim
        self.space = space
        self.standardized = standardized
        self.residual = residual
        self.vectors = vectors
        self.points = Scaling(in_dim) if vectors is None else VectorScaling(in_dim, 1)
        self.covariates = Scaling(covariate_dim) if covariate_dim else None
        self.outputs = Scaling(out_dim) if vectors is None else VectorScaling(out_dim, vectors)
        self.has_far_values = _flag(False)
        self.is_set = _flag(False)

    def output_columns(self, dim: int) -> int:
        """Count the columns of the output, for points of this dimension."""
        return self.out_dim + (self.vectors or 0) * (dim - self.in_dim)

    def context(
        self, mu: Measure, c: Float[Array, " covariates"] | None = None
    ) -> tuple[Measure, Float[Array, " covariates"] | None]:
        """Convert a context and its covariates to the network's units.

        `fit` watches this call to learn what the network receives.
        """
        if c is not None and self.covariates is not None:
            c = self.covariates(c)
        return mu.with_points(self.points(mu.points)), c

    def tempered(self, z: Float[Array, "*m d"]) -> Float[Array, "*m d"]:
        """Bring far values within a layer's reach, if the training data has any.

        z is in the network's units. Within ±4 it is unchanged, and beyond that it grows only as
        its logarithm. So far values keep their order, and do not drown the other columns.
        """
        has_far_values = jax.lax.stop_gradient(self.has_far_values[...]) > 0
        excess = jnp.where(has_far_values, jnp.maximum(jnp.abs(z) / _REACH, 1), 1)
        return jnp.where(excess > 1, jnp.sign(z) * _REACH * (1 + jnp.log(excess)), z)

    def expect(self, z: Float[np.ndarray, "m d"]) -> None:
        """Note some training inputs, in the network's units. Far ones turn `tempered` on."""
        if (np.abs(z) > _REACH).any():
            self.has_far_values = _flag(True)

    def freeze(self) -> None:
        """Keep the present units, so that `fit` leaves them alone."""
        self.is_set = _flag(True)


def _flag(value: bool) -> Constant:
    """Hold a truth value as a float, because `jax.grad` refuses a boolean leaf."""
    return Constant(jax.device_put(np.float32(value)))
