import jax
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close, gamma
from scipy.special import softmax

import mtt
from mtt.theory import Expression, check_bounds, compile_expression, concatenate, elementary


def draw(d, scale=1):
    rng = np.random.default_rng(d)
    return rng, scale * rng.normal(size=(6, d)), rng.dirichlet(np.ones(6)), rng.normal(size=(6, d))


def exact(a, b, c, v, points, weights, x):
    keys, queries = points @ a + b, x @ a + b
    return queries + v * softmax(c * np.outer(queries, keys) + np.log(weights), 1) @ keys


def formulas(f, g, h):
    """These work alike on arrays and on expressions."""
    return [(f - 2 * g) * (h + 0.5) - f**2 / 4, 3 - np.float64(1.5) * g, h * 0 + 7 * f**0]


def depth(model):
    return sum(isinstance(layer, mtt.Attention) for layer in model.layers)


def in_numpy(model, points, weights, x):
    """A compiled model from its matrices alone."""
    for layer in model.layers:
        if type(layer) is mtt.Attention:
            theta = [M[...] for M in (layer.Q, layer.K, layer.V, layer.W)]
            points, x = (gamma(*theta, points, weights, z) for z in (points, x))
            continue
        assert type(layer) is mtt.MLP
        for i, linear in enumerate(layer.layers):
            matrix, bias = np.asarray(linear.kernel[...]), np.asarray(linear.bias[...])
            points, x = ((np.maximum(z, 0) ** 2 if i else z) @ matrix + bias for z in (points, x))
    return x


@pytest.mark.parametrize(("d", "d_out", "scale"), [(1, 1, 1), (2, 3, 1), (2, 3, 1e6), (2, 3, 1e-6)])
def test_the_transformer_equals_the_expression_and_its_formula(d, d_out, scale, float64):
    rng, points, weights, x = draw(d, scale)
    x = scale * x
    atoms = [(rng.normal(size=d) / scale, *rng.normal(size=3)) for _ in range(3)]
    expression = concatenate(formulas(*(elementary(*atom) for atom in atoms))[:d_out])
    expected = np.transpose(formulas(*(exact(*atom, points, weights, x) for atom in atoms))[:d_out])
    model, mu = compile_expression(expression, scale=scale), mtt.Measure(points, weights)
    assert check_bounds(model)
    for actual in (expression(mu, x), model(mu, x), in_numpy(model, points, weights, x)):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11)
    np.testing.assert_allclose(model.push(mu).points, expression.push(mu).points, 0, 1e-11)


def test_long_products_and_huge_coefficients_stay_accurate(float64):
    _, points, weights, x = draw(1)
    expression = elementary([1e9], 2e9, 1e-18, 0.5) ** 12 * 1e-112
    expected = exact([1e9], 2e9, 1e-18, 0.5, points, weights, x)[:, None] ** 12 * 1e-112
    assert_close(compile_expression(expression)(mtt.Measure(points, weights), x), expected, 1e-12)


def test_like_terms_merge_and_constants_cost_no_layer():
    f, g = elementary([1], 0, 1, 1), elementary([2], 1, 0, 1)
    assert depth(compile_expression((f + g) * (f - g) * elementary([0], 3, 1, 1))) == 4
    constant = compile_expression(f - f + [1, 2])
    assert depth(constant) == 0
    assert_close(constant(mtt.Measure([[5]]), [3]), [1, 2])


def test_a_drawn_expression_compiles_and_runs_on_every_kernel(kernel):
    _, points, weights, x = draw(2)
    e = Expression(2, 2, terms=2, factors=2, rngs=nnx.Rngs(0))
    a, b, c, v = (np.asarray(array[...], float) for array in (e.a, e.b, e.c, e.v))
    gammas = [exact(a[i], b[i], c[i], v[i], points, weights, x) for i in np.ndindex(b.shape)]
    products = np.reshape(gammas, (2, 2, 2, 6)).prod(2)
    expected = np.einsum("ht,htm->mh", e.coefficients[...], products)
    assert_close(
        compile_expression(e).with_kernel(kernel)(mtt.Measure(points, weights), x), expected
    )


def test_an_expression_can_be_built_under_grad():
    def value(v):
        return ((elementary([1], v=v) + 1) * v * elementary([2]))(mtt.Measure([[3]]), [5])[0]

    assert jax.jit(jax.grad(value))(2.0) == pytest.approx(10 * (6 + 6 * 2))


def test_a_block_that_a_user_replaces_takes_effect():
    model = compile_expression(elementary([1], v=1) ** 3)
    model.maps[3] = mtt.Pointwise(lambda token: token)  # in place of the second attention
    assert_close(model(mtt.Measure([[1]]), [0.5]), [1.5 * 0.5 * 1.5])


ONE = elementary([1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: elementary(1), r"a must have shape \(d,\)"),
        (lambda: elementary([1], c=[1, 2]), "be numbers"),
        (lambda: elementary([1], v=np.nan), "v must be finite"),
        (lambda: ONE + elementary([1, 2]), r"one dimension, got \[1, 2\]"),
        (lambda: ONE * [1, 2] + [1, 2, 3], r"numbers of outputs .* got \[2, 3\]"),
        (lambda: ONE * "two", "must be real numbers"),
        (lambda: ONE / 0, "constant must be finite"),
        (lambda: ONE**0.5, "exponent must be a whole number"),
        (lambda: Expression(1, 1, 200, 1, rngs=nnx.Rngs(0)) ** 2, "80,000 elementary maps"),
        (lambda: concatenate([ONE, 3]), "got 3 among them"),
        (lambda: concatenate(ONE), "a list of expressions"),
        (lambda: compile_expression([ONE]), "join a list with mtt.theory.concatenate"),
        (lambda: compile_expression(ONE, scale=0), "scale must be a positive"),
        (lambda: jax.jit(compile_expression)(ONE), "outside jit"),
        (lambda: compile_expression(jax.tree.map(lambda x: x / 0, ONE)), "must be finite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
