"""The parts of the report for a population that changes in time."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from mtt._util import markup
from mtt.measure import Measure
from mtt.runs._report import _drawing as drawing
from mtt.runs._report._drawing import image, label, panels, section, spaced
from mtt.runs._report._summary import OF_TRANSFORMER
from mtt.sklearn import Atoms, Comparison, Courses, Forecaster, Outlook
from mtt.tasks import TimeCourse

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POPULATIONS = 3
_MOST_DOTS = 300
_PATHS = 60
_FRAMES = 33
_FLOWS = "transformer", "context-free field", "blend"


def sections(
    scores: Comparison, forecaster: Forecaster, courses: Courses, time: str
) -> Iterator[str]:
    """Yield the result, the paths, the growth and the figures."""
    yield from _result(scores)
    shown = spaced(len(courses.each), _POPULATIONS)
    views = [_View(forecaster, courses, i, label(time)) for i in shown]
    some = f" {len(shown)} of the {len(courses.each):,} populations are shown."
    yield section(
        "The paths",
        "The dots are rows of the table, in the colour of their time. Each line is one possible "
        "path of a row of the first snapshot. Snapshots do not show who went where, so other paths "
        f"may explain them as well.{some if len(shown) < len(courses.each) else ''}",
        image(_draw_paths(views), "The snapshots, and predicted paths through them"),
    )
    if courses.has_masses:
        yield section(
            "The growth",
            "On the left is the total mass, as a multiple of the first. On the right is the rate "
            "at which the better of the two flows lets each row grow. A place may also fill "
            "because rows move there, so the total is surer than the rates.",
            *(
                image(_draw_growth(view), "The total mass and the rates of growth")
                for view in views
            ),
        )
    if scores.figures:
        methods = list(scores.figures)
        rows = [
            [name, *(f"{own[method]['energy']:.3g}" for method in methods)]
            for name, own in scores.by_group.items()
        ]
        yield section(
            "Each held-out snapshot",
            "The error is the energy distance from the true snapshot, so less is better.",
            drawing.long_table(["snapshot", *methods], rows),
        )
    yield section(
        "All methods",
        "mtt fits several methods, and predicts by the one that has the whole share.",
        scores._repr_html_(),
    )


def _result(scores: Comparison) -> Iterator[str]:
    if not scores.figures:
        yield markup.elements("h1", ["Nothing could be held out, so this run has not been tested."])
        return
    errors = {method: figures["energy"] for method, figures in scores.figures.items()}
    used = "blend" if "blend" in errors else max(errors, key=lambda name: scores.shares[name])
    simple = min((method for method in errors if method not in _FLOWS), key=errors.__getitem__)
    subject = "mtt" if used == "blend" else f"mtt's leading method, {used},"
    count = "1 snapshot" if scores.groups == 1 else f"{scores.groups:,} snapshots"
    headline = (
        f"On {count} that it never saw, {subject} errs by {errors[used]:.3g}, and assuming no "
        f"change by {errors['no change']:.3g}."
    )
    words = (
        f"The error is the energy distance. The best simple method, {simple}, has "
        f"{errors[simple]:.3g}. {OF_TRANSFORMER[scores.verdict or 'no clear difference']}"
    )
    yield markup.elements("h1", [headline]) + markup.elements("p", [words])


class _View:
    """One population and its prediction, in the plane of a picture."""

    def __init__(self, forecaster: Forecaster, courses: Courses, index: int, time: str) -> None:
        course = courses.each[index]
        self.course: TimeCourse = course._replace(samples=list(map(_dots, course.samples)))
        self.name, self.time = label(courses.names[index]), time
        self.flow = forecaster.flow_in_users_units()
        self.times = np.linspace(course.times[0], course.times[-1], _FRAMES)
        self.outlook: Outlook = forecaster.outlook(
            self.course.samples[0], self.times[0], self.times
        )
        self.project, self.axes = _plane(forecaster, courses, self.course, time)

    def dots(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the place in the picture, and the time, of each row that is drawn."""
        pairs = zip(self.course.samples, self.course.times, strict=True)
        rows = [(self.project(x.points, t), np.full(len(x.weights), t)) for x, t in pairs]
        places, times = map(np.concatenate, zip(*rows, strict=True))
        return places, times


def _dots(atoms: Atoms) -> Atoms:
    rows, weights = atoms.live().some(_MOST_DOTS, np.random.default_rng(0))
    return Atoms(np.asarray(atoms.live().points[rows], float), weights)


def _plane(
    forecaster: Forecaster, courses: Courses, course: TimeCourse, time: str
) -> tuple[Callable[[np.ndarray, float], np.ndarray], list[str]]:
    """Choose the axes: the time and the one column, both columns, or two principal components."""
    names = list(map(label, courses.columns or ()))
    if len(names) == 1:
        return lambda x, t: np.c_[np.full(len(x), t), x], [time, *names]
    if len(names) == 2:
        return lambda x, t: x, names
    scale = forecaster.units.scale
    rows = scale(np.concatenate([atoms.points for atoms in course.samples]))
    axes = np.linalg.eigh(np.cov(rows.T))[1][:, :-3:-1]
    return lambda x, t: scale(x) @ axes, ["component 1", "component 2"]


def _draw_paths(views: list[_View]) -> "Figure":
    figure, axes = panels(len(views), (6, 4.6) if len(views) == 1 else (4, 3.4))
    for ax, view in zip(axes, views, strict=True):
        places, times = view.dots()
        dots = ax.scatter(*places.T, s=9, c=times, alpha=0.7, linewidths=0, rasterized=True)
        followed = view.outlook.points[:, spaced(view.outlook.points.shape[1], _PATHS)]
        paths = np.stack(list(map(view.project, followed, view.times)))
        ax.plot(paths[..., 0], paths[..., 1], color=drawing.PREDICTED, linewidth=0.5, alpha=0.6)
        ax.set(xlabel=view.axes[0], ylabel=view.axes[1], title=view.name)
        figure.colorbar(dots, ax=ax, label=view.time)
    return figure


def _draw_growth(view: _View) -> "Figure":
    figure, (total, local) = panels(2, (4.6, 3.4))
    course = view.course
    assert course.log_masses is not None
    masses = np.exp(course.log_masses - course.log_masses[0])
    total.plot(view.times, np.exp(view.outlook.log_masses), color=drawing.PREDICTED, label="mtt")
    total.plot(course.times, masses, "o", color=drawing.TRUE, label="true")
    total.set(xlabel=view.time, ylabel="mass", title=view.name)
    total.legend(frameon=False)

    rates = np.concatenate([view.flow.growth_rate(Measure(*atoms)) for atoms in course.samples])
    limit = np.quantile(np.abs(rates), 0.98)
    colours = {"c": rates, "cmap": "coolwarm", "vmin": -limit, "vmax": limit}
    dots = local.scatter(*view.dots()[0].T, s=9, linewidths=0, rasterized=True, **colours)
    local.set(xlabel=view.axes[0], ylabel=view.axes[1])
    figure.colorbar(dots, ax=local, label=f"growth rate per {view.time}")
    return figure
