"""How a model says that it is best trained."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, final, get_args

from flax import nnx

from mtt._util import check_positive, describe, warn

OptimizerName = Literal["adamw", "soap"]


@final
@dataclass(frozen=True)
class FitDefaults:
    """What `fit` chooses for a model whose class has one of these as `fit_defaults`.

    A head or a chain follows the outermost of its parts that has one. The arguments of `fit` win.

    Args:
        optimizer: "adamw" or "soap".
        learning_rate: The peak rate of that optimiser. The default is the optimiser's own.
        root_loss: Whether to train on `Supervised(root=True)` if a function computes the targets.
            Targets that are given may be noisy, and keep the squared error.

    >>> import mtt
    >>> class Scale(mtt.Model):
    ...     fit_defaults = mtt.FitDefaults("soap", root_loss=True)
    >>> Scale.fit_defaults == mtt.GeometricTransformer.fit_defaults
    True
    """

    optimizer: OptimizerName = "adamw"
    _: KW_ONLY
    learning_rate: float | None = None
    root_loss: bool = False

    def __post_init__(self) -> None:
        if self.optimizer not in get_args(OptimizerName):
            raise ValueError(
                f'There is no optimiser named {describe(self.optimizer)}. Choose "adamw" or '
                '"soap", or pass fit an optimiser of optax, such as optax.adam(1e-3).'
            )
        if self.learning_rate is not None:
            check_positive(learning_rate=self.learning_rate)


def fine_tuning_rate_of(module: nnx.Module) -> float | None:
    """The least `fine_tuning_rate` of its parts. A part that is already trained states one."""
    stated = (getattr(part, "fine_tuning_rate", None) for _, part in nnx.iter_modules(module))
    rates = [rate for rate in stated if rate is not None]
    for rate in rates:
        check_positive(fine_tuning_rate=rate)
    return min(rates, default=None)


def defaults_of(module: nnx.Module) -> FitDefaults:
    """The module's own, or else those of its outermost part that states any."""
    parts = sorted(nnx.iter_modules(module), key=lambda entry: len(entry[0]))
    for _, part in parts:
        stated = getattr(part, "fit_defaults", None)
        if isinstance(stated, FitDefaults):
            return stated
        if stated is not None:
            warn(
                f"{type(part).__name__}.fit_defaults is {describe(stated)}, which fit ignores. "
                'Write it as in mtt.FitDefaults("soap").'
            )
    return FitDefaults()
