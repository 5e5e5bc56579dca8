"""The shipped network: its size, fine-tuning, and the estimator for scikit-learn."""

import os
import pathlib
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KernelDensity

import mtt
from mtt.estimation._network import shipped_network
from mtt.sklearn import PretrainedDensity

X = np.random.default_rng(0).lognormal(size=(250, 2))


def test_the_weights_are_under_two_megabytes():
    files = (pathlib.Path(mtt.__file__).parent / "estimation" / "weights").rglob("*")
    assert 1e5 < sum(file.stat().st_size for file in files) < 2e6


def test_the_weights_can_first_be_loaded_under_jit():
    shipped_network.cache_clear()
    jax.eval_shape(mtt.density, np.float32(X))
    assert np.isfinite(mtt.density(X).log_prob(X)).all()  # no tracer has stayed in the cache


def test_changing_a_pretrained_copy_leaves_the_default_alone():
    before = mtt.density(X).log_prob(X)
    network = mtt.DensityNetwork.pretrained()
    np.testing.assert_array_equal(mtt.density(X, network=network).log_prob(X), before)
    network.output.bias[...] += 5
    assert not np.allclose(mtt.density(X, network=network).log_prob(X), before, atol=0.01)
    np.testing.assert_array_equal(mtt.density(X).log_prob(X), before)


def twin_peaks(key):
    """Two narrow peaks, which a prior for all laws cannot be sure of from eight points."""
    side, noise = jax.random.normal(key, (2, 40, 1))
    x = jax.numpy.sign(side) + 0.2 * noise
    return mtt.Measure(x[:8]), x[8:]


@pytest.mark.slow
def test_fit_fine_tunes_it_and_the_result_can_be_saved(tmp_path):
    task, network = mtt.Task(twin_peaks), mtt.DensityNetwork.pretrained()
    loss = mtt.DensityNetwork.loss
    tuned = mtt.fit(network, task, 40, batch_size=4, objective=loss, progress=False).model
    mtt.save(tuned, tmp_path / "tuned")

    def mean_loss(network):
        pairs = [twin_peaks(jax.random.key(1000 + seed)) for seed in range(40)]
        return -np.mean([mtt.density(mu, network=network).log_prob(x).mean() for mu, x in pairs])

    assert mean_loss(mtt.load(tmp_path / "tuned")) < mean_loss(network) - 0.02


def test_the_loss_refuses_to_score_the_sample_itself():
    network = mtt.DensityNetwork(width=4, depth=1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="further draws"):
        network.loss(mtt.Example(mtt.Measure(X)))


def test_the_estimator_is_the_function_and_beats_a_kernel():
    w = np.linspace(1, 2, 250)
    frame = pd.DataFrame(X, columns=["a", "b"])
    estimator = PretrainedDensity(bounds={"a": (0, None)}).fit(frame, sample_weight=w)
    expected = mtt.density(X, weights=w, bounds=[(0, None), (None, None)]).log_prob(X)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(estimator)).score_samples(frame), expected
    )
    assert estimator.score(frame) == pytest.approx(float(expected.sum()), rel=1e-5)
    np.testing.assert_array_equal(estimator.sample(9, 0), estimator.sample(9, 0))
    assert estimator.sample(99)[:, 0].min() >= 0
    kernel = KernelDensity(bandwidth="scott")
    assert cross_val_score(PretrainedDensity(), X).mean() > cross_val_score(kernel, X).mean()


CHECKS = """
from sklearn.utils.estimator_checks import check_estimator
from mtt.sklearn import PretrainedDensity

# These fit data that have no density. scikit-learn exempts its KernelDensity from the first too.
exempt = {
    "check_sample_weight_equivalence_on_dense_data": "It has 15 points in 30 dimensions.",
    "check_array_api_input": "Two of its columns are linear functions of the others.",
}
results = check_estimator(PretrainedDensity(), expected_failed_checks=exempt, on_fail=None)
for result in results:
    print(result["status"], result["check_name"], repr(result["exception"]))
"""


@pytest.mark.slow
def test_the_checks_of_scikit_learn():
    """They run in a process of their own, as they need a setting from before SciPy's import."""
    settings = {"SCIPY_ARRAY_API": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CHECKS], env=os.environ | settings, capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith("failed")] == []
    assert sum(line.startswith("passed") for line in lines) > 40, done.stderr
