"""Claim: forty samples of a million cells get their labels in ten minutes and 8 GB."""

import resource
import time
from dataclasses import dataclass

import numpy as np
import tyro
from sklearn.metrics import roc_auc_score

from mtt.sklearn import MeasureClassifier


@dataclass(frozen=True)
class Config:
    """Fit a classifier to samples of which half hold a few cells with one high marker."""

    samples: int = 40
    cells: int = 1_000_000
    markers: int = 30
    rare: int = 10
    """The number of such cells in a sample. Their marker is 8 standard deviations high."""


def main(config: Config) -> None:
    """Fit, and then label as many fresh samples."""
    rng = np.random.default_rng(0)
    samples = np.empty((config.samples, config.cells, config.markers), np.float32)
    labels = np.arange(config.samples) % 2

    def draw() -> None:
        rng.standard_normal(dtype=np.float32, out=samples)
        samples[1::2, : config.rare, 0] += 8

    draw()
    start = time.perf_counter()
    classifier = MeasureClassifier().fit(samples, labels)
    print(
        f"{classifier.comparison_}\nFitting took {time.perf_counter() - start:.0f} s.", flush=True
    )

    draw()
    start = time.perf_counter()
    auc = roc_auc_score(labels, classifier.decision_function(samples))
    print(f"Labelling fresh samples took {time.perf_counter() - start:.0f} s, with AUC {auc:.3f}.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"The peak memory was {peak / 1e9:.1f} GB, with {samples.nbytes / 1e9:.1f} GB of cells.")


if __name__ == "__main__":
    main(tyro.cli(Config))
