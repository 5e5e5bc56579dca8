"""The reference kernel."""

from dataclasses import dataclass
from typing import final

from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._softmax import clean, integrals, logits, peak, ratio


@final
@dataclass(frozen=True)
class Dense(Kernel):
    """The formula as it is written. It holds all m × n logits at once.

    >>> dense = mtt.kernels.Dense()
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=dense).item():.3f}")
    3.000
    """

    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        k, v = clean(k, v, w, times)
        s = logits(q, k, times)
        shift = peak(s, w[..., None, None, :])
        numerator, mass = integrals(s, v, w, shift)
        return ratio(numerator, mass)
