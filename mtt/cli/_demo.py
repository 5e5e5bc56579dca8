"""`mtt demo`."""

import math
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from mtt import plot
from mtt._util import check_counts
from mtt.cli._info import default_kernel
from mtt.distributed import all_devices
from mtt.evaluation import evaluate
from mtt.maps import Chain
from mtt.measure import Measure
from mtt.models import GeometricTransformer
from mtt.saving import check_destination, load, save
from mtt.tasks import Dataset, EntropicMap, digits
from mtt.training import FitResult, fit

_TRAINING_DIGITS = 1347
_PICTURED_DIGITS = 8
_BATCH = 16


class DigitTransport(NamedTuple):
    """The digits, the map that transports each onto the uniform measure, and both as examples."""

    measures: Measure
    target: EntropicMap
    data: Dataset


def digit_transport() -> DigitTransport:
    """Load the digits, and solve each one's transport."""
    measures, labels = digits()
    target = EntropicMap(Measure.from_image(np.ones((8, 8))), epsilon=0.05)
    data = Dataset(measures, target, holdout=range(_TRAINING_DIGITS, len(labels)))
    return DigitTransport(measures, target, data)


def trained_on_digits(
    problem: DigitTransport, steps: int, seed: int, progress: bool
) -> FitResult[GeometricTransformer]:
    """Train the demo's model."""
    model = GeometricTransformer(2, 2, width=32, depth=4, residual=True, rngs=nnx.Rngs(seed))
    return fit(
        model, problem.data, steps, batch_size=_BATCH, seed=seed, progress=progress, mesh=_mesh()
    )


def _mesh() -> Mesh | None:
    return all_devices(math.gcd(_BATCH, jax.device_count()))


def demo(out: Path = Path("runs/demo"), steps: int = 5000, seed: int = 0) -> int:
    """Learn to transport a handwritten digit onto the uniform measure, in one forward pass.

    Args:
        out: The folder for the model and its picture.
        steps: The number of training steps.
        seed: Decides the initial parameters and the order of the digits.
    """
    check_counts(steps=steps)
    check_counts(least=0, seed=seed)
    out = out.expanduser()
    check_destination(out)  # now, and not after the training
    print(f"Kernel: {default_kernel()}\nSolving each digit's transport with ott-jax.", flush=True)
    problem = measures, target, data = digit_transport()

    print(f"Training on {len(data.train)} digits.", flush=True)
    start = time.perf_counter()
    result = trained_on_digits(problem, steps, seed, progress=True)
    save(result.model, out)
    print(f"Saved to {out} after {time.perf_counter() - start:.0f} s.", flush=True)
    if result.stopped:
        return 1

    model = load(out)
    print(f"\nMean W2 between predicted and true pushforward, on {len(data.test)} test digits:")
    print(f"{'':<14}{'ott-jax':>9}{'exact':>9}")
    for name, candidate in (("transformer", model), ("identity", Chain())):
        report = evaluate(candidate, data, mesh=_mesh())
        failures = report.metrics.get("ott_unconverged")
        note = f"  ({failures:.0f} ott-jax solves did not converge)" if failures else ""
        exact = report.metrics.get("wasserstein", math.nan)  # it needs POT
        print(f"{name:<14}{report['wasserstein_ott']:>9.4f}{exact:>9.4f}{note}", flush=True)

    shown = measures[data.test[:_PICTURED_DIGITS]]
    rows = {
        "input": shown,
        "prediction": jax.jit(jax.vmap(model.push))(shown),
        "target": jax.jit(jax.vmap(lambda mu: mu.with_points(target(mu, mu.points))))(shown),
    }
    plot.gallery(rows, out / "digits.png")
    print(f"\nPicture: {out / 'digits.png'}")
    return 0
