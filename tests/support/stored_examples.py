"""Tiny examples of everything that older versions of mtt stored, and how to question each.

To write them again, put this folder on the path with that version of mtt, and call
`record_release()` for release 0.1.0 (e1cb4e9), `record_first()` for 41c574d, or one of the
other functions named `record_`.
"""

import functools
import json
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from helpers import randomised

import mtt

SAVED = Path(__file__).parents[1] / "saving" / "saved"
RELEASE = SAVED / "release"
FIRST = SAVED / "first"

MU = mtt.Measure([[0.5, -1], [0.25, 0], [1, 1], [-1, 0.5]], [1, 2, 5, 3], times=[0, 1, 2, 3])
NU = mtt.Measure([[1, 0], [0, 2], [3, 1]], [2, 1, 1])
IDS = np.array([1, 4, 2, 0])
BAGS = list(np.random.default_rng(0).normal(size=(12, 4, 2)) + np.arange(12)[:, None, None] % 2)
WORDS = '{"model": {"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 2}, "unk_token": "?"}}'

# 41c574d has no registry.
register = getattr(mtt, "register", lambda name: lambda code: code)


def squash(x):
    return x / (1 + jnp.abs(x))


@register("tests.Zoo")
class Zoo(mtt.Model):
    """A user's registered class. It is given some networks, and builds one more itself."""

    def __init__(self, names, members):
        self.names = tuple(names)
        self.members = nnx.List(members)
        self.own = mtt.Transformer(2, 2, width=4, depth=1, heads=1, hidden=3, rngs=nnx.Rngs(0))

    def by_name(self):
        return dict(zip(self.names, self.members, strict=True)) | {"own": self.own}


class Pen(nnx.Module):
    """A user's class that is not registered, and so is loaded with a skeleton."""

    def __init__(self, members):
        for name, member in members.items():
            setattr(self, name, member)

    def by_name(self):
        return {name: x for name, x in vars(self).items() if isinstance(x, nnx.Module)}


class Scaled(mtt.InContextMap):
    """A user's map around one of mtt's."""

    def __init__(self, inner):
        self.inner = inner
        self.factor = nnx.Param(jnp.array(1.5))
        self.offset = np.array([0.1, -0.2])

    def condition(self, mu, key=None):
        inner, _ = self.inner.condition(mu, key)

        def f(x, times=None):
            return self.factor[...] * inner(x, times) + self.offset.astype(x.dtype)

        return f, mu.with_points(f(mu.points, mu.times))


class Tagged(mtt.ContextFree):
    """A user's subclass of one of mtt's networks."""

    def __init__(self):
        super().__init__(2, 2, width=4, depth=1, hidden=3, rngs=nnx.Rngs(0))
        self.tag = "mine"


def first_models(seed=0):
    """The networks that 41c574d has, in each of their structures."""
    rngs = nnx.Rngs(seed)
    sizes = {"width": 4, "hidden": 3, "rngs": rngs}
    stack = {"heads": 2, "hidden": 3, "rngs": rngs}
    sequence = mtt.sequence

    def embedding(**options):
        return sequence.Embedding(4, vocabulary=5, rngs=rngs, **options)

    return {
        "transformer": mtt.Transformer(2, 2, depth=2, heads=2, octaves=1, causal=True, **sizes),
        "deep_sets": mtt.DeepSets(2, 2, depth=1, residual=True, standardize=True, **sizes),
        "context_free": mtt.ContextFree(2, 2, depth=1, **sizes),
        "encoder": sequence.Encoder(
            embedding(positions="learned", length=4), 2, depth=1, norm_first=False, **stack
        ),
        "decoder": sequence.Decoder(embedding(), depth=2, tied=True, dropout=0.1, **stack),
        "translator": sequence.EncoderDecoder(embedding(), start=0, depth=1, **stack),
    }


