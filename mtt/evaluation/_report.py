"""`Report`: the metrics that `evaluate` returns, as a table and as a picture."""

import functools
import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from mtt import plot
from mtt._util import markup
from mtt.evaluation._metrics import LazyMetrics, Scores
from mtt.evaluation._outcome import MeasurePair
from mtt.plot import finish, grid_of
from mtt.search import WorstCase, WorstCausalCase

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_DOTS = 4000
_MOST_CELLS = 256
_DISTANCES = ("wasserstein", "wasserstein_ott", "partial_wasserstein_ott")


def _distance(names: Collection[str]) -> str:
    """Name the most exact of the metrics for W_p that a report has."""
    return next((name for name in _DISTANCES if name in names), _DISTANCES[0])


@final
@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The metrics that `mtt.evaluate` measured.

    Print it for a table, or call `plot`. `report["mean_error"]` is short for
    `report.metrics["mean_error"]`, and its `KeyError` says why a metric is missing.

    Attributes:
        omitted: The reason for each metric that could not be measured, by name.
        worst_case: The input that `search=True` found, whose error is `searched_error`.
        by_column: The `mean_error` and `rms_error` of each coordinate, if the targets are numbers.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> data = mtt.Dataset([mtt.Measure([[0]])] * 2, [[1, 2], [3, 4]], holdout=[1])
    >>> report = mtt.evaluate(lambda mu: jnp.zeros(2), data)
    >>> report["mean_error"], report.by_column[0]
    (5.0, {'mean_error': 3.0, 'rms_error': 3.0})
    """

    _own: LazyMetrics
    _resized: dict[int, LazyMetrics]
    omitted: dict[str, str]
    _p: float
    _title: str
    _atoms: float
    _errors: Float[np.ndarray, " count"]
    _predictions: Scores | list[MeasurePair]
    worst_case: WorstCase | WorstCausalCase | None = None
    by_column: list[dict[str, float]] = field(default_factory=list)

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """The metrics at the task's own sizes, by name."""
        return self._own.completed(self._p)

    @functools.cached_property
    def by_size(self) -> dict[int, dict[str, float]]:
        """The metrics for each other number of atoms that was tried."""
        return {n: metrics.completed(self._p) for n, metrics in self._resized.items()}

    def __getitem__(self, name: str) -> float:
        is_completed = "metrics" in vars(self)
        if not is_completed and name in self._own.ready:
            return self._own.ready[name]
        if name not in self.metrics:
            cause = self.omitted.get(name, f"the report has {', '.join(self.metrics)}")
            raise KeyError(f"No {name!r}: {cause}.")
        return self.metrics[name]

    def __repr__(self) -> str:
        header, *rows = self._cells()
        width = max((len(label) for label, *_ in rows), default=0)
        if self.by_size:
            rows.insert(0, header)
        lines = [
            label.ljust(width) + "".join(f"{cell:>12}" for cell in cells) for label, *cells in rows
        ]
        return "\n".join([self._title, *lines, *self._notes()])

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        title = markup.elements("b", [self._title])
        notes = markup.elements("p", self._notes())
        return title + markup.table(header, rows) + notes

    def _cells(self) -> list[list[str]]:
        """Lay out the table, with a header, a row for each metric and a column for each size."""
        columns = {"own sizes": self.metrics} | {f"n = {n}": m for n, m in self.by_size.items()}
        names = list(dict.fromkeys(name for metrics in columns.values() for name in metrics))
        rows = [["", *columns]]
        for name in names:
            label = f"{name} (p = {self._p:g})" if name == _distance(names) else name
            rows.append(
                [label, *(f"{m[name]:.4g}" if name in m else "-" for m in columns.values())]
            )
        return rows

    def _notes(self) -> list[str]:
        return [f"Left out: {name}, as {reason}." for name, reason in self.omitted.items()]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw predictions against targets, the errors, and the effect of the context's size.

        Args:
            path: A file to write the picture to.

        Returns:
            The matplotlib figure.
        """
        figure, (axes,) = grid_of(1, 3 if self.by_size else 2, (4.2, 3.6))
        figure.suptitle(self._title)
        self._draw_predictions(axes[0])
        errors = self._errors[np.isfinite(self._errors)]
        axes[1].hist(errors, bins=40, range=(0, errors.max(initial=0) or 1))
        if isinstance(self._predictions, list):
            axes[1].set(xlabel=f"Wasserstein error (p = {self._p:g})", ylabel="measures")
        else:
            name = "cross-entropy" if self._predictions.are_classes else "error"
            axes[1].set(xlabel=name, ylabel="predictions", yscale="symlog")
        if self.by_size:
            self._draw_sizes(axes[2])
        return finish(figure, path)

    def _draw_predictions(self, ax: "Axes") -> None:
        """Draw the worst pair of measures, a confusion matrix, or estimates against targets."""
        predictions = self._predictions
        if isinstance(predictions, list):
            worst = int(np.argmax(self._errors)) if len(self._errors) else 0
            plot.measure(predictions[worst].target, ax, label="target")
            plot.measure(predictions[worst].prediction, ax, label="prediction")
            ax.set_title("the worst example" if len(self._errors) else "an example")
            ax.legend()
            return
        prediction = np.asarray(predictions.estimate)
        target = np.asarray(predictions.target)
        if predictions.are_classes:
            count = max(prediction.max(), target.max()) + 1
            ends = -0.5, count - 0.5
            edges = np.linspace(*ends, min(count, _MOST_CELLS) + 1)
            confusion = np.histogram2d(prediction, target, edges)[0]
            picture = ax.imshow(confusion, "Blues", origin="lower", extent=(*ends, *ends))
            ax.figure.colorbar(picture, label="count")  # pyright: ignore[reportOptionalMemberAccess]
            ax.locator_params(integer=True)
        else:
            every = math.ceil(len(target) / _MOST_DOTS)
            ax.plot(target[::every], prediction[::every], ".", markersize=3, alpha=0.5)
            ax.axline((float(target.mean()),) * 2, slope=1, color="black", linewidth=0.7)  # pyright: ignore[reportArgumentType]
        ax.set(xlabel="target", ylabel="prediction")

    def _draw_sizes(self, ax: "Axes") -> None:
        """Draw the main metrics against the number of atoms."""
        points = sorted([(self._atoms, self.metrics), *self.by_size.items()], key=lambda x: x[0])
        for name in ("mean_error", "worst_error", "cross_entropy", _distance(self.metrics)):
            if name in self.metrics:
                values = [metrics.get(name, np.nan) for _, metrics in points]
                ax.plot([n for n, _ in points], values, "o-", label=name)
        ax.set(xlabel="atoms in the context", xscale="log", ylim=(0, None))
        ax.set_xticks([n for n, _ in points], [f"{n:.0f}" for n, _ in points])
        ax.minorticks_off()
        if ax.lines:
            ax.legend()
