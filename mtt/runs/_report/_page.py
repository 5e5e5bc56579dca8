"""Puts the report together: the result, the evidence for it, and the settings last."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from mtt._util import markup
from mtt.runs._report import _deciding, _measures, _time, _values
from mtt.runs._report._drawing import image, panels, section
from mtt.runs._report._summary import Contest, headline, in_figures
from mtt.sklearn import Comparison, Courses, Forecaster, Learnt
from mtt.training import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """body { font: 16px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto;
  padding: 0 1em; overflow-wrap: break-word; }
h1 { font-size: 1.6em; line-height: 1.25; } h2 { margin-top: 1.8em; } img { max-width: 100%; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
th, td { padding: 0.2em 0.8em; border-bottom: 1px solid #ccc; text-align: right; }
th:first-child { text-align: left; } strong { display: block; margin: 1em 0; color: #a33; }"""


def report(
    settings: list[str], history: History, scores: Comparison, learnt: Learnt, held_out: str
) -> str:
    """Return the page.

    Args:
        settings: The run's choices, in words.
        history: That of the first transformer.
        scores: The held-out figures.
        learnt: The predictor, and the predictions that gave those figures.
        held_out: What the folds held out, such as "groups".
    """
    return _page(_results(scores, learnt, held_out), settings, history, learnt.predictor.loss)


def report_in_time(
    settings: list[str],
    history: History,
    scores: Comparison,
    forecaster: Forecaster,
    courses: Courses,
    time: str,
) -> str:
    """Return the page of a run on snapshots. `time` is the name of the times' column."""
    return _page(_time.sections(scores, forecaster, courses, time), settings, history, "snapshot")


def _page(results: Iterator[str], settings: list[str], history: History, loss: str) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>mtt report</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        *results,
        section(
            "Settings",
            "These were chosen from the table, unless you gave them. The curve is the training "
            "loss of the first transformer.",
            f"<ul>{markup.elements('li', settings)}</ul>",
            image(_draw_loss(history, loss), "The loss curve"),
        ),
    ]
    return "\n".join([*parts, "</html>\n"])


def _results(scores: Comparison, learnt: Learnt, held_out: str) -> Iterator[str]:
    if not learnt.predicted:
        yield markup.elements("h1", ["Nothing could be held out, so this run has not been tested."])
        yield scores._repr_html_()
        return
    contest, kind = Contest.of(scores, learnt), learnt.held_out.schema.kind
    yield markup.elements("h1", [headline(scores, learnt, contest, held_out)])
    yield markup.elements("p", [in_figures(scores, contest)])
    yield markup.elements("strong", learnt.doubts)
    if kind == "measure":
        yield from _measures.sections(scores, learnt, contest)
    else:
        yield from _values.sections(learnt, contest)
    if kind == "label":
        yield from _deciding.sections(learnt, np.asarray(learnt.predicted[contest.used]))
    yield section(
        "All methods",
        "mtt fits several methods, and predicts with their blend. These are the means of the "
        "held-out scores, and each method's share in the blend.",
        scores._repr_html_(),
    )


def _draw_loss(history: History, loss: str) -> "Figure":
    figure, (ax,) = panels(1, (6, 2.6))
    losses = history["loss"]
    starts = np.arange(0, len(losses), len(losses) // 200 + 1)
    counts = np.diff(starts, append=len(losses))
    means = np.add.reduceat(losses, starts) / counts if len(losses) else losses
    ax.plot(starts + counts, means, linewidth=1)
    scale = "log" if len(means) and means.min() > 0 else "linear"
    ax.set(xlabel="step", ylabel=f"{loss} loss", yscale=scale)
    return figure
