"""A picture of where the heads of a model look, on a point cloud or a mesh."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike

from mtt import maps
from mtt._util import real_array
from mtt.measure import Measure
from mtt.plot._figure import Destination, finish, grid_of

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.figure import Figure


def attention_weights(
    model: maps.Model,
    mu: Measure,
    x: ArrayLike,
    path: Destination = None,
    *,
    time: float | None = None,
) -> "Figure":
    """Draw where one query looks, with a row of panels for each layer and a column for each head.

    The atoms are drawn at their first two coordinates, and the query as a red cross. An atom's
    colour is its attention over its own weight, so the picture is the same on any mesh. Each panel
    has its own scale. If places lie on a line, that ratio is drawn as a height.

    Args:
        model: Any model that `mtt.attention_weights` takes.
        mu: The context.
        x: One query, of shape (d,).
        path: A file to write the picture to, if any.
        time: The query's time, for a causal model.

    Returns:
        The matplotlib figure.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> model = mtt.GeometricTransformer(2, 1, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> figure = mtt.plot.attention_weights(model, mtt.Measure(np.eye(2)), [0, 0])
    """
    query = np.squeeze(np.asarray(real_array(x, "x"), float))
    if query.ndim > 1:
        raise ValueError(f"The picture is for one query, of shape (d,), got {query.shape}.")
    query = np.atleast_1d(query)
    layers = maps.attention_weights(model, mu, query, times=time)
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no layer of attention to draw.")
    weights = np.asarray(mu.weights, float)
    live = weights > 0
    space = getattr(model, "body", model).input_geometry().place_dim(mu.dim)
    places = np.asarray(mu.points)[live, :space]
    area = min(6000 / len(places), 40)

    figure, grid = grid_of(len(layers), max(layer.shape[1] for layer in layers), (2, 2))
    for i, (axes, layer) in enumerate(zip(grid, layers, strict=True)):
        ratios = np.asarray(layer[0], float)[:, live] / weights[live]
        for ax in axes[len(ratios) :]:
            ax.set_axis_off()
        for h, (ax, ratio) in enumerate(zip(axes, ratios, strict=False)):
            if places.shape[1] == 1:
                ax.plot(places[:, 0], ratio, ".")
                ax.axvline(query[0], color="red")
            else:
                ax.scatter(*places.T[:2], s=area, c=ratio, vmin=0, linewidths=0)
                ax.plot(*query[:2], "+", color="red", markersize=9)
                ax.set(aspect="equal", xticks=[], yticks=[])
            ax.set_title(f"layer {i}, head {h}", fontsize="small")
    return finish(figure, path)
