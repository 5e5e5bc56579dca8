"""Pictures of a moving measure: the paths of its atoms, and an animation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util import check_positive, describe, real_array
from mtt.measure import Measure, check_measure
from mtt.plot._figure import Destination, finish, grid_of, writable
from mtt.plot._measures import as_list, disc_areas

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.animation import Animation
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection
    from matplotlib.figure import Figure

Steps = Sequence[Measure] | Measure  # a list or a batch
Trajectories = Steps | Mapping[str, Steps]

_MOST_PATHS = 500  # the heaviest atoms have a line, and all have a dot


def trajectory(
    measures: Trajectories, path: Destination = None, *, times: ArrayLike | None = None
) -> "Figure":
    """Draw the path of each atom through a model's layers, or along a flow.

    A path darkens with time, and ends in a disc whose area is the atom's weight. On a line, the
    position is drawn against the time. Above two dimensions, the picture shows the first two
    coordinates, so a sphere is seen from above.

    Args:
        measures: The result of a model's `trajectory`. To start from μ itself, pass
            `[mu, *flow.trajectory(mu)]`. A dict of trajectories gives a panel for each.
        path: A file to write the picture to, if any.
        times: The time of each measure. The default is 0, 1, 2, ….

    Returns:
        The matplotlib figure.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mu = mtt.Measure([[1, 0], [0, 2]])
    >>> turn = mtt.Flow(mtt.Pointwise(lambda x: jnp.array([-x[1], x[0]])))
    >>> figure = mtt.plot.trajectory([mu, *turn.trajectory(mu)], "turn.png")
    """
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection

    figure, panels = _panels(measures, times)
    for ax, (places, weights, times) in panels:
        paths = places[:, np.argsort(-weights[-1], kind="stable")[:_MOST_PATHS]]
        segments = np.stack([paths[:-1], paths[1:]], axis=2)  # by step, atom, end and coordinate
        shades = np.repeat(np.linspace(0.25, 0.9, len(times) - 1), paths.shape[1])
        colours = colormaps["Blues"](shades)
        lines = LineCollection(list(segments.reshape(-1, 2, 2)), colors=colours, linewidths=0.8)
        ax.add_collection(lines, autolim=False)
        _discs(ax, places[-1], weights[-1])
    return finish(figure, path)


def animate(
    measures: Trajectories,
    path: Destination = None,
    *,
    times: ArrayLike | None = None,
    fps: float = 10,
) -> "Animation":
    """Animate a moving measure, with a frame for each step. A disc's area is the atom's weight.

    Args:
        measures: A trajectory, or a dict of trajectories of one length, as for `trajectory`.
        path: A file to write it to, if any: a .gif, or an .mp4 if ffmpeg is installed.
        times: The time of each measure, for the title.
        fps: The number of frames in a second.

    Returns:
        A matplotlib animation, which Jupyter plays.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mu = mtt.Measure([[1, 0], [0, 2]])
    >>> film = mtt.plot.animate(mtt.Flow(mtt.Pointwise(jnp.sin), steps=3).trajectory(mu), "a.gif")
    """
    from matplotlib.animation import writers

    from mtt.plot._film import Film

    is_gif = str(path).lower().endswith(".gif")
    if path is not None and not is_gif and not writers.is_available("ffmpeg"):
        raise ValueError(f"Writing {path} needs ffmpeg, which is not installed. Write a .gif.")
    check_positive(fps=fps)
    figure, panels = _panels(measures, times)
    lengths = {len(motion.times) for _, motion in panels}
    if len(lengths) > 1:
        raise ValueError(f"A film needs trajectories of one length, got {sorted(lengths)}.")
    discs = [_discs(ax, motion.places[0], motion.weights[0]) for ax, motion in panels]
    clock = panels[0][1].times
    title = figure.suptitle("")

    def show(frame: int) -> list["PathCollection"]:
        title.set_text(f"step {frame}" if times is None else f"t = {clock[frame]:.3g}")
        for dots, (_, motion) in zip(discs, panels, strict=True):
            dots.set_offsets(motion.places[frame])
            dots.set_sizes(_areas(motion.weights[frame]))
        return discs

    show(0)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or each frame would be laid out again
    film = Film(figure, show, len(clock), interval=1000 / fps)
    if path is not None:
        film.save(writable(path), "pillow" if is_gif else "ffmpeg", dpi=80)
    return film


class _Motion(NamedTuple):
    """The live atoms at each time, with their positions in the plane of the picture."""

    places: Float[np.ndarray, "steps n 2"]
    weights: Float[np.ndarray, "steps n"]
    times: Float[np.ndarray, " steps"]


def _panels(
    measures: Trajectories, times: ArrayLike | None
) -> tuple["Figure", list[tuple["Axes", _Motion]]]:
    """Create a panel for each trajectory, with limits that hold all of it."""
    named = measures if isinstance(measures, Mapping) else {"": measures}
    if not named:
        raise ValueError("measures must hold a trajectory, got an empty dict.")
    lists = [_checked(steps) for steps in named.values()]
    figure, (axes,) = grid_of(1, len(named), (3.2, 3.2))
    panels = []
    for ax, name, steps in zip(axes, named, lists, strict=True):
        motion = _motion(steps, times)
        ax.set_title(str(name), parse_math=False)
        ax.update_datalim(motion.places.reshape(-1, 2))
        if steps[0].dim == 1:
            ax.set_xlabel("step" if times is None else "t")
        else:
            ax.set_aspect("equal", adjustable="datalim")
        panels.append((ax, motion))
    return figure, panels


def _checked(steps: Steps) -> list[Measure]:
    """List a trajectory's measures, and check that they follow the same atoms."""
    if not isinstance(steps, Iterable | Measure):
        raise ValueError(f"measures must be as from model.trajectory(mu), got {describe(steps)}.")
    measures = as_list(steps)
    if not measures:
        raise ValueError("A trajectory must hold a measure, got none.")
    for i, mu in enumerate(measures):
        check_measure(mu, f"measures[{i}]")
        if mu.size != measures[0].size or (mu.dim == 1) != (measures[0].dim == 1):
            raise ValueError(
                f"A trajectory follows the same atoms, on a line or off it, but it goes from "
                f"{measures[0]} to {mu}. For unrelated measures, use mtt.plot.gallery."
            )
    return measures


def _motion(measures: list[Measure], times: ArrayLike | None) -> _Motion:
    """Project a trajectory onto the picture. On a line, the first axis is the time."""
    clock = np.arange(len(measures)) if times is None else np.asarray(real_array(times, "times"))
    if clock.shape != (len(measures),):
        raise ValueError(
            f"times must have an entry for each of the {len(measures)} measures, "
            f"got {describe(clock)}."
        )
    weights = np.array([mu.weights for mu in measures], float)
    live = weights[0] > 0
    places = np.stack([np.asarray(mu.points, float)[live, :2] for mu in measures])
    if places.shape[-1] == 1:
        places = np.dstack([np.broadcast_to(clock[:, None, None], places.shape), places])
    return _Motion(places, weights[:, live], clock)


def _discs(
    ax: "Axes", places: Float[np.ndarray, "n 2"], weights: Float[np.ndarray, " n"]
) -> "PathCollection":
    """Draw each atom as a disc whose area is its weight."""
    x, y = places.T
    return ax.scatter(x, y, s=_areas(weights), color="C3", alpha=0.7, linewidths=0, zorder=3)


def _areas(weights: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    return disc_areas(weights).clip(2)  # so that many atoms still show
