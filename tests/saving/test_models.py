import dataclasses
import functools
import json
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised, without_room
from oracles import assert_close

import mtt
from mtt.saving import _folder, _manifest

SAVED = Path(__file__).parent / "saved"
MU = mtt.Measure([[0.5, -1], [0.25, 0], [1, 1]], [1, 2, 5], times=[0, 1, 2])


def everything():
    """One model with every kind of part that format 1 can describe."""
    rngs = nnx.Rngs(0)
    sizes = {"width": 2, "depth": 1, "hidden": 3, "rngs": rngs}
    shared = mtt.MLP(2, 2, (3, 1), activation=jax.nn.relu, rngs=rngs)
    body = mtt.Chain(
        mtt.Transformer(2, 2, heads=1, octaves=1, residual=True, standardize=True, **sizes),
        mtt.Transformer(2, 2, heads=2, residual=True, causal=True, **sizes),
        mtt.DeepSets(2, 2, residual=True, **sizes),
        mtt.ContextFree(2, 2, residual=True, **sizes),
        attention := mtt.Attention(2, 3, 1, 4, causal=True, rngs=rngs),
        mtt.Pointwise(jnp.sin),
        attention,
        mtt.Pointwise(nnx.Linear(2, 3, use_bias=False, rngs=rngs)),
        mtt.Pointwise(nnx.LayerNorm(3, epsilon=0.1, rngs=rngs)),
        mtt.MLP(3, 2, (), rngs=rngs),
    )
    return mtt.Readout(randomised(body), randomised(shared))


def geometric():
    rngs = nnx.Rngs(0)
    mixer = mtt.mixers.Geometric(2, 2, 3, 1, causal=True, rngs=rngs)
    network = mtt.GeometricTransformer(
        2, 2, width=4, depth=1, heads=2, space=1, octaves=1, causal=True, covariates=1, rngs=rngs
    )
    return mtt.ErrorBars(randomised(network.given([2]) @ mixer))


