"""`quadrature`: the volumes of the Voronoi cells of scattered places in a box."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from mtt._util import Numbers, check_finite, first, is_traced, real_array
from mtt.measure._grid import Box, checked_bounds

if TYPE_CHECKING:  # SciPy's geometry is slow to import, so each function imports it when called
    from scipy.spatial import Voronoi

Places = Float[np.ndarray, "n d"]
Volumes = Float[np.ndarray, " n"]

# As shares of the box's longest side:
_SAME = 2.0**-30  # places that round to the same multiple of this count as one
_MARGIN = 2.0**-27  # widens the box, so that no place on a wall is its own mirror image
_THINNEST = 1e-4  # the shortest side. In a thinner box, that margin would matter.
_ROUNDING = 2.0**-23  # float32 may put a place this far outside, as a share of a wall's coordinate


def quadrature(places: Numbers, bounds: Numbers | None = None) -> Volumes:
    """Compute quadrature weights for scattered places: the volume that each one stands for.

    A place's weight is the volume of its Voronoi cell, which is the part of the box that lies
    nearer to it than to any other. So Σⱼ wⱼ f(xⱼ) tends to the integral of f over the box as the
    mesh is refined, however unevenly. Pass the weights to `Measure`, and a model sees one and the
    same function on every mesh. Repeated places share their cell equally.

    It runs on the host, in float64, and not under `jax.jit`. All coordinates must be in one unit.

    Args:
        places: The places, (n, d), in one to three dimensions. On a line they may be (n,).
        bounds: The box, as a pair (low, high) for each coordinate. The default is the smallest
            box that holds the places.

    Returns:
        The weights, (n,), which sum to the volume of the box.

    >>> import mtt
    >>> mtt.quadrature([0.1, 0.3, 0.9], bounds=[(0, 1)]).round(6).tolist()
    [0.2, 0.4, 0.4]
    """
    x = _checked_places(places)
    box = _box_around(x) if bounds is None else checked_bounds(bounds)
    _check_inside(x, box)
    low, high = box.T
    unit = (high - low).max()
    sides = (high - low) / unit
    x = ((x - low) / unit).clip(0, sides)

    distinct, site = np.unique(np.round(x / _SAME), axis=0, return_inverse=True)
    sites, site = (_SAME * distinct).clip(0, sides), site.ravel()
    if x.shape[1] == 1:
        volumes = np.diff(np.r_[0, (sites[1:, 0] + sites[:-1, 0]) / 2, 1])
    else:
        volumes = _voronoi_volumes(sites, sides)
        site = _resolved(sites, volumes)[site]
    shares = volumes[site] / np.bincount(site)[site]
    return (high - low).prod() * shares / shares.sum()


def _voronoi_volumes(sites: Places, sides: Float[np.ndarray, " d"]) -> Volumes:
    """Return the volume of each site's cell within the box [0, sides].

    The wall between a site and its mirror image is the mirror. So the cells end at the box once
    each site whose cell crosses a wall has been mirrored in it.
    """
    n, dim = sites.shape
    diagram = _diagram(sites, sides)
    ridges, corners = _corners(diagram)
    neighbours = diagram.ridge_points[ridges]
    images = []
    for axis in range(dim):
        for wall, outwards in ((-_MARGIN, -1), (sides[axis] + _MARGIN, 1)):
            crossing = np.unique(neighbours[outwards * (corners[:, axis] - wall) > 0])
            image = sites[crossing[crossing < n]]
            image[:, axis] = 2 * wall - image[:, axis]
            images.append(image)

    # A cell is a union of pyramids, each with its apex at the site and a ridge as its base.
    diagram = _diagram(np.vstack([sites, *images]), sides)
    one, other = diagram.ridge_points.T
    gaps = diagram.points[other] - diagram.points[one]
    pyramids = _ridge_areas(diagram, gaps) * np.linalg.norm(gaps, axis=1) / (2 * dim)
    return np.bincount(np.r_[one, other], np.r_[pyramids, pyramids], minlength=n)[:n]


def _diagram(sites: Places, sides: Float[np.ndarray, " d"]) -> "Voronoi":
    """Return the Voronoi diagram, with further sites that bound all cells and claim no volume."""
    from scipy.spatial import Voronoi

    axes = np.eye(len(sides))
    guards = sides / 2 + 6 * np.vstack([axes, -axes])
    # Q12 lets Qhull merge the many sites of a regular grid that lie on one sphere.
    return Voronoi(np.vstack([sites, guards]), qhull_options="Qbb Qc Qz Q12")


def _corners(diagram: "Voronoi") -> tuple[Int[np.ndarray, " corners"], Places]:
    """List the corners of all ridges: the ridge that each belongs to, and where it is."""
    sizes = np.fromiter(map(len, diagram.ridge_vertices), int)
    vertices = np.concatenate(diagram.ridge_vertices)  # −1, for infinity, only between two guards
    return np.repeat(np.arange(len(sizes)), sizes), diagram.vertices[vertices]


def _ridge_areas(diagram: "Voronoi", normals: Places) -> Float[np.ndarray, " ridges"]:
    """Return the length of each ridge in the plane, or its area in space."""
    ridges, corners = _corners(diagram)
    if corners.shape[1] == 2:
        return np.linalg.norm(corners[::2] - corners[1::2], axis=1)
    sizes = np.bincount(ridges)
    starts = np.cumsum(sizes) - sizes
    spokes = corners - (np.add.reduceat(corners, starts) / sizes[:, None])[ridges]

    # Sort each polygon's corners by their angle about its centre, and add up its triangles.
    normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    across = np.cross(normals, np.eye(3)[np.abs(normals).argmin(1)])
    along = np.cross(normals, across)
    angles = np.arctan2((spokes * along[ridges]).sum(1), (spokes * across[ridges]).sum(1))
    spokes = spokes[np.lexsort((angles, ridges))]
    following = np.arange(1, len(spokes) + 1)
    following[starts + sizes - 1] = starts
    return np.bincount(ridges, np.linalg.norm(np.cross(spokes, spokes[following]), axis=1) / 2)


def _resolved(sites: Places, volumes: Volumes) -> Int[np.ndarray, " n"]:
    """Say whose cell each site uses. One that Qhull cannot tell from a neighbour has none."""
    from scipy.spatial import KDTree

    owners = np.flatnonzero(volumes > 0)
    _, nearest = KDTree(sites[owners]).query(sites)
    return owners[nearest]


def _checked_places(places: Numbers) -> Places:
    if is_traced(places):
        raise ValueError("quadrature runs on the host. Call it outside jit, and pass its weights.")
    x = np.asarray(real_array(places, "places"), float)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or not len(x) or not 1 <= x.shape[1] <= 3:
        raise ValueError(
            f"places must have shape (n, d), with d from 1 to 3, got {x.shape}. Pass the places "
            "alone, without their features."
        )
    check_finite(places=x)
    return x


def _box_around(x: Places) -> Box:
    is_flat = np.ptp(x, axis=0) == 0
    if is_flat.any():
        raise ValueError(
            f"All places agree in coordinate {is_flat.argmax()}, so they span no volume. Leave "
            "that coordinate out, or pass bounds."
        )
    return np.stack([x.min(0), x.max(0)], axis=1)


def _check_inside(x: Places, box: Box) -> None:
    """Refuse a box that does not hold the places, or whose sides cannot be in one unit."""
    if len(box) != x.shape[1]:
        raise ValueError(
            f"The places have {x.shape[1]} coordinates, so bounds needs as many pairs (low, high), "
            f"got {len(box)}."
        )
    low, high = box.T
    slack = _ROUNDING * np.abs(box).max(1)
    is_outside = (x < low - slack) | (x > high + slack)
    if is_outside.any():
        row, axis = first(is_outside)
        raise ValueError(
            f"{is_outside.any(1).sum()} of the places lie outside bounds. The first is "
            f"places[{row}], whose coordinate {axis} is {x[row, axis]:.9g}, and not within "
            f"({low[axis]:.9g}, {high[axis]:.9g}). Widen bounds, or leave those places out."
        )
    sides = high - low
    if sides.min() < _THINNEST * sides.max():
        raise ValueError(
            f"The box has sides of {sides.min():g} and {sides.max():g}, and a cell is found by "
            "distance. Put the coordinates in one unit, or scale each to [0, 1]."
        )
