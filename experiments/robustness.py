"""Claim: with their defaults, the estimators are never clearly behind the best simple method.

Each kind of problem is run as it is, and in two variations. All losses are on fresh groups. The
best simple method is chosen on those same groups, which favours it.
"""

import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tyro
from jaxtyping import Float
from robustness_kinds import SEEN, Cloud, Group, Kind, Rng
from robustness_unseen import UNSEEN
from scipy.spatial.distance import cdist, pdist
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from mtt.sklearn import MeasureClassifier, MeasureRegressor, MeasureTransport

Losses = Float[np.ndarray, " groups"]

NOT_SIMPLE = "transformer", "pooling network", "blend"
ALLOWED = 1.05


class Variation(NamedTuple):
    """How a problem is changed."""

    other_units: bool = False
    noise_columns: int = 0
    atoms: int = 1  # times as many
    groups: float = 1
    noise: float = 0.1


VARIATIONS = {
    "as it is": Variation(),
    "other units, 10 noise columns": Variation(other_units=True, noise_columns=10),
    "10× atoms, ⅓ groups, 3× noise": Variation(atoms=10, groups=1 / 3, noise=0.3),
}


@dataclass(frozen=True)
class Config:
    """Set the blend beside the best simple method, on many kinds of problem."""

    kinds: tuple[str, ...] = ("",)
    """Run only the kinds whose names hold one of these words."""
    variations: tuple[str, ...] = ("",)
    """The same for the variations."""
    test_groups: int = 200
    steps: int | None = None
    seed: int = 0


def draw(kind: Kind, variation: Variation, count: int, rng: Rng) -> list[Group]:
    """Draw groups, with any columns of noise."""

    def widened(x: Cloud) -> Cloud:
        return np.c_[x, rng.normal(size=(len(x), variation.noise_columns))]

    groups = [kind.draw(rng, kind.atoms * variation.atoms, variation.noise) for _ in range(count)]
    return [
        Group(widened(x), widened(y) if kind.target == "measure" else y, c) for x, y, c in groups
    ]


def loss(kind: Kind, predicted: Any, true: Any) -> float:
    """Return one group's log loss, squared error or energy distance."""
    if kind.target == "measure":
        return 2 * cdist(predicted, true).mean() - pdist(predicted).mean() - pdist(true).mean()
    if kind.target in ("class", "row classes"):
        of_truth = np.take_along_axis(np.atleast_2d(predicted), np.reshape(true, (-1, 1)), 1)
        return -np.log(of_truth.clip(1e-3)).mean()  # a forest may say 0
    return np.square(predicted - true).mean()


def forest(kind: Kind, train: list[Group], test: list[Group]) -> list[np.ndarray]:
    """Predict by a random forest on each group's quantiles, with no part of mtt."""
    per_row = kind.target.startswith("row")

    def features(group: Group) -> np.ndarray:
        summary = np.quantile(group.x, [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1], axis=0).ravel()
        summary = np.r_[summary, group.x.mean(0), group.x.std(0), group.given or 0]
        if not per_row:
            return summary[None]
        standardised = (group.x - group.x.mean(0)) / group.x.std(0)
        return np.c_[group.x, standardised, np.tile(summary, (len(group.x), 1))]

    has_classes = "class" in kind.target
    model: Any = RandomForestClassifier if has_classes else RandomForestRegressor
    model = model(100, min_samples_leaf=3, max_features=0.33, random_state=0)
    model.fit(np.vstack(list(map(features, train))), np.hstack([group.y for group in train]))
    rows = list(map(features, test))
    found = (model.predict_proba if has_classes else model.predict)(np.vstack(rows))
    return np.split(found, np.cumsum([len(each) for each in rows])[:-1])


def losses(kind: Kind, variation: Variation, config: Config) -> dict[str, Losses]:
    """Fit an estimator, and return the losses of each of its methods on fresh groups."""
    rng = np.random.default_rng(config.seed)
    train = draw(kind, variation, round(kind.groups * variation.groups), rng)
    test = draw(kind, variation, min(config.test_groups, 2 * kind.groups), rng)
    dim = train[0].x.shape[1]
    factors = 10 ** rng.uniform(-3, 3, dim) if variation.other_units else np.ones(dim)
    offsets = 100 * factors * variation.other_units

    def arguments(groups: list[Group]) -> dict[str, Any]:
        given = None if groups[0].given is None else [group.given for group in groups]
        return {"X": [offsets + factors * group.x for group in groups], "given": given}

    targets = [group.y for group in train]
    make: Any = MeasureClassifier if "class" in kind.target else MeasureRegressor
    if kind.target == "measure":
        make, targets = MeasureTransport, [offsets + factors * y for y in targets]
    x, given = arguments(train).values()
    estimator = make(steps=config.steps).fit(x, targets, given=given)

    predict = getattr(estimator, "predict_proba", estimator.predict)
    names = [name for name in estimator.comparison_.figures if name not in NOT_SIMPLE]
    predicted = {name: predict(**arguments(test), method=name) for name in ["blend", *names]}
    if kind.target == "measure":
        for name, measures in predicted.items():
            predicted[name] = [(np.asarray(nu.points) - offsets) / factors for nu in measures]
    else:
        predicted["separate forest"] = forest(kind, train, test)
    return {
        name: np.array([loss(kind, y, group.y) for y, group in zip(found, test, strict=True)])
        for name, found in predicted.items()
    }


def row(found: dict[str, Losses]) -> list[str]:
    """Return the cells that compare the blend with the best simple method."""
    ours = found.pop("blend")
    best = min(found, key=lambda name: found[name].mean())
    theirs = found[best]
    error = np.std(ours - theirs, ddof=1) / np.sqrt(len(ours))
    verdict = "ok"
    if ours.mean() > theirs.mean() + (ALLOWED - 1) * abs(theirs.mean()):
        verdict = "within noise" if ours.mean() - theirs.mean() < 2 * error else "**behind**"
    ratio = f"{ours.mean() / theirs.mean():.2f}" if theirs.mean() > 0 else ""
    return [f"{ours.mean():.3g}", f"{theirs.mean():.3g}", best, ratio, verdict]


def matching(names: Iterable[str], words: tuple[str, ...]) -> list[str]:
    """Select the names that hold one of the words."""
    return [name for name in names if any(word in name for word in words)]


def main(config: Config) -> None:
    """Print a table for the kinds that shaped the defaults, and one for the others."""
    warnings.filterwarnings("ignore", "The model learnt nothing|The column|Training saw")
    start = time.perf_counter()
    for title, kinds in [("Seen in tuning", SEEN), ("Written afterwards", UNSEEN)]:
        print(f"\n| {title} | Variation | Blend | Best simple | Which | Ratio | |\n{'|---' * 7}|")
        for name in matching(kinds, config.kinds):
            for how in matching(VARIATIONS, config.variations):
                cells = row(losses(kinds[name], VARIATIONS[how], config))
                print(f"| {' | '.join([name, how, *cells])} |", flush=True)
    print(f"\nThat took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main(tyro.cli(Config))
