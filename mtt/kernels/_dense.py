"""The reference kernel."""

from dataclasses import dataclass
from typing import final

from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._softmax import clean, integrals, logits, peak, ratio


@final
@dataclass(frozen=True)
class Dense(Kernel):
    """The formula as it is written. It holds all m × n logits at once."""

    def _average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        k, v = clean(k, v, w, times)
        s = logits(q, k, times)
        return ratio(*integrals(s, v, w, peak(s, w[..., None, None, :])))
