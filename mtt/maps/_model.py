"""`Model`, the base class of everything that mtt trains, evaluates and saves."""

from typing import Self

from flax import nnx
from jaxtyping import PyTree

from mtt._util import describe
from mtt.kernels import Kernel, check_kernel
from mtt.maps import _display
from mtt.measure import Geometry
from mtt.saving import is_builtin, refuse_old_pickle


class Model(nnx.Module):
    """The base class of everything that mtt trains, evaluates and saves.

    A model is a flax module, and so a pytree that you can pass through `jax.jit`, `jax.grad` and
    `jax.vmap`. Subclass it for a model that is not an in-context map, such as one that puts several
    networks together. To write a layer, subclass `InContextMap` or `Mixer` instead.

    A subclass must do three things:

    - Define `__call__(self, mu)`, for one prediction for the whole measure, or
      `__call__(self, mu, x)`, for a row of output at each query. It handles one example, as `fit`
      and `evaluate` batch it with `jax.vmap`, and it returns an array, a `Measure` or a
      `Prediction`. If it has a parameter `key`, it gets a random key in training. If it has
      `times`, it gets the times of the queries.
    - Keep its state in attributes: `nnx.Param` for what `fit` should train, and `nnx.List` for a
      list of modules. Store a tied part once, and keep no random key. There is no need to call
      `super().__init__()`.
    - Be pure JAX, and weigh each atom by `mu.weights`. A measure may be padded with atoms of weight
      0, which must not change the result.

    It may also define `given`, to take a condition, and set `fit_defaults` to a `FitDefaults`. If
    it predicts places on a torus or on the sphere, it should define `output_geometry`.
    For a model around one in-context map, subclass `Head`, which passes both on to that map.
    Decorate the class with `mtt.register`, and `mtt.load` will need no skeleton for it.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> class Spread(mtt.Model):
    ...     def __call__(self, mu):
    ...         return jnp.trace(mu.covariance())
    >>> Spread()(mtt.Measure([[0], [4]])).item()
    4.0
    """

    def given(self, c: PyTree) -> "Model":
        """Return the model under the condition c, such as a dose, a time or a second measure.

        A network built with `covariates=` takes a vector, and heads, chains and networks pass c
        on to the parts that take one. Define this method, and your own model gets whatever pytree
        an example holds as `given`. The result shares the model's parameters.

        >>> import numpy as np
        >>> from flax import nnx
        >>> import mtt
        >>> model = mtt.Transformer(2, 1, width=8, depth=1, covariates=3, rngs=nnx.Rngs(0))
        >>> mtt.Readout(model).given([0, 1, 0])(mtt.Measure(np.eye(2))).shape
        (1,)
        """
        raise unwanted(self, c)

    def with_kernel(self, kernel: Kernel | None) -> Self:
        """Return a copy in which every attention layer runs on `kernel`.

        Args:
            kernel: One of `mtt.kernels`, or `None` to let mtt choose for each call.

        >>> from flax import nnx
        >>> import mtt
        >>> mtt.Attention(2, rngs=nnx.Rngs(0)).with_kernel(mtt.kernels.Dense()).kernel
        Dense()
        """
        check_kernel(kernel)
        copy = nnx.clone(self)
        for _, module in nnx.iter_modules(copy):
            has_kernel = isinstance(vars(module).get("kernel", False), Kernel | None)
            if isinstance(module, Model) and has_kernel:
                module.kernel = kernel  # pyright: ignore[reportAttributeAccessIssue]
        return copy

    def takes_condition(self) -> bool:
        """Return whether `given` accepts a condition. By default, it does if a subclass has one."""
        return type(self).given is not Model.given

    def input_geometry(self) -> Geometry:
        """Return the `Geometry` of the points that the model takes. A `Flow` adopts its field's.

        >>> from flax import nnx
        >>> import mtt
        >>> mtt.GeometricTransformer(3, 2, space=2, period=1, rngs=nnx.Rngs(0)).input_geometry()
        Geometry(space=2, period=(1.0, 1.0), sphere=False)
        """
        return Geometry()

    def output_geometry(self) -> Geometry:
        """Return the `Geometry` of the points that the model predicts, in which they are scored.

        It is flat, unless the model moves its input, as a flow or a residual network does.

        >>> import mtt
        >>> mtt.Flow(mtt.Pointwise(abs), sphere=True).output_geometry().sphere
        True
        """
        return Geometry()

    def __copy__(self) -> Self:
        # The default would build one of mtt's models again, from the description that is pickled.
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __setstate__(self, state: dict[str, object]) -> None:
        # mtt's own classes are pickled as descriptions, so only a pickle of mtt 0.1 sets a state.
        if is_builtin(type(self)):
            refuse_old_pickle(self, state)
        super().__setstate__(state)

    def __repr__(self) -> str:
        return f"{_display.call_of(self)}  # {_display.count(self):,} parameters"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return _display.html(self)


def unwanted(model: object, c: PyTree) -> ValueError:
    """Return the error for a condition that the model has no use for."""
    if not isinstance(model, nnx.Module):
        return ValueError(
            f"This function takes no condition, but was given {describe(c)}. "
            "Give it a parameter named given, or leave the condition out."
        )
    return ValueError(
        f"This {type(model).__name__} takes no condition, but was given {describe(c)}. Build its "
        "network with covariates=, define given(c) in a model of your own, or leave it out."
    )
