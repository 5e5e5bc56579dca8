"""Sets the units of a network's outputs, from the targets, if the objective confirms them.

The output may stand for the target, for a displacement towards it, or for something else, such as
a logit or a log-rate. So each guess is tried on the objective, and kept only if the loss is least
near it.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np

from mtt.training._guesses import Guess, guesses_for
from mtt.training._input_units import NewNetwork
from mtt.training._samples import Sample

_NEAR, _FAR = 4, 8  # in scales; between these two shifts of the output, the loss must rise
_ALIKE = 0.05  # two rises of the loss count as alike down to this ratio
_ROUNDING = 1e-3  # a smaller relative rise may come from rounding alone


def set_output_units(
    networks: list[NewNetwork], samples: list[Sample], loss: Callable[[], float]
) -> None:
    """Give the last network the first guess that the loss confirms, if there is one.

    Each guess is also tried on all the networks that are like it, as in an ensemble.

    Args:
        networks: The model's new networks, in the order in which it calls them.
        samples: Some batches of training examples.
        loss: Computes the model's loss on some of those, with the units as they then are.
    """
    last = networks[-1]
    alike = [
        x for x in networks if (x.out_dim, x.units.residual) == (last.out_dim, last.units.residual)
    ]
    groups = [[last], alike] if len(alike) > 1 else [[last]]
    guesses = list(guesses_for(last, samples))
    if not guesses:
        return
    old_loss = loss()
    for guess, group in itertools.product(guesses, groups):
        trial = _Trial(group, loss, old_loss)
        if trial.keeps_for_all_columns(guess) or trial.keeps(guess):
            return
        trial.undo()


class _Trial:
    """Tries a guess on the output units of some networks."""

    def __init__(self, group: list[NewNetwork], loss: Callable[[], float], old_loss: float) -> None:
        self._group = group
        self._loss = loss
        self._old = [jax.device_get(x.units.outputs.of_columns(x.out_dim)) for x in group]
        self._old_loss = old_loss

    def keeps(self, guess: Guess) -> bool:
        """Set the guess on the leading columns, and tell whether the loss confirms it."""
        rise = self._rise(guess)
        if not rise:
            return False
        # Far too wide a guess also has a minimum within it, but starts at a far higher loss.
        worsening = self._loss_at(guess, 0) - self._old_loss
        is_too_wide = worsening > min(rise, abs(self._old_loss))  # never, if the old loss is NaN
        return not is_too_wide

    def keeps_for_all_columns(self, guess: Guess) -> bool:
        """Likewise, for several outputs for each column of the target, such as its quantiles.

        The further outputs must matter to the loss as the first do, which error bars do not.
        """
        shift, scale = guess
        copies, rest = divmod(self._group[0].out_dim, len(scale))
        if copies == 1 or rest:
            return False
        is_first = np.arange(copies * len(scale)) < len(scale)
        # The outputs may be ordered as (a, b, a, b), or as (a, a, b, b).
        for spread_out in [np.tile] if len(scale) == 1 else [np.tile, np.repeat]:
            whole = spread_out(shift, copies), spread_out(scale, copies)
            rises = self._rise(whole, is_first), self._rise(whole, ~is_first) / (copies - 1)
            if min(rises) > _ALIKE * max(rises) and self.keeps(whole):
                return True
        return False

    def undo(self) -> None:
        """Restore the units from before the trial."""
        for network, old in zip(self._group, self._old, strict=True):
            network.units.outputs.set(*old)

    def _rise(self, guess: Guess, shifted: np.ndarray | bool = True) -> float:
        """Shift these columns away from the guess on both sides, and return the lesser rise.

        It is 0 unless the loss rises on both sides, so that its minimum lies between them.
        """
        near, far = (
            np.array([self._loss_at(guess, side * offset * shifted) for side in (-1, 1)])
            for offset in (_NEAR, _FAR)
        )
        with np.errstate(invalid="ignore"):  # a loss may be infinite, and NaN confirms nothing
            rises = far - near
        return rises.min() if (rises > _ROUNDING * np.abs(near)).all() else 0

    def _loss_at(self, guess: Guess, offset: np.ndarray | float) -> float:
        """Set the guess on the leading columns, shift it by so many scales, and return the loss."""
        shift, scale = guess
        offset = np.broadcast_to(offset, scale.shape)
        for network, (old_shift, old_scale) in zip(self._group, self._old, strict=True):
            units = network.units
            # A displacement in standardised coordinates is scaled for each measure already.
            columns = slice(units.standardized if units.residual else 0, len(scale))
            new_shift, new_scale = old_shift.astype(float), old_scale.astype(float)
            new_shift[columns], new_scale[columns] = shift[columns], scale[columns]
            new_shift, new_scale = units.outputs.allowed(new_shift, new_scale)
            new_shift[columns] += offset[columns] * new_scale[columns]
            units.outputs.set(new_shift, new_scale)
        return self._loss()
