"""Claim: trained on one grid, the model beats a Fourier neural operator, and holds on any mesh.

Darcy flow is −div(a ∇u) = f on the unit square, with u = 0 on its boundary. The operator takes the
coefficient a to the solution u. The data are the small set of the neuraloperator library. Both
models train for the same time on a grid of 16², under the eight symmetries of the square.
"""

import functools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import protocol
from flax import nnx
from fourier import FourierOperator
from jaxtyping import Float, Int
from matplotlib.figure import Figure
from scipy.stats import qmc

import mtt

SQUARE = [(0, 1), (0, 1)]
COARSE, FINE = 16, 32  # nodes on a side; the coarse grid is every second node of the fine one
HELD_OUT = 100  # training examples, for validation

Fields = Float[np.ndarray, "count side side"]
Mesh = Int[np.ndarray, " nodes"]  # some nodes of a grid, by their numbers in C order


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Learn the solution operator of Darcy flow. Run it on an idle machine."""

    data: Path = Path("data")
    """The folder that holds darcy.npz."""
    steps: int = 3000
    width: int = 32
    depth: int = 6
    batch_size: int = 8
    fourier_width: int = 24
    fourier_modes: int = 6
    fourier_rate: float = 0.01
    fourier_steps: int | None = None
    """The default is as many as it takes in the transformer's time."""


def read(folder: Path) -> dict[str, Fields]:
    """The arrays of darcy.npz."""
    names = [f"{x}_{part}" for x in "au" for part in ("train_16", "test_16", "test_32")]
    try:
        with np.load(folder / "darcy.npz") as arrays:
            return {name: arrays[name].astype(np.float32) for name in names}
    except (OSError, ValueError, KeyError, EOFError) as error:
        sys.exit(f"darcy: cannot read {folder / 'darcy.npz'}: {error}. See docs/physics.md.")


def with_symmetries(a: Fields, u: Fields) -> tuple[Fields, Fields]:
    """All eight images of each example under the reflections and rotations of the square.

    Node i lies at i / side, so a grid has the wall at 0 and not the one at 1. Its mirror image
    takes u there from the other wall, and a from the nearest node.
    """
    mirror = a.shape[1] - np.arange(a.shape[1])
    for _ in range(2):
        a = np.concatenate([a, a.take(mirror, 1, mode="clip")]).swapaxes(1, 2)
        u = np.concatenate([u, u.take(mirror, 1, mode="wrap")]).swapaxes(1, 2)
    return np.concatenate([a, a.swapaxes(1, 2)]), np.concatenate([u, u.swapaxes(1, 2)])


def examples(
    a: Fields, u: Fields, mesh: Mesh | None = None, weighted: bool = True, training: bool = False
) -> mtt.Dataset:
    """The graphs of a on a mesh, with u as the target. Errors are always weighted by quadrature."""
    count, side, _ = a.shape
    mesh = np.arange(side**2) if mesh is None else mesh
    places = np.stack(np.divmod(mesh, side), axis=1) / side
    volumes = np.tile(mtt.quadrature(places, SQUARE), (count, 1))
    a, u = (values.reshape(count, -1, 1)[:, mesh] for values in (a, u))
    points = np.concatenate([np.tile(places, (count, 1, 1)), a], axis=-1)
    graphs = mtt.Measure(points, volumes)
    if weighted:
        return mtt.Dataset(graphs, u, holdout=0 if training else "all")
    return mtt.Dataset(mtt.Measure(points), u, queries=graphs, holdout="all")


def uneven_meshes() -> dict[str, Mesh]:
    """Meshes of as many nodes as the coarse grid, taken from the fine grid, where u is known."""

    def snapped(places: np.ndarray) -> Mesh:
        nodes = (FINE * places).astype(int) @ [FINE, 1]
        _, firsts = np.unique(nodes, return_index=True)
        return nodes[np.sort(firsts)[: COARSE**2]]

    steps = np.repeat([1, 2, 3], 5)  # the spacing triples from one wall to the other
    rows = np.cumsum([0, *steps])
    return {
        "Graded": (FINE * rows[:, None] + np.arange(0, FINE, 2)).ravel(),
        "Scattered, Halton": snapped(qmc.Halton(2, seed=0).random(FINE**2)),
        "Scattered, at random": snapped(np.random.default_rng(0).random((FINE**2, 2))),
    }


