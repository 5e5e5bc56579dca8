import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from meshes import mesh_of, shapes_on_a_device
from oracles import assert_close
from run_tables import SMALL, histograms

import mtt
from mtt.distributed._layout import Layout
from mtt.training import _batches, _step, _trainer

MESHES = {
    "batch": mesh_of(data=4),
    "atoms": mesh_of(atoms=4),
    "both": mesh_of(AxisType.Explicit, batch=2, atoms=2),
}
TASK = mtt.Task(mtt.tasks.GaussianMixtures(dim=2, atoms=(9, 13), queries=7), mtt.tasks.MeanShift())


def transformer(out_dim=2, **options):
    return mtt.Transformer(2, out_dim, width=8, depth=1, heads=2, rngs=nnx.Rngs(0), **options)


@functools.cache
def problem(name):
    """A model, a task, and more arguments of `fit`."""
    rng = np.random.default_rng(0)
    measures = [mtt.Measure(rng.normal(size=(n, 2))) for n in rng.integers(3, 9, 11)]
    if name == "classes":
        return mtt.Readout(transformer(3)), mtt.Dataset(measures, np.arange(11) % 3), {}
    if name == "measures":
        targets = [mu.push(lambda y: y / 2 + 1) for mu in measures]
        return transformer(), mtt.Dataset(measures, targets), {}
    if name == "text":
        embedding = mtt.sequence.Embedding(8, vocabulary=5, rngs=nnx.Rngs(1))
        model = mtt.sequence.Decoder(embedding, depth=1, heads=2, dropout=0.3, rngs=nnx.Rngs(0))
        texts = [rng.integers(5, size=n) for n in rng.integers(3, 9, 11)]
        return model, mtt.tasks.teacher_forcing(model, texts), {}
    if name == "geometric":  # with SOAP, past a change of its bases
        model = mtt.GeometricTransformer(2, 2, width=8, depth=1, heads=2, rngs=nnx.Rngs(0))
        task = mtt.Task(TASK.sample, TASK.target, explore=0.5)
        return model, task, {"optimizer": mtt.soap(1e-3, every=3, eps=1e-4)}
    if name == "line search":
        options = {"optimizer": optax.lbfgs(), "loss": lambda y, target: (y - target).var()}
        return transformer(), TASK, options
    return transformer(), TASK, {}


def fit(name="rows", mesh=None, steps=5, **more):
    model, task, options = problem(name)
    return mtt.fit(model, task, steps, batch_size=4, progress=False, mesh=mesh, **options | more)


on_one_device = functools.cache(fit)
CASES = [
    ("rows", "batch"),
    ("rows", "both"),
    pytest.param("rows", "atoms", marks=pytest.mark.slow),
    pytest.param("geometric", "both", marks=pytest.mark.slow),
    pytest.param("classes", "both", marks=pytest.mark.slow),
    *(
        pytest.param(name, mesh, marks=pytest.mark.slow)
        for name in ("measures", "text", "line search")
        for mesh in ("batch", "both")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_the_losses_are_those_on_one_device(name, mesh):
    result, right = fit(name, MESHES[mesh]), on_one_device(name)
    for figure in ("loss", "gradient_norm"):
        np.testing.assert_allclose(result.history[figure], right.history[figure], rtol=1e-4)
    assert jax.tree.structure(result.model) == jax.tree.structure(right.model)
    assert {len(x.devices()) for x in jax.tree.leaves(result.model)} == {1}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("rows", "batch"), ("rows", "both"), ("text", "atoms")])
def test_evaluate_gives_the_same_figures_for_any_count(name, mesh):
    model, task, _ = problem(name)
    report, right = (
        mtt.evaluate(model, task, count=5, sizes=[], mesh=x) for x in (MESHES[mesh], None)
    )
    assert report.metrics == pytest.approx(right.metrics, rel=1e-4)


@pytest.mark.slow
def test_a_model_on_a_ring_brings_its_mesh_also_under_set_mesh():
    ring, right = mtt.kernels.Ring(MESHES["both"]), on_one_device("rows")
    with jax.set_mesh(ring.mesh):
        result = mtt.fit(transformer(kernel=ring), TASK, 5, batch_size=4, progress=False)
    np.testing.assert_allclose(result.history["loss"], right.history["loss"], rtol=1e-4)
    assert result.model.blocks.layers[0].mixer.kernel == ring


