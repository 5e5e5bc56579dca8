"""`Model`: what mtt trains, evaluates and saves."""

from typing import Self

from flax import nnx
from jaxtyping import PyTree

from mtt._jax import mend_tabulate
from mtt._util import describe, settings_in_format_1
from mtt.kernels import Kernel, check_kernel
from mtt.maps import _display

mend_tabulate()


class Model(nnx.Module):
    """Anything that mtt trains, evaluates and saves: an in-context map, or a head on one.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> class Spread(mtt.Model):
    ...     def __call__(self, mu):
    ...         return jnp.trace(mu.covariance())
    >>> Spread()(mtt.Measure([[0], [4]])).item()
    4.0
    """

    def given(self, c: PyTree) -> "Model":
        """The model under the condition c, such as a dose, a time or a second measure.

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
        """A copy in which every attention layer runs on `kernel`."""
        check_kernel(kernel)
        copy = nnx.clone(self)
        for _, module in nnx.iter_modules(copy):
            has_kernel = isinstance(vars(module).get("kernel", False), Kernel | None)
            if isinstance(module, Model) and has_kernel:
                module.kernel = kernel  # pyright: ignore[reportAttributeAccessIssue]
        return copy

    def takes_condition(self) -> bool:
        return type(self).given is not Model.given

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        for name, value in settings_in_format_1(self).items():
            if name not in state:
                setattr(self, name, value)

    def __repr__(self) -> str:
        return f"{_display.call_of(self)}  # {_display.count(self):,} parameters"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return _display.html(self)


def unwanted(model: object, c: PyTree) -> ValueError:
    """The error for a condition that the model has no use for."""
    if not isinstance(model, nnx.Module):
        return ValueError(
            f"This function takes no condition, but was given {describe(c)}. "
            "Give it a parameter named given, or leave the condition out."
        )
    return ValueError(
        f"This {type(model).__name__} takes no condition, but was given {describe(c)}. Build its "
        "network with covariates=, define given(c) in a model of your own, or leave it out."
    )
