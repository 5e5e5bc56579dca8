"""Tells copies of a row, as a Markov chain makes, from independent draws that are equal."""

from jaxtyping import Bool, Float

from mtt._util import AnyArray, numpy_for

_MANY_ROWS = 50  # among fewer distinct rows, even a coarse grid may show no ties
_POINT_MASS = 10  # times the usual count. A chain's geometric counts pass it once in e¹⁰ rows.


def are_copies(rows: Float[AnyArray, "n d"], counts: Float[AnyArray, " n"]) -> Bool[AnyArray, " n"]:
    """Tell for each distinct row whether its repeats are copies of a single draw.

    They are if some column is continuous, so that two draws would rarely agree in all. A row that
    is far more frequent than the others is a point mass of the law instead. On a line, copies
    cannot be told from rounding, which does no harm there. A count of 0 marks padding.
    """
    xp = numpy_for(rows, counts)
    is_live = counts > 0
    size = is_live.sum()
    gaps = xp.diff(xp.sort(xp.where(is_live[:, None], rows, xp.nan), axis=0), axis=0)
    gaps = xp.where(gaps > 0, gaps, xp.nan)
    rarely_ties = (gaps > 0).sum(0) > size / 2
    is_off_grid = xp.nanmin(gaps, axis=0) < xp.nanmedian(gaps, axis=0) / 4
    is_continuous = rarely_ties & (is_off_grid | (size > _MANY_ROWS))

    usual = (counts.sum() - counts) / (size - 1)
    return (rows.shape[1] > 1) & is_continuous.any() & (counts < _POINT_MASS * usual)
