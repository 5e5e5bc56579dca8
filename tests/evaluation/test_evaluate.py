import pickle

import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import mtt
from mtt import Measure
from mtt.evaluation import _metrics

IDENTITY = mtt.Chain()
MEASURES = [Measure([[0]]), Measure([[1], [3], [np.nan]], [3, 1, 0]), Measure([[-2]])]


def test_figures_for_a_function_are_weighted_and_skip_dead_atoms():
    doubled = [2 * mu.points for mu in MEASURES]
    report = mtt.evaluate(IDENTITY, mtt.Dataset(MEASURES, doubled, holdout=[1, 2]))
    # The errors are 1, 3 and 2, and the targets 2, 6 and -4, with weights 3/8, 1/8 and 1/2.
    distances = [3**0.5, 2]
    assert report.metrics == pytest.approx(
        {
            "mean_error": 1.75,
            "worst_error": 3,
            "relative_mse": 3.5 / 13.75,
            "relative_l2": 0.5,
            "wasserstein": np.mean(distances),
            "worst_wasserstein": 2,
            "wasserstein_ott": np.mean(distances),
        }
    )
    assert set(report.omitted) == {"by_size", "domain_error"}


def test_other_sizes_and_the_domain():
    def sample(key, n=8):
        return Measure(jnp.zeros((n, 2))), jnp.array([[0.0, 0.0], [0.0, 0.5]])

    task = mtt.Task(sample, lambda mu, x: x + mu.size * jnp.array([1, 0]) * (1 + x[:, 1:]), (0, 1))
    with pytest.warns(UserWarning, match="are the same"):  # just the domain's queries vary
        report = mtt.evaluate(IDENTITY, task, count=16)
    assert list(report.by_size) == [2, 32]
    assert not report.omitted
    for n, figures in (report.by_size | {8: report.metrics}).items():
        assert figures["mean_error"] == pytest.approx(1.25 * n)
        assert figures["worst_error"] == pytest.approx(1.5 * n)
        assert figures["wasserstein"] == figures["wasserstein_ott"] == pytest.approx(n)
        assert figures["domain_error"] == pytest.approx(1.5 * n, rel=0.02)
        assert figures["worst_domain_error"] == pytest.approx(2 * n, rel=0.01)
    rows = [line.split() for line in str(report).splitlines()]
    assert rows[1:3] == [
        ["own", "sizes", "n", "=", "2", "n", "=", "32"],
        ["mean_error", "10", "2.5", "40"],
    ]


def test_what_is_left_out_is_named():
    task = mtt.Task(lambda key: (MEASURES[1], jnp.ones((2, 1))), lambda mu, x: 0 * x)
    report = mtt.evaluate(IDENTITY, task, count=1, sizes=[5])
    assert "Left out: by_size, as the task's sampler takes no size n=." in str(report)
    assert "Left out: domain_error, as the task has no domain." in str(report)
    with pytest.raises(KeyError, match="the targets do not vary"):
        report["relative_mse"]

    data = mtt.Dataset(MEASURES, np.ones((3, 2)), queries=np.zeros((3, 2, 1)), holdout=[0])
    report = mtt.evaluate(IDENTITY, data)
    assert report["mean_error"] == 1
    assert report.omitted["wasserstein"] == "the data set has no targets at the atoms"


def test_a_measure_as_the_target():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 5, 1)), rng.normal(size=(3, 8, 1))
    data = mtt.Dataset(Measure(x), Measure(y), holdout=[1, 2])
    distances = [stats.wasserstein_distance(x[i, :, 0], y[i, :, 0]) for i in (1, 2)]
    for model in (IDENTITY, mtt.Pushforward(IDENTITY)):
        report = mtt.evaluate(model, data, p=1)
        assert report["wasserstein"] == pytest.approx(np.mean(distances), rel=1e-6)
        assert report["worst_wasserstein"] == pytest.approx(max(distances), rel=1e-6)


def logits():
    data = mtt.Dataset(Measure(np.log([[[1, 1]], [[1, 3]], [[1, 4]]])), [0, 1, 0], holdout=[1, 2])
    return mtt.evaluate(mtt.Readout(IDENTITY), data)


def test_classes():
    assert logits().metrics == pytest.approx(
        {"accuracy": 0.5, "cross_entropy": -np.log(0.75 * 0.2) / 2}
    )


def test_whole_numbers_are_no_classes_for_a_single_output():
    data = mtt.Dataset(MEASURES, [0, 5, 1], holdout=[1, 2])
    assert mtt.evaluate(mtt.Readout(IDENTITY), data)["mean_error"] == 3.25


def test_a_diverged_model_is_reported_as_such():
    report = mtt.evaluate(
        mtt.Pointwise(jnp.log), mtt.Dataset(MEASURES, lambda mu, x: x, holdout=[2])
    )
    assert np.isnan(report["worst_error"])
    assert report.omitted["wasserstein"] == "some predictions are not finite"
    report.plot()


def test_a_nan_is_never_the_right_class():
    data = mtt.Dataset(MEASURES, [0, 0, 0], holdout=[0])
    assert mtt.evaluate(lambda mu: jnp.full(2, jnp.nan), data)["accuracy"] == 0


@pytest.mark.parametrize("junk", [0, 1000, np.nan])
def test_the_points_as_queries_leave_out_dead_atoms(junk):
    mu = Measure([[1], [2], [junk]], [1, 9, 0])
    task = mtt.Task(lambda key: (mu, mu.points), lambda mu, x: jnp.log2(x))
    assert mtt.evaluate(lambda mu, x: 0 * x, task, count=1)["mean_error"] == pytest.approx(0.5)


