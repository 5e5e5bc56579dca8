"""`mtt check-device`, `mtt info`, and a machine that lacks some of mtt's dependencies."""

import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from rounding import rounded

import mtt
from mtt.cli import _check, _info, main
from mtt.cli._check import _accuracy, _speed
from mtt.cli._check._rows import Check, Found
from mtt.kernels import _routines


def test_a_failure_an_exception_and_an_advisory_check_each_get_a_row(monkeypatch, tmp_path, capsys):
    checks = [
        Check("nan", lambda: Found(np.nan), 1),
        Check("crash", lambda: {}["a|b\nc"], 1),
        Check("good", lambda: Found(0.5, "more"), 1),
    ]
    monkeypatch.setattr(_check, "accuracy_checks", lambda tiny: checks)
    monkeypatch.setattr(_check, "model_checks", lambda tiny: [])
    monkeypatch.setattr(_check, "speed_checks", lambda _: [Check("s", lambda: Found(2), 1, True)])
    command = ["check-device", "--out", str(tmp_path / "new" / "table.md")]
    assert main(command) == 1
    table = (tmp_path / "new" / "table.md").read_text("utf-8")
    assert table in capsys.readouterr().out
    assert f"| jax | {jax.__version__} |" in table
    assert table.splitlines()[-5:-1] == [
        "| nan | nan | 1 | FAILED |",
        r"| crash | KeyError: 'a\|b\nc' | 1 | FAILED |",
        "| good | 0.5 (more) | 1 | ok |",
        "| s | 2 | 1 | over (advisory) |",
    ]
    del checks[:2]
    assert main(command) == 0


def test_the_check_would_notice_a_rounded_product(monkeypatch):
    def verdict():
        (check,) = (x for x in _accuracy._targets(20) if x.name == "target MeanShift")
        return check.row().verdict

    with rounded("tensorfloat32"):
        assert verdict() == "ok"
        monkeypatch.setattr(mtt.tasks.Target, "__call__", mtt.tasks.Target.__call__.__wrapped__)
        assert verdict() == "FAILED"


def test_the_race_with_cudnn_runs_on_a_stand_in(monkeypatch):
    xla = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *qkv, implementation, **rest: xla(*qkv, **rest)
    )
    monkeypatch.setattr(_routines, "has_cuda", lambda: True)
    monkeypatch.setattr(_speed, "has_cuda", lambda: True)
    check, _ = (x for x in _speed.speed_checks(tiny=True) if "flash / cuDNN" in x.name)
    assert check.row().verdict in ("ok", "over (advisory)")


@pytest.mark.cpu
def test_info_tells_of_a_gpu_that_jax_does_not_see(monkeypatch, tmp_path, capsys):
    def printed():
        main(["info"])
        return capsys.readouterr().out

    monkeypatch.setattr(_info, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert "GPU" not in printed()
    (tmp_path / "nvidia0").touch()
    assert "DEVICE=cuda" in printed()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert "JAX_PLATFORMS=cpu may hide" in printed()


@pytest.mark.slow
def test_the_core_runs_without_pot_polars_matplotlib_or_metadata(tmp_path):
    program = """
    import importlib.metadata as metadata, sys
    sys.modules.update(dict.fromkeys(["ot", "polars", "matplotlib", "sklearn"]))
    found = metadata.Distribution.discover
    metadata.Distribution.discover = lambda **query: (
        iter(()) if query.get("name") in ("mtt", "pot") else found(**query)
    )
    import mtt, mtt.cli, numpy as np
    from flax import nnx
    task = mtt.Task(mtt.tasks.UniformBoxes(dim=2, atoms=5), lambda mu: mu.push(lambda y: 2 * y))
    model = mtt.Transformer(2, 2, width=4, depth=1, rngs=nnx.Rngs(0))
    model = mtt.fit(model, task, 2, checkpoints="checkpoint", progress=False).model
    report = mtt.evaluate(model, task, count=2, sizes=[])
    print(report["wasserstein_ott"] > 0, report.omitted["wasserstein"])
    mu, nu = mtt.Measure(np.eye(2)), mtt.Measure(np.eye(2) + [3, 4])
    print(f"{mtt.wasserstein(mu, nu):.1f}")
    mtt.cli.main(["info"])
    mtt.wasserstein(mu, nu, exact=True)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "exact=True needs POT" in done.stderr.splitlines()[-1], done.stderr
    assert done.stdout.startswith("True the exact value needs POT, which is not installed\n5.0\n")
    assert "pot               not installed" in done.stdout
