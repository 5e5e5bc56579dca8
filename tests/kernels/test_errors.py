import jax
import numpy as np
import pytest
from kernel_checks import check, draw

import mtt
from mtt.kernels import Dense, Fused, Tiled

GOOD = {
    "q": np.ones((3, 2, 4)),
    "k": np.ones((5, 2, 4)),
    "v": np.ones((5, 2, 6)),
    "weights": [1] * 5,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"q": np.ones((3, 4))},
            r"q has too few axes(.|\n)*got \(3, 4\), needs \(\*batch, m, H, k",
        ),
        ({"k": np.ones((5, 2, 3))}, "k is 4, but 3 in k"),
        ({"v": np.ones((5, 1, 6))}, "H is 2, but 1 in v"),
        ({"weights": [1, 1]}, "n is 5, but 2 in weights"),
        ({"q": np.ones((2, 3, 2, 4)), "weights": np.ones((3, 5))}, "do not broadcast"),
        ({"k": np.ones((0, 2, 4)), "v": np.ones((0, 2, 6)), "weights": []}, "no atoms"),
        ({"weights": [1, 1, -2, 1, 1]}, r"weights\[2\] is -2"),
        ({"weights": [1, np.nan, 1, 1, 1]}, r"weights\[1\] is nan"),
        ({"weights": "heavy"}, "must be real numbers, got 'heavy'"),
        ({"key_times": range(5)}, "key_times alone"),
        ({"key_times": range(5), "query_times": range(4)}, "m is 3, but 4 in query_times"),
        ({"kernel": "dense"}, r"such as mtt.kernels.Tiled\(\), got 'dense'"),
        ({"kernel": Dense}, "kernel must be None or a value"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        mtt.attend(**GOOD | change)


def test_a_traced_bad_weight_is_not_taken_for_a_dead_one(kernel):
    attend = jax.jit(lambda w: mtt.attend(**GOOD | {"weights": w}, kernel=kernel))
    for bad in (np.nan, -1.0):
        assert np.isnan(attend(np.array([1, 1, bad, 1, 1]))).all()


def test_bad_settings(fused):
    with pytest.raises(ValueError, match="keys must be a whole number of at least 1, got 0"):
        Tiled(keys=0)
    with pytest.raises(ValueError, match=r"one that this CPU has.*got 'sse2'"):
        Fused("sse2")


def test_the_fused_kernel_does_not_round_float64(fused, float64):
    check(fused, *(array.astype("d") for array in draw(9, 17)), tolerance=1e-13)


def test_kernels_are_values():
    assert len({Dense(), Dense(), Tiled(), Tiled(), Tiled(keys=8)}) == 3
