"""A release's public names, and unfinished training that later releases must resume.

To record a release, install it and run `python tests/support/released.py FOLDER`.
"""

import contextlib
import inspect
import json
import sys
import warnings
from pathlib import Path

import numpy as np
from flax import nnx
from run_tables import SMALL, histograms

import mtt

AGES = {"group": "land", "points": "age", "weight": "people", "steps": 200, **SMALL, "folds": None}

# Of several sizes, with a dead atom, and in numbers that every CPU rounds alike.
RAGGED = [
    mtt.Measure([[0.5]]),
    mtt.Measure([[-1], [0.25], [np.nan]], [1, 3, 0]),
    mtt.Measure([[0.75], [-0.5], [1], [0]]),
    mtt.Measure([[-0.25], [1]], [3, 1]),
]


def public_names():
    """Each public name with the names of its parameters, and the same for a class's members."""
    modules = [mtt, *(x for x in map(vars(mtt).get, mtt.__all__) if inspect.ismodule(x))]
    things = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for path, thing in list(things.items()):
        bases = thing.__mro__ if inspect.isclass(thing) else ()
        for base in (base for base in bases if base.__module__.startswith("mtt.")):
            for name in vars(base):
                if name in ("__init__", "__call__") or not name.startswith("_"):
                    things[f"{path}.{name}"] = getattr(thing, name)
    return {path: parameters(thing) for path, thing in sorted(things.items())}


def parameters(thing):
    if not (inspect.isroutine(thing) and callable(thing)):
        return []

    listed = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name] for p in listed if p.name[0] != "_"]


def line():
    model = mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    model.layers[0].kernel[...] = np.float32([[0.5]])
    return model


def problem(name):
    """A model, and what it is to learn."""
    if name == "task":
        return line(), mtt.Task(mtt.tasks.UniformBoxes(1, atoms=3, queries=2), lambda mu, x: 2 * x)
    if name == "numbers":
        return mtt.Readout(line()), mtt.Dataset(RAGGED, [1, 2.5, 3, 4], holdout=[2])
    if name == "measures":
        return mtt.Pushforward(line()), mtt.Dataset(RAGGED, RAGGED[::-1], holdout=[1])
    rows = [np.full((mu.size, 1), i + 1.0) for i, mu in enumerate(RAGGED)]
    if name == "queries":
        return line(), mtt.Dataset(RAGGED, rows, queries=[y / 4 for y in rows], holdout=[0])
    targets = rows if name == "rows" else lambda mu, x: 2 * x + 1
    return line(), mtt.Dataset(RAGGED, targets, holdout=[0])


PROBLEMS = "task", "numbers", "measures", "queries", "rows", "function"


def fit(name, **options):
    return mtt.fit(*problem(name), 120, batch_size=2, seed=3, progress=False, **options)


def network_problem(name):
    """A network with random initial parameters, and data that is far from unit size."""
    options = {"depth": 2, "heads": 2, "rngs": nnx.Rngs(7)}
    if name == "decoder":
        embedding = mtt.sequence.Embedding(4, vocabulary=3, rngs=nnx.Rngs(8))
        ids = np.arange(20).reshape(4, 5) ** 2 % 3
        decoder = mtt.sequence.Decoder(embedding, **options)
        return decoder, mtt.tasks.teacher_forcing(decoder, ids)
    kind = mtt.Transformer if name == "transformer" else mtt.GeometricTransformer
    points = 3 + np.arange(32).reshape(4, 4, 2) ** 2 % 7 / 2
    data = mtt.Dataset(mtt.Measure(points), 9 - points[..., ::-1], holdout=[3])
    return kind(2, 2, width=4, **options), data


NETWORKS = "transformer", "geometric", "decoder"


def fit_network(name, stop=None, **options):
    """SOAP finds new bases every ten steps, which magnifies rounding. So this ends before 20."""
    model, data = network_problem(name)
    options = {"batch_size": 2, "validation": data, "every": 6, "progress": False} | options
    return mtt.fit(model, data, 19, callback=lambda now: now.step == stop, **options)


@contextlib.contextmanager
def interrupted_after(updates):
    """Ctrl-C, as the progress bar takes this step."""
    from tqdm import tqdm

    update, count = tqdm.update, iter(range(1, sys.maxsize))

    def interrupt(bar):
        if next(count) > updates:
            raise KeyboardInterrupt

    tqdm.update = interrupt
    try:
        with warnings.catch_warnings(), contextlib.suppress(KeyboardInterrupt):
            warnings.filterwarnings("ignore", "Training stopped early")
            yield
    finally:
        tqdm.update = update


def fit_ages(out):
    before, after = histograms()
    return mtt.fit_table(before, target_table=after, out=out, **AGES)


def record(folder):
    def write(name, entries):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    write("names.json", public_names())
    losses = {name: fit(name).history["loss"][::10].tolist() for name in PROBLEMS}
    losses |= {name: fit_network(name).history["loss"].tolist() for name in NETWORKS}
    write("losses.json", losses)
    for name in NETWORKS:
        fit_network(name, stop=12, checkpoints=folder / f"checkpoint-{name}")
    for name in PROBLEMS:
        with interrupted_after(110):
            fit(name, checkpoints=folder / f"checkpoint-{name}")
    with interrupted_after(150):
        fit_ages(folder / "unfinished-run")
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
