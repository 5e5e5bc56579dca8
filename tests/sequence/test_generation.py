"""Generation equals the loop that recomputes everything, and samples from the right law."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close
from scipy.special import softmax
from scipy.stats import chisquare
from sequence_models import V, build

from mtt.sequence import _generation, tokens
from mtt.sequence._sampling import choose, restricted, sampling

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(V, size=n) for n in (1, 35, 17)]  # none, three and one whole chunk
STEPS = 13  # with the longest prompt, all 48 positions


def uncached(logits, prompts, steps, how=None):
    """Feeds each whole sequence in again. `logits(row, ids)` gives all its rows."""
    sequences = [list(prompt) for prompt in prompts]
    for step in range(steps):
        last = np.stack([np.asarray(logits(*pair))[-1] for pair in enumerate(sequences)])
        chosen = last.argmax(-1) if how is None else jax.jit(choose)(last, how, step)
        for ids, token in zip(sequences, chosen, strict=True):
            ids.append(int(token))
    return [ids[-steps:] for ids in sequences]


@jax.jit
def _all_logits(model, mu):
    return model.push(mu).points


def logits_of(model, ids, weights=()):
    """On 48 atoms, to compile once."""
    n, weights = len(ids), [*weights, *[1] * (len(ids) - len(weights))]
    return np.asarray(_all_logits(model, tokens(np.resize(ids, 48), weights + [0] * (48 - n))))[:n]


def lists(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.slow
def test_the_cache_changes_nothing_through_any_kernel(kernel):
    model = build("decoder")
    expected = uncached(lambda _, ids: logits_of(model, ids), PROMPTS, STEPS)
    assert len({tuple(row) for row in expected}) == 3
    assert lists(model.with_kernel(kernel).generate(PROMPTS, STEPS)) == expected


def test_sampling_with_the_cache_and_with_weights():
    """Sampling visits many tokens, and the weights include a dead first, middle and last one."""
    model, settings = build("decoder"), {"key": 4, "temperature": 0.7, "top_k": 9, "top_p": 0.95}
    weights = [[3], np.r_[0, 1 + 5 * RNG.random(34)], np.r_[np.full(16, 0.01), 0]]
    how = sampling(**settings)
    weights[1][5] = 0
    unpadded = [PROMPTS[0], PROMPTS[1][1:], PROMPTS[2][:-1]]
    live = [np.trim_zeros(row) for row in weights]
    expected = uncached(lambda i, ids: logits_of(model, ids, live[i]), unpadded, STEPS, how)
    assert lists(model.generate(PROMPTS, STEPS, weights=weights, **settings)) == expected
    assert lists(model.generate(PROMPTS, STEPS, **settings)) != expected


def test_a_capacity_that_is_no_multiple_of_the_chunk_may_be_filled():
    model, prompt = build("decoder"), PROMPTS[1]
    expected = uncached(lambda _, ids: logits_of(model, ids), [prompt], 2, sampling(1, *[None] * 3))
    assert [model.generate(prompt, 2, key=1, capacity=37).tolist()] == expected


def test_an_encoder_decoder_generates_as_without_the_cache():
    model, sources, how = build("both"), [[3, 1], [4, 1, 5, 9, 2]], sampling(2, 0.5, None, None)
    expected = uncached(lambda i, ids: model.logits(sources[i], ids), [[0], [0]], 6, how)
    assert lists(model.generate(sources, 6, key=2, temperature=0.5)) == expected


def test_each_row_ends_before_its_first_stop_token():
    model = build("decoder")
    whole = lists(model.generate(PROMPTS, STEPS, key=0))
    stops = [whole[0][3], whole[1][6]]
    cut = [row[: min([STEPS] + [row.index(s) for s in stops if s in row])] for row in whole]
    assert lists(model.generate(PROMPTS, STEPS, key=0, stop=stops)) == cut
    assert len(set(map(len, cut))) > 1
    assert lists(model.generate(PROMPTS, 0)) == [[], [], []]


def test_one_program_serves_every_prompt_and_setting():
    model = build("decoder")
    model.generate(PROMPTS, 1)
    before = _generation._loop._cache_size()
    greedy = lists(model.generate([[1], [2, 3], [4] * 20], 9))
    for settings in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0}, {"temperature": 1e-30}):
        key = jax.random.key(3)
        assert lists(model.generate([[1], [2, 3], [4] * 20], 9, key=key, **settings)) == greedy
    jax.tree.map(lambda x: 2 * x, model).generate(PROMPTS, 5, key=1, stop=[1, 2])
    assert _generation._loop._cache_size() == before


def law(logits, temperature, top_k, top_p):
    """By sorting, for logits without ties."""
    order = np.argsort(-logits)[:top_k]
    p = softmax(np.float64(logits[order]) / temperature)
    kept = np.cumsum(p) - p < top_p
    return np.bincount(order[kept], p[kept] / p[kept].sum(), len(logits))


@pytest.mark.parametrize(
    "settings",
    [(1, None, 1), (0.5, 5, 1), (2, None, 0.6), (0.8, 7, 0.9), (1e20, 3, 1), (1, 99, 0.2)],
)
def test_samples_follow_the_restricted_law(settings):
    logits, how = RNG.normal(size=20).astype("f"), sampling(0, *settings)
    p = law(logits, *settings)
    assert_close(jax.nn.softmax(jax.jit(restricted)(logits, how)), p)
    counts = np.bincount(jax.jit(choose)(np.tile(logits, (4000, 1)), how, 0), minlength=20)
    assert not counts[p == 0].any()
    assert chisquare(counts[p > 0], 4000 * p[p > 0]).pvalue > 1e-4


def test_ties_are_kept_together():
    logits = np.float32([1, 2, 2, 3, -np.inf])
    for top_k, top_p in ((2, None), (None, 0.6)):
        kept = np.isfinite(jax.jit(restricted)(logits, sampling(0, 1, top_k, top_p)))
        assert kept.tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "The prompt is empty"),
        ([[1], []], {}, "Sequence 1: The prompt is empty"),
        ([1, V], {}, "outside the vocabulary"),
        ([1, 2], {"weights": [0, 0]}, "All 2 weights are zero"),
        ([1] * 46, {}, "make 49 tokens, but the learned table of positions has room for 48"),
        ([1, 2], {"capacity": 4}, "make 5 tokens, but the cache's capacity has room for 4"),
        ([1], {"stop": V}, "stop token 11"),
        ([1], {"temperature": 0.5}, "needs key="),
        ([1], {"key": 0, "temperature": -1}, "temperature must be a positive"),
        ([1], {"key": 0, "top_k": 0}, "top_k must be"),
        ([1], {"key": 0, "top_p": 1.5}, "top_p must be"),
        ([1], {"weights": [1, 1]}, "weights of shape"),
        ([1], {"weights": [1e60]}, "from 1e-30 to 1e30"),
        (tokens([1]), {}, "not a Measure"),
    ],
)
def test_bad_requests_are_refused(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        build("decoder").generate(prompt, 3, **options)


def test_generation_refuses_tracers_and_a_broken_model():
    model = build("decoder")
    with pytest.raises(ValueError, match="compiles itself"):
        jax.jit(lambda ids: model.generate(ids, 3))(PROMPTS[0])
    with pytest.raises(ValueError, match="logits for sequence 0 are not finite"):
        jax.tree.map(lambda x: x * jnp.nan, model).generate(PROMPTS, 3)


def test_padded_prompts_give_what_unpadded_ones_give():
    model, width = build("decoder"), max(map(len, PROMPTS))
    expected = lists(model.generate(PROMPTS, STEPS))
    for left in (True, False):
        gaps = [(width - len(ids), 0) if left else (0, width - len(ids)) for ids in PROMPTS]
        ids = np.array([np.pad(ids, gap) for ids, gap in zip(PROMPTS, gaps, strict=True)])
        mask = np.array([np.pad([1] * (width - sum(gap)), gap) for gap in gaps])
        assert lists(model.generate(ids, STEPS, weights=mask)) == expected
        assert (
            lists(model.generate(ids, STEPS, weights=mask, times=mask.cumsum(-1) - 1)) == expected
        )
    with pytest.raises(ValueError, match="live tokens must increase"):
        model.generate([1, 2], 1, times=[1, 1])