def seconds(train: Callable[[int], mtt.Model], steps: int) -> tuple[mtt.Model, float]:
    """A trained model, and the time that it took."""
    start = time.perf_counter()
    return train(steps), time.perf_counter() - start


def steps_within(train: Callable[[int], mtt.Model], budget: float, trial: int) -> int:
    """How many steps fit into this time, judging by a short run and a longer one."""
    seconds(train, trial)  # which compiles
    (_, short), (_, long) = (seconds(train, steps) for steps in (trial, 5 * trial))
    per_step = max(long - short, long / 10) / (4 * trial)
    return max(trial + round((budget - short) / per_step), 1)


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The mean relative L² error on each grid and mesh."""
    arrays = read(config.data)
    a, u = arrays["a_train_16"], arrays["u_train_16"]
    fine = arrays["a_test_32"], arrays["u_test_32"]
    grids = {"16²": examples(arrays["a_test_16"], arrays["u_test_16"]), "32²": examples(*fine)}
    meshes = uneven_meshes()
    if config.split == "validation":  # only the test examples are known on the fine grid
        grids, meshes = {"16²": examples(a[-HELD_OUT:], u[-HELD_OUT:])}, {}
        a, u = a[:-HELD_OUT], u[:-HELD_OUT]
    data = examples(*with_symmetries(a, u), training=True)

    def errors(model: mtt.Model, cases: dict[str, mtt.Dataset]) -> dict[str, float]:
        return {name: mtt.evaluate(model, case)["relative_l2"] for name, case in cases.items()}

    table, models = {}, []
    for seed in range(config.seeds):
        fit = functools.partial(
            protocol.trained, seed=seed, batch_size=config.batch_size, loss=mtt.relative_l2
        )
        model = mtt.GeometricTransformer(
            3, 1, space=2, width=config.width, depth=config.depth, rngs=nnx.Rngs(seed)
        )
        model, taken = seconds(functools.partial(fit, model, data), config.steps)
        models.append(model)
        weighted = {name: examples(*fine, mesh) for name, mesh in meshes.items()}
        effort = {"Steps": config.steps, "Seconds": taken}
        protocol.record(table, "Geometric", errors(model, grids | weighted) | effort)
        equal = {name: examples(*fine, mesh, weighted=False) for name, mesh in meshes.items()}
        if equal:
            protocol.record(table, "Geometric, equal weights", errors(model, equal))

        operator = FourierOperator(config.fourier_width, 4, config.fourier_modes, nnx.Rngs(seed))
        options = {"optimizer": "adamw", "learning_rate": config.fourier_rate}
        train = functools.partial(fit, operator, data, **options)
        steps = config.fourier_steps or steps_within(train, taken, config.steps // 100 + 1)
        operator, taken = seconds(train, steps)
        protocol.record(table, "FNO", errors(operator, grids) | {"Steps": steps, "Seconds": taken})
    a, u = fine if meshes else (a, u)
    return table, draw(models[0], a[:1], u[:1], meshes)


def draw(model: mtt.InContextMap, a: Fields, u: Fields, meshes: dict[str, Mesh]) -> Figure:
    """One coefficient and its solution, and the prediction from each mesh."""
    meshes = {"The even grid": np.arange(a.size)} | meshes
    figure, (first, second, *axes) = protocol.panels(2 + len(meshes), width=2.2, height=2.5)
    grid = examples(a, u).measures[0]
    panels = [(first, "a", grid, a), (second, "u", grid, u)]
    for ax, (name, mesh) in zip(axes, meshes.items(), strict=True):
        mu = examples(a, u, mesh).measures[0]
        panels.append((ax, name, mu, np.array(model.push(mu).points)))
    for ax, title, mu, values in panels:
        x, y, _ = np.array(mu.points).T
        top = 1 if values is a else u.max()
        ax.tripcolor(x, y, np.ravel(values), shading="gouraud", vmin=0, vmax=top)
        if title in meshes and mu.size < a.size:
            ax.plot(x, y, "w.", ms=1.5)
        ax.set(title=title, aspect="equal", xticks=[], yticks=[], xlim=(0, 1), ylim=(0, 1))
    return figure


if __name__ == "__main__":
    protocol.run("darcy", Config, main)
