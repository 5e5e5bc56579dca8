"""A run's report, as one HTML file that needs no other."""

import io
import math
import warnings
from typing import TYPE_CHECKING

import numpy as np

from mtt._util import markup
from mtt.runs._comparison import Comparison
from mtt.runs._data import Data, Targets
from mtt.runs._folder import Run, validation_losses
from mtt.tables._groups import Groups
from mtt.training._history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 6
_MOST_DOTS = 1500
_MOST_DRAWN_CLASSES = 40
_STYLE = """body { font: 16px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; }
th, td { padding: 0.2em 0.9em; border-bottom: 1px solid #ccc; text-align: right; }
th:first-child { text-align: left; } img { max-width: 100%; }"""


def report(run: Run, history: History, scores: Comparison, shown: Data, predicted: Targets) -> str:
    """The choices, the figures, the loss curve, and predictions against targets."""
    groups = "held-out" if scores.figures else "training"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>mtt run</title>',
        f"<style>{_STYLE}</style><h1>mtt run</h1><ul>{markup.elements('li', run.notes)}</ul>",
        "<h2>Held-out figures</h2>",
        scores._repr_html_(),
        f"<h2>Loss</h2>{_image(_draw_loss(history, run.plan.loss), 'The loss curve')}",
        f"<h2>Predictions against targets, on {groups} groups</h2>",
        _image(_draw_predictions(shown, predicted), "Predictions against targets"),
    ]
    return "\n".join([*parts, "</html>\n"])


def _image(figure: "Figure", description: str) -> str:
    """As SVG, in which the browser draws the text, and so has a font for every script."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of glyphs that matplotlib's own font lacks
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return markup.image(picture.getvalue(), description)


def _panels(count: int, size: tuple[float, float] = (3.6, 3.2)) -> tuple["Figure", list["Axes"]]:
    """Without pyplot, which would need a display and is not safe in a thread."""
    from matplotlib.figure import Figure

    columns = min(count, 3)
    rows = math.ceil(count / 3)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _text(words: str) -> str:
    """A user's text as a label: short, and never read as a formula."""
    words = "".join(c if c.isprintable() else " " for c in words)
    return (words if len(words) <= 36 else words[:35] + "…").replace("$", r"\$")


def _draw_loss(history: History, loss: str) -> "Figure":
    figure, (ax,) = _panels(1, (7, 3.4))
    losses = history["loss"]
    starts = np.arange(0, len(losses), len(losses) // 200 + 1)
    counts = np.diff(starts, append=len(losses))
    means = np.add.reduceat(losses, starts) / counts if len(losses) else losses
    ax.plot(starts + counts, means, linewidth=1, label="training")
    scores = validation_losses(history)
    if scores:
        ax.plot(list(scores), list(scores.values()), "o-", markersize=3, label="validation")
    scale = "log" if len(means) and means.min() > 0 else "linear"
    ax.set(xlabel="step", ylabel=f"{loss} loss, on scaled columns", yscale=scale)
    ax.legend()
    return figure


def _draw_predictions(data: Data, predicted: Targets) -> "Figure":
    if data.question.kind == "measure":
        return _draw_measures(data, predicted)
    if data.question.classes is not None:
        return _draw_confusion(data, predicted, data.question.classes)
    return _draw_numbers(data, predicted)


def _draw_confusion(data: Data, predicted: np.ndarray, classes: tuple[str, ...]) -> "Figure":
    weights = data.weights
    frequencies = np.bincount(data.y, weights, len(classes))
    common = np.sort(np.argsort(-frequencies)[:_MOST_DRAWN_CLASSES])
    shares = [np.bincount(predicted, weights * (data.y == c), len(classes)) for c in common]
    figure, (ax,) = _panels(1, (4.6 + len(common) / 8, 3.6 + len(common) / 8))
    picture = ax.imshow(np.array(shares)[:, common].T, cmap="Blues", origin="lower", vmin=0)
    figure.colorbar(picture, label="share")
    names = [_text(classes[c]) for c in common]
    ax.set_xticks(range(len(names)), names, rotation=90)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel=_text(data.question.targets[0]), ylabel="predicted")
    return figure


def _draw_numbers(data: Data, predicted: np.ndarray) -> "Figure":
    names = data.question.targets
    figure, axes = _panels(min(len(names), _MOST_PANELS), (4.2, 4))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data.weights))[:_MOST_DOTS]
    for i, ax in enumerate(axes):
        centre = data.y[rows, i].mean()
        ax.plot(data.y[rows, i], predicted[rows, i], ".", markersize=4, alpha=0.6)
        ax.axline((centre, centre), slope=1, color="black", linewidth=0.7)
        ax.set(xlabel=_text(names[i]), ylabel="predicted")
    return figure


def _draw_measures(data: Data, predicted: Groups) -> "Figure":
    """Groups from all over the table: as distribution functions on a line, or else as clouds."""
    names = [_text(name) for name in data.question.columns.points]
    count = min(len(predicted), _MOST_PANELS)
    figure, axes = _panels(count)
    for ax, group in zip(axes, np.linspace(0, len(predicted) - 1, count).astype(int), strict=True):
        layers = {"input": data.inputs, "target": data.y, "predicted": predicted}
        for (label, groups), color in zip(layers.items(), ("0.7", "C0", "C1"), strict=True):
            size = min(groups.sizes[group], _MOST_DOTS // 3)
            (rows,), (weights,) = groups.sample(np.array([group]), size, np.random.default_rng(0))
            points, weights = groups.points[rows[weights > 0]], weights[weights > 0]
            if len(names) == 1:
                ax.ecdf(points[:, 0], weights, label=label, color=color)
            else:
                areas = min(1500, 60 * size) * weights
                ax.scatter(
                    points[:, 0],
                    points[:, 1],
                    areas,
                    color=color,
                    alpha=0.6,
                    linewidths=0,
                    label=label,
                )
        ax.set(xlabel=names[0], ylabel=[*names, "share up to here"][1])
        ax.set_title(_text(", ".join(predicted.names[group])), fontsize=10)
    axes[0].legend()
    return figure