def release_models(seed=0):
    """Every class that release 0.1.0 saves, with each option that changes its structure."""
    rngs = nnx.Rngs(seed + 1)
    sizes = {"width": 4, "depth": 1, "hidden": 3, "rngs": rngs}
    stack = {"depth": 1, "heads": 2, "hidden": 3, "rngs": rngs}
    mixers, sequence = mtt.mixers, mtt.sequence
    tied = mtt.Attention(2, bias=True, rngs=rngs)
    words = sequence.Embedding(4, vocabulary=5, tokenizer=sequence.Tokenizer(WORDS), rngs=rngs)
    appended = sequence.Embedding(4, vocabulary=5, positions="appended", rngs=rngs)
    features = sequence.Embedding(4, features=2, positions=None, rngs=rngs)
    placed = mtt.GeometricTransformer(2, 2, heads=2, space=1, standardize=True, **sizes)
    induced = mtt.GeometricTransformer(2, 2, heads=1, inducing=2, covariates=1, **sizes)
    field = mtt.ContextFree(2, 2, covariates=2, **sizes)
    sinkhorn = functools.partial(mixers.Sinkhorn, iterations=2)
    mean = mtt.theory.elementary([1, 0], v=1)
    return first_models(seed) | {
        "layers": mtt.Chain(
            tied,
            mixers.L2(2, rngs=rngs),
            mixers.Sigmoid(2, causal=True, rngs=rngs),
            mixers.Pool(2, rngs=rngs),
            mtt.Dropout(0.5),
            mtt.Pointwise(jax.nn.gelu),
            mtt.Pointwise(nnx.Linear(2, 2, rngs=rngs)),
            mtt.MLP(2, 2, (3, 2), skip=True, rngs=rngs),
            tied,
        ),
        "placed_mixers": mtt.Chain(
            mixers.Geometric(2, rngs=rngs), mixers.Inducing(2, inducing=2, rngs=rngs)
        ),
        "pooling": mtt.Transformer(2, 2, mixer=mixers.Pool, **sizes),
        "sinkhorn": mtt.Transformer(2, 2, heads=1, mixer=sinkhorn, **sizes),
        "geometric": placed,
        "inducing": mtt.ErrorBars(induced.given([0.5])),
        "flow": mtt.Flow(field, steps=2, method="euler", time_dependent=True).given([0.5]),
        "readout": mtt.Readout(mtt.Pointwise(jax.nn.gelu), mtt.MLP(2, 1, 2, rngs=rngs)),
        "pushforward": mtt.Pushforward(mtt.MLP(2, 1, 2, rngs=rngs)),
        "reweighting": mtt.Reweighting(mtt.MLP(2, 1, 2, rngs=rngs)),
        "expression": mtt.theory.Expression(2, 1, terms=2, factors=2, rngs=rngs),
        "compiled": mtt.theory.compile_expression(mean),
        "untied_decoder": sequence.Decoder(words, norm_first=False, **stack),
        "causal_encoder": sequence.Encoder(features, causal=True, **stack),
        "two_languages": sequence.EncoderDecoder(
            features, appended, start=0, norm_first=False, **stack
        ),
    }


def users_models(seed=0):
    """Models with a user's code, edits, ties and kernels, for which a folder needs a skeleton."""
    sizes = {"width": 4, "depth": 2, "hidden": 3, "rngs": nnx.Rngs(seed + 2)}
    edited = mtt.Transformer(2, 2, heads=1, kernel=mtt.kernels.Tiled(2, 3), **sizes)
    first, second = edited.blocks.layers
    first.mlp.activation = squash
    second.mlp.layers[0].kernel = first.mlp.layers[0].kernel
    inner = mtt.DeepSets(2, 2, **sizes)
    return {"edited": edited, "wrapped": mtt.Pointwise(squash) @ Scaled(inner)}


def zoo(seed=0):
    models = release_models(seed)
    return Zoo(list(models), list(models.values()))


def perturbed(model):
    """The model with noise on each parameter. Unlike `randomised`, it keeps all ties."""
    copy = nnx.clone(model)
    nnx.update(copy, randomised(nnx.state(copy, nnx.Param)))
    return copy


def prediction(model):
    sequence = mtt.sequence
    if isinstance(model, sequence.EncoderDecoder):
        return model.logits(IDS if model.source.vocabulary else MU, IDS)
    if isinstance(model, sequence.Decoder):
        return model.logits(IDS)
    if isinstance(model, sequence.Encoder):
        return model.encode(IDS if model.embedding.vocabulary else MU)
    if isinstance(model, mtt.InContextMap) and not isinstance(model, mtt.Reweighting):
        return model.push(MU).points
    output = model(MU, MU.points) if isinstance(model, mtt.ErrorBars) else model(MU)
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(output)])


@jax.jit
def predictions(models):
    """What each model of a dict predicts, as one array."""
    return {name: prediction(model) for name, model in models.items()}


