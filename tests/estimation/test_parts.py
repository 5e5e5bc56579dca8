"""The parts of the density network, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mtt
from mtt.estimation import _context, _matrices, _rounding
from mtt.estimation._attention import attend_to_others


def test_attention_leaves_out_the_query_itself_even_if_that_is_nearly_all(kernel):
    rng = np.random.default_rng(0)
    k, v = rng.normal(size=(2, 20, 2, 3))
    w = rng.random(20) * (np.arange(20) > 1)
    ids = np.array([0, 2, 7, 7, 19])
    q = 20 * k[ids]
    logits = np.einsum("mhk,nhk->mhn", q, k)
    seen = (w * (ids[:, None] != np.arange(20)))[:, None]
    log_mass = special.logsumexp(np.where(seen > 0, logits, -np.inf), -1, seen)
    average = np.einsum("mhn,nhd->mhd", seen * np.exp(logits - log_mass[..., None]), v)
    found = attend_to_others(*map(jnp.asarray, (q, k, v, w, ids, np.arange(20))), kernel)
    np.testing.assert_allclose(found[0], average, atol=1e-4)
    np.testing.assert_allclose(found[1], log_mass, atol=1e-4)


@pytest.mark.parametrize("d", [1, 5])
def test_inverses_and_their_derivatives(d):
    A, B = np.random.default_rng(0).normal(size=(2, 3, d, d + 2))
    S, dS = A @ A.mT, B @ B.mT

    def exact(S):
        W = np.linalg.inv(np.linalg.cholesky(S))
        return W, np.linalg.inv(S), np.linalg.slogdet(S).logabsdet

    def ours(S):
        return _matrices.inverse_root(S), *_matrices.inverse_and_log_determinant(S)

    values, tangents = jax.jvp(ours, (jnp.asarray(S),), (jnp.asarray(dS),))
    expected = zip(exact(S), exact(S + 1e-6 * dS), exact(S - 1e-6 * dS), strict=True)
    for value, tangent, (middle, above, below) in zip(values, tangents, expected, strict=True):
        np.testing.assert_allclose(value, middle, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(tangent, (above - below) / 2e-6, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "at", "step"),
    [
        (np.arange(40) // 4 * 0.25, 1, 0.25),
        (np.log1p(np.arange(40) // 4), np.log(3), np.log(4 / 3)),
        (np.arange(40) % 2, 0, 1),
        (np.arange(40.0), 7, 0),
        (np.r_[np.full(30, -999), np.arange(10) / 10], -999, 0.3),
    ],
)
def test_the_step_of_a_rounded_column(values, at, step):
    column = _rounding.Column.of(jnp.asarray(values, float), jnp.full(40, 1 / 40), jnp.array(40.0))
    assert column.step_at(jnp.float32(at)) == pytest.approx(step, rel=1e-4)


def test_a_sample_that_is_thinned_keeps_its_moments_and_claims_no_more_draws(monkeypatch):
    monkeypatch.setattr(_context, "_MOST_MONOMIALS", 12_000)
    rng = np.random.default_rng(0)
    mu, draws = mtt.Measure(rng.gamma(2, size=(20_000, 1))), jnp.array(20_000.0)

    @jax.jit
    def thinned(mu):
        sample = _context.whitened(mu, draws)
        return _context.context_of(sample, draws, 64), sample.frame(mu.points)

    context, z = thinned(mu)
    mean_square = np.mean(np.float64(z) ** 2)
    assert context.points.shape == (2000, 1)
    assert context.draws == pytest.approx(2000, rel=0.01)
    assert context.weights @ context.points[:, 0] ** 2 == pytest.approx(mean_square, rel=0.02)
    anchors = context.points[context.anchors, 0]
    assert context.masses @ anchors**2 == pytest.approx(mean_square, rel=0.15)
