"""HTML for notebooks and reports. The pictures are plain SVG, and need no matplotlib."""

import base64
import html
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

_WIDTH = 200
_HEIGHT = 140
_MARGIN = 14
_MOST_MARKS = 2000  # keeps a notebook small


def elements(tag: str, texts: Iterable[object]) -> str:
    """Escape each text, and wrap it in an element with this tag."""
    return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Build a table whose first column names the rows."""
    body = "".join(f"<tr>{elements('th', row[:1])}{elements('td', row[1:])}</tr>" for row in rows)
    return f"<table><thead><tr>{elements('th', header)}</tr></thead><tbody>{body}</tbody></table>"


def image(svg: bytes, description: str) -> str:
    """Embed an SVG in an img element, since Jupyter strips a bare one from untrusted notebooks."""
    data = base64.b64encode(svg).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{data}">'


def atoms(points: Float[np.ndarray, "n d"], weights: Float[np.ndarray, " n"]) -> str:
    """Draw a measure: as stems on a line, or else as discs whose areas are the weights."""
    shown = np.flatnonzero((weights > 0) & np.isfinite(points[:, :2].sum(1) + weights))
    if not len(shown) or not points.shape[1]:
        return ""
    if len(shown) > _MOST_MARKS:  # a sample by weight, in which a heavy atom comes up often
        chances = weights[shown] / weights[shown].sum()
        draws = np.random.default_rng(0).choice(shown, _MOST_MARKS, p=chances)
        shown = np.unique(draws)
        weights = np.bincount(draws, minlength=len(weights))
    points = points[shown, :2]
    weights = weights[shown] / weights[shown].sum()
    if points.shape[1] == 1:
        return _sketch(_stems(points[:, 0], weights), "The atoms")
    return _sketch(_discs(points, weights), "The atoms")


def _stems(points: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]) -> str:
    """Draw a vertical line at each point, with a height in proportion to its weight."""
    places = _placed(points, _WIDTH)
    baseline = _HEIGHT - _MARGIN
    heights = (_HEIGHT - 2 * _MARGIN) * weights / weights.max()
    path = "".join(f"M{x:.1f} {baseline}v-{h:.1f}" for x, h in zip(places, heights, strict=True))
    return f'<path d="{path}" stroke-width="2" stroke-opacity="0.7"/>'


def _discs(points: Float[np.ndarray, "n 2"], weights: Float[np.ndarray, " n"]) -> str:
    """Draw a disc at each point, with an area in proportion to its weight."""
    places = _placed(points, _HEIGHT)
    indent = (_WIDTH - _HEIGHT) / 2
    total_area = min(600, 80 * len(weights))
    radii = np.sqrt(total_area * weights)
    discs = "".join(
        f'<circle cx="{x + indent:.1f}" cy="{_HEIGHT - y:.1f}" r="{r:.2f}"/>'
        for (x, y), r in zip(places, radii, strict=True)
    )
    return f'<g stroke="none" fill-opacity="0.6">{discs}</g>'


def curve(values: Float[np.ndarray, " steps"], description: str) -> str:
    """Draw values in order, averaged for each pixel, and on a log scale if all are positive."""
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return ""
    runs = np.array_split(values, min(len(values), _WIDTH))
    values = np.array([run.mean() for run in runs])
    if values.min() > 0:
        values = np.log(values)
    x = _placed(np.arange(len(values), dtype=float), _WIDTH)
    y = _HEIGHT - _placed(values, _HEIGHT)
    corners = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))
    return _sketch(f'<polyline points="{corners}" fill="none"/>', description)


def _placed(x: Float[np.ndarray, "n *d"], pixels: int) -> Float[np.ndarray, "n *d"]:
    """Convert to pixels: centre the points, and scale all axes alike to fill the picture."""
    x = x - (x.min(0) / 2 + x.max(0) / 2)
    radius = np.abs(x).max() or 1
    return pixels / 2 + (pixels / 2 - _MARGIN) * (x / radius)


def _sketch(marks: str, description: str) -> str:
    """Put SVG marks in a framed picture."""
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'fill="#1f77b4" stroke="#1f77b4"><rect width="100%" height="100%" fill="none" '
        f'stroke="#8886"/>{marks}</svg>'
    )
    return image(svg.encode(), description)
