"""The parts of the report for predicted classes and numbers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, roc_curve

from mtt.measure import Indices
from mtt.runs._report import _drawing as drawing
from mtt.runs._report._drawing import image, label, long_table, panels, section
from mtt.runs._report._summary import Contest
from mtt.sklearn import Examples, Learnt

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 6
_MOST_DOTS = 1500
_MOST_CURVES = 8
_MOST_COUNTED_CLASSES = 40
_MOST_LISTED = 1000
_FALSE_RATES = np.linspace(0, 1, 201)


def sections(learnt: Learnt, contest: Contest) -> Iterator[str]:
    """Yield the pictures of the predictions, and for labels each group's own."""
    examples, predicted = learnt.held_out, np.asarray(learnt.predicted[contest.used])
    classes, is_label = examples.schema.classes, examples.schema.kind == "label"
    if classes is None:
        yield section(
            "Predicted against true values",
            "A perfect prediction lies on the line.",
            image(_draw_numbers(examples, predicted), "Predicted against true values"),
        )
    else:
        predicted = softmax(predicted, 1)
        folds = np.zeros(examples.count, int) if learnt.folds is None else learnt.folds
        yield section(
            "ROC and calibration curves",
            "The ROC curve, a mean over the folds, shows how many of a class are found for each "
            "rate of false alarms. Guessing follows its diagonal. In the calibration curve, "
            "probabilities that mean what they say follow the diagonal.",
            image(_draw_curves(examples, predicted, folds, classes), "ROC and calibration curves"),
        )
        yield section(
            "Counts",
            f"How many {'groups' if is_label else 'scored rows'} of each true class got each "
            "prediction.",
            _counts(examples, predicted.argmax(1), classes),
        )
    if is_label:
        yield _each_group(examples, predicted)


def _draw_numbers(examples: Examples, predicted: np.ndarray) -> "Figure":
    names, y = examples.schema.targets, examples.flat_y
    figure, axes = panels(min(len(names), _MOST_PANELS), (4.2, 3.8))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(examples.row_weights))[:_MOST_DOTS]
    for i, ax in enumerate(axes):
        centre = y[rows, i].mean()
        ax.plot(y[rows, i], predicted[rows, i], ".", color=drawing.PREDICTED, alpha=0.6)
        ax.axline((centre, centre), slope=1, color="black", linewidth=0.7)
        ax.set(xlabel=label(names[i]), ylabel="predicted")
    return figure


def _commonest(examples: Examples, count: int, most: int) -> Indices:
    frequencies = np.bincount(examples.flat_y, examples.row_weights, count)
    return np.sort(np.argsort(-frequencies, kind="stable")[:most])


def _draw_curves(
    examples: Examples, probabilities: np.ndarray, folds: Indices, classes: tuple[str, ...]
) -> "Figure":
    figure, (roc, calibration) = panels(2, (4.6, 4))
    live = examples.row_weights > 0
    y, weights, folds = (
        examples.flat_y[live],
        examples.row_weights[live],
        folds[examples.owners][live],
    )
    drawn = [1] if len(classes) == 2 else _commonest(examples, len(classes), _MOST_CURVES)
    lines = []
    for c in drawn:
        own = probabilities[live, c]
        lines += roc.plot([0, *_FALSE_RATES], [0, *_mean_roc(y == c, own, weights, folds)])
        _draw_calibration(calibration, y == c, own, weights, examples.family_count)
    for ax in (roc, calibration):
        ax.plot([0, 1], [0, 1], color="black", linewidth=0.6, zorder=0)
    roc.set(xlabel="false positive rate", ylabel="true positive rate")
    calibration.set(xlabel="predicted probability", ylabel="true share")
    names = [label(f" {classes[c]}") for c in drawn]  # matplotlib hides a name that begins with _
    roc.legend(lines, names, loc="lower right", frameon=False)
    return figure


def _mean_roc(
    is_class: Bool[np.ndarray, " n"], scores: np.ndarray, weights: np.ndarray, folds: Indices
) -> Float[np.ndarray, " rates"]:
    """Two folds' scores come from different models, so they are ranked together only if need be."""

    def curves(parts: list[np.ndarray]) -> list[np.ndarray]:
        mixed = (rows for rows in parts if 0 < is_class[rows].mean() < 1)
        rates = (roc_curve(is_class[x], scores[x], sample_weight=weights[x]) for x in mixed)
        return [np.interp(_FALSE_RATES, false, true) for false, true, _ in rates]

    found = curves([folds == fold for fold in np.unique(folds)]) or curves([folds >= 0])
    return np.mean(found or [np.nan * _FALSE_RATES], axis=0)


def _draw_calibration(
    ax: "Axes", is_class: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, count: int
) -> None:
    """Bin the probabilities, more finely the more groups there are. A dot's area is its weight."""
    bins = int(np.clip(np.sqrt(count), 3, 10))
    places = np.unique(np.minimum(probabilities * bins, bins - 1).astype(int), return_inverse=True)[
        1
    ]
    mass = np.bincount(places, weights)
    said, true = (np.bincount(places, weights * x) / mass for x in (probabilities, is_class))
    (line,) = ax.plot(said, true, linewidth=1)
    ax.scatter(said, true, 10 + 200 * mass, color=line.get_color())


def _counts(examples: Examples, predicted: Indices, classes: tuple[str, ...]) -> str:
    shown, live = (
        _commonest(examples, len(classes), _MOST_COUNTED_CLASSES),
        examples.row_weights > 0,
    )
    counts = confusion_matrix(examples.flat_y[live], predicted[live], labels=shown)
    rows = [
        [f"true {classes[c]}", *map("{:,}".format, x)] for c, x in zip(shown, counts, strict=True)
    ]
    return long_table(["", *(f"predicted {classes[c]}" for c in shown)], rows)


def _each_group(examples: Examples, predicted: np.ndarray) -> str:
    """List the groups, with the worst predictions first."""
    classes, y, titles = examples.schema.classes, examples.y, examples.inputs.titles
    if classes is None:
        header, misses = ["true", "predicted"], np.abs(predicted - y)[:, 0]
        cells = [[f"{a:.6g}", f"{b:.6g}"] for a, b in zip(y[:, 0], predicted[:, 0], strict=True)]
    else:
        of_truth = predicted[np.arange(len(y)), y]
        header, misses = ["true", "predicted", "probability of the true class"], -of_truth
        triples = zip(y, predicted.argmax(1), of_truth, strict=True)
        cells = [[classes[true], classes[ours], f"{p:.2f}"] for true, ours, p in triples]
    rows = [[titles[i], *cells[i]] for i in np.argsort(-misses, kind="stable")[:_MOST_LISTED]]
    words = "Each comes from models that never saw the group. The worst are first."
    return section("Each group's prediction", words, long_table(["group", *header], rows))
