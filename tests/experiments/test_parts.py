"""The mathematics in the experiments, against NumPy, SciPy and scikit-learn."""

import importlib
import pathlib

import jax
import numpy as np
import ot
import polars as pl
import pytest
import scipy.special
import scipy.stats
from flax import nnx
from pyramids import write_pyramids
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.mixture import GaussianMixture

import mtt


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "experiments")
    return importlib.import_module


def test_the_fields_on_the_sphere_are_attention_at_the_temperature(script):
    fields, rng = script("depth_as_time").fields(5), np.random.default_rng(0)
    x, weights = rng.normal(size=(9, 3)), rng.uniform(size=9)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    expected = scipy.special.softmax(5 * x @ x.T + np.log(weights), 1) @ x
    for name in ("Softmax", "L2"):
        found = fields[name].push(mtt.Measure(x, weights))
        np.testing.assert_allclose(found.points, expected, atol=1e-6)


def test_em_and_the_likelihood_agree_with_scikit_learn(script):
    module = script("clustering")
    # With equal weights, no cluster is so small as to meet the floor on the variance.
    truth = module.law(jax.random.key(3))._replace(log_weights=np.log(np.full(4, 0.25, "f")))
    mu = module.samples(jax.random.key(4), truth)
    points = np.array(mu.points[mu.weights > 0], float)
    weights = scipy.special.softmax(np.array(truth.log_weights, float))
    start = {"means_init": truth.means, "precisions_init": np.array(truth.deviations) ** -2}
    peer = GaussianMixture(4, covariance_type="diag", reg_covar=0, weights_init=weights, **start)
    peer.fit(points)
    fit = module.em(mu, truth, peer.n_iter_)
    np.testing.assert_allclose(fit.means, peer.means_, atol=1e-4)
    np.testing.assert_allclose(fit.log_likelihood(mu), peer.score(points), atol=1e-4)


def test_resampling_keeps_the_ink_and_its_place(script, float64):
    module, image = script("digits"), np.random.default_rng(0).uniform(size=(1, 8, 8))
    np.testing.assert_allclose(
        module.resampled(image, 16)[0], np.kron(image[0], np.ones((2, 2))) / 4
    )
    np.testing.assert_allclose(module.resampled(image, 5).sum(), image.sum())
    coarse, fine = (module.as_measures(module.resampled(image, n))[0] for n in (8, 32))
    np.testing.assert_allclose(fine.mean(), coarse.mean(), atol=1e-12)