def compiled_step(task, mesh):
    model, key = transformer(), jax.random.key(0)
    layout = Layout.of(mesh, model)
    batches = _batches.Batches(task, 12, key, layout)
    optimizer = jax.tree_util.Partial(lambda: optax.adam(1e-3))
    trainer = _trainer.Trainer(model, batches, mtt.Supervised(), optimizer, key, layout)
    step = trainer._compiled.__wrapped__
    fixed = _step.Fixed(trainer.constants, optimizer, key)
    return step.lower(trainer.start, fixed, batches.for_devices(0), 0).compile()


def centring(n):
    def sample(key):
        return mtt.Measure(jax.random.normal(key, (n, 2)))

    return mtt.Task(sample, lambda mu, x: x - mu.mean())


def test_each_device_has_its_own_examples_and_exchanges_only_sums():
    compiled = compiled_step(centring(101), MESHES["batch"])
    assert {shape[0] for shape in shapes_on_a_device(compiled) if 101 in shape[1:3]} & {3, 12} == {
        3
    }
    assert "all-reduce" in compiled.as_text()
    assert "collective-permute" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["atoms", "both"])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("n", [4004, 4003])
def test_no_device_holds_a_whole_measure_in_a_step(mesh, stored, n):
    task = centring(n)
    if stored:
        task = mtt.Dataset([task.sample(jax.random.key(i)) for i in range(3)], task.target)
    shapes = shapes_on_a_device(compiled_step(task, MESHES[mesh]))
    assert not {shape for shape in shapes if {4003, 4004} & set(shape)}


@pytest.mark.slow
def test_a_checkpoint_of_one_mesh_resumes_on_another(tmp_path, monkeypatch):
    step, taken, right = _trainer.Trainer.step, [], on_one_device("rows", steps=12)

    def interrupted(self, state, index):
        if state is not self.start:  # as it is in the steps that set the units
            taken.append(index)
            if len(taken) == 7:
                raise KeyboardInterrupt
        return step(self, state, index)

    monkeypatch.setattr(_trainer.Trainer, "step", interrupted)
    with pytest.warns(RuntimeWarning, match="interrupted"):
        fit("rows", MESHES["batch"], 12, checkpoints=tmp_path)
    result = fit("rows", MESHES["both"], 12, checkpoints=tmp_path)
    assert taken.count(4) == 1
    np.testing.assert_allclose(result.history["loss"], right.history["loss"], rtol=1e-4)
    for pair in zip(*map(jax.tree.leaves, (mtt.load(tmp_path), right.model)), strict=True):
        assert_close(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [mesh_of(batch=3), MESHES["both"]])
def test_a_table_trains_alike_on_any_number_of_devices(tmp_path, mesh):
    before, after = histograms()
    columns = {"group": "land", "points": "age", "weight": "people", "target_table": after}

    def outcome(out, mesh):
        scores = mtt.fit_table(before, **columns, **SMALL, steps=4, holdout=0.1, out=out, mesh=mesh)
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        losses = [value for line in lines for value in line.values()]
        predicted = mtt.predict_table(out, before, mesh=mesh)["people"]
        return [*losses, *predicted, scores.figures["transformer"]["W1"]]

    np.testing.assert_allclose(outcome(tmp_path / "a", mesh), outcome(tmp_path / "b", None), 1e-4)


@pytest.mark.slow
def test_a_batch_that_the_mesh_does_not_divide_is_padded():
    result, right = (
        mtt.fit(transformer(), TASK, 150, batch_size=6, mesh=mesh, progress=False)
        for mesh in (MESHES["batch"], None)
    )
    np.testing.assert_allclose(result.history["loss"][:9], right.history["loss"][:9], rtol=1e-4)
    assert result.stopped is None


def test_a_program_for_several_cpus_stays_out_of_the_cache_on_disk():
    """Read back, it can deadlock."""

    def kept(mesh, name):
        def program(x):
            return x + 1

        program.__name__ = name
        Layout.of(mesh).jit(program)(np.ones(4))
        return any(Path(jax.config.jax_compilation_cache_dir).glob(f"jit_{name}-*"))

    assert not kept(MESHES["both"], "on_a_mesh")
    assert kept(None, "on_one_device")


def test_bad_meshes_are_refused():
    with pytest.raises(ValueError, match=r"mesh must be one such as .* got 4"):
        mtt.evaluate(transformer(), TASK, mesh=4)
    with pytest.raises(
        ValueError, match=r"Ring on the axis 'atoms' .* run on the mesh \{'data': 4"
    ):
        mtt.fit(transformer(kernel=mtt.kernels.Ring(MESHES["atoms"])), TASK, mesh=MESHES["batch"])
