"""The parts of the report for predicted populations."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from mtt._util import dense, markup
from mtt.measure import Indices, Ragged
from mtt.runs._report import _drawing as drawing
from mtt.runs._report._drawing import image, label, panels, section, spaced
from mtt.runs._report._summary import Contest
from mtt.sklearn import Atoms, Comparison, Examples, Learnt, Moved, effects

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Predicted = Ragged | list[Moved]

_EFFECT_PANELS = 12
_DRAWN_GROUPS = 6
_RESPONDING = 6
_NAMED = 5  # markers in a panel of effects
_MOST_DOTS = 400
_ROUNDING = 1e-6


class Layer(NamedTuple):
    """One of the populations that a picture lays over each other."""

    name: str
    color: str
    atoms: Atoms


def sections(scores: Comparison, learnt: Learnt, contest: Contest) -> Iterator[str]:
    """Yield each group's scores, the effects, and the markers that respond."""
    examples = learnt.held_out
    ours, theirs = (learnt.predicted[method] for method in (contest.used, contest.baseline))
    assert not isinstance(ours, np.ndarray)
    assert not isinstance(theirs, np.ndarray)
    yield _scores(scores, examples, contest)
    if examples.inputs.dim >= effects.FEWEST_COLUMNS:
        yield section(
            "Predicted against true effects",
            f"An effect is the change in a marker's mean. Each panel has the "
            f"{min(effects.TOP_COLUMNS, examples.inputs.dim)} markers that truly change most, "
            f"and a perfect prediction lies on the line. {_how_many(examples, _EFFECT_PANELS)}",
            image(_draw_effects(examples, ours, theirs, contest), "Predicted against true effects"),
        )

    parts = []
    for group in spaced(examples.count, _DRAWN_GROUPS):
        columns = _responding(examples, group)
        names = list(map(label, examples.inputs.names_of(columns)))
        picture = _draw_markers(_layers(examples, ours, group, columns), names)
        parts.append(markup.elements("h3", [examples.y.titles[group]]))
        parts.append(image(picture, "The distributions of the markers that respond"))
    yield section(
        "The markers that respond",
        "These are the markers whose distribution truly changes most, for its width. "
        f"{_how_many(examples, _DRAWN_GROUPS)}",
        *parts,
    )


def _how_many(examples: Examples, most: int) -> str:
    return f"{most} of the {examples.count:,} groups are shown." if examples.count > most else ""


def _scores(scores: Comparison, examples: Examples, contest: Contest) -> str:
    used, baseline, prior, error = contest
    shown = [(method, error) for method in dict.fromkeys([used, baseline, prior])]
    words = f"The error is the {error} distance from the true population, so less is better."
    if examples.inputs.dim >= effects.FEWEST_COLUMNS:
        shown += [(method, effects.EFFECT_CORRELATION) for method in (used, baseline)]
        words += " The correlation is that of the effects below, and 1 is best."
    header = [f"{'error' if x == error else 'correlation'}: {_name(m, contest)}" for m, x in shown]
    rows = [
        [group, *(f"{own[method][figure]:.3g}" for method, figure in shown)]
        for group, own in scores.by_group.items()
    ]
    return section("Each group's scores", words, drawing.long_table(["group", *header], rows))


def _name(method: str, contest: Contest) -> str:
    return "mtt" if method == contest.used else method


def _draw_effects(
    examples: Examples, ours: Predicted, theirs: Predicted, contest: Contest
) -> "Figure":
    groups = spaced(examples.count, _EFFECT_PANELS)
    figure, axes = panels(len(groups), (3.7, 3.4))
    for ax, group in zip(axes, groups, strict=True):
        true = effects.true_effect(examples.inputs, examples.y, group)
        columns = effects.most_changed(true)
        of_ours, of_theirs = (
            effects.predicted_effect(examples.inputs, y, group)[columns] for y in (ours, theirs)
        )
        true = true[columns]
        ax.axline((0, 0), slope=1, color="black", linewidth=0.6)
        ax.plot(true, of_theirs, "x", color=drawing.BASELINE, markersize=4, label=contest.baseline)
        ax.plot(true, of_ours, "o", color=drawing.PREDICTED, markersize=4, alpha=0.8, label="mtt")
        _name_points(ax, true, of_ours, examples.inputs.names_of(columns))
        ax.set(xlabel="true effect", ylabel="predicted effect")
        ax.set_title(label(examples.y.titles[group]), fontsize=10)
    drawing.add_legend(figure, axes[0])
    return figure


