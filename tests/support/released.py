"""Calls that a release has answered, and whose answers later releases must repeat.

To record a release, install it and run `python tests/support/released.py FOLDER`.
"""

import contextlib
import inspect
import json
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from run_tables import SMALL, histograms

import mtt

MU = mtt.Measure([[0.5, -1], [0.25, 0], [1, 1]], [1, 2, 5], times=[0, 1, 2])
TASK = mtt.Task(mtt.tasks.GaussianMixtures(dim=2, atoms=(3, 6), queries=4), mtt.tasks.MeanShift())
AGES = {"group": "land", "points": "age", "weight": "people", "steps": 200, **SMALL}

# Of several sizes, with a dead atom, and in numbers that every CPU rounds alike.
RAGGED = [
    mtt.Measure([[0.5]]),
    mtt.Measure([[-1], [0.25], [np.nan]], [1, 3, 0]),
    mtt.Measure([[0.75], [-0.5], [1], [0]]),
    mtt.Measure([[-0.25], [1]], [3, 1]),
]


def public_names():
    """Each public name, with its parameters if it has any, and the same for a class's members."""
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

    def default(value):
        return None if value is inspect.Parameter.empty else getattr(value, "__name__", repr(value))

    listed = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in listed if p.name[0] != "_"]


def network(kind, **options):
    return kind(2, 2, width=4, depth=1, rngs=nnx.Rngs(7), **options)


def networks():
    return mtt.Chain(
        network(mtt.Transformer, heads=2, octaves=1, standardize=True),
        network(mtt.DeepSets),
        network(mtt.ContextFree),
        mtt.Attention(2, causal=True, bias=True, rngs=nnx.Rngs(8)),
    )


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


def trained_and_scored(name):
    result = fit(name)
    report = mtt.evaluate(result.model, problem(name)[1], count=3, sizes=[], seed=5)
    return {"loss": result.history["loss"][::10], **report.metrics}


def transformer_steps():
    model = network(mtt.Transformer, heads=2)
    return mtt.fit(model, TASK, 4, batch_size=2, optimizer=optax.sgd(0.1), progress=False).history


RESULTS = {
    "networks": lambda: {"points": jax.jit(lambda model: model.push(MU).points)(networks())},
    "transformer": transformer_steps,
    "split": lambda: {"test": mtt.Dataset(RAGGED * 5, jnp.arange(20), seed=2).test},
    **{name: lambda name=name: trained_and_scored(name) for name in PROBLEMS},
}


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

    def as_lists(arrays):
        return {name: np.asarray(x).tolist() for name, x in arrays.items()}

    write("names.json", public_names())
    write("results.json", {name: as_lists(call()) for name, call in RESULTS.items()})
    for name in PROBLEMS:
        with interrupted_after(110):
            fit(name, checkpoints=folder / f"checkpoint-{name}")
    with interrupted_after(150):
        fit_ages(folder / "unfinished-run")
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
