"""The result in plain sentences."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax

from mtt.sklearn import Comparison, Learnt, distance_for, effects, mean_interval

_NETWORKS = "transformer", "pooling network", "blend"
_SHIFT = "mean shift"
_PRIORS = {
    "no change": "assuming no change",
    "commonest class": "always naming the commonest class",
    "mean target": "always giving the mean",
}
OF_TRANSFORMER = {
    "win": "The transformer alone is clearly better than every other method.",
    "loss": "The transformer alone is clearly worse than at least one other method.",
    "no clear difference": "The transformer alone shows no clear lead over the other methods.",
}


class Contest(NamedTuple):
    """The names of the methods that the report sets side by side, and of their error."""

    used: str
    baseline: str  # the simple method with the least error
    prior: str
    error: str

    @classmethod
    def of(cls, scores: Comparison, learnt: Learnt) -> "Contest":
        """Find them among a run's figures."""
        figures, examples = scores.figures, learnt.held_out
        names = list(figures["transformer"])
        error = "log loss" if "log loss" in names else names[0]
        if examples.schema.kind == "measure":
            dim = len(learnt.predictor.coding.x.centre)
            error = distance_for(dim, learnt.predictor.loss)
        simple = [method for method in figures if method not in _NETWORKS]
        return cls(
            "blend" if "blend" in figures else "transformer",
            min(simple, key=lambda method: figures[method][error]),
            next(method for method in _PRIORS if method in figures),
            error,
        )


def headline(scores: Comparison, learnt: Learnt, contest: Contest, held_out: str) -> str:
    """Say whether the run's predictions are of any use. `held_out` is what the folds held out."""
    examples, prior = learnt.held_out, _PRIORS[contest.prior]
    what = (
        "the response" if examples.schema.kind == "measure" else ", ".join(examples.schema.targets)
    )
    start = f"For {held_out} that it never saw, mtt"
    if examples.family_count < 2:
        return f"{start} could not be tested: there are too few to tell a gain from chance."

    def interval(rival: str) -> tuple[float, float]:
        gains = _gains(scores, learnt, contest._replace(prior=rival))
        return mean_interval(gains, examples.families)[1:]

    low, high = interval(contest.prior)
    if low > 0:
        # Most treatments share a response, which a shift predicts without telling them apart.
        is_generic = (
            held_out == "treatments" and _SHIFT in scores.figures and interval(_SHIFT)[0] <= 0
        )
        but = f", but not clearly better than a simple {_SHIFT}" if is_generic else ""
        return f"{start} predicts {what} clearly better than {prior}{but}."
    if high < 0:
        return f"{start} predicts {what} worse than {prior}."
    return f"{start} does not predict {what} clearly better than {prior}."


def in_figures(scores: Comparison, contest: Contest) -> str:
    """Give the main figures beside those of the best simple method, and judge the transformer."""
    used, baseline, prior, error = contest
    ours, theirs = scores.figures[used], scores.figures[baseline]
    sentences = []
    if (name := effects.EFFECT_CORRELATION) in ours:
        interval = ""
        if scores.intervals:
            low, high = np.clip(scores.intervals[used][name], -1, 1)
            interval = f", with a 95% interval from {low:.2f} to {high:.2f}"
        sentences.append(f"Predicted and true effects correlate at {ours[name]:.2f}{interval}.")
    if "accuracy" in ours:
        auc = f", and its AUC is {ours['AUC']:.2f}" if "AUC" in ours else ""
        sentences.append(f"mtt names the right class {ours['accuracy']:.0%} of the time{auc}.")
    measure = "energy distance" if error == "energy" else error
    sentences.append(
        f"The error, as {measure}, is {ours[error]:.3g}, and that of {_PRIORS[prior]} is "
        f"{scores.figures[prior][error]:.3g}."
    )
    if baseline != prior:
        sentences.append(f"The best simple method, {baseline}, has {theirs[error]:.3g}.")
    return " ".join([*sentences, OF_TRANSFORMER[scores.verdict or "no clear difference"]])


def _gains(scores: Comparison, learnt: Learnt, contest: Contest) -> Float[np.ndarray, " examples"]:
    """Return how much less each example's prediction errs than the prior does."""
    examples = learnt.held_out
    if examples.schema.kind == "measure":  # whose errors differ a hundredfold, so ratios count
        ours, prior = (
            np.array([group[method][contest.error] for group in scores.by_group.values()])
            for method in (contest.used, contest.prior)
        )
        return (prior - ours) / np.maximum(np.abs(prior) + np.abs(ours), 1e-300)

    def errors(method: str) -> Float[np.ndarray, "examples k"]:
        predicted, y = np.asarray(learnt.predicted[method]), examples.flat_y
        if examples.schema.classes is None:
            return examples.by_example((predicted - y) ** 2)
        return examples.by_example(-np.take_along_axis(log_softmax(predicted, 1), y[:, None], 1))

    ours, prior = errors(contest.used), errors(contest.prior)
    return ((prior - ours) / np.maximum(prior.mean(0), 1e-300)).mean(1)