def test_a_sampler_that_ignores_its_key_is_warned_of():
    def zero(mu):
        return jnp.zeros(1)

    def sample(key):
        return Measure(jax.random.normal(key, (5, 1)))

    with pytest.warns(UserWarning, match="All 3 examples are the same"):
        mtt.evaluate(zero, mtt.Task(lambda key: sample(jax.random.key(0)), zero), count=3)
    assert mtt.evaluate(zero, mtt.Task(sample, zero), count=3)["mean_error"] == 0


def test_no_example_was_seen_in_training():
    seen = []

    def sample(key):
        x = jax.random.normal(key, (1, 1))
        jax.debug.callback(lambda x: seen.append(x.item()), x)
        return Measure(x)

    task, model = mtt.Task(sample, lambda mu, x: x), mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    mtt.fit(model, task, 3, batch_size=4, progress=False)
    mtt.evaluate(model, task, count=4)
    jax.effects_barrier()
    assert len(set(seen)) == len(seen) == 20


def test_pictures(tmp_path):
    sample = mtt.tasks.UniformBoxes(1, atoms=4)
    function = mtt.evaluate(IDENTITY, mtt.Task(sample, lambda mu, x: x**2), count=3, sizes=[2])
    measure = mtt.evaluate(IDENTITY, mtt.Dataset(MEASURES, MEASURES[::-1], holdout=[1, 2]))
    figure = function.plot(tmp_path / "new" / "report.png")
    assert matplotlib.image.imread(tmp_path / "new" / "report.png").std() > 0
    dots = figure.axes[0].lines[0]
    np.testing.assert_allclose(dots.get_xdata(), dots.get_ydata() ** 2, rtol=1e-6)
    sizes = figure.axes[2].lines[0].get_xydata().tolist()
    assert sizes == [[2, function.by_size[2]["mean_error"]], [4, function["mean_error"]]]
    target, prediction = measure.plot().axes[0].lines
    assert (target.get_xdata().tolist(), prediction.get_xdata().tolist()) == ([0], [-2])
    assert logits().plot().axes[0].images[0].get_array().tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (mtt.Dataset(MEASURES, MEASURES, holdout=0), {}, "nothing to evaluate on"),
        (mtt.Task(lambda key: MEASURES[0], lambda mu, x: 1 / x), {}, "Example 0 has a non-finite"),
        (mtt.Task(lambda key: MEASURES[0], lambda mu, x: x, ([0, 0], 1)), {}, "dimension of"),
        (mtt.Dataset(MEASURES, MEASURES), {"sizes": [0]}, r"sizes\[0\] must be"),
        (mtt.Dataset(MEASURES, MEASURES), {"sizes": 8}, "sizes must be a list"),
        (
            mtt.Task(lambda key: Measure([[1]], -jax.random.uniform(key, (1,))), lambda mu, x: x),
            {},
            "Example 0 has a weight that is negative",
        ),
        (mtt.Dataset(MEASURES, MEASURES), {"p": 0}, "p must be"),
    ],
)
def test_bad_input(task, options, message):
    with pytest.raises(ValueError, match=message):
        mtt.evaluate(IDENTITY, task, **options)


def test_large_measures_get_the_figures_that_they_can_afford(monkeypatch):
    monkeypatch.setattr(_metrics, "_MOST_FOR_EXACT", 1)
    x = np.array([[[0, 0], [1, 0]]] * 4)
    data = mtt.Dataset(Measure(x), Measure(x + np.c_[:4][..., None] * [0, 1]), holdout=[1, 2, 3])
    report = mtt.evaluate(IDENTITY, data)
    assert report.metrics == pytest.approx({"wasserstein_ott": 2}, rel=0.02)
    assert "the exact value is slow" in report.omitted["wasserstein"]

    monkeypatch.setattr(_metrics, "_BUDGET", 8)
    report = mtt.evaluate(IDENTITY, data)
    assert report.metrics == pytest.approx({"partial_wasserstein_ott": 1.5}, rel=0.02)
    assert "partial_wasserstein_ott (p = 2)" in str(report)
    assert "the first 2" in report.omitted["wasserstein_ott"]
    report.plot()


def test_sinkhorn_runs_once_and_only_when_its_figure_is_read(monkeypatch):
    by_ott, solves = _metrics._by_ott, []
    monkeypatch.setattr(_metrics, "_by_ott", lambda *given: solves.append(1) or by_ott(*given))
    task = mtt.Task(lambda key: MEASURES[1], lambda mu, x: x + 1)
    report = mtt.evaluate(IDENTITY, task, count=1)
    stored = pickle.dumps(report)
    assert (report["wasserstein"], solves) == (pytest.approx(1), [])
    assert report["wasserstein_ott"] == report.metrics["wasserstein_ott"] == pytest.approx(1)
    assert solves == [1]
    assert pickle.loads(stored).metrics == report.metrics


def test_the_model_runs_once_when_the_queries_are_the_atoms():
    calls = []
    task = mtt.Task(lambda key: MEASURES[1], lambda mu, x: x + 1)
    report = mtt.evaluate(lambda mu, x: calls.append(x) or x, task, count=1)
    assert (len(calls), report["wasserstein"]) == (1, pytest.approx(1))