def _name_points(ax: "Axes", x: np.ndarray, y: np.ndarray, names: list[str]) -> None:
    """Name the first few points whose names would not cover one another."""
    places = np.c_[x, y] / np.maximum([np.ptp(ax.get_xlim()), np.ptp(ax.get_ylim())], 1e-300)
    named: list[int] = []
    for i in range(len(names)):
        if len(named) < _NAMED and all(
            (abs(places[i] - places[j]) > (0.4, 0.09)).any() for j in named
        ):
            named.append(i)
            is_left = x[i] > np.mean(ax.get_xlim())
            offset, side = ((-4, 3), "right") if is_left else ((4, 3), "left")
            ax.annotate(
                label(names[i]), (x[i], y[i]), offset, textcoords="offset points", ha=side, size=8
            )


def _responding(examples: Examples, group: int) -> Indices:
    """Rank the columns by the change in their mean and deviation, in units of the deviation."""

    def moments(atoms: Atoms) -> Float[np.ndarray, "2 d"]:
        return np.array([atoms.mean(), np.sqrt(atoms.variances())])

    before, after = moments(examples.inputs.groups[group]), moments(examples.y.groups[group])
    # The shift counts for more, or a gene that one more cell shows would seem to respond.
    change = np.abs(after[0] - before[0]) + np.abs(after[1] - before[1]) / 4
    return effects.most_changed(change / np.maximum(before[1] + after[1], 1e-300), _RESPONDING)


def _layers(examples: Examples, predicted: Predicted, group: int, columns: Indices) -> list[Layer]:
    def some_columns(atoms: Atoms) -> Atoms:
        return Atoms(dense(atoms.points[:, columns]), atoms.weights)

    if isinstance(predicted, Ragged):
        rows = predicted.span(group)
        ours = some_columns(Atoms(predicted.points[rows], predicted.shares[rows]))
    else:
        ours = Atoms(predicted[group].columns(columns), predicted[group].atoms.weights)
    return [
        Layer("before", drawing.INPUT, some_columns(examples.inputs.groups[group]).live()),
        Layer("true", drawing.TRUE, some_columns(examples.y.groups[group]).live()),
        Layer("predicted", drawing.PREDICTED, ours.live()),
    ]


def _draw_markers(layers: list[Layer], names: list[str]) -> "Figure":
    """Draw each marker's distributions, and then the first two markers together."""
    figure, axes = panels(len(names) + (len(names) > 1), (2.7, 2.1), across=4)
    # Weights make a measure a histogram, whose steps a violin would smooth away.
    are_samples = all(np.ptp(layer.atoms.weights) == 0 for layer in layers)
    for place, (name, color, atoms) in enumerate(layers):
        rows, weights = atoms.some(_MOST_DOTS, np.random.default_rng(0))
        points = atoms.points[rows]
        for ax, values in zip(axes, points.T, strict=False):
            if are_samples:
                _draw_violin(ax, values, place, color, name)
            else:
                ax.ecdf(values, weights, color=color, label=name)
                ax.set(ylabel="share up to here")
        if len(names) > 1:
            areas = min(1000, 40 * len(weights)) * weights
            axes[-1].scatter(
                points[:, 0], points[:, 1], areas, color, alpha=0.6, linewidths=0, rasterized=True
            )
    for ax, name in zip(axes, names, strict=False):
        ax.set_title(name, fontsize=10)
    if len(names) > 1:
        axes[-1].set(xlabel=names[0], ylabel=names[1])
    drawing.add_legend(figure, axes[0])
    return figure


def _draw_violin(ax: "Axes", values: np.ndarray, place: int, color: str, name: str) -> None:
    """Draw a sample's density, with a bar at its mean."""
    values = values.astype(float)
    if values.std() > _ROUNDING * np.abs(values).max():
        bodies = ax.violinplot(values, [place], widths=0.8, showextrema=False, points=50)["bodies"]
        bodies[0].set(color=color, alpha=0.6)  # pyright: ignore[reportIndexIssue]
    ax.hlines(values.mean(), place - 0.4, place + 0.4, color, label=name)
    ax.set(xticks=[], xlim=(-0.6, 2.6))
