"""SOAP (Vyas et al., arXiv 2409.11321): Adam, in the eigenbases of Shampoo's two covariances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from mtt._jax import highest_precision
from mtt._util import check_counts, check_positive, is_traced
from mtt.training._stacking import Matrices, rows_of_leaves, stacked, unstacked

Squares = Float[Array, "count size size"]

# Added to the spectrum, as a share of its sum. Where no gradient has gone yet, the basis then stays
# as it is, and does not follow rounding errors.
_DAMPING = 1e-7
_MAX_SIDE = 512
_UNCLIPPED = 10  # the first steps, which only measure the size of a usual gradient


def soap(
    learning_rate: float | optax.Schedule,
    *,
    b1: float = 0.95,
    b2: float = 0.97,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    every: int = 10,
    max_side: int = _MAX_SIDE,
    clip: float | None = 2.0,
) -> optax.GradientTransformation:
    """The SOAP optimiser of Vyas et al., as an optax transformation.

    For a matrix with the gradient G, let L and R hold the eigenvectors of the running means of
    G Gᵀ and Gᵀ G. SOAP runs Adam on Lᵀ G R, whose entries are far less correlated than those of G,
    and rotates the step back. An array with more axes is a stack of matrices, such as one for each
    head. Vectors and numbers get plain Adam.

    One huge gradient, as a likelihood gives now and then, would fill all these running means, and
    throw training off. So a gradient is clipped to a multiple of the usual norm, which is the root
    mean square of the recent ones. That rule does not depend on the unit of the loss.

    `fit` uses it by default, with a schedule. For `optax.inject_hyperparams`, list `every`
    and `max_side` as `static_args`.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the mean gradient.
        b2: The decay of the second moments and of the covariances.
        eps: Added to the root of the second moments.
        weight_decay: The share of each parameter to take off, per unit of learning rate.
        every: The steps between two updates of L and R, each one round of the power method. They
            start as the identity.
        max_side: A longer side is not rotated. So the work for each parameter is of the order of
            `max_side` at most, however large its matrix.
        clip: The largest norm of a gradient, as a multiple of the usual one, after the first ten
            steps. `None` clips nothing, as in the paper.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> optimizer = mtt.soap(0.1)
    >>> matrix = jnp.ones((2, 2))
    >>> updates, state = optimizer.update(matrix, optimizer.init(matrix))
    >>> print(f"{updates[0, 0]:.4f}")
    -0.1000
    """
    for name, decay in (("b1", b1), ("b2", b2)):
        if not is_traced(decay) and not 0 <= decay < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, got {decay}.")
    check_positive(eps=eps)
    if not callable(learning_rate):
        check_positive(learning_rate=learning_rate)
    check_counts(every=every)
    check_counts(least=0, max_side=max_side)
    if clip is not None and not is_traced(clip) and not clip >= 1:
        raise ValueError(f"clip must be at least 1, or None, got {clip}.")
    rule = _Rule(b1, b2, eps, every, max_side, clip)
    decays = is_traced(weight_decay) or weight_decay  # without any, no parameters need be passed
    return optax.chain(
        optax.GradientTransformation(lambda params: _init(max_side, params), rule.update),
        optax.add_decayed_weights(weight_decay) if decays else optax.identity(),
        optax.scale_by_learning_rate(learning_rate),
    )


class _Side(NamedTuple):
    """The covariance of the gradients' rows or columns, and an estimate of its eigenvectors."""

    covariance: Squares
    basis: Squares


class _Moments(NamedTuple):
    """The running means for one stack of matrices. A side that is not rotated is `None`."""

    mean: Matrices
    squares: Matrices  # of the rotated gradients
    left: _Side | None
    right: _Side | None


class SoapState(NamedTuple):
    """The number of steps so far, and the moments of each stack of matrices."""

    steps: Int[Array, ""]
    moments: list[_Moments]


def reordered(state: SoapState, leaves: list[Array], order: list[int]) -> SoapState:
    """Return the state for these leaves, given that for `[leaves[i] for i in order]`."""
    before = rows_of_leaves([leaves[i] for i in order], _MAX_SIDE)
    after = rows_of_leaves(leaves, _MAX_SIDE)
    if list(map(len, after)) != [len(moments.mean) for moments in state.moments]:
        return state  # it has its own `max_side`, or trains only some of the leaves

    def moved(moments: _Moments, old_owners: np.ndarray, owners: np.ndarray) -> _Moments:
        rows = np.empty_like(owners)
        rows[owners.argsort(kind="stable")] = np.take(order, old_owners).argsort(kind="stable")
        return jax.tree.map(lambda stack: np.asarray(stack)[rows], moments)

    return state._replace(moments=list(map(moved, state.moments, before, after)))


