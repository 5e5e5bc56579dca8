"""A small real data set that needs no download."""

import numpy as np
from jaxtyping import Int

from mtt.measure import Measure


def digits() -> tuple[Measure, Int[np.ndarray, " 1797"]]:
    """Load scikit-learn's 1,797 handwritten digits as measures.

    Each image has an atom at each of its 8 × 8 pixels in [−1, 1]², weighted by the intensity.
    The data are from E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits",
    UCI Machine Learning Repository.

    Returns:
        The images as one batch of measures, and their labels from 0 to 9.

    >>> import mtt
    >>> mtt.tasks.digits()[0]
    Measure(batch of 1797, 64 atoms in ℝ²)
    """
    from sklearn.datasets import load_digits  # here, because it is slow to import

    pixels, labels = map(np.asarray, load_digits(return_X_y=True))
    return Measure.from_image(pixels.reshape(-1, 8, 8)), labels
