"""Whether the transformer alone is ahead of the other methods by more than chance."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.stats import binomtest, t

TRANSFORMER = "transformer"
BLEND = "blend"
Verdict = Literal["win", "loss", "no clear difference"]
Errors = dict[str, Float[np.ndarray, " examples"]]  # by the name of the figure

_LEVEL = 0.95
_SPREADS = 0.8, 1.25  # a prediction outside these is no likeness of the truth, however it scores


class Lead(NamedTuple):
    """How much less the model errs than a baseline does, with its paired interval."""

    baseline: str
    figure: str
    mean: float
    low: float
    high: float
    is_sound: bool

    @property
    def is_clear(self) -> bool:
        """Whether it is more than chance, either way."""
        return self.is_sound and (self.low > 0 or self.high < 0)

    def __str__(self) -> str:
        words = f"over {self.baseline} in {self.figure} is {self.mean:.3g}"
        if not self.is_sound and not self.low <= 0 <= self.high:
            return f"{words}, but it rests on too few groups"
        return f"{words}, with a {_LEVEL:.0%} interval from {self.low:.3g} to {self.high:.3g}"


def distance_for(dim: int, loss: str) -> str:
    """Name the distance that decides between measures.

    Above one dimension, W₁ and W₂ between samples reward a prediction that is too narrow.
    """
    on_a_line = {"w1": "W1", "w2": "W2", "sinkhorn": "W2"}
    return on_a_line.get(loss, "energy") if dim == 1 else "energy"


def judged(
    errors: dict[str, Errors], families: Int[np.ndarray, " examples"], spread: float | None
) -> tuple[Verdict, list[str]]:
    """The verdict on each method's errors, and the reasons for it."""
    owners = np.unique(families, return_inverse=True)[1]
    doubts = []
    if spread is not None and not _SPREADS[0] <= spread <= _SPREADS[1]:
        doubts.append(
            f"The predictions have {spread:.2f} of the true spread, which rules out a win."
        )
    if not owners.any():
        single = "No clear difference: one group, or one set of related groups, gives no interval."
        return "no clear difference", [single, *doubts]

    leads = [
        _lead(baseline, figure, theirs[figure] - ours, owners)
        for baseline, theirs in errors.items()
        for figure, ours in errors[TRANSFORMER].items()
        if baseline not in (TRANSFORMER, BLEND)
    ]
    losses = [lead for lead in leads if lead.is_clear and lead.mean < 0]
    if losses:
        worst = min(losses, key=lambda lead: lead.mean)
        winners = ", ".join(dict.fromkeys(lead.baseline for lead in losses))
        return "loss", [f"A baseline wins: {winners}. The {TRANSFORMER}'s lead {worst}.", *doubts]
    unclear = [lead for lead in leads if not lead.is_clear]
    closest = min(unclear or leads, key=lambda lead: lead.mean)
    if unclear or doubts:
        return "no clear difference", [
            f"No clear difference. The {TRANSFORMER}'s lead {closest}.",
            *doubts,
        ]
    return "win", [f"The {TRANSFORMER} beats every baseline. Its smallest lead {closest}."]


def _lead(
    baseline: str,
    figure: str,
    differences: Float[np.ndarray, " examples"],
    owners: Int[np.ndarray, " examples"],
) -> Lead:
    """Student's interval is too narrow for a few rights and wrongs, so those need a sign test."""
    mean, low, high = mean_interval(differences, owners)
    is_sound = True
    if low == high or np.isin(differences, (-1, 0, 1)).all():
        totals = np.bincount(owners, differences)
        count = np.count_nonzero(totals)
        is_sound = count > 0 and binomtest(int((totals > 0).sum()), count).pvalue < 1 - _LEVEL
    return Lead(baseline, figure, mean, low, high, bool(is_sound))


def mean_interval(
    values: Float[np.ndarray, " examples"], families: Int[np.ndarray, " examples"]
) -> tuple[float, float, float]:
    """Return the mean over the examples, and Student's interval for it."""
    mean, freedom = values.mean(), len(np.unique(families)) - 1
    reach = t.ppf((1 + _LEVEL) / 2, freedom) * standard_error(values, families)
    return float(mean), float(mean - reach), float(mean + reach)


def standard_error(
    values: Float[np.ndarray, " examples"], families: Int[np.ndarray, " examples"]
) -> float:
    """Return that of the mean over the examples, in which each family counts as one draw."""
    residuals = np.bincount(np.unique(families, return_inverse=True)[1], values - values.mean())
    count = len(residuals)
    return float(np.sqrt(count / max(count - 1, 1) * residuals @ residuals) / len(values))
