import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from oracles import assert_close

import mtt
from mtt.cli import _cache, _tables, main
from mtt.kernels import _library


@pytest.mark.slow
def test_importing_mtt_loads_nothing_slow_and_starts_no_back_end():
    program = (
        "import mtt, sys, jax; jax.config.update('jax_num_cpu_devices', 2); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    slow = {"ott", "ot", "matplotlib", "orbax.checkpoint", "pandas", "polars", "sklearn", "torch"}
    slow |= {"diffrax"}
    slow |= {"jax.experimental.pallas", "huggingface_hub", "safetensors", "tokenizers"}
    assert not slow & set(loaded.stdout.split())


def test_info_names_the_kernel(fused, capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"^jax +{jax.__version__}$", printed, re.M)
    assert re.search(r"^kernel +fused, on (avx512|avx2|neon)$", printed, re.M)


@pytest.mark.parametrize(
    ("exists", "reason"), [(False, "it was not built"), (True, "does not load")]
)
def test_without_the_library_all_works_and_info_says_why(
    fused, exists, reason, monkeypatch, tmp_path, capsys
):
    (tmp_path / "broken.so").write_text("no library")
    monkeypatch.setattr(_library, "_locate", lambda _: tmp_path / "broken.so" if exists else None)
    _library.library.cache_clear()
    try:
        main(["info"])
        printed = capsys.readouterr().out
        assert re.search(f"^kernel +tiled.*{reason}", printed, re.M)
        assert exists or re.search("^CUDA kernel .*not built", printed, re.M)
        ones = jax.numpy.ones((317, 1, 1))
        assert_close(mtt.attend(ones, ones, ones, ones[:, 0, 0]), ones)
        with pytest.raises(ValueError, match=reason):
            mtt.kernels.Fused()
    finally:
        _library.library.cache_clear()


@pytest.mark.slow
def test_the_demo(tmp_path, capsys):
    assert main(["demo", "--steps", "150", "--out", str(tmp_path)]) == 0
    rows = re.findall(r"^(transformer|identity) +(\S+) +(\S+)$", capsys.readouterr().out, re.M)
    (_, by_ott, exact), (_, identity_by_ott, identity) = rows
    assert float(exact) < 0.15
    assert float(identity) == pytest.approx(0.34, abs=0.005)
    assert [float(by_ott), float(identity_by_ott)] == pytest.approx(
        [float(exact), float(identity)], rel=0.02
    )
    assert (tmp_path / "digits.png").stat().st_size > 10_000
    assert isinstance(mtt.load(tmp_path), mtt.GeometricTransformer)


def test_the_demo_refuses_a_foreign_folder_before_it_trains(tmp_path, capsys):
    (tmp_path / "mine.txt").touch()
    assert main(["demo", "--out", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert "is not a saved mtt model" in printed.err
    assert not printed.out


@pytest.mark.slow
def test_importing_mtt_changes_no_setting_of_jax():
    program = "import jax; before = dict(jax.config.values); import mtt\n"
    program += "assert all(jax.config.values[name] == x for name, x in before.items())"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "kept_in"),
    [
        ("XDG_CACHE_HOME", "home", ["home/mtt"]),
        ("JAX_COMPILATION_CACHE_DIR", "chosen", ["chosen"]),
        ("JAX_ENABLE_COMPILATION_CACHE", "false", []),
        ("XDG_CACHE_HOME", os.devnull, []),
    ],
)
def test_the_command_keeps_its_programs_where_it_is_told(variable, value, kept_in, tmp_path):
    clean = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment = clean | {"XDG_CACHE_HOME": "home", variable: value}
    program = "import jax, mtt.cli; mtt.cli.main(['info']); jax.numpy.arange(3) * 2"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    folders = {file.parent for file in tmp_path.rglob("*-cache")}
    assert folders == {tmp_path / name for name in kept_in}


@pytest.mark.parametrize(("limit", "kept"), [(None, 4), ("250", 2), ("-1", 6)])
def test_the_cache_is_trimmed_once_and_not_on_each_write(limit, kept, tmp_path, monkeypatch):
    folder = tmp_path / "mtt"
    folder.mkdir()
    (folder / "mine.txt").touch()
    for age in range(6):
        (folder / f"{age}-cache").write_bytes(bytes(100))
        os.utime(folder / f"{age}-cache", (1000 - age, 10 * age))  # last read, and written
    settings = dict(jax.config.values) | {"jax_compilation_cache_dir": None}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_MAX_SIZE", raising=False)
    if limit:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", limit)
        settings["jax_compilation_cache_max_size"] = int(limit)
    config = SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(_cache, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(_cache, "_MOST_PROGRAMS", 4)
    _cache.keep_programs()
    assert sorted(os.listdir(folder)) == [*(f"{age}-cache" for age in range(kept)), "mine.txt"]
    assert settings["jax_compilation_cache_dir"] == str(folder)
    assert settings["jax_compilation_cache_max_size"] == -1  # or JAX scans it on each write


@pytest.mark.parametrize("name", ["seed", "heads"])
def test_the_command_has_the_defaults_of_the_function(name):
    command, function = (inspect.signature(f).parameters for f in (_tables.fit, mtt.fit_table))
    assert command[name].default == function[name].default