def tiny(seed=0, **options):
    return mtt.Attention(2, rngs=nnx.Rngs(seed), **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    mtt.save(tiny(), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "make",
    [
        everything,
        lambda: mtt.Pushforward(tiny()),
        geometric,
        lambda: mtt.Reweighting(mtt.MLP(2, 1, [3] * 11, rngs=nnx.Rngs(0))),
        lambda: mtt.Pointwise(jax.nn.tanh),
        lambda: mtt.Attention.from_weights(*jnp.ones((4, 1, 2, 2), jnp.bfloat16)),
    ],
)
def test_a_model_comes_back_whole(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make()
    mtt.save(model.with_kernel(mtt.kernels.Dense()), "runs/[é] a=[1, 2]?#%20*")
    loaded = mtt.load("runs/[é] a=[1, 2]?#%20*")
    chex.assert_trees_all_equal_structs(loaded, model)  # so the kernel is None again
    chex.assert_trees_all_equal(loaded, model, strict=True)


def test_a_shared_part_is_still_shared(tmp_path):
    shared = tiny()
    mtt.save(mtt.Readout(tiny(1) @ shared, shared), tmp_path)
    loaded = mtt.load(tmp_path)
    assert loaded.then is loaded.body.layers[0]


@pytest.mark.parametrize("version", range(1, _manifest.MODEL.version + 1))
def test_every_format_still_opens_and_computes_the_same(version):
    folder = SAVED / f"format-{version}"
    model, expected = mtt.load(folder), json.loads((folder / "expected.json").read_text())
    assert_close(jax.jit(lambda m: m.body.push(MU).points)(model), expected["points"])
    assert_close(jax.jit(lambda m: m(MU))(model), expected["output"])


def test_the_theory_parts_of_format_1_still_open_and_compute_their_formulas():
    model = mtt.load(SAVED / "format-1-theory")
    expression, compiled, skipping = model.body.layers[0], model.then, model.body.layers[1]
    mu, x = mtt.Measure([[0.25], [1]]), np.array([[0.5], [1]])
    assert_close(expression(mu, x), (x + 0.625) ** 2)
    assert_close(skipping(mu, x), x + 2 * x + 1)
    assert_close(compiled(mu, x), x * 0.625)
    assert 0 < compiled.grid_error < 1e-5


def test_a_skeleton_must_keep_the_default_of_an_argument_that_the_save_lacks(tmp_path):
    mtt.save(mtt.MLP(2, 2, 3, rngs=nnx.Rngs(0)), tmp_path)
    rewrite(tmp_path, lambda manifest: manifest["architecture"]["arguments"].pop("skip"))
    assert not mtt.load(tmp_path, mtt.MLP(2, 2, 3, rngs=nnx.Rngs(1))).skip
    with pytest.raises(ValueError, match="at skip, it has True in place of False"):
        mtt.load(tmp_path, mtt.MLP(2, 2, 3, skip=True, rngs=nnx.Rngs(1)))


def test_numpy_constants_come_back_exactly(tmp_path):
    class Features(nnx.Module):
        def __init__(self, seed):
            rng = np.random.default_rng(seed)
            self.frequencies, self.order = rng.normal(size=3), rng.integers(2**60, size=3)

    mtt.save(Features(0), tmp_path)
    loaded = mtt.load(tmp_path, skeleton=Features(1))
    assert loaded.frequencies.tolist() == Features(0).frequencies.tolist()
    assert loaded.order.tolist() == Features(0).order.tolist()


def test_a_skeleton_must_bind_the_same_arguments(tmp_path):
    def leaky(slope):
        return mtt.Pointwise(functools.partial(jax.nn.leaky_relu, negative_slope=slope))

    mtt.save(leaky(0.25), tmp_path)
    assert mtt.load(tmp_path, skeleton=leaky(0.25))(mtt.Measure([[0]]), [-1]).tolist() == [-0.25]
    with pytest.raises(ValueError, match=r"at negative_slope, it has 0\.5 in place of 0\.25"):
        mtt.load(tmp_path, skeleton=leaky(0.5))


def test_float64_is_not_rounded_in_silence(tmp_path):
    with jax.enable_x64():
        model = mtt.Attention.from_weights(*np.full((4, 1, 1, 1), 0.1))
        mtt.save(model, tmp_path)
        assert mtt.load(tmp_path).Q[...].item() == 0.1
    with pytest.raises(ValueError, match="float64, which JAX would round"):
        mtt.load(tmp_path)


class Scale(mtt.InContextMap):
    def __init__(self, factor):
        self.factor = nnx.Param(jnp.asarray(factor))
        self.offset = jnp.asarray(-factor)

    def condition(self, mu, key=None):
        def f(x, times=None):
            return self.factor[...] * x + self.offset

        return f, mu.push(f)


def test_a_users_code_needs_a_skeleton(tmp_path):
    def build(seed, **options):
        return mtt.Pointwise(lambda x: x**3) @ Scale(seed + 2.0) @ tiny(seed, **options)

    mtt.save(build(0), tmp_path)
    with pytest.raises(ValueError, match=r"code of your own \(Scale\).*skeleton=model"):
        mtt.load(tmp_path)
    skeleton = build(1)
    chex.assert_trees_all_equal(mtt.load(tmp_path, skeleton).push(MU), build(0).push(MU))
    assert skeleton.layers[1].factor[...] == 3
    with pytest.raises(ValueError, match=r"At maps/0/K, .* holds \(1, 2, 2\), but .* \(1, 5, 2\)"):
        mtt.load(tmp_path, build(1, key_dim=5))
    with pytest.raises(ValueError, match="at causal, it has True in place of False"):
        mtt.load(tmp_path, build(1, causal=True))


class Repeat(mtt.InContextMap):
    def __init__(self, inner, count):
        self.inner, self.count = inner, count

    def condition(self, mu, key=None):
        return mtt.Chain(*[self.inner] * self.count).condition(mu, key)


def test_a_skeleton_is_checked_inside_a_users_map_too(tmp_path):
    def build(count=2, activation=jax.nn.relu):
        return Repeat(mtt.MLP(2, 2, 3, activation=activation, rngs=nnx.Rngs(0)), count)

    mtt.save(build(), tmp_path)
    chex.assert_trees_all_equal(mtt.load(tmp_path, randomised(build())), build())
    for skeleton, place in [
        (build(count=3), "count"),
        (build(activation=lambda x: x), "activation"),
    ]:
        with pytest.raises(ValueError, match=f"The skeleton is not the model .* at {place}"):
            mtt.load(tmp_path, skeleton)


def test_an_edited_model_is_not_taken_for_the_stock_one(tmp_path):
    model = mtt.ContextFree(2, 2, width=2, depth=1, rngs=nnx.Rngs(0))
    model.blocks.layers[0].mlp.activation = jnp.sin
    with pytest.warns(UserWarning, match="pass it as skeleton"):
        mtt.save(model, tmp_path)
    with pytest.raises(ValueError, match=r"at activation, it has .*gelu.* in place of .*sin"):
        mtt.load(tmp_path, mtt.ContextFree(2, 2, width=2, depth=1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="customised ContextFree"):
        mtt.load(tmp_path)
    assert mtt.load(tmp_path, model).blocks.layers[0].mlp.activation is jnp.sin


def test_saving_again_replaces_the_model_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    mtt.save(tiny(1), folder)
    chex.assert_trees_all_equal(mtt.load(folder), tiny(1))
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_save_that_fails_changes_nothing(folder, monkeypatch, failure):
    def fail(*_):
        chex.assert_trees_all_equal(mtt.load(folder), tiny())  # as a kill here would leave it
        raise failure

    before = contents(folder)
    monkeypatch.setattr(_manifest, "write_text", fail)
    for path in (folder, folder.parent / "new"):
        with pytest.raises(type(failure)):
            mtt.save(tiny(1), path)
    assert contents(folder) == before
    assert list(folder.parent.iterdir()) == [folder]


def test_the_remains_of_a_killed_first_save_do_not_block_the_next(folder):
    (folder / "model.json").unlink()
    with pytest.raises(ValueError, match=r"it has no model\.json"):
        mtt.load(folder)
    mtt.save(tiny(1), folder)
    chex.assert_trees_all_equal(mtt.load(folder), tiny(1))


@pytest.mark.parametrize(
    ("name", "text"),
    [("thesis.tex", "..."), ("model.json", '{"format": "layers-model"}'), ("model.json", "[")],
)
def test_a_foreign_folder_or_file_is_never_replaced(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match="Nothing was saved"):
            mtt.save(tiny(), path)
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def rewrite(folder, change, sign=True):
    manifest = json.loads((folder / "model.json").read_text())
    change(manifest)
    if sign:
        del manifest["sha256"]
        manifest["sha256"] = _folder._checksum(manifest)
    (folder / "model.json").write_text(json.dumps(manifest))


def test_a_newer_format_is_neither_loaded_nor_replaced(folder):
    rewrite(folder, lambda manifest: manifest.update(format_version=99), sign=False)
    for action in (mtt.load, lambda path: mtt.save(tiny(), path)):
        with pytest.raises(ValueError, match=r"model has format version 99.*Upgrade mtt"):
            action(folder)


@pytest.mark.parametrize(
    ("change", "sign", "message"),
    [
        (lambda m: m["architecture"]["arguments"].update(skip=False), False, "was edited"),
        (
            lambda m: m["architecture"]["arguments"].update(rotary=True),
            True,
            "no argument 'rotary'",
        ),
        (lambda m: m["architecture"].update(module="os.system"), True, "does not know 'os.system'"),
        (lambda m: m.update(architecture={"function": "builtins.eval"}), True, "does not know"),
        (lambda m: m.update(folder="../elsewhere"), True, "damaged"),
    ],
)
def test_a_manifest_is_only_data(folder, change, sign, message):
    rewrite(folder, change, sign)
    with pytest.raises(ValueError, match=message):
        mtt.load(folder)


def test_damage_to_any_file_is_refused_by_name(folder):
    files = {file: data for file, data in contents(folder).items() if data}
    assert len(files) > 4
    for file, data in files.items():
        for spoilt in (data[: len(data) // 2], bytes([data[0] ^ 1]) + data[1:]):
            file.write_bytes(spoilt)
            with pytest.raises(ValueError, match=re.escape(f"{file} is truncated or damaged")):
                mtt.load(folder)
        file.unlink()
        with pytest.raises(ValueError, match=re.escape(file.name)):
            mtt.load(folder)
        file.write_bytes(data)
    chex.assert_trees_all_equal(mtt.load(folder), tiny())


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        mtt.load(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="a model and then a path"):
        mtt.save("runs/a", tiny())


def test_arrays_without_entries_come_back(tmp_path):
    class Hollow(mtt.Model):
        def __init__(self, *shapes):
            self.parts = nnx.List(
                [nnx.Param(jnp.full(shape, len(shapes) + 0.5)) for shape in shapes]
            )

    for shapes in ([(2, 0)], [(2, 0), (3,), (0,)]):
        model = Hollow(*shapes)
        mtt.save(model, tmp_path)
        blank = jax.tree.map(jnp.zeros_like, model)
        chex.assert_trees_all_equal(mtt.load(tmp_path, skeleton=blank), model, strict=True)


def test_a_kernel_that_computes_something_else_gets_a_warning(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Tempered(mtt.kernels.Kernel):
        temperature: float

        def average(self, q, k, v, w, times):
            return mtt.kernels.Dense().average(q / self.temperature, k, v, w, times)

    mtt.save(mtt.Attention(2, kernel=Tempered(1), rngs=nnx.Rngs(0)), tmp_path)
    with pytest.warns(UserWarning, match=r"Tempered does not give softmax.*mtt\.Mixer"):
        mtt.save(mtt.Attention(2, kernel=Tempered(1.2), rngs=nnx.Rngs(0)), tmp_path)


@pytest.mark.parametrize("cause", ["File too large", "No space left on device"])
def test_a_save_without_room_says_so_once(cause, folder, monkeypatch, capfd):
    before, model = mtt.load(folder), mtt.MLP(200, 200, rngs=nnx.Rngs(0))
    with without_room(cause, monkeypatch), pytest.raises(OSError, match=f"{folder}: {cause}"):
        mtt.save(model, folder)
    assert not capfd.readouterr().err
    chex.assert_trees_all_equal(mtt.load(folder), before)
    assert len(list(folder.iterdir())) == 2
