"""How well does `MeasureClassifier` label bags with its defaults, beside published poolings?

`--data` names a folder with musk1.parquet, musk2.parquet and elephant.parquet, which
docs/results.md describes.
"""

import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import tyro
from jaxtyping import Float
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from mtt.sklearn import MeasureClassifier

Bags = list[Float[np.ndarray, "instances features"]]
Decisions = Float[np.ndarray, " bags"]  # positive for the second label

METHODS = (
    "blend",
    "transformer",
    "pooling network",
    "ridge regression",
    "kernel machine",
    "random forest",
)


@dataclass(frozen=True)
class Config:
    """Cross-validate on three sets of bags."""

    data: Path
    """The folder of the tables."""
    sets: tuple[str, ...] = ("elephant", "musk1", "musk2")
    folds: int = 10
    repeats: int = 3
    steps: int | None = None


def read(path: Path) -> tuple[Bags, np.ndarray]:
    """The bags, and whether each has the second of the two labels."""
    parts = pl.read_parquet(path).partition_by("bag")
    labels = np.array([part["label"][0] for part in parts])
    return [part.drop("bag", "label").to_numpy() for part in parts], labels == np.unique(labels)[-1]


def svm(train: Bags, labels: np.ndarray, test: Bags) -> Decisions:
    """On normalised mean embeddings, with the width and C tuned within the training bags."""
    bags, count = train + test, len(train)
    x = StandardScaler().fit(np.vstack(train)).transform(np.vstack(bags))
    starts = np.cumsum([0, *map(len, bags[:-1])])
    distances = euclidean_distances(np.asarray(x, "f"), squared=True) / bags[0].shape[1]

    def tuned(gamma: float) -> tuple[float, Decisions]:
        sums = np.add.reduceat(np.add.reduceat(np.exp(-gamma * distances), starts), starts, 1)
        gram = sums / np.sqrt(np.outer(sums.diagonal(), sums.diagonal()))
        search = GridSearchCV(SVC(kernel="precomputed"), {"C": [1, 10, 100]}, cv=5)
        search.fit(gram[:count, :count], labels)
        return search.best_score_, search.decision_function(gram[count:, :count])

    return max(map(tuned, [0.25, 1, 4]), key=lambda trial: trial[0])[1]


def scores(bags: Bags, labels: np.ndarray, config: Config, seed: int) -> dict[str, np.ndarray]:
    """Each method's accuracy, AUC and log loss, as means over the folds."""
    found: dict[str, list[tuple[float, float, float]]] = {}
    for known, held in StratifiedKFold(config.folds, shuffle=True, random_state=seed).split(
        labels, labels
    ):
        train, test = [bags[i] for i in known], [bags[i] for i in held]
        classifier = MeasureClassifier(steps=config.steps, random_state=seed)
        classifier.fit(train, labels[known])
        by_method = {name: classifier.decision_function(test, method=name) for name in METHODS}
        for method, decisions in (by_method | {"SVM": svm(train, labels[known], test)}).items():
            rows = found.setdefault(method, [])
            accuracy = float(np.mean(np.greater(decisions, 0) == labels[held]))
            auc = float(roc_auc_score(labels[held], decisions))
            rows.append((accuracy, auc, float(log_loss(labels[held], expit(decisions)))))
    return {method: np.mean(rows, 0) for method, rows in found.items()}


def main(config: Config) -> None:
    """Print each figure's mean and standard deviation over the repeats."""
    try:
        sets = {name: read(config.data / f"{name}.parquet") for name in config.sets}
    except OSError as error:
        sys.exit(f"bags: {error}")
    print("| Set | Method | Accuracy | AUC | Log loss |\n|---|---|---|---|---|")
    warnings.filterwarnings("ignore", "The column")  # of sparse columns, in held-out bags
    start = time.perf_counter()
    for name, (bags, labels) in sets.items():
        repeats = [scores(bags, labels, config, seed) for seed in range(config.repeats)]
        for method in repeats[0]:
            columns = np.transpose([repeat[method] for repeat in repeats])
            cells = " | ".join(f"{x.mean():.3f} ± {x.std():.3f}" for x in columns)
            print(f"| {name} | {method} | {cells} |", flush=True)
    print(f"\nThat took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main(tyro.cli(Config))
