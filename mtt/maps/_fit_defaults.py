"""How a model says that it is best trained."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, final, get_args

from mtt._util import check_positive, describe

OptimizerName = Literal["adamw", "soap"]


@final
@dataclass(frozen=True)
class FitDefaults:
    """The optimiser and the loss that `fit` uses for a model, unless its arguments say otherwise.

    Give your model's class one of these as the attribute `fit_defaults`. A head or a chain follows
    the outermost of its parts that has one.

    Args:
        optimizer: "soap" or "adamw". With `None`, `fit` takes SOAP for a model that is trained
            from scratch, and AdamW for one that it fine-tunes.
        learning_rate: The peak learning rate. The default is the optimiser's own.
        root_loss: Whether to train on `Supervised(root=True)` if a function computes the targets.
            Targets that are given may be noisy, so they keep the squared error.

    >>> import mtt
    >>> class Scale(mtt.Model):
    ...     fit_defaults = mtt.FitDefaults("adamw", learning_rate=1e-3)
    >>> Scale.fit_defaults.optimizer
    'adamw'
    """

    optimizer: OptimizerName | None = None
    _: KW_ONLY
    learning_rate: float | None = None
    root_loss: bool = False

    def __post_init__(self) -> None:
        if self.optimizer not in (None, *get_args(OptimizerName)):
            raise ValueError(
                f'There is no optimiser named {describe(self.optimizer)}. Choose "adamw" or '
                '"soap", or pass fit an optimiser of optax, such as optax.adam(1e-3).'
            )
        if self.learning_rate is not None:
            check_positive(learning_rate=self.learning_rate)