@jax.jit(static_argnums=0)
def _init(max_side: int, params: optax.Params) -> SoapState:
    def side(stack: Matrices, size: int) -> _Side | None:
        if not 1 < size <= max_side:
            return None
        identity = jnp.tile(jnp.eye(size, dtype=stack.dtype), (stack.shape[0], 1, 1))
        return _Side(jnp.zeros_like(identity), identity)

    def start(stack: Matrices) -> _Moments:
        _, rows, columns = stack.shape
        zeros = jnp.zeros(stack.shape, stack.dtype)
        return _Moments(zeros, zeros, side(stack, rows), side(stack, columns))

    stacks = jax.eval_shape(lambda: stacked(params, max_side))
    return SoapState(jnp.zeros((), jnp.int32), list(map(start, stacks)))


class _Rule(NamedTuple):
    b1: float
    b2: float
    eps: float
    every: int
    max_side: int
    clip: float | None

    @highest_precision  # or the bases would not stay orthogonal
    def update(
        self, updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, SoapState]:
        assert isinstance(state, SoapState)
        count = jnp.asarray(optax.safe_increment(state.steps))
        gradients = self._clipped(stacked(updates, self.max_side), state)
        pairs = zip(gradients, state.moments, strict=True)
        moments = [self._observe(G, old) for G, old in pairs]
        steps = [self._step(new, count) for new in moments]
        moments = jax.lax.cond(
            count % self.every == 0, lambda: list(map(_refreshed, moments)), lambda: moments
        )
        return unstacked(steps, updates, self.max_side), SoapState(count, moments)

    def _clipped(self, gradients: list[Matrices], state: SoapState) -> list[Matrices]:
        if self.clip is None:
            return gradients
        # The bases are orthogonal, so the second moments add up to the running mean of |G|².
        mean_square = sum(moments.squares.sum() for moments in state.moments)
        usual = jnp.sqrt(mean_square / (1 - self.b2 ** jnp.maximum(state.steps, 1)))
        norm = optax.tree.norm(gradients)
        is_outlier = (state.steps >= _UNCLIPPED) & (usual > 0) & (norm > self.clip * usual)
        factor = jnp.where(is_outlier, self.clip * usual / norm, 1)
        return [factor.astype(G.dtype) * G for G in gradients]

    def _observe(self, G: Matrices, old: _Moments) -> _Moments:
        def with_rows_of(A: Matrices, side: _Side | None) -> _Side | None:
            if side is None:
                return None
            return side._replace(covariance=_blend(side.covariance, A @ A.mT, self.b2))

        return _Moments(
            mean=_blend(old.mean, G, self.b1),
            squares=_blend(old.squares, _rotated(G, old) ** 2, self.b2),
            left=with_rows_of(G, old.left),
            right=with_rows_of(G.mT, old.right),
        )

    def _step(self, moments: _Moments, count: Int[Array, ""]) -> Matrices:
        """Take Adam's step in the eigenbases, and rotate it back."""
        mean = _rotated(moments.mean, moments) / (1 - self.b1**count)
        squares = moments.squares / (1 - self.b2**count)
        return _rotated_back(mean / (jnp.sqrt(squares) + self.eps), moments)


def _blend(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _rotated(A: Matrices, moments: _Moments) -> Matrices:
    """Lᵀ A R."""
    if moments.left is not None:
        A = moments.left.basis.mT @ A
    if moments.right is not None:
        A = A @ moments.right.basis
    return A


def _rotated_back(A: Matrices, moments: _Moments) -> Matrices:
    """L A Rᵀ."""
    if moments.left is not None:
        A = moments.left.basis @ A
    if moments.right is not None:
        A = A @ moments.right.basis.mT
    return A


def _refreshed(moments: _Moments) -> _Moments:
    """Improve the two bases, and sort the second moments into the new order of their vectors."""
    mean, squares, left, right = moments
    if left is not None:
        left, order = _power_step(left)
        squares = _columns(squares.mT, order).mT
    if right is not None:
        right, order = _power_step(right)
        squares = _columns(squares, order)
    return _Moments(mean, squares, left, right)


@jax.jit  # so that sides of one size are traced once
def _power_step(side: _Side) -> tuple[_Side, Int[Array, "count size"]]:
    """One round of orthogonal iteration, on the vectors in order of falling eigenvalue."""
    covariance, basis = side
    trace = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None]
    images = covariance @ basis / jnp.where(trace == 0, 1, trace)
    eigenvalues = jnp.abs((basis * images).sum(1))  # so that any padding stays last
    order = jnp.argsort(-eigenvalues)
    # One at a time: on a CPU, jaxlib 0.10 deadlocks when each thread is in a batched QR.
    basis, _ = jax.lax.map(jnp.linalg.qr, _columns(images + _DAMPING * basis, order))
    return _Side(covariance, basis), order


def _columns(A: Matrices, order: Int[Array, "count columns"]) -> Matrices:
    return jnp.take_along_axis(A, order[:, None], axis=2, mode="promise_in_bounds")
