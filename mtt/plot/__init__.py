"""Pictures of measures, flows, attention and training, drawn with matplotlib.

Each function returns its figure, and writes it to a file if you give a `path`.
"""

from mtt.plot._attention import attention_weights
from mtt.plot._figure import finish as finish
from mtt.plot._figure import grid_of as grid_of
from mtt.plot._measures import gallery, measure
from mtt.plot._motion import animate, trajectory
from mtt.plot._tokens import attention, influence, overlay
from mtt.plot._training import history

__all__ = [
    "animate",
    "attention",
    "attention_weights",
    "gallery",
    "history",
    "influence",
    "measure",
    "overlay",
    "trajectory",
]
