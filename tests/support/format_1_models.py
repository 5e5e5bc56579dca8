"""Models whose defaults have changed since format 1, and what release 0.1.0 stored of them.

To write the examples, install that release and call `record()`.
"""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from helpers import randomised
from sequence_models import REFERENCES

import mtt

FOLDER = Path(__file__).parents[1] / "saving" / "saved" / "format-1-settings"
MU = mtt.Measure([[0.5, -1, 5], [0.25, 0, 7], [1, 1, 4]], [1, 2, 5])
STEPS = 12


@mtt.register("tests.Dosed")
class Dosed(mtt.Mixer):
    """It multiplies the mean by its condition, and works without one too."""

    def __init__(self, dose=1.0):
        self.dose = nnx.data(jnp.asarray(dose))

    def given(self, c):
        return Dosed(c)

    def summarize(self, mu):
        return self.dose * mu.mean()

    def answer(self, summary, x, times=None):
        return jnp.broadcast_to(summary, x.shape)


class Doubled(mtt.Chain):
    """A chain with a method of its own, which a longer chain of format 1 never called."""

    def condition(self, mu, key=None):
        return mtt.Chain(*self.layers, *self.layers).condition(mu, key)


def geometric():
    # A narrower layer norm would magnify rounding, and other machines would take other steps.
    sizes = {"width": 4, "depth": 1, "heads": 1, "rngs": nnx.Rngs(0)}
    return mtt.GeometricTransformer(3, 1, space=2, standardize=True, **sizes)


@mtt.register("tests.Bundle")
class Bundle(mtt.Model):
    """The saved architecture names its parts, but not those that its constructor builds."""

    def __init__(self, parts):
        self.parts = nnx.List(parts)
        self.own = geometric()
        self.flow = mtt.Flow(mtt.Chain())
        self.chain = mtt.Chain(Doubled(mtt.MLP(3, 3, (), rngs=nnx.Rngs(0))))


def bundle():
    rngs = nnx.Rngs(0)
    dosed = mtt.Transformer(3, 1, width=3, depth=1, covariates=1, mixer=Dosed, rngs=rngs)
    waves = mtt.sequence.Embedding(6, features=3, rngs=rngs)
    roberta = mtt.sequence.from_pretrained(REFERENCES / "roberta")
    return Bundle([geometric(), dosed, waves, roberta])


@jax.jit
def outputs(model):
    placed, dosed, waves, roberta = model.parts
    days = mtt.Measure(MU.points, times=1_699_920_000.0 + 86_400 * np.arange(3))
    return {
        "geometric": placed.push(MU).points,
        "inside a registered class": model.own.push(MU).points,
        "chain": model.chain.push(MU).points,
        "mixer": dosed.given([3]).push(MU).points,
        "sinusoids": waves.push(days).points,
        "padding": roberta.encode([5, 3, 1, 1]),
    }


def fit(until, **options):
    task = mtt.Task(lambda key: MU.with_points(MU.points + jax.random.normal(key, (3, 3))), _last)
    return mtt.fit(
        randomised(jax.tree.map(jnp.zeros_like, geometric())),  # the same bits on every machine
        task,
        STEPS,
        batch_size=2,
        objective=mtt.Supervised(),
        optimizer=optax.sgd(0.01),
        every=4,
        callback=lambda progress: progress.step == until,
        progress=False,
        **options,
    )


def _last(mu, x):
    return x[:, 2:]


def record():
    model = randomised(bundle())
    mtt.save(model, FOLDER / "model")
    (FOLDER / "model.pkl").write_bytes(pickle.dumps(model))
    fit(4, checkpoints=FOLDER / "checkpoint")
    (FOLDER / "checkpoint" / ".lock").unlink(missing_ok=True)
    whole = fit(None)
    expected = outputs(model) | {"loss": whole.history["loss"], "end": whole.model.push(MU).points}
    lists = {name: np.asarray(values).tolist() for name, values in expected.items()}
    (FOLDER / "expected.json").write_text(json.dumps(lists) + "\n")
