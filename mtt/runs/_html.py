"""A run's report, as one HTML file that needs no other."""

import io
import math
import warnings
from typing import TYPE_CHECKING

import numpy as np

from mtt._util import markup
from mtt.measure import Ragged
from mtt.runs._run import Run
from mtt.sklearn import Comparison, Examples, Learnt, Predictions
from mtt.training import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 6
_MOST_MARGINALS = 60
_BINS = 30
_MOST_DOTS = 1500
_MOST_DRAWN_CLASSES = 40
_STYLE = """body { font: 16px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; }
th, td { padding: 0.2em 0.9em; border-bottom: 1px solid #ccc; text-align: right; }
th:first-child { text-align: left; } img { max-width: 100%; }"""


def report(run: Run, history: History, scores: Comparison, learnt: Learnt) -> str:
    """Show the choices, the figures, the loss curve, and predictions against targets."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>mtt run</title>',
        f"<style>{_STYLE}</style><h1>mtt run</h1><ul>{markup.elements('li', run.notes)}</ul>",
        "<h2>Held-out figures</h2>",
        scores._repr_html_(),
        "<h2>The loss of the first transformer</h2>",
        _image(_draw_loss(history, learnt.predictor.loss), "The loss curve"),
    ]
    if learnt.predicted:
        shown = learnt.held_out
        predicted = learnt.predicted.get("blend", learnt.predicted["transformer"])
        parts.append("<h2>Predictions against targets, on held-out groups</h2>")
        parts.append(_image(_draw_predictions(shown, predicted), "Predictions against targets"))
        if isinstance(predicted, Ragged) and predicted.dim > 1:
            parts.append("<h2>The distribution of each column</h2>")
            for group in _some_groups(predicted):
                picture = _draw_marginals(shown, predicted, group)
                parts.append(markup.elements("h3", [_title(shown, group)]))
                parts.append(_image(picture, "Each column's distribution"))
    return "\n".join([*parts, "</html>\n"])


def _image(figure: "Figure", description: str) -> str:
    """As SVG, in which the browser draws the text, and so has a font for every script."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of glyphs that matplotlib's own font lacks
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return markup.image(picture.getvalue(), description)


def _panels(
    count: int, size: tuple[float, float] = (3.6, 3.2), across: int = 3
) -> tuple["Figure", list["Axes"]]:
    """Without pyplot, which would need a display and is not safe in a thread."""
    from matplotlib.figure import Figure

    columns = min(count, across)
    rows = math.ceil(count / across)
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
    ax.plot(starts + counts, means, linewidth=1)
    scale = "log" if len(means) and means.min() > 0 else "linear"
    ax.set(xlabel="step", ylabel=f"{loss} loss, on scaled columns", yscale=scale)
    return figure


def _draw_predictions(data: Examples, predicted: Predictions) -> "Figure":
    if isinstance(predicted, Ragged):
        return _draw_measures(data, predicted)
    if data.schema.classes is not None:
        return _draw_confusion(data, predicted.argmax(1), data.schema.classes)
    return _draw_numbers(data, predicted)


def _draw_confusion(data: Examples, predicted: np.ndarray, classes: tuple[str, ...]) -> "Figure":
    y, weights = data.flat_y, data.row_weights
    frequencies = np.bincount(y, weights, len(classes))
    common = np.sort(np.argsort(-frequencies)[:_MOST_DRAWN_CLASSES])
    shares = [np.bincount(predicted, weights * (y == c), len(classes)) for c in common]
    figure, (ax,) = _panels(1, (4.6 + len(common) / 8, 3.6 + len(common) / 8))
    picture = ax.imshow(np.array(shares)[:, common].T, cmap="Blues", origin="lower", vmin=0)
    figure.colorbar(picture, label="share")
    names = [_text(classes[c]) for c in common]
    ax.set_xticks(range(len(names)), names, rotation=90)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel=_text(data.schema.targets[0]), ylabel="predicted")
    return figure


def _draw_numbers(data: Examples, predicted: np.ndarray) -> "Figure":
    names, y = data.schema.targets, data.flat_y
    figure, axes = _panels(min(len(names), _MOST_PANELS), (4.2, 4))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data.row_weights))[:_MOST_DOTS]
    for i, ax in enumerate(axes):
        centre = y[rows, i].mean()
        ax.plot(y[rows, i], predicted[rows, i], ".", markersize=4, alpha=0.6)
        ax.axline((centre, centre), slope=1, color="black", linewidth=0.7)
        ax.set(xlabel=_text(names[i]), ylabel="predicted")
    return figure


def _draw_measures(data: Examples, predicted: Ragged) -> "Figure":
    """As distribution functions on a line, or else as clouds in the first two columns."""
    names = [_text(name) for name in (data.inputs.columns or ())]
    some = _some_groups(predicted)
    figure, axes = _panels(len(some))
    for ax, group in zip(axes, some, strict=True):
        for label, groups, color in _layers(data, predicted):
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
        ax.set_title(_text(_title(data, group)), fontsize=10)
    axes[0].legend()
    return figure


def _draw_marginals(data: Examples, predicted: Ragged, group: int) -> "Figure":
    """A histogram of each column, for one group."""
    names = (data.inputs.columns or ())[:_MOST_MARGINALS]
    figure, axes = _panels(len(names), (1.9, 1.4), across=6)
    layers = _layers(data, predicted)
    for column, (ax, name) in enumerate(zip(axes, names, strict=True)):
        values = [groups.points[groups.span(group), column] for _, groups, _ in layers]
        weights = [groups.shares[groups.span(group)] for _, groups, _ in layers]
        live = np.concatenate(values)[np.concatenate(weights) > 0]
        edges = np.histogram_bin_edges(
            np.quantile(live, [0.001, 0.999]).astype("f").tolist(), _BINS
        )
        for (label, _, color), x, w in zip(layers, values, weights, strict=True):
            ax.stairs(np.histogram(x, edges, weights=w)[0], edges, label=label, color=color)
        ax.set_title(_text(name), fontsize=9)
        ax.set_yticks([])
        ax.locator_params("x", nbins=3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _layers(data: Examples, predicted: Ragged) -> list[tuple[str, Ragged, str]]:
    inputs, targets = data.inputs.ragged(), data.y.ragged()
    return [("input", inputs, "0.7"), ("target", targets, "C0"), ("predicted", predicted, "C1")]


def _some_groups(groups: Ragged) -> list[int]:
    """From all over the table."""
    return np.linspace(0, len(groups) - 1, min(len(groups), _MOST_PANELS)).astype(int).tolist()


def _title(data: Examples, group: int) -> str:
    """The target's key, which holds any condition that parts its group."""
    return ", ".join(data.y.keys[group])
