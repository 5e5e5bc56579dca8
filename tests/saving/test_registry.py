"""A registered class loads with no skeleton, and the folder still holds nothing but data."""

import collections
import functools
import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt
from mtt.saving import _registry as registry

SAVED = Path(__file__).parent / "saved" / "format-1-registered"
MU = mtt.Measure([[0.5, -1], [0.25, 0], [1, 1]], [1, 2, 5])


@mtt.register("tests.cube")
def cube(x):
    return x**3


@mtt.register("tests.Shrink")
class Shrink(mtt.Mixer):
    """It keeps none of its arguments under its own name."""

    def __init__(self, width, rate=0.5, *, shape=lambda x: x, rngs):
        self.rates = nnx.Param(rate * jax.random.uniform(rngs.params(), (width,)))
        self.squash = lambda x: shape(jnp.tanh(x))

    def summarize(self, mu):
        return mu.mean()

    def answer(self, mean, x, times=None):
        return self.rates[...] * self.squash(mean - x)


@mtt.register
class Assorted(mtt.Model):
    def __init__(self, first, *others, sizes, table, key, limit=np.inf, kernel=None, **options):
        self.inner = first
        self.rest = nnx.List(others)
        self.sizes = tuple(sizes + [1])  # noqa: RUF005, as this needs a list
        self.table = 2 * table
        self.noise = nnx.Param(jax.random.normal(key, (len(table),)))
        self.limit = limit
        self.kernel = kernel
        self.scale = options["settings"]["scale"]


def assorted(sizes=None):
    shared = mtt.MLP(2, 2, 3, activation=cube, rngs=nnx.Rngs(0))
    return Assorted(
        shared,
        Shrink(2, rngs=nnx.Rngs(1)),
        shared,
        sizes=sizes or [3, 4],
        table=np.array([0.1, 1e-300]),
        key=jax.random.key(5),
        kernel=mtt.kernels.Dense(),
        settings={"scale": 3},
    )


def transformer(mixer=Shrink):
    sizes = {"width": 3, "depth": 1, "hidden": 2, "covariates": 1}
    return randomised(mtt.Transformer(2, 2, mixer=mixer, rngs=nnx.Rngs(0), **sizes))


def pushed(model):
    return jax.jit(lambda model: model.push(MU).points)(model)


@pytest.mark.parametrize("mixer", [Shrink, functools.partial(Shrink, shape=cube), mtt.mixers.Pool])
def test_a_transformer_comes_back_with_its_mixer(mixer, tmp_path):
    model = transformer(mixer)
    mtt.save(model, tmp_path)
    np.testing.assert_array_equal(pushed(mtt.load(tmp_path).given(1)), pushed(model.given(1)))


def test_every_kind_of_argument_comes_back_also_after_training(tmp_path):
    graph, parameters, rest = nnx.split(assorted(), nnx.Param, ...)
    model = nnx.merge(graph, jax.tree.map(jnp.cos, parameters), rest)
    mtt.save(model, tmp_path)
    loaded = mtt.load(tmp_path)
    chex.assert_trees_all_equal(jax.tree.leaves(loaded), jax.tree.leaves(model), strict=True)
    assert (loaded.sizes, loaded.limit, loaded.scale, loaded.kernel) == ((3, 4, 1), np.inf, 3, None)
    assert loaded.inner is loaded.rest[1]
    assert loaded.inner.activation is cube
    assert mtt.load(tmp_path, assorted()).table.tolist() == [0.2, 2e-300]


def test_a_saved_example_still_opens_and_computes_the_same():
    expected = json.loads((SAVED / "expected.json").read_text())
    assert_close(pushed(mtt.load(SAVED)), expected)


def test_a_class_that_is_not_imported_is_named(monkeypatch):
    monkeypatch.delitem(registry._BY_NAME, "tests.Shrink")
    with pytest.raises(ValueError, match=r"does not know 'tests\.Shrink'. First import"):
        mtt.load(SAVED)


def test_an_edit_is_kept_if_it_is_an_argument_and_otherwise_needs_a_skeleton(tmp_path):
    model = assorted()
    model.limit = 7
    mtt.save(model, tmp_path)
    assert mtt.load(tmp_path).limit == 7
    model.limit, model.scale = np.inf, 4
    with pytest.warns(UserWarning, match="pass it as skeleton"):
        mtt.save(model, tmp_path)
    with pytest.raises(ValueError, match="at scale, it has 3 in place of 4"):
        mtt.load(tmp_path, assorted())


def test_arrays_that_hide_in_a_function_are_not_replaced_in_silence(tmp_path):
    @mtt.register("tests.Windowed")
    class Windowed(mtt.Model):
        def __init__(self, bandwidth):
            self.window = mtt.tasks.MeanShift(bandwidth)

    mtt.save(Windowed(0.25), tmp_path)
    assert mtt.load(tmp_path).window.bandwidth == 0.25
    with pytest.warns(UserWarning, match="pass it as skeleton"):
        mtt.save(Windowed(jnp.array(0.25)), tmp_path)


def test_a_factory_makes_different_classes():
    def make(power):
        @mtt.register("tests.Power")
        class Power(mtt.Model):
            def __call__(self, mu):
                return mu.mean() ** power

    make(2)
    with pytest.raises(ValueError, match="is registered for"):
        make(3)


class Heir(Shrink):
    pass


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (lambda: Shrink(2, shape=lambda x: -x, rngs=nnx.Rngs(0)), "<lambda>"),
        (lambda: Heir(2, rngs=nnx.Rngs(0)), "Heir"),
        (lambda: assorted(collections.UserList([3])), "UserList"),
    ],
)
def test_code_without_a_name_still_needs_a_skeleton(make, part, tmp_path):
    mtt.save(make(), tmp_path)
    with pytest.raises(ValueError, match=rf"code of your own \({part}\)"):
        mtt.load(tmp_path)
    mtt.load(tmp_path, make())


def test_a_definition_may_run_again_but_no_other_class_may_have_its_name(tmp_path):
    def define():
        @mtt.register("tests.Again")
        class Again(mtt.Model):
            pass

        return Again

    mtt.save(define()(), tmp_path)
    latest = define()
    assert type(mtt.load(tmp_path)) is latest
    for name in ("tests.Again", "Attention"):
        with pytest.raises(
            ValueError, match=f"'{name}' is registered for .* another, .*Heir, cannot"
        ):
            mtt.register(name)(Heir)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mtt.register(3), "name must be text"),
        (lambda: mtt.register("tests.Other")(dict), "a function, or a subclass"),
        (lambda: mtt.register("tests.Other")(mtt.MLP), "already, as 'MLP'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
