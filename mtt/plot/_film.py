"""An animation that a notebook plays. This module imports matplotlib, so import it late."""

from matplotlib.animation import FuncAnimation


class Film(FuncAnimation):
    """A matplotlib animation that Jupyter displays as a player."""

    def _repr_html_(self) -> str:
        return self.to_jshtml()

    def __del__(self) -> None:
        """Skip matplotlib's warning that the animation was never shown, which is no mistake."""
