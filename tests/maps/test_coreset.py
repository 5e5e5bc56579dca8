import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close
from scipy.special import softmax

import mtt
from mtt.measure._strata import Strata

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(9000, 2)).astype("f") + RNG.choice([-2, 2], (9000, 1)).astype("f")
WEIGHTS = RNG.exponential(size=9000)
EYE = np.eye(2)[None]
MEAN_SHIFT = mtt.mixers.L2.from_weights(EYE / 2, EYE / 2, EYE, EYE, skip=False)


def mean_shift(points, weights, x):
    squares = ((x[:, None].astype(float) - points) ** 2).sum(-1)
    return softmax(np.log(weights) - squares / 4 / 2**0.5, 1) @ points


def test_it_is_far_nearer_than_a_subsample_and_knows_roughly_how_near():
    mu = mtt.Measure(POINTS, WEIGHTS)
    rows = np.arange(0, 9000, 9)  # from both blocks
    truth = mean_shift(POINTS, WEIGHTS, POINTS[rows])

    def error_of(images):
        return np.average(np.linalg.norm(images - truth, axis=1), weights=WEIGHTS[rows])

    nu, estimate = mtt.push_by_coreset(MEAN_SHIFT, mu, 256)
    error = error_of(np.asarray(nu.points)[rows])
    drawn = POINTS[RNG.choice(9000, 256, p=WEIGHTS / WEIGHTS.sum())]
    assert error < error_of(mean_shift(drawn, np.ones(256), POINTS[rows])) / 10
    assert error / 2 < estimate < 5 * error
    np.testing.assert_array_equal(nu.weights, mu.weights)

    again, other = (mtt.push_by_coreset(MEAN_SHIFT, mu, 256, key=key) for key in (0, 1))
    np.testing.assert_array_equal(again.measure.points, nu.points)
    assert other.error != estimate


def test_few_atoms_or_few_distinct_points_give_the_exact_answer():
    expected = mean_shift(POINTS[:20], WEIGHTS[:20], POINTS[:20])
    nu, error = mtt.push_by_coreset(MEAN_SHIFT, mtt.Measure(POINTS[:20], WEIGHTS[:20]))
    assert_close(nu.points, expected)
    assert error == 0

    points = np.r_[np.tile(POINTS[:20], (100, 1)), [[np.nan, 0]]]
    weights = np.r_[np.tile(WEIGHTS[:20], 100), 0]
    nu, error = mtt.push_by_coreset(MEAN_SHIFT, mtt.Measure(points, weights), 64)
    assert_close(nu.points[:20], expected)
    assert np.isfinite(nu.points).all()
    assert error < 1e-6


@pytest.mark.parametrize("checks", [False, True])
def test_mirror_images_outside_a_maps_domain_are_not_used(checks):
    class MeanLog(mtt.Mixer):
        def summarize(self, mu):
            if checks and (mu.points <= 0).any():
                raise ValueError("Points must be positive.")
            return mu.integrate(jnp.log)

        def answer(self, summary, x, times=None):
            return x + summary

    points = np.random.default_rng(0).lognormal(0, 2, (3000, 6))
    nu, error = mtt.push_by_coreset(MeanLog(), mtt.Measure(points), 64)
    assert np.isfinite(nu.points).all()
    assert 0 < error < 2


def test_the_cells_give_unbiased_integrals_and_mirrors_keep_the_mean():
    points, weights = POINTS[:200].astype(float), WEIGHTS[:200] / WEIGHTS[:200].sum()
    cells = Strata(points, weights).cells(8)
    rng = np.random.default_rng(0)
    cubes = [mu.weights @ mu.points**3 for mu in (cells.members(rng) for _ in range(2000))]
    assert (
        np.abs(np.mean(cubes, 0) - weights @ points**3) < 4 * np.std(cubes, 0) / 2000**0.5
    ).all()
    mirrored = cells.mirrored(rng)
    assert_close(mirrored.weights @ mirrored.points, weights @ points, 1e-12)


def test_bad_input_is_refused():
    mu = mtt.Measure(POINTS[:5])
    with pytest.raises(ValueError, match="A coreset has no times"):
        mtt.push_by_coreset(MEAN_SHIFT, mtt.Measure(POINTS[:5], times=np.arange(5)))
    with pytest.raises(ValueError, match="runs on the host"):
        jax.jit(mtt.push_by_coreset)(MEAN_SHIFT, mu)
    with pytest.raises(ValueError, match="size must be a whole number of at least 2"):
        mtt.push_by_coreset(MEAN_SHIFT, mu, 1)
    with pytest.raises(ValueError, match=r"Pass its \.body"):
        mtt.push_by_coreset(mtt.Readout(MEAN_SHIFT), mu)