def blobs(count, side=28):
    """Images with some ink near the middle."""
    rng = np.random.default_rng(0)
    ink = rng.uniform(size=(count, side // 2, side // 2)) ** 8
    ink *= np.linspace(0, 1, side // 2) ** rng.uniform(0, 3, (count, 1, 1))
    images = np.pad(ink, [(0, 0), (side // 4, side // 4), (side // 4, side // 4)])
    return (images / images.sum((1, 2), keepdims=True)).astype("f")


def test_merging_keeps_the_ink_of_each_two_by_two_block(script):
    (image,) = blobs(1)
    mu = mtt.Measure.from_image(image)
    small = script("mnist").merged(mu, 80)
    blocks = image.reshape(14, 2, 14, 2).sum((1, 3))
    np.testing.assert_allclose(small.weights, np.sort(blocks.ravel())[::-1][:80], atol=1e-7)
    np.testing.assert_allclose(small.mean(), mu.mean(), atol=1e-6)


def test_the_separable_divergence_is_pots(script):
    module, images = script("embedding"), blobs(2)
    costs = ot.dist(module.PIXELS.astype(float))

    def entropic(a, b):
        a, b = a.ravel().astype(float), b.ravel().astype(float)
        a, b, c = a[a > 0] / a.sum(), b[b > 0] / b.sum(), costs[a > 0][:, b > 0]
        plan = ot.sinkhorn(a, b, c, 0.1)
        return (plan * (c + 0.1 * np.log(plan / np.outer(a, b)))).sum()

    a, b = images
    expected = entropic(a, b) - (entropic(a, a) + entropic(b, b)) / 2
    np.testing.assert_allclose(module.divergences(images, 0, 1), expected, rtol=1e-3)


@pytest.mark.parametrize("length", [0.1, 0.6])
def test_the_random_functions_have_the_papers_kernel(script, length):
    x = np.linspace(-2, 2, 77, dtype="f")
    bumps = np.array(script("neural_process").bumps(x, length))
    np.testing.assert_allclose(bumps @ bumps.T, RBF(length)(x[:, None]), atol=2e-5)


def test_the_posterior_is_scikit_learns_and_the_model_reads_no_target(script):
    module = script("neural_process")
    f = jax.tree.map(np.array, module.function(jax.random.key(0)))
    kernel = float(f.scale) ** 2 * RBF(float(f.length)) + WhiteKernel(0.02**2)
    x = f.x[:, None].astype(float)
    peer = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x[: f.n], f.y[: f.n])
    found = module.exact(jax.tree.map(lambda part: part[None], f))
    np.testing.assert_allclose(np.squeeze(found), peer.predict(x, return_std=True), atol=1e-6)

    other = f._replace(y=np.where(f.is_context, f.y, 9), m=f.m + 1, length=0.0, scale=0.0)
    first, second = (module.example_of(g, True) for g in (f, other))
    jax.tree.map(np.testing.assert_array_equal, (first.mu, first.given), (second.mu, second.given))


def test_the_followed_iterations_are_otts_and_end_at_pots_cost(script):
    module = script("warm_start")
    mu, nu = (module.on_the_square(image, 14) for image in blobs(2))
    problem, start = module.problem(mu, nu), module.Coarse()
    f, _ = jax.jit(lambda problem: start(problem, True))(problem)
    found = module.costs(mtt.stack([mu]), mtt.stack([nu]), f[None], 300)[:, 0]
    costs = ot.dist(np.array(mu.points, float))
    a, b = (w / w.sum() for w in np.array([mu.weights, nu.weights], float))
    np.testing.assert_allclose(found[-1], ot.sinkhorn2(a, b, costs, 0.01), rtol=1e-4)
    once = module.Sinkhorn(initializer=start, inner_iterations=1, max_iterations=1)
    plan = jax.jit(lambda problem: once(problem).matrix)(problem)
    np.testing.assert_allclose(found[0], (plan * costs).sum(), rtol=1e-4)


def test_the_distance_between_pyramids_is_w1(script):
    a, b = np.random.default_rng(0).dirichlet(np.ones(7), 2)
    ages = 5 * np.arange(7)
    expected = scipy.stats.wasserstein_distance(ages, ages, a, b)
    np.testing.assert_allclose(script("ages").distances(a[None], b[None]), expected)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("ages", lambda t: t.with_columns(split=pl.lit("train")), r"and test, got \['train'\]"),
        ("ages_20_years_later", lambda t: t.filter(pl.col("country") != "c3"), "no rows.*c3"),
        ("ages", lambda t: t.with_columns(pl.col("age") + 1), "must have the ages 2.5"),
    ],
)
def test_tables_of_ages_in_another_form_are_refused(script, tmp_path, file, change, message):
    write_pyramids(tmp_path, shift=2)
    path = tmp_path / f"{file}.csv"
    change(pl.read_csv(path)).write_csv(path)
    with pytest.raises(ValueError, match=message):
        script("ages").read(tmp_path)


def test_the_darcy_solver_converges_to_the_series_and_solves_its_equation(script):
    module = script("darcy_85")
    odd = np.arange(1, 400, 2)
    signs = (-1.0) ** (odd // 2)
    centre = (
        16 / np.pi**4 * (np.outer(signs / odd, signs / odd) / np.add.outer(odd**2, odd**2)).sum()
    )
    assert module.solution(np.full((65, 65), 3.0))[32, 32] == pytest.approx(centre / 3, rel=1e-3)
    a = module.coefficient(0, 33)
    u = module.solution(a)
    inner = np.s_[1:-1, 1:-1]
    neighbours = [
        (np.roll(a, step, axis), np.roll(u, step, axis)) for step in (1, -1) for axis in (0, 1)
    ]
    outflow = sum((a + b) / 2 * (u - v) for b, v in neighbours)
    np.testing.assert_allclose(32**2 * outflow[inner], 1, atol=1e-3)
    np.testing.assert_array_equal(
        module.from_patches(module.in_patches(u[:30, :30]).reshape(36, 25)), u[:30, :30]
    )


def test_the_mirror_images_of_darcy_examples_are_those_of_the_square(script):
    x, y = np.meshgrid(*[np.arange(16) / 16] * 2, indexing="ij")

    def field(x, y):
        return x * (1 - x) * y * (1 - y) * np.exp(x + 2 * y)

    a, u = script("darcy").with_symmetries(field(x, y)[None], field(x, y)[None])
    images = [field(*z) for p in (x, 1 - x) for q in (y, 1 - y) for z in ((p, q), (q, p))]
    assert np.abs(u[:, None] - images).max((2, 3)).min(0).max() < 1e-12
    np.testing.assert_array_equal(a[:, 1:, 1:], u[:, 1:, 1:])
    assert [len(set(mesh)) for mesh in script("darcy").uneven_meshes().values()] == [256] * 3


def test_the_fourier_layer_is_a_product_with_the_real_transform(script):
    layer = script("fourier").FourierLayer(3, 2, nnx.Rngs(0))
    h = np.random.default_rng(0).normal(size=(10, 10, 3)).astype("f")
    real, imaginary = np.array(layer.spectrum[...])
    low = np.ix_(np.arange(-2, 2), np.arange(2))
    spectrum = np.zeros((10, 6, 3), complex)
    spectrum[low] = np.einsum(
        "klc,klcd->kld", np.fft.rfft2(h, axes=(0, 1))[low], real + 1j * imaginary
    )
    expected = np.fft.irfft2(spectrum, axes=(0, 1)) + layer.local(h)
    np.testing.assert_allclose(layer(h), expected, atol=1e-5)
