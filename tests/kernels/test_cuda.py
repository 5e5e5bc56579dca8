"""The CUDA kernel: on the GPU if there is one, and otherwise the same source on the CPU.

With MTT_CUDA_ON_HOST=1 in the environment, it also takes every test that has a `kernel`.
"""

import functools
import re
import shutil
import types

import jax
import numpy as np
import pytest
from cuda_on_host import CudaOnHost, register
from flax import nnx
from kernel_checks import (
    check,
    check_heads,
    check_places,
    draw,
    draw_far_clusters,
    forward_and_backward,
)
from oracles import assert_close, attention, attention_gradients

import mtt
from mtt.kernels import _cuda, _library, _ring, _series
from mtt.kernels._types import Inputs

HAS_GPU = not _library.cuda_problem()


@pytest.fixture
def cuda():
    if not (HAS_GPU or shutil.which("c++")):
        pytest.skip("there is neither a GPU nor a compiler")
    if HAS_GPU:
        return mtt.kernels.Fused()
    register()  # for the tests that call the library directly
    return CudaOnHost()


@pytest.mark.slow
@pytest.mark.parametrize(("key_dim", "value_dim"), _cuda._HEAD_SIZES)
def test_each_size_of_head(cuda, key_dim, value_dim):
    check(cuda, *draw(35, 70, heads=1, key_dim=key_dim - 1, value_dim=value_dim))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", _cuda._SPATIAL_SIZES)
def test_each_size_with_places(cuda, sizes):
    key_dim, value_dim = sizes
    space = 1 + _cuda._SPATIAL_SIZES.index(sizes)
    check_places(cuda, space, *draw(35, 70, 1, key_dim + space, value_dim - 1))


@pytest.mark.slow
@pytest.mark.parametrize("space", [7, 24, 80])
def test_places_with_many_axes(cuda, space):
    g, q, k, v, w = draw(35, 70, 1, 3 + space, 5)
    q[..., :space] /= np.sqrt(space)
    k[..., :space] /= np.sqrt(space)
    assert _cuda.suits_cuda(Inputs(q, k, v, w, None), space)
    check_places(cuda, space, g, q, k, v, w)


@pytest.mark.slow
@pytest.mark.parametrize("space", [2, 5])
def test_the_gradients_of_two_clusters_600_bandwidths_apart(cuda, space):
    check_heads(cuda, *draw_far_clusters(space), tolerance=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0.01, 0.12, 3, -3])
def test_logits_that_climb_along_the_keys(cuda, slope):
    """The peak is raised seldom, in every other step, in every step, or never."""
    g, q, k, v, w = draw(3, 200, heads=1, key_dim=1)
    q[:] = slope
    k[:, 0, 0] = np.arange(200) - 200 * (slope > 0)
    check(cuda, g, q, k, v, w)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n"), [(270, 300), (5, 1100), (1100, 5)])
