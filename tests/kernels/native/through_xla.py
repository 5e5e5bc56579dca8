"""Runs the library named on the command line on ragged sizes, from several threads at once."""

import concurrent.futures
import sys
from pathlib import Path

import jax
import numpy as np
from kernel_checks import check, check_heads, check_layer, draw, draw_heads
from oracles import assert_close, attention

import mtt
from mtt.kernels import _library


def one(kernel, sizes, causal):
    rng = np.random.default_rng(0)
    times = [rng.integers(0, 50, size) for size in sizes[:2]] if causal else []
    g, q, k, v, w = draw(*sizes)
    check(kernel, g, q, k, v, w, *times)
    # Under vmap, the library itself broadcasts the arrays that are not mapped.
    out = jax.vmap(lambda q: mtt.attend(q, k, v, w, *times, kernel=kernel))(np.stack([-q, q]))
    assert_close(out[1], attention(q, k, v, w, *times))


def main(path):
    _library._locate = lambda name: Path(path)
    fused, scalar = mtt.kernels.Fused(), mtt.kernels.Scalar
    cases = [
        (fused, (0, 3, 2, 1, 1), False),
        (fused, (1, 1, 1, 1, 1), True),
        (fused, (33, 97, 3, 17, 5), False),
        (fused, (777, 1001, 1, 3, 9), True),
        (fused, (401, 399, 9, 8, 1), False),
        (fused, (5, 2401, 2, 3, 9), True),
        (fused, (2401, 5, 2, 3, 9), False),
        (scalar(), (1, 1, 1, 1, 1), False),
        (scalar(), (101, 7001, 1, 1, 2), False),
        (scalar(9), (500, 800, 5, 1, 1), False),  # two heads fit in 9 panels, and four in 10
        (scalar(10), (500, 800, 5, 1, 1), False),
    ]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda case: one(*case), cases))
        layers = [(1, 1, [1], "gelu"), (1001, 19, [3, 70, 1], "standardise"), (0, 2, [2], "gelu")]
        layers += [(1001, 19, [70], "gate"), (49, 17, [3, 3], "rms")]
        list(pool.map(lambda case: check_layer(*case), layers))
        heads = [(1, 1, 1, 1, 1, 1), (33, 97, 3, 8, 16, 2), (401, 399, 1, 3, 9, 7)]
        heads += [(5, 2401, 2, 13, 1, 3), (2401, 5, 2, 3, 9, 1)]
        list(pool.map(lambda sizes: check_heads(fused, *draw_heads(*sizes)), heads))
    print(f"{len(cases) + len(layers) + len(heads)} cases")


if __name__ == "__main__":
    main(sys.argv[1])
