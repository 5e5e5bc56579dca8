import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from jax.sharding import AxisType, NamedSharding
from kernel_checks import check, forward_and_backward, with_places
from meshes import exchanges_in_branches, holds_all, mesh_of
from oracles import assert_close, attention, attention_gradients, derivative, spatial_attention

import mtt
from mtt.kernels import Ring, _ring
from mtt.kernels._layer import layer

MESH = mesh_of(atoms=4)
RING = Ring(MESH)


def arrays(m=10, n=13, dtype="f"):
    rng = np.random.default_rng(0)
    shapes = (m, 2, 3), (n, 2, 3), (n, 2, 5), (m, 2, 5)
    q, k, v, g = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    return g, q, k, v, rng.uniform(0.1, 1, n).astype(dtype)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """float64 goes through the kernel in plain JAX, as an accelerator does."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.mark.slow
@pytest.mark.parametrize("times", [None, "integer", "real"])
@pytest.mark.parametrize("dead", [[], [4, 5, 6, 7], [0, 1, 2, 3, 5, 8, 9, 10, 11, 12], range(13)])
def test_values_and_gradients_are_numpys_with_empty_shards_and_times(dtype, times, dead):
    g, q, k, v, w = arrays(dtype=dtype)
    w[list(dead)] = 0
    rng, kind = np.random.default_rng(1), np.int32 if times == "integer" else dtype
    pair = [(rng.random(size) * 6 - (size == 10)).astype(kind) for size in (10, 13)]
    check(RING, g, q, k, v, w, *pair * bool(times), tolerance=2e-5 if dtype == "float32" else 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "m", "n"), [(1, 5, 6), (3, 1, 2), (2, 601, 1101)])
def test_any_number_of_devices_and_of_atoms(dtype, devices, m, n):
    check(Ring(mesh_of(ring=devices), axis="ring"), *arrays(m, n, dtype))


def test_shards_may_differ_in_mass_by_any_factor(dtype):
    g, q, k, v, w = arrays(dtype=dtype)
    w[:4] *= 1e-25
    k[8:] *= 30
    check(RING, g, q, k, v, w)


def test_no_dead_or_future_nan_reaches_a_query(dtype):
    g, q, k, v, w = arrays(dtype=dtype)
    times = np.arange(10, dtype=np.int32), np.arange(13, dtype=np.int32)
    w[4:8] = 0
    right = attention(q, k, v, w, *times)
    k[4:8] = v[4:8] = v[9] = k[11] = np.nan
    out = np.asarray(forward_and_backward(RING, g, q, k, v, w, *times)[0])
    assert_close(out[:9], right[:9])
    assert np.isnan(out[9]).all()


def test_forward_mode_and_second_derivatives_see_an_empty_shard():
    g, q, k, v, w = arrays()
    w[4:8], direction = 0, np.linspace(0, 1, 13, dtype="f")

    def both(w):
        out, pull = jax.vjp(lambda q: mtt.attend(q, k, v, w, kernel=RING), q)
        return out, pull(g)[0]

    first, second = jax.jit(lambda w: jax.jvp(both, (w,), (direction,))[1])(w)
    assert_close(first, derivative(lambda w: attention(q, k, v, w), w, direction))
    assert_close(second, derivative(lambda w: attention_gradients(g, q, k, v, w)[0], w, direction))


def test_places_keep_their_digits_on_a_wide_measure(dtype):
    g, q, k, v, w = arrays(dtype=dtype)
    q[::2, :, :2] += 600
    k[::2, :, :2] += 600
    arguments = 2, g, g[..., 0], q, k, v, w
    expected = spatial_attention(*arguments)
    for actual, right in zip(with_places(RING, *arguments), expected, strict=True):
        assert_close(actual, right, 5e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_it_works_eagerly_on_unsharded_arrays(kind):
    g, q, k, v, w = arrays()
    ring = Ring(mesh_of(kind, batch=2, atoms=2))
    out = mtt.attend(np.stack([q, 2 * q]), jax.device_put(k, jax.devices()[0]), v, w, kernel=ring)
    assert_close(out, [attention(q, k, v, w), attention(2 * q, k, v, w)])
    dk = jax.grad(lambda k: jnp.vdot(g, mtt.attend(q, k, v, w, kernel=ring)))(k)
    assert_close(dk, attention_gradients(g, q, k, v, w)[1])


@pytest.mark.parametrize("on_ring", [True, False])
@pytest.mark.parametrize("in_force", [True, False])
def test_gradients_on_explicit_axes(on_ring, in_force):
    mesh = mesh_of(AxisType.Explicit, atoms=4)
    inputs = jax.device_put(arrays(8, 12), NamedSharding(mesh, jax.P("atoms")))
    with jax.set_mesh(mesh if in_force else None):
        check(Ring(mesh) if on_ring else None, *inputs)


def test_inside_a_users_shard_map():
    mesh, spec = mesh_of(batch=2, atoms=2), jax.P("batch", "atoms")
    g, *inputs = arrays(8, 12)
    local = functools.partial(mtt.attend, kernel=Ring(mesh))
    attend = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)
    twice = [np.stack([x, x]) for x in inputs]
    gradients = jax.jit(jax.grad(lambda x: jnp.vdot(g, attend(*x)[1])))(twice)
    for actual, right in zip(gradients, attention_gradients(g, *inputs), strict=True):
        assert_close(actual, [0 * right, right])
    spec = jax.P("batch")
    partly = jax.shard_map(local, mesh=mesh, axis_names={"batch"}, in_specs=spec, out_specs=spec)
    with pytest.raises(ValueError, match="needs that to split 'atoms' too"):
        jax.jit(partly)(*twice)


def test_the_other_kernels_sum_the_gradients_in_shared_arrays_over_the_devices():
    rng = np.random.default_rng(0)
    x, k, v = rng.normal(size=(3, 6, 1, 2)).astype("f")
    matrix, w = rng.normal(size=(2, 2)).astype("f"), rng.random(6).astype("f")

    @jax.shard_map(mesh=mesh_of(rows=2), in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    def both_kernels(x, shared):
        matrix, *context = shared
        q = layer(x[:, 0], matrix)[0][:, None]
        return mtt.attend(q, *context) + mtt.attend(q, *context, kernel=mtt.kernels.Tiled())

    gradients = jax.jit(jax.grad(lambda shared: both_kernels(x, shared).sum()))((matrix, k, v, w))
    dq, *others = attention_gradients(np.full(x.shape, 2), x @ matrix, k, v, w)
    for actual, right in zip(gradients, [x[:, 0].T @ dq[:, 0], *others], strict=True):
        assert_close(actual, right)


def test_the_local_kernel_is_the_fused_one_on_a_cpu_and_plain_jax_elsewhere(fused):
    traced = forward_and_backward.trace(RING, *arrays())
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "collective_permute" in text
        assert ("mtt_forward" in text) == ("mtt_backward" in text) == (platform == "cpu")


def measure(n):
    rng = np.random.default_rng(0)
    return mtt.Measure(rng.normal(size=(n, 2)), rng.random(n), times=rng.permutation(n))


def loss(model, mu):
    return (model.push(mu).mean() ** 2).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "native"), [("causal", True), ("standardize", True), ("causal", False)]
)
def test_no_device_holds_all_the_atoms_in_either_pass(option, native, monkeypatch):
    if not native:
        monkeypatch.setattr(_ring, "runs_natively", lambda q: False)
    mu = measure(401 + 4 * native)
    plain = randomised(mtt.Transformer(2, 2, width=8, depth=2, rngs=nnx.Rngs(0), **{option: True}))
    model, split = plain.with_kernel(RING), mtt.distributed.shard(mu, MESH)
    step = jax.jit(jax.value_and_grad(loss))
    compiled = step.lower(model, split).compile()
    assert not holds_all(compiled, mu.size)
    assert holds_all(step.lower(plain, split).compile(), mu.size), "the check can fail"
    pairs = zip(*map(jax.tree.leaves, (compiled(model, split), step(plain, mu))), strict=True)
    for actual, right in pairs:
        assert_close(actual, right)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("in_force", [True, False])
def test_a_model_on_a_sharded_measure(kind, in_force):
    mesh, mu = mesh_of(kind, atoms=4), measure(13)
    model = randomised(mtt.Transformer(2, 2, width=8, depth=1, standardize=True, rngs=nnx.Rngs(0)))
    step = jax.jit(jax.value_and_grad(loss))
    right = step(model, mu)
    with jax.set_mesh(mesh if in_force else None):
        actual = step(model.with_kernel(Ring(mesh)), mtt.distributed.shard(mu, mesh))
    for pair in zip(*map(jax.tree.leaves, (actual, right)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_shard_pads_with_dead_atoms_and_splits_evenly(wrap):
    batch = mtt.stack([measure(13), measure(7)])
    split = wrap(lambda mu: mtt.distributed.shard(mu, MESH))(batch)
    assert {part.data.shape for part in split.points.addressable_shards} == {(2, 4, 2)}
    for actual, given in zip(jax.tree.leaves(split), jax.tree.leaves(batch), strict=True):
        np.testing.assert_array_equal(np.asarray(actual)[:, :13], given)
    assert not np.asarray(split.weights)[:, 13:].any()


def test_shard_keeps_a_split_batch_and_frees_explicit_axes():
    mesh, batch = mesh_of(AxisType.Explicit, batch=2, atoms=2), mtt.stack([measure(13), measure(7)])
    split = mtt.distributed.shard(jax.device_put(batch, NamedSharding(mesh, jax.P("batch"))), mesh)
    assert {part.data.shape for part in split.points.addressable_shards} == {(1, 7, 2)}
    assert not jax.typeof(split.points).sharding.mesh.explicit_axes


def test_no_exchange_stands_in_a_branch():
    """On CPUs, nothing orders those of two branches, so devices would sum unlike arrays."""
    model = mtt.Transformer(2, 2, width=8, depth=1, heads=2, kernel=RING, rngs=nnx.Rngs(0))
    mu = mtt.distributed.shard(mtt.Measure(np.ones((64, 2))), MESH)
    gradient = jax.jit(jax.grad(lambda model, mu: model.push(mu).points.sum()))
    assert not exchanges_in_branches(gradient.lower(model, mu).compile())


def test_a_layer_on_a_ring_takes_a_measure_that_is_not_split():
    layer = mtt.Attention(2, 1, 2, rngs=nnx.Rngs(0))
    mu = mtt.Measure(np.arange(10).reshape(5, 2) / 10)
    assert_close(layer.with_kernel(RING).push(mu).points, layer.push(mu).points)


def test_a_ring_is_a_value_and_is_not_saved(tmp_path):
    assert len({RING, Ring(mesh_of(atoms=4)), Ring(mesh_of(atoms=2))}) == 2
    mtt.save(mtt.Transformer(2, 2, width=8, depth=1, kernel=RING, rngs=nnx.Rngs(0)), tmp_path)
    assert mtt.load(tmp_path).blocks.layers[0].mixer.kernel is None


@pytest.mark.parametrize("use", [Ring, lambda mesh: mtt.distributed.shard(measure(3), mesh)])
def test_bad_meshes_are_refused(use):
    with pytest.raises(ValueError, match=r"\{'data': 4\}, and none named 'atoms'.*axis='data'"):
        use(mesh_of(data=4))
    with pytest.raises(ValueError, match=r"mesh must be one such as jax\.make_mesh"):
        use(jax.devices())