def test_times_and_long_runs_of_dead_keys(cuda, m, n):
    g, q, k, v, w = draw(m, n)
    w[n // 4 : n // 2] = 0
    times = np.linspace(-0.1, 1, m, dtype="f"), np.linspace(0, 1, n, dtype="f")
    check(cuda, g, q, k, v, w, *times)

    pull = jax.vjp(lambda *qkv: mtt.attend(*qkv, w, *times, kernel=cuda), q, k, v)[1]
    expected = attention_gradients(g, q, k, v, w, *times)
    for actual, right in zip(pull(g), expected, strict=False):  # dead keys are now skipped
        assert_close(actual, right)


@pytest.mark.slow
def test_nested_maps_share_what_they_do_not_map(cuda):
    g, q, k, v, w = draw(9, 17)
    queries, weights = np.stack([q, -q, 2 * q]), np.stack([w, w[::-1]])

    def passes(q, w):
        return forward_and_backward(cuda, g, q, k, v, w)

    found = jax.vmap(jax.vmap(passes, (0, None)), (None, 0))(queries, weights)
    for a, b in np.ndindex(2, 3):
        inputs = queries[b], k, v, weights[a]
        expected = attention(*inputs), *attention_gradients(g, *inputs)
        for actual, right in zip(found, expected, strict=True):
            assert_close(actual[a, b], right)


@pytest.mark.slow
def test_products_follow_the_precision_of_jax_and_round_without_bias(cuda):
    g, q, k, v, w = draw(64, 64, key_dim=16, value_dim=16)
    v = np.exp(v)
    with jax.default_matmul_precision("default"):
        found = forward_and_backward(cuda, g, q, k, v, w)
    expected = attention(q, k, v, w), *attention_gradients(g, q, k, v, w)
    for actual, right in zip(found, expected, strict=True):
        assert_close(actual, right, 2**-8)
    errors = found[0] / expected[0] - 1
    assert abs(errors.mean()) < 1e-4 < errors.std()  # cutting bits off would lose 7e-4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_later_atoms_change_no_bit_of_earlier_results(cuda, precision):
    _, q, k, v, w = draw(150, 150, heads=1)
    times = np.arange(150)
    later = np.where(times < 110, 1, 30).astype("f")[:, None, None]
    with jax.default_matmul_precision(precision):
        before, after = (
            mtt.attend(scale * q, scale * k, scale * v, w, times, times, kernel=cuda)
            for scale in (1, later)
        )
    np.testing.assert_array_equal(before[:110], after[:110])


def gradient_step(kernel, size=4, space=0):
    def loss(x):
        return (mtt.attend(x, x, x, x[:, 0, 0] ** 2, kernel=kernel, space=space) ** 2).sum()

    return jax.jit(jax.grad(loss)), np.random.default_rng(0).normal(size=(12, 1, size)).astype("f")


@pytest.fixture
def as_with_a_gpu(monkeypatch):
    monkeypatch.setattr(_cuda, "cuda_problem", lambda: None)
    mtt.kernels._attend._attend.clear_cache()
    yield
    mtt.kernels._attend._attend.clear_cache()


def test_a_program_for_one_gpu_calls_cuda_unless_it_is_exported(as_with_a_gpu):
    def lowered(platform, kernel=None, **options):
        step, x = gradient_step(kernel, **options)
        return step.trace(x).lower(lowering_platforms=(platform,)).as_text()

    wide = lowered("cuda", mtt.kernels.Fused(), size=40, space=30)
    for program in lowered("cuda"), lowered("cuda", space=2), wide:
        assert "@mtt_cuda_forward" in program
        assert "@mtt_cuda_backward" in program
    assert "@mtt_cuda" not in lowered("cuda", size=65)
    assert "@mtt_cuda" not in lowered("tpu")
    assert "@mtt_cuda" not in lowered("cuda", mtt.kernels.Tiled())
    step, x = gradient_step(None)
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1, 4"), x.dtype)
    for given in x, any_size:
        assert "@mtt_cuda" not in jax.export.export(step, platforms=["cuda"])(given).mlir_module()


@pytest.mark.parametrize("name", ["ring", "series"])
def test_the_ring_and_the_series_call_cuda_too(as_with_a_gpu, name):
    ring = mtt.kernels.Ring(jax.make_mesh((jax.device_count(),), ("atoms",)))
    step, x = gradient_step(ring if name == "ring" else mtt.kernels.Scalar(), size=1)
    assert "@mtt_cuda_backward" in step.trace(x).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_a_ring_of_cuda_kernels(cuda, monkeypatch):
    monkeypatch.setattr(_ring, "Native", lambda space=0: _cuda.OnGpu(space))
    ring = mtt.kernels.Ring(jax.make_mesh((jax.device_count(),), ("cuda",)), "cuda")
    times = np.linspace(-0.1, 1, 21, dtype="f"), np.linspace(1, 0, 50, dtype="f")
    check(ring, *draw(21, 50), *times)


@pytest.mark.slow
@pytest.mark.parametrize("panels", [1, 300])
def test_the_series_in_cuda(cuda, monkeypatch, panels):
    """One panel is too few, and of 300 most are spare."""
    monkeypatch.setattr(_series, "by_platform", lambda *given: _cuda.in_cuda(*given[:2], 0))
    monkeypatch.setattr(mtt.kernels._default, "runs_natively", lambda q: False)
    check(mtt.kernels.Scalar(panels), *draw(301, 77, heads=1, key_dim=1, value_dim=1))


@pytest.mark.slow
def test_a_geometric_models_gradient_lowers_to_cuda_with_no_square(as_with_a_gpu):
    model = mtt.GeometricTransformer(2, 2, depth=1, causal=True, rngs=nnx.Rngs(0))
    batch = mtt.Measure(np.ones((2, 4000, 2)), times=np.ones((2, 4000)))
    step = jax.jit(jax.grad(lambda model, batch: jax.vmap(model.push)(batch).points.sum()))
    program = step.trace(model, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"custom_call @(mtt\w+)", program)) == set(_library._CUDA_TARGETS)
    assert not re.search(r"\d{3,}x\d{4,}x", program)  # nor a tile of logits


