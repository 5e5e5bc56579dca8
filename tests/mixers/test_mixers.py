"""What a `Mixer` gains from its two methods, and what `check_map` finds in a faulty map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close, gamma

import mtt
from mtt import Measure
from mtt.testing import LawError, check_map

MU = Measure([[1, 0], [0, 2], [np.nan, np.inf]], [1, 3, 0], times=[0, 1, 2])
X = np.float32([[0.5, -1], [2, 2]])


def mixer(
    summarize=lambda mu: mu.mean(), answer=lambda mean, x, times=None: x - mean, **attributes
):
    methods = {"summarize": staticmethod(summarize), "answer": staticmethod(answer)}
    return type("Mine", (mtt.Mixer,), methods | attributes)()


def test_a_mixer_meets_no_wild_atom_and_its_function_is_a_pytree():
    bare = mixer(lambda mu: mu.weights @ mu.points)  # which 0 × NaN would spoil
    f, nu = jax.jit(bare.condition)(MU)
    assert_close(f(X), X - [0.25, 1.5])
    assert_close(f(X[0]), X[0] - [0.25, 1.5])
    assert_close(nu.points[:2], MU.points[:2] - np.array([0.25, 1.5]))
    assert [leaf.tolist() for leaf in jax.tree.leaves(f)] == [[0.25, 1.5]]
    assert np.isfinite(jax.grad(lambda mu: bare(mu, X).sum(), allow_int=True)(MU).weights).all()


@pytest.mark.parametrize("skip", [False, True])
def test_attention_is_its_two_methods(skip):
    theta = np.random.default_rng(0).normal(size=(4, 1, 2, 2))
    layer = mtt.Attention.from_weights(*theta, skip=skip)
    mu = Measure(MU.points[:2], MU.weights[:2])
    expected = gamma(*theta, mu.points, mu.weights, X) - (0 if skip else X)
    assert_close(layer.answer(layer.summarize(mu), X), expected)
    assert_close(mtt.Mixer.condition(layer, MU)[0](X), expected)


def test_pooling_is_its_formula():
    pool = randomised(mtt.mixers.Pool(2, hidden=3, rngs=nnx.Rngs(0)))
    integral = MU.weights[:2] @ jax.nn.gelu(pool.features(MU.points[:2]))
    assert_close(pool(MU, X), X + pool.output(integral))


class Wrapped(mtt.Mixer):
    """Attention from public names alone, under other names for its sizes."""

    def __init__(self, size, num_heads, *, causal=False, rngs):
        self.inner = mtt.Attention(size, num_heads, causal=causal, skip=False, rngs=rngs)

    def summarize(self, mu):
        return self.inner.summarize(mu)

    def answer(self, summary, x, times=None):
        return self.inner.answer(summary, x, times)


def transformer(**options):
    return mtt.Transformer(2, 2, width=4, depth=2, heads=2, rngs=nnx.Rngs(0), **options)


def test_a_users_mixer_takes_the_place_of_attention():
    call = jax.jit(lambda model: model(MU, X, times=np.arange(2)))
    assert_close(call(transformer(mixer=Wrapped, causal=True)), call(transformer(causal=True)))
    pooled = call(mtt.DeepSets(2, 2, width=4, depth=2, rngs=nnx.Rngs(0)))
    assert_close(call(transformer(mixer=mtt.mixers.Pool)), pooled)


def test_a_block_passes_on_the_arguments_that_the_mixer_takes():
    def built(kind):
        first, second = transformer(mixer=kind, kernel=mtt.kernels.Dense()).blocks.layers
        assert first.mixer is not second.mixer
        return first.mixer

    scalar = built(functools.partial(mtt.Attention, key_dim=1))
    assert (scalar.token_dim, scalar.heads, scalar.key_dim, scalar.skip) == (4, 2, 1, False)
    assert scalar.kernel == mtt.kernels.Dense()
    assert built(lambda *sizes, **options: mtt.Attention(*sizes, **options)).heads == 2
    assert built(lambda width, rate=0.5: mtt.Dropout(rate)).rate == 0.5
    assert built(lambda heads, dim, rngs: mtt.Attention(dim, heads, rngs=rngs)).token_dim == 4
    assert built(lambda dim, width=0.5: mtt.Dropout(width)).rate == 0.5
    assert isinstance(built(type(mixer())), mtt.Mixer)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixer()(MU.points, X), "mu must be a Measure"),
        (lambda: mixer()(MU, X[:, :1]), r"x must have shape \(m, 2\)"),
        (lambda: mixer(token_dim=3).push(MU), "Mine takes points of dimension 3"),
        (lambda: mixer(causal=True).push(Measure(X)), "needs times"),
        (lambda: mixer(causal=True)(MU, X), "needs the queries' times"),
        (lambda: mixer(lambda mu: print).push(MU), "summarize must return arrays"),
        (lambda: mixer(answer=lambda mean, *_: mean).push(MU), r"shape \(3, d′\), got \(2,\)"),
        (lambda: transformer(mixer=mixer()), "mixer must be a class"),
        (lambda: transformer(mixer=lambda width: jnp.sin), "What mixer builds must be"),
        (lambda: transformer(mixer=lambda width, rank: 0), "needs the argument rank"),
        (lambda: transformer(mixer=mtt.mixers.Pool, causal=True), "needs a causal mixer"),
        (
            lambda: transformer(mixer=lambda width, rngs: mtt.MLP(width, 1, rngs=rngs)).push(MU),
            "tokens of width 4, but this MLP returns dimension 1",
        ),
        (lambda: check_map(mtt.Readout(mixer()), 2), "pass its .body"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("causal", [False, True])
def test_a_lawful_map_passes(causal):
    check_map(mtt.Attention(2, causal=causal, rngs=nnx.Rngs(0)), 2)


class Moved(mtt.InContextMap):
    def __init__(self, pushed):
        self.pushed = pushed

    def condition(self, mu, key=None):
        return (lambda x, times=None: x), self.pushed(mu)


class Dormant(mtt.Mixer):
    """It starts as the identity, and so with its fault hidden."""

    def __init__(self):
        self.gain = nnx.Param(jnp.zeros(()))

    def summarize(self, mu):
        return mu.points[0]

    def answer(self, first, x, times=None):
        return x + self.gain[...] * first


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (Dormant(), "Dormant breaks law 1 .* permuted"),
        (mixer(lambda mu: mu.points.mean(0)), "law 1 .* split in two"),
        (mixer(lambda mu: (mu.weights**2).sum()), "law 1 .* split in two"),
        (mixer(lambda mu: mu.points.max(0)), "law 1 .* a dead atom"),
        (mixer(answer=lambda mean, x, times=None: x - x.mean(0)), "law 2 .* without the others"),
        (Moved(lambda mu: mu.with_points(2 * mu.points)), "law 3 .* push is not"),
        (Moved(lambda mu: Measure(mu.points, mu.weights**2)), "law 3 .* other weights"),
        (mixer(causal=True), "law 6 .* later atoms"),
        (mtt.Pointwise(jnp.log), "outputs are finite"),
    ],
)
def test_a_faulty_map_is_told_which_law_it_breaks(faulty, message):
    with pytest.raises(LawError, match=message):
        check_map(faulty, 2)


def test_the_input_in_the_message_shows_the_fault():
    faulty = mixer(lambda mu: mu.points.max(0))
    with pytest.raises(AssertionError) as caught:
        check_map(faulty, 2)
    names = {"mtt": mtt}
    exec("\n".join(line.strip() for line in str(caught.value).splitlines()[1:]), names)
    mu, x = names["mu"], names["x"]
    assert_close(mu.points, caught.value.mu.points)
    assert np.abs(faulty(mu, x) - faulty(Measure(mu.points[:-1], mu.weights[:-1]), x)).max() > 0.01


@pytest.mark.parametrize(("centre", "size", "unit"), [(500, 40, 1e-6), (0, 1e-6, 1), (0, 1, 1e9)])
def test_the_laws_are_judged_alike_in_any_units(centre, size, unit):
    def answer(mean, x, times=None):
        return unit * (x - mean)

    domain = centre - size, centre + size
    check_map(mixer(answer=answer), 2, domain=domain)
    with pytest.raises(LawError, match="law 1"):
        check_map(mixer(lambda mu: mu.points.mean(0), answer), 2, domain=domain)


def test_an_output_that_is_all_rounding_breaks_no_law():
    def centred_mean(mu):
        return mu.weights @ (mu.points - mu.mean())

    check_map(mixer(centred_mean, lambda zero, x, times=None: zero + 0 * x), 2, domain=(460, 540))