def _results():
    import polars as pl
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    small = {"steps": 4, "width": 4, "depth": 1, "heads": 1}
    labels = np.arange(12) % 2
    task = mtt.Task(mtt.tasks.UniformBoxes(atoms=4, queries=3), mtt.tasks.MeanShift(0.5))
    network = mtt.DeepSets(2, 2, width=4, depth=1, hidden=3, rngs=nnx.Rngs(0))
    result = mtt.fit(perturbed(network), task, 4, batch_size=2, validation=task, progress=False)
    measures = [mtt.Measure(bag) for bag in BAGS]
    data = mtt.Dataset(measures, [bag.mean(0) for bag in BAGS])
    moved = mtt.Dataset(measures, [mtt.Measure(2 * bag) for bag in BAGS])
    classes = mtt.Dataset(measures, labels)
    embedding = mtt.sklearn.MeasureEmbedding(4, pairs=20, holdout=0, **small)
    readout = mtt.Readout(mtt.Pointwise(jnp.sin))
    table = pl.DataFrame({"g": ["a", "a", "b"], "x": [1, 2, 4]})
    figures = {"transformer": {"MAE": 1.0}, "mean target": {"MAE": 2.0}}
    return {
        "classifier": mtt.sklearn.MeasureClassifier(members=2, **small).fit(BAGS, labels),
        "regressor": mtt.sklearn.MeasureRegressor(members=1, model="plain", **small).fit(
            BAGS, 3.0 * labels
        ),
        "pipeline": make_pipeline(embedding, Ridge()).fit(BAGS, labels),
        "unfitted": mtt.sklearn.MeasureClassifier(steps=7),
        "result": result,
        "reports": [
            mtt.evaluate(result.model, task, count=2, sizes=[4]),
            mtt.evaluate(readout, data),
            mtt.evaluate(readout, classes),
            mtt.evaluate(mtt.Pushforward(mtt.Pointwise(jnp.sin)), moved),
        ],
        "comparison": mtt.Comparison(figures, 30, [], ["A note."], "win"),
        "measure": MU,
        "couplings": [
            mtt.optimal_transport(MU, NU, exact=True),
            mtt.optimal_transport(MU, NU, epsilon=0.5),
            mtt.optimal_transport(MU, NU, cost=manhattan, epsilon=0.5),
        ],
        "compression": mtt.compress(NU, 2, key=jax.random.key(0)),
        "normal": mtt.Normal(jnp.array([1.0]), jnp.array([2.0])),
        "task": task,
        "data": [data, moved],
        "example": mtt.Example(MU, MU.points, 2 * MU.points),
        "groups": mtt.read_table(table, group="g", points="x"),
        "settings": [mtt.Supervised(root=True), mtt.FitDefaults("soap"), mtt.kernels.Dense()],
        "function": mtt.energy_distance,
    }


def manhattan(x, y):
    return jnp.abs(x - y).sum()


def answers(results):
    """What each stored result says, as arrays."""
    result = results["result"]
    found = {
        "classifier": results["classifier"].predict_proba(BAGS),
        "regressor": results["regressor"].predict(BAGS),
        "pipeline": results["pipeline"].predict(BAGS),
        "history": result.history["loss"],
        **predictions({"result": result.model, "best": result.best}),
        **predictions({"model_": results["classifier"].model_}),
        "compression": results["compression"].measure.points,
        "groups": results["groups"][("a",)].points,
    }
    for i, report in enumerate(results["reports"]):
        found |= {f"report {i} {name}": value for name, value in report.metrics.items()}
    for i, coupling in enumerate(results["couplings"]):
        found[f"coupling {i} plan"] = coupling.plan
        found[f"coupling {i} cost"] = coupling.cost
        found[f"coupling {i} potentials"] = np.concatenate(coupling.potentials)
        found[f"coupling {i} map"] = coupling.map(MU.points)
    return found


def upgraded(path):
    """What an old pickle holds, after `mtt upgrade`."""
    with tempfile.TemporaryDirectory() as folder:
        mtt.upgrade_pickle(path, Path(folder, "new.pkl"))
        return pickle.loads(Path(folder, "new.pkl").read_bytes())


def record_first():
    pen = perturbed(Pen(first_models()))
    mtt.save(pen, FIRST / "skeleton")
    np.savez(FIRST / "expected.npz", **predictions(pen.by_name()))