@pytest.mark.skipif(jax.device_count() < 2, reason="it needs several devices")
@pytest.mark.parametrize("space", [0, 2])
def test_the_tiled_passes_stand_in_where_a_program_is_split(cuda, space):
    step, x = gradient_step(cuda, space=space)
    mesh = jax.make_mesh((2,), ("atoms",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("atoms")))
    assert "@mtt_cuda" in step.lower(x).as_text()
    assert "@mtt_cuda" not in step.lower(split).as_text()
    assert_close(step(split), step(x))


@pytest.mark.skipif(jax.device_count() < 2, reason="it needs several devices")
def test_each_device_of_a_shard_map_calls_cuda(cuda):
    step, x = gradient_step(cuda)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("batch"), "out_specs": jax.P("batch")}
    both = jax.jit(jax.shard_map(jax.vmap(step), mesh=mesh, **specs))
    assert "@mtt_cuda_backward" in both.lower(np.stack([x, 2 * x])).as_text()
    assert_close(both(np.stack([x, 2 * x])), [step(x), step(2 * x)])


def test_a_failed_launch_is_an_error(cuda):
    x, shapes = np.ones((2, 1, 3), "f"), [(2, 1, 3), (2, 1, 1), (2, 1, 1)]
    call = functools.partial(_cuda._Head(0, 3, 3).call, "mtt_cuda_forward", shapes)
    with pytest.raises(jax.errors.JaxRuntimeError, match="could not start: it has no kernel for"):
        jax.block_until_ready(call(x, x, x, x[:, 0, 0]))


@pytest.mark.parametrize("library", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("k", (3, 1, 8), "different numbers of axes"),
        ("q", (4, 2, 1, 16), "the queries, the keys and the values disagree"),
        ("v", (4, 2, 1, 8), "the queries, the keys and the values disagree"),
        ("k", (2, 3, 1, 8), "the queries, the keys and the values disagree"),
        ("w", (4, 2), "one weight for each key"),
        ("key_times", (4, 2), "one time for each query and key"),
    ],
)
def test_both_libraries_refuse_arrays_that_they_would_read_past(cuda, library, name, shape, cause):
    if library == "cpu" and (HAS_GPU or _library.library().problem):
        pytest.skip("the C++ kernel is not in use")
    good = {"q": (4, 2, 1, 8), "k": (4, 3, 1, 8), "v": (1, 3, 1, 8), "w": (4, 3)}
    good |= {"query_times": (4, 2), "key_times": (1, 3)}
    results = [(4, 2, 1, 8), (4, 2, 1, 1), (4, 2, 1, 1)]

    def averages(shapes):
        arrays = [np.ones(x, "i" if "times" in key else "f") for key, x in shapes.items()]
        if library == "cuda":
            found = _cuda._Head(0, 8, 8).call("mtt_cuda_forward", results, arrays)
        else:
            settings = {"instruction_set": _library.library().instruction_sets[0], "causal": True}
            settings |= {"panels": 0, "space": 0}
            found = _library.call_entry_point("mtt_forward", results, arrays, **settings)
        return np.asarray(found[0])

    assert_close(averages(good), np.ones(results[0]))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"could not start: .*{cause}"):
        averages(good | {name: shape})


@pytest.mark.parametrize(
    ("capability", "file", "cause"),
    [("7.5", None, "this one has 7.5"), ("10.0", None, "Put nvcc"), ("9.0", __file__, "not load")],
)
def test_why_the_kernel_cannot_run(monkeypatch, capability, file, cause):
    gpu = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(_library, "has_cuda", lambda: True)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu])
    monkeypatch.setattr(_library, "_locate", lambda name: file)
    assert cause in _library.cuda_problem.__wrapped__()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_the_library_is_built_where_there_is_nvcc():
    # The install falls back to pure Python on any build error, which must not hide one of ours.
    assert _library.cuda_is_built()
