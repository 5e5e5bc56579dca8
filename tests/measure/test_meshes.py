"""Grids and scattered places as measures."""

import functools

import jax
import numpy as np
import pytest
from oracles import assert_close
from scipy.spatial import ConvexHull, HalfspaceIntersection

import mtt

BOX = np.array([(-1.0, 2.0), (10.0, 11.0), (0.0, 0.5)])


def cell_volumes(places, box):
    """Each cell as its own intersection of half-spaces, with no diagram and no mirror."""
    axes = np.eye(len(box))
    walls = np.vstack([np.c_[-axes, box[:, 0]], np.c_[axes, -box[:, 1]]])
    volumes = []
    for i, x in enumerate(places):
        others = np.delete(places, i, 0)
        sides = np.c_[others - x, (x @ x - (others**2).sum(1)) / 2]
        volumes.append(
            ConvexHull(HalfspaceIntersection(np.r_[walls, sides], x).intersections).volume
        )
    return np.array(volumes)


def tensor_grid(axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("count", [1, 2, 3, 60])
def test_weights_are_the_volumes_of_the_cells(dim, count):
    places = np.random.default_rng(count).uniform(*BOX[:dim].T, (count, dim))
    expected = cell_volumes(places, BOX[:dim])
    np.testing.assert_allclose(mtt.quadrature(places, BOX[:dim]), expected, rtol=1e-5)


@pytest.mark.parametrize("dim", [2, 3])
def test_places_on_one_line_have_cells_too(dim):
    places = BOX[:dim, 0] + np.outer([0.1, 0.2, 0.7], np.ptp(BOX[:dim], axis=1))
    expected = cell_volumes(places, BOX[:dim])
    np.testing.assert_allclose(mtt.quadrature(places, BOX[:dim]), expected, rtol=1e-5)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e3, 5e6)])
def test_a_graded_grid_gets_the_trapezoidal_rule_in_any_units(dim, unit, origin):
    axis = np.linspace(0, 1, 7) ** 2
    along = np.trapezoid(np.eye(7), unit * axis)
    expected = functools.reduce(np.multiply.outer, [along] * dim).ravel()
    weights = mtt.quadrature(origin + unit * tensor_grid([axis] * dim))
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_repeated_places_share_their_weight(dim):
    rng = np.random.default_rng(0)
    places = rng.uniform(*BOX[:dim].T, (12, dim))
    alone = mtt.quadrature(places, BOX[:dim])
    repeated = mtt.quadrature(places[[*range(12), 3, 3]], BOX[:dim])
    np.testing.assert_allclose(repeated[[3, 12, 13]], alone[3] / 3)
    np.testing.assert_allclose(repeated[4:12], alone[4:])
    for gap in (1e-13, 1e-9, 1e-7):
        twins = mtt.quadrature(np.r_[places, places + gap * rng.normal(size=(12, dim))], BOX[:dim])
        assert twins.min() > 0
        np.testing.assert_allclose(twins[:12] + twins[12:], alone, rtol=1e-4)


def test_an_uneven_mesh_gives_the_integral_that_equal_weights_miss():
    places = np.random.default_rng(0).beta(1, 2, (4000, 2))
    values = np.exp(places.sum(1))
    exact = (np.e - 1) ** 2
    assert mtt.quadrature(places, [(0, 1), (0, 1)]) @ values == pytest.approx(exact, rel=0.01)
    assert values.mean() < 0.75 * exact


def test_places_that_float32_rounds_past_a_wall_are_inside():
    places = np.linspace(0, 0.1, 3, dtype="f")
    assert float(places[-1]) > 0.1
    assert_close(mtt.quadrature(places, (0, 0.1)), [0.025, 0.05, 0.025], 1e-7)


@pytest.mark.parametrize("channels", [(), (2,)])
def test_a_grid_is_the_graph_of_its_function(channels):
    x, y = np.linspace(-1, 2, 4), np.linspace(10, 11, 3)
    values = np.random.default_rng(0).normal(size=(4, 3, *channels))
    for mu in (
        mtt.Measure.from_grid(values, BOX[:2]),
        jax.jit(lambda values: mtt.Measure.from_grid(values, BOX[:2]))(values),
    ):
        assert_close(mu.points, np.c_[tensor_grid([x, y]), values.reshape(12, -1)])
        integral = np.trapezoid(np.trapezoid(values, x, axis=0), y, axis=0)
        assert_close(3 * mu.mean()[2:], np.ravel(integral))


@pytest.mark.parametrize(("nodes", "first"), [("centres", 0.25), ("periodic", 0)])
def test_other_nodes_weigh_the_same(nodes, first):
    mu = mtt.Measure.from_grid(np.ones(4), (0, 2), nodes=nodes)
    assert_close(mu.points[:, 0], first + np.arange(4) / 2)
    assert_close(mu.weights, np.full(4, 0.25))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: mtt.quadrature([[0, 0], [0.5, 1.5]], [(0, 1)] * 2),
            r"outside bounds.*places\[1\]",
        ),
        (lambda: mtt.quadrature([[0, 0], [1, 1]], [(0, 1)]), "needs as many pairs"),
        (lambda: mtt.quadrature([0.5], [(1, 0)]), r"bounds\[0\] is \(1, 0\)"),
        (lambda: mtt.quadrature([0.5], [0, 1, 2]), "a pair"),
        (lambda: mtt.quadrature([0, np.nan]), "must be finite"),
        (lambda: mtt.quadrature(np.eye(4)), "d from 1 to 3"),
        (lambda: mtt.quadrature(np.zeros((0, 2))), "must have shape"),
        (lambda: mtt.quadrature([[0, 1], [1, 1]]), "agree in coordinate 1"),
        (lambda: mtt.quadrature([[0, 0], [1e6, 1]]), "one unit"),
        (lambda: jax.jit(mtt.quadrature)(np.eye(2)), "outside jit"),
        (lambda: mtt.Measure.from_grid(np.ones((2, 3, 4, 5)), BOX[:2]), "needs 2 axes"),
        (lambda: mtt.Measure.from_grid(np.ones(3), (0, 1), nodes="left"), "nodes is"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
