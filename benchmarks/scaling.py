"""Claim: scalar heads take time linear in the atoms, and stay accurate. Plots time against n."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from attention_field import Shape, contender, in_jax, inputs
from matplotlib.figure import Figure
from racing import race, ratio, row, time_in_turns

import mtt

Curves = dict[str, dict[int, float]]  # milliseconds, by contender and number of atoms

LARGE = (10**5, 10**6)
COLOURS = {"mtt": "C0", "torch": "C1", "jax.nn": "C2"}


@dataclass(frozen=True)
class Config:
    """Time attention against the number of atoms, for scalar heads and for heads of size 16."""

    rounds: int = 5
    """The contenders take turns this many times, and each reports its median."""
    seed: int = 0
    picture: Path = Path("runs/bench/scaling.png")


def curves(config: Config, heads: int, size: int, backward: bool) -> Curves:
    """Race at each size. jax.nn stops early, as it stores the n × n logits."""
    found: Curves = {name: {} for name in COLOURS}
    for atoms in (256, 1024, 4096, 16384):
        shape = Shape(1, heads, size, atoms)
        names = [name for name in found if name != "jax.nn" or atoms <= 4096]
        field = {name: contender(name, shape, config.seed, backward) for name in names}
        for name, ms in race(field, config.rounds).items():
            found[name][atoms] = ms
    return found


def worst_error(out: np.ndarray, arrays: list[np.ndarray]) -> float:
    """Against float64, on the two extreme queries and 254 others."""
    q, k, v, w = (np.ravel(array).astype("d") for array in arrays[1:])

    def exact(query: float) -> float:
        tilted = w * np.exp(query * k - (query * k).max())
        return tilted @ v / tilted.sum()

    rows = [q.argmin(), q.argmax(), *range(254)]
    return float(np.abs(out.ravel()[rows] - [exact(query) for query in q[rows]]).max())


def scalar_head(config: Config, sharpness: int) -> dict[int, float]:
    """Print the rows of one large scalar head, and return its forward times."""
    runs, errors = {}, {}
    for atoms in LARGE:
        arrays = inputs(Shape(1, 1, 1, atoms), config.seed)
        arrays[1] *= sharpness
        for backward in (False, True):
            runs[atoms, backward] = in_jax(mtt.attend, arrays, backward).run
        errors[atoms] = worst_error(np.asarray(runs[atoms, False]()[0]), arrays)
    ms = time_in_turns(runs, config.rounds)
    for backward, label in enumerate(["forward", "forward plus backward"]):
        small, large = (ms[atoms, backward] for atoms in LARGE)
        error = "" if backward else f"{max(errors.values()):.0e}"
        row(f"{sharpness}, {label}", f"{small:.1f}", f"{large:.0f}", f"{large / small:.1f}", error)
    return {atoms: ms[atoms, False] for atoms in LARGE}


def draw(panels: dict[str, Curves], path: Path) -> None:
    """One log-log plot for each kind of head."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for index, (title, found) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=title, xlabel="atoms", ylabel="ms")
        for name, times in found.items():
            axes.loglog(list(times), list(times.values()), "o-", color=COLOURS[name], label=name)
        axes.grid(alpha=0.3)
        axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nWrote {path}")


def main(config: Config) -> None:
    """Print the tables, and draw the picture."""
    scalar = curves(config, heads=1, size=1, backward=False)
    row("Atoms of one scalar head, forward", "mtt ms", "torch ms", "torch / mtt", heading=True)
    for atoms, ms in scalar["mtt"].items():
        peer = scalar["torch"][atoms]
        row(str(atoms), f"{ms:.2f}", f"{peer:.2f}", ratio(peer, ms))

    row("Scale of the queries", "10⁵ atoms ms", "10⁶ atoms ms", "Ratio", "Error", heading=True)
    scalar["mtt"] |= scalar_head(config, sharpness=1)
    scalar_head(config, sharpness=30)

    wide = curves(config, heads=4, size=16, backward=True)
    titles = "One scalar head, forward", "4 heads of size 16, forward plus backward"
    draw(dict(zip(titles, (scalar, wide), strict=True)), config.picture)


if __name__ == "__main__":
    main(tyro.cli(Config))