def record_format_3():
    """A folder and a pickle of a model with units and with a block of the user's own making."""
    rngs = nnx.Rngs(0)
    network = mtt.GeometricTransformer(2, 4, width=4, depth=1, heads=1, covariates=1, rngs=rngs)
    network.units.points.set(np.array([0.5, -0.5]), np.array([2, 2]))
    network.units.outputs.set(np.arange(4) / 4, np.arange(1, 5) / 2)
    network.units.expect(np.full((1, 2), 100))
    block = mtt.Block(
        mtt.Attention(4, skip=False, rngs=rngs),
        mtt.MLP(4, 4, 3, rngs=rngs),
        nnx.RMSNorm(4, rngs=rngs),
        residual=mtt.Residual(norm_first=False),
    )
    model = perturbed(mtt.Readout(block @ network.given([0.5])))
    folder, mu = SAVED / "format-3", mtt.Measure(MU.points[:3], [1, 2, 5], times=[0, 1, 2])
    mtt.save(model, folder)
    (folder / "model.pkl").write_bytes(pickle.dumps(model))
    expected = {"points": model.body.push(mu).points.tolist(), "output": model(mu).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def record_format_4():
    sizes = {"width": 2, "depth": 1, "heads": 1, "rngs": nnx.Rngs(0)}
    periodic = {"space": 1, "period": 4, "symmetry": "translation", "residual": True}
    field = mtt.EquivariantTransformer(1, anisotropic=True, **sizes)
    body = mtt.Chain(
        mtt.GeometricTransformer(2, 2, **periodic, **sizes),
        mtt.Flow(field, steps=1, method="euler"),
        mtt.GeometricTransformer(2, 1, space=1, query_features=False, **sizes),
    )
    model = perturbed(mtt.Readout(body))
    folder, mu = SAVED / "format-4", mtt.Measure(MU.points[:3], [1, 2, 5])
    mtt.save(model, folder)
    expected = {"points": model.body.push(mu).points.tolist(), "output": model(mu).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def of_dynamics(dynamics):
    """What a fitted `MeasureDynamics` answers without drawing anything at random."""
    flow, mu = dynamics.model_, mtt.Measure([[0.0], [1]])
    (moved,) = dynamics.predict(mu, [1], method="transport interpolation")
    return {
        "velocity": flow.velocity(mu),
        "growth": flow.growth_rate(mu),
        "noise": flow.noise_level(),
        "points": moved.points,
        "mass": dynamics.predict_mass(mu, [1], method="transport interpolation"),
    }


def record_dynamics():
    """A run on snapshots, without its report and its checkpoint."""
    import polars as pl

    folder = SAVED / "format-4-dynamics"
    table = pl.DataFrame({"t": [0, 0, 2, 2], "x": [0, 1, 4, 7], "m": [1, 1, 9, 9]})
    sizes = {"steps": 20, "width": 2, "heads": 1}
    mtt.fit_table(table, points="x", time="t", mass="m", out=folder, **sizes)
    shutil.rmtree(folder / "checkpoint")
    for name in ("report.html", "metrics.jsonl", ".lock"):
        (folder / name).unlink()
    np.savez(folder / "expected.npz", **of_dynamics(mtt.load(folder)))


def record_release():
    registered, pen = perturbed(zoo()), perturbed(Pen(users_models()))
    mtt.save(registered, RELEASE / "registered")
    mtt.save(pen, RELEASE / "skeleton")
    record_edited()
    record_subclass()
    (RELEASE / "models.pkl").write_bytes(pickle.dumps([registered, pen, pen.edited]))
    np.savez(RELEASE / "models.npz", **predictions(registered.by_name() | pen.by_name()))
    record_results()


def record_edited():
    """Only the manifest of a network that was edited, and so is described by its attributes."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        mtt.save(users_models()["edited"], folder)
        (RELEASE / "edited.json").write_bytes(Path(folder, "model.json").read_bytes())


def record_subclass():
    model = perturbed(Tagged())
    points = np.asarray(prediction(model))
    (RELEASE / "subclass.pkl").write_bytes(pickle.dumps([model, Tagged, points]))


def record_results():
    import joblib

    results = _results()
    joblib.dump(results["regressor"], RELEASE / "regressor.joblib")
    (RELEASE / "results.pkl").write_bytes(pickle.dumps(results))
    np.savez(RELEASE / "results.npz", **answers(results))
