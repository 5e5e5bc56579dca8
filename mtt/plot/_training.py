"""Pictures of training."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mtt._util import describe
from mtt.plot._figure import Destination, finish, grid_of

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.figure import Figure


def history(
    history: Mapping[str, np.ndarray | Sequence[float]], path: Destination = None
) -> "Figure":
    """Draw the curves of a training run against the step, with a panel for each.

    A curve that is positive throughout gets a logarithmic axis.

    Args:
        history: The `history` of the result of `mtt.fit`, or any dict of curves.
        path: A file to write the picture to, if any.

    Returns:
        The matplotlib figure.

    >>> import mtt
    >>> len(mtt.plot.history({"loss": [4, 2, 1], "gradient_norm": [3, 2, 2]}).axes)
    2
    """
    if not hasattr(history, "items") or not len(history):
        raise ValueError(
            f"history must be a dict of curves, such as result.history, got {describe(history)}."
        )
    curves = {name: values for name, values in history.items() if name != "validation_step"}
    figure, (axes,) = grid_of(1, len(curves), (4.2, 3.2))
    for ax, (name, values) in zip(axes, curves.items(), strict=True):
        if name.startswith("validation_") and "validation_step" in history:
            ax.plot(history["validation_step"], values, ".-", linewidth=0.7)
        else:
            ax.plot(values, linewidth=0.7)
        scale = "log" if len(values) and np.min(values) > 0 else "linear"
        ax.set(xlabel="step", ylabel=name.replace("_", " "), yscale=scale)
    return finish(figure, path)
