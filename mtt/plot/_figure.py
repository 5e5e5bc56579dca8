"""Creates figures, and writes them to files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Destination = str | os.PathLike[str] | None


def grid_of(
    rows: int, columns: int, panel: tuple[float, float], share: bool = False
) -> tuple["Figure", Sequence[Sequence["Axes"]]]:
    """Create a figure with a grid of axes. `panel` is the width and height of each, in inches."""
    from matplotlib import pyplot

    width, height = panel
    size = (width * columns + 0.5, height * rows + 0.3)
    figure = pyplot.figure(figsize=size, layout="constrained")
    pyplot.close(figure)  # a notebook would show it twice, and a loop would pile figures up
    grid = figure.subplots(rows, columns, squeeze=False, sharex=share, sharey=share)
    return figure, cast("Sequence[Sequence[Axes]]", grid)


def finish(figure: "Figure", path: Destination) -> "Figure":
    """Write the figure to the path, if there is one, and return the figure."""
    if path is not None:
        figure.savefig(writable(path), dpi=110)
    return figure


def writable(path: str | os.PathLike[str]) -> Path:
    """Expand `~` in the path, and create its folder."""
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
