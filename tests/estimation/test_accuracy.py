"""The shipped weights against closed forms, and against SciPy's kernel estimate."""

import numpy as np
import pytest
from scipy import stats

import mtt

N = 250


def divergence(log_prob, law, queries):
    """Estimate the Kullback–Leibler divergence from the law."""
    return np.mean(law.logpdf(queries) - log_prob(queries))


@pytest.mark.parametrize(
    ("law", "most"),
    [
        (stats.norm(3, 2), 0.02),
        (stats.lognorm(1.5), 0.06),
        (stats.cauchy(), 0.08),
        (stats.uniform(), 0.05),
    ],
)
def test_on_a_line_it_is_near_the_truth_and_ahead_of_scipy(law, most):
    ours, theirs = [], []
    for seed in range(4):
        x, queries = law.rvs(N, random_state=seed), law.rvs(1024, random_state=99 + seed)
        ours.append(divergence(mtt.density(x).log_prob, law, queries))
        theirs.append(divergence(stats.gaussian_kde(x).logpdf, law, queries))
    assert np.mean(ours) < min(most, np.mean(theirs))


@pytest.mark.parametrize("outlier", [1e3, 1e9, -9.97e36, 1e300])
def test_a_far_outlier_leaves_the_bulk_as_it_is(outlier):
    rng = np.random.default_rng(0)
    x, queries = rng.normal(size=(N, 2)), rng.normal(size=(1024, 2))
    clean = mtt.density(x).log_prob(queries).mean().item()
    spoilt = mtt.density(np.r_[x, [[outlier, outlier]]]).log_prob(queries).mean()
    assert spoilt == pytest.approx(clean, abs=0.03)


@pytest.mark.parametrize(
    ("share", "width", "distance"), [(0.5, 1e-3, 0), (0.05, 0.01, 5), (0.5, 1, 1e4)]
)
def test_clusters_of_very_different_sizes_each_get_their_own(share, width, distance):
    rng = np.random.default_rng(0)
    wide, tight = (
        stats.multivariate_normal([0, 0]),
        stats.multivariate_normal([distance, 0], width**2),
    )
    count = int(share * N)
    p = mtt.density(np.r_[wide.rvs(N - count, rng), tight.rvs(count, rng)])
    assert divergence(p.log_prob, wide, wide.rvs(1024, rng)) < 0.15 - np.log(1 - share)
    assert divergence(p.log_prob, tight, tight.rvs(1024, rng)) < 0.5 - np.log(share)


def test_a_stated_bound_keeps_the_height_at_the_edge():
    samples = np.random.default_rng(0).exponential(size=(4, N))
    heights = [np.exp(mtt.density(x, bounds=(0, None)).log_prob(0)) for x in samples]
    assert np.mean(heights) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("step", [0.2, 1])
def test_rounded_values_do_not_become_spikes(step):
    x = np.random.default_rng(0).normal(size=(N, 2))
    x[:, 0] = step * np.round(x[:, 0] / step)
    for p, second in [(mtt.density(x[:, :1]), []), (mtt.density(x), [0])]:
        below, between, above = p.log_prob([[a, *second] for a in (0, step / 2, step)])
        assert between == pytest.approx((below + above) / 2, abs=0.25)


def test_copies_of_rows_do_not_become_spikes():
    rng = np.random.default_rng(0)
    x, queries = rng.normal(size=(60, 2)), rng.normal(size=(1024, 2))
    chain = x.repeat(rng.integers(1, 7, 60), axis=0)
    law = stats.multivariate_normal([0, 0])
    assert divergence(mtt.density(chain).log_prob, law, queries) < 0.2


def test_a_histogram_is_sharper_for_its_counts():
    law = stats.gamma(3)
    counts, edges = np.histogram(law.rvs(100_000, random_state=0), np.arange(0, 20, 0.15))
    mu, queries = mtt.Measure.from_histogram(counts, edges), law.rvs(4096, random_state=1)
    counted = divergence(mtt.density(mu, draws=counts.sum()).log_prob, law, queries)
    assert counted < min(0.005, divergence(mtt.density(mu).log_prob, law, queries))


def test_importance_weights_undo_a_bias():
    target, proposal = stats.norm(1, 0.7), stats.norm(0, 1.5)
    x, queries = proposal.rvs(N, random_state=0), target.rvs(1024, random_state=1)
    p = mtt.density(x, weights=target.pdf(x) / proposal.pdf(x))
    assert divergence(p.log_prob, target, queries) < 0.05


@pytest.mark.slow
def test_in_sixteen_dimensions_it_nearly_matches_a_fit_that_knows_the_family():
    rng = np.random.default_rng(0)
    law = stats.multivariate_normal(np.zeros(16), np.eye(16) + 0.5)
    x, queries = law.rvs(N, rng), law.rvs(1024, rng)
    fitted = stats.multivariate_normal(x.mean(0), np.cov(x.T))
    p = mtt.density(x)
    assert divergence(p.log_prob, law, queries) < 0.1 + divergence(fitted.logpdf, law, queries)
    assert "<img" in p._repr_html_()


@pytest.mark.slow
def test_points_beyond_the_anchors_still_help():
    law = stats.multivariate_t([0, 0], df=4)
    x, queries = law.rvs(8192, random_state=0), law.rvs(8192, random_state=1)
    large, small = (mtt.density(sample, anchors=N) for sample in (x, x[:N]))
    assert divergence(large.log_prob, law, queries) < divergence(small.log_prob, law, queries) / 3
