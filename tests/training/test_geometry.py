"""Models learn with features, on a torus and on the sphere, in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mtt

pytestmark = pytest.mark.usefixtures("optimised")


def sizes(**more):
    return {"width": 16, "depth": 1, "heads": 2, "rngs": nnx.Rngs(0)} | more


def trained(model, task, steps, **options):
    return mtt.fit(model, task, steps, progress=False, **options).model


def test_an_operator_answers_off_its_mesh_and_holds_on_another():
    """u(x) = ∫ exp(−8 (x − y)²) a(y) dy, on a domain that is 1,000 long."""

    def graph(key, y):
        a = jnp.sin(jnp.pi * y[:, None] * jnp.arange(1, 3)) @ jax.random.normal(key, (2,))
        return mtt.Measure(jnp.c_[1000 * y, 1e-3 * a], mtt.quadrature(y, (0, 1)))

    def solution(mu, x):
        return jnp.exp(-8e-6 * (x - mu.points[:, 0]) ** 2) @ (mu.weights * mu.points[:, 1])

    def task(mesh):
        def sample(key):
            return graph(key, mesh), 1000 * jax.random.uniform(jax.random.fold_in(key, 1), (8, 1))

        return mtt.Task(sample, solution)

    model = mtt.GeometricTransformer(2, 1, space=1, query_features=False, **sizes())
    model = trained(model, task(np.linspace(0, 1, 16)), 300, loss=mtt.relative_l2)
    assert mtt.evaluate(model, task(np.linspace(0, 1, 60) ** 2), count=16)["relative_l2"] < 0.1


def test_a_field_that_is_learnt_in_the_plane_holds_in_space_in_any_units():
    def task(dim):
        def sample(key):
            centre = 1e3 * jax.random.normal(jax.random.fold_in(key, 1), (dim,))
            z = jax.random.normal(key, (12, dim + 1))
            return mtt.Measure(jnp.c_[centre + 50 * z[:, :dim] / dim**0.5, 7 + z[:, dim]])

        def target(mu, x):
            offsets = (mu.points[:, :dim] - x[:, None, :dim]) / 50
            pulls = mu.weights * jnp.exp(-(offsets**2).sum(-1))
            return 1e-4 * jnp.c_[jnp.einsum("mn,mnd->md", pulls, offsets), 0.3 * pulls.sum(1)]

        return mtt.Task(sample, target)

    model = trained(mtt.EquivariantTransformer(1, 1, **sizes(heads=4)), task(2), 300)
    assert mtt.evaluate(model, task(3), count=8)["relative_l2"] < 0.1
    mtt.testing.check_map(model, 4, domain=(0, 50), trials=1)


def matched(flow, mu, nu, steps=300):
    data = mtt.Dataset([mu], [nu], holdout=0)
    return trained(flow, data, steps, objective=mtt.FlowMatching(), batch_size=4)


def test_flow_matching_takes_the_short_way_round_and_keeps_each_species_to_its_own():
    """The two species swap places across the seam, which the places alone would never show."""
    jitter = np.linspace(-5, 5, 8)
    species = np.repeat([0, 1e3], 8)
    mu = mtt.Measure(np.c_[np.r_[330 + jitter, 30 + jitter], species])
    nu = mtt.Measure(np.c_[np.r_[30 + jitter, 330 + jitter], species])
    field = mtt.GeometricTransformer(2, 1, space=1, period=360, **sizes(covariates=1))
    path = matched(mtt.Flow(field, steps=8, time_dependent=True), mu, nu).trajectory(mu)
    np.testing.assert_array_equal(path[-1].points[:, 1], species)
    np.testing.assert_allclose(path[-1].points[:, 0], nu.points[:, 0], atol=10)
    assert np.abs((path[3].points[:, 0] + 180) % 360 - 180).max() < 15


def test_flow_matching_on_the_sphere():
    rng = np.random.default_rng(0)
    mu, nu = (mtt.Measure(5 * pole + rng.normal(size=(24, 3))) for pole in np.eye(3)[:2])
    field = mtt.GeometricTransformer(3, 3, **sizes(covariates=1))
    flow = matched(mtt.Flow(field, steps=8, sphere=True, time_dependent=True), mu, nu)
    assert (
        mtt.wasserstein(flow.push(mu), nu, sphere=True)
        < 0.2
        < 1.4
        < mtt.wasserstein(mu, nu, sphere=True)
    )


def test_a_residual_network_learns_steps_across_the_seam():
    period = 2e-9

    def sample(key):
        return mtt.Measure(jax.random.uniform(key, (8, 2)) * jnp.array([period, 1]))

    def target(mu, x):
        return jnp.c_[(x[:, 0] + 0.1 * period * x[:, 1]) % period, x[:, 1]]

    options = {"space": 1, "period": period, "symmetry": "translation", "residual": True}
    model = trained(
        mtt.GeometricTransformer(2, 2, **options, **sizes()), mtt.Task(sample, target), 200
    )
    assert mtt.evaluate(model, mtt.Task(sample, target), count=8)["worst_error"] < 0.01 * period
