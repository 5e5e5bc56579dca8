"""Random motions of space, and what each does to the input and to the output of a symmetric map."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float

from mtt._util import check_counts, describe
from mtt.maps import Chain, Flow, InContextMap
from mtt.measure import Geometry

Name = Literal["translation", "orthogonal", "euclidean"]
Rows = Float[np.ndarray, "m d"]


class Motion(NamedTuple):
    """The map x ↦ Rx + b of places. With a row of b for each point, they move separately."""

    words: str
    R: Float[np.ndarray, "space space"]
    b: Float[np.ndarray, "#m space"]

    def __call__(self, points: Rows) -> Rows:
        """Move the places, and keep the features."""
        space = len(self.R)
        return np.hstack([points[:, :space] @ self.R.T + self.b[: len(points)], points[:, space:]])


class Symmetry(NamedTuple):
    """The symmetry that a map should have. `check_map` describes the fields."""

    name: Name | None
    geometry: Geometry
    moves: bool
    vectors: int

    @classmethod
    def of(
        cls,
        gamma: InContextMap,
        name: Name | None,
        geometry: Geometry | None,
        moves: bool | None,
        vectors: int | None,
    ) -> "Symmetry":
        """Check the arguments, and take each that is left out from the map."""
        last = gamma.layers[-1] if isinstance(gamma, Chain) and gamma.layers else gamma
        last = getattr(last, "network", last)  # under a condition
        if name is None and not isinstance(gamma, Chain):
            name = getattr(last, "symmetry", None)
        if name not in (None, *get_args(Name)):
            raise ValueError(
                'symmetry must be "translation", "orthogonal" or "euclidean", got '
                f"{describe(name)}."
            )
        if not isinstance(geometry, Geometry | None):
            raise ValueError(f"geometry must be an mtt.Geometry, got {describe(geometry)}.")
        if moves is None:
            moves = isinstance(last, Flow) or getattr(last, "residual", False) is True
        vectors = int(getattr(last, "vectors", 0)) if vectors is None else vectors
        check_counts(least=0, vectors=vectors)
        return cls(name, geometry or gamma.input_geometry(), moves, vectors)

    def motions(self, points: Rows, rng: np.random.Generator) -> Iterator[Motion]:
        """Draw a motion of each kind, with shifts about as large as these points."""
        places, _ = self.geometry.split(points)  # pyright: ignore[reportArgumentType]
        space = places.shape[1]
        still, unturned = np.zeros((1, space)), np.eye(space)
        if self.name in ("translation", "euclidean"):
            shift = np.ptp(places, axis=0) * rng.normal(size=(1, space))
            yield Motion("shifted", unturned, shift)
        if self.name in ("orthogonal", "euclidean"):
            R, _ = np.linalg.qr(rng.normal(size=(space, space)))
            R[0] *= np.sign(np.linalg.det(R))
            yield Motion("rotated", R, still)
            yield Motion("reflected", np.vstack([-R[:1], R[1:]]), still)
        if self.geometry.period is not None:
            periods = [period or 0 for period in self.geometry.periods(space)]
            laps = rng.integers(-2, 3, (len(points), space))
            yield Motion("each moved by whole periods", unturned, laps * periods)

    def on_output(self, motion: Motion, y: Rows, found: Rows) -> Rows:
        """Return what the output y becomes. On a torus, take the copy nearest to `found`."""
        space = len(motion.R)
        blocks = self.moves + self.vectors
        if blocks * space > y.shape[1]:
            raise ValueError(
                f"With moves={self.moves} and vectors={self.vectors}, a row of the output begins "
                f"with {blocks} × {space} coordinates, and it has only {y.shape[1]}."
            )
        turned = y[:, : blocks * space].reshape(len(y), blocks, space) @ motion.R.T
        if self.moves:
            place = turned[:, 0] + motion.b[: len(y)]
            on_torus = Geometry(period=self.geometry.period)
            start = found[:, :space]
            turned[:, 0] = start + np.asarray(on_torus.displacement(start, place))  # pyright: ignore[reportArgumentType]
        return np.hstack([turned.reshape(len(y), -1), y[:, blocks * space :]])
