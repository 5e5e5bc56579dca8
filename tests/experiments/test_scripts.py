"""Each experiment runs at a tiny size, as a user starts it."""

import json
import os
import pathlib
import re
import subprocess
import sys

import cell_data
import matplotlib.image
import numpy as np
import polars as pl
import pytest
from PIL import Image
from pyramids import write_pyramids
from run_tables import treated
from sklearn.datasets import load_digits

import mtt

pytestmark = pytest.mark.slow

ROOT = pathlib.Path(__file__).parents[2]
NETWORK = "--seeds 1 --steps 3 --width 8 --depth 1"
TINY = {
    "functionals": f"{NETWORK} --measures 2 --targets MeanShift --methods Geometric",
    "context_length": "--seeds 1 --steps 3 --sizes 8 512 --laws 8",
    "weights": "--seeds 1 --steps 3 --networks Geometric --atoms 128 --sizes 8 --measures 2",
    "maximum": "--seeds 2 --steps 3 --sets 200 --networks Geometric",
    "clustering": f"{NETWORK} --sets 100",
    "regression": f"{NETWORK} --dim 2 --problems 50 --networks Geometric",
    "digits": f"{NETWORK} --sides 8 16",
    "ages": f"{NETWORK} --members 2 --data .",
    "depth_as_time": "--seeds 1 --duration 2 --small 8 128 --large 256",
    "gaussian": "--seeds 1 --sizes 16 256 --samples 32",
    "lipschitz": "--seeds 1 --sizes 4 16 --radii 4 --samples 2 --steps 30",
    "sinkhorn": f"{NETWORK} --iterations 1 10 --sharpness 1 --targets Density --measures 2",
    "causal": "--steps 3 --depths 1 --tolerances 0.2 --measures 2",
    "embedding": f"{NETWORK} --data . --pairs 30 --classifier-steps 3",
    "neural_process": f"{NETWORK} --functions 400",
    "warm_start": f"{NETWORK} --data . --pairs 10 --sides 14 --timed 1",
    "darcy": f"{NETWORK} --data . --fourier-width 2 --fourier-steps 3",
    "darcy_85": f"{NETWORK} --patches 2 --examples 8 --scored 4",
    "particles": f"{NETWORK} --geometric 4 1 1 --dim 2 --measures 200 --atoms 8 --scored 2",
    "density": "--seeds 2 --sizes 200 --weighted-sizes 150 --dims 2",
    "known_laws": "--seeds 1 --sizes 500 --score-size 500 --score-dims 2 --pair-dims 1",
    "swarm_law": "--seeds 1 --steps 3 --populations 2 --scored 1",
    "swarm_forecast": "--seeds 1 --steps 3 --populations 2 --scored 2",
    "lorenz_63": "--seeds 1 --steps 20 --width 4 --runs 8 --cycles 300",
    "lorenz_96": "--steps 20 --width 4 --members 10 --runs 4",
    "time_courses": "--seeds 1 --steps 3 --data .",
}


def start(name, arguments, folder):
    out = ["--out", "out"] if name in TINY else []
    return subprocess.run(
        [sys.executable, ROOT / "experiments" / f"{name}.py", *out, *arguments.split()],
        cwd=folder,
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def figures(tmp_path):
    """Runs an experiment, checks what all must write, and returns the means."""

    def run(name):
        done = start(name, TINY[name], tmp_path)
        assert done.returncode == 0, done.stderr
        assert matplotlib.image.imread(tmp_path / "out" / f"{name}.png").std() > 0
        table = json.loads((tmp_path / "out" / f"{name}.json").read_text("utf-8"))["figures"]
        for row, cells in table.items():
            assert f"| {row} |" in done.stdout
            for cell in cells.values():
                assert cell["mean"] == pytest.approx(np.mean(cell["seeds"]))
        return {row: {c: cell["mean"] for c, cell in cells.items()} for row, cells in table.items()}

    return run


def test_every_experiment_has_a_make_target_and_is_run_here():
    scripts = (ROOT / "experiments").glob("*.py")
    names = {path.stem for path in scripts if "protocol.run(" in path.read_text("utf-8")}
    assert names == set(TINY)
    lists = re.findall(r"^(?:EXPERIMENTS|ON_DATA) := (.*)", (ROOT / "Makefile").read_text(), re.M)
    assert set(" ".join(lists).replace("-", "_").split()) == names


def test_functionals(figures):
    table = figures("functionals")
    assert list(table) == ["MeanShift, Geometric"]
    cells = table["MeanShift, Geometric"]
    assert 0 < cells["Mean, Ω"] < cells["Worst, Ω"] < cells["Searched"]
    assert min(cells["Mean, atoms"], cells["W₂"]) > 0


def test_context_length(figures):
    """The sampling error falls as n^(−1/2) only if the closed form is the true limit."""
    sampling = figures("context_length")["Sampling"]
    assert sampling["8"] / sampling["512"] == pytest.approx(8, rel=0.4)


def test_weights(figures):
    table = figures("weights")
    assert table["The formula, all atoms"]["Mean error"] == 0
    assert table["Compressed to 8"]["Making, ms"] > 0


def test_maximum(figures):
    table = figures("maximum")
    # The soft maximum is within (n − 1) / (e c) of the maximum, before the scale of 50.
    assert 0 < table["Soft maximum, c = 100"]["Worst error"] < 50 * 9 / (np.e * 100)


def test_clustering(figures):
    table = figures("clustering")
    assert table["The true mixture"]["Points read"] == pytest.approx(-1.4726, abs=0.07)
    assert table["Geometric"]["After a step of EM"] > table["Geometric"]["Points read"]


def test_regression(figures):
    """Least squares recovers the part of w that the examples span."""
    errors = figures("regression")["Least squares"]
    assert errors["n = 1"] == pytest.approx(0.5, abs=0.15)
    assert errors["n = 4"] < 1e-9


def test_digits(figures):
    accuracy = figures("digits")["SVC on pixels"]
    assert accuracy["8 × 8"] == accuracy["16 × 16"] > 95  # halving the pixels loses nothing


def test_ages(figures, tmp_path):
    write_pyramids(tmp_path, shift=2)
    table = figures("ages")
    assert table["No change"]["Mean W₁"] == pytest.approx(10, abs=1e-4)
    assert table["Kernel ridge"]["Mean W₁"] < 10
    # W₁ is convex, so an average is no worse than its members.
    ensemble, one = (table[f"Transformer, {row}"]["Mean W₁"] for row in ("ensemble", "one model"))
    assert ensemble <= one + 1e-5


def write_digits(folder):
    """scikit-learn's, in MNIST's form."""
    bunch = load_digits()
    images = np.pad(np.kron(bunch.images, np.ones((2, 2))), [(0, 0), (6, 6), (6, 6)])
    parts = {"train": slice(200), "test": slice(200, 260)}
    arrays = {"x": (15 * images).astype(np.uint8), "y": bunch.target}
    np.savez(folder / "mnist.npz", **{f"{a}_{p}": arrays[a][parts[p]] for a in "xy" for p in parts})


def test_embedding(figures, tmp_path):
    write_digits(tmp_path)
    table = figures("embedding")
    assert table["Sliced"]["Correlation, W₂²"] > 0.8
    assert table["Linearised"]["Correlation, divergence"] > 0.9
    assert table["Geometric"]["Error, divergence"] > 0.3  # after three steps


def test_neural_process(figures):
    table = figures("neural_process")
    model, bayes, known = (cells["Log-likelihood"] for cells in table.values())
    assert model < 0 < 1.2 < bayes < known
    assert table["The posterior, ℓ and s known"]["Covered"] == pytest.approx(0.95, abs=0.02)


def test_warm_start(figures, tmp_path):
    write_digits(tmp_path)
    table = figures("warm_start")
    for case in ("14 × 14", "Scattered digits"):
        coarse, cold = (
            table[f"{case}, {x}"]["Error after one, %"] for x in ("Coarse solve", "Cold")
        )
        assert coarse < cold / 3


def test_darcy(figures, tmp_path):
    """The targets are a constant, so the error is the same on every mesh that is well weighted."""
    rng = np.random.default_rng(0)
    shapes = {"train_16": (4, 16, 16), "test_16": (2, 16, 16), "test_32": (2, 32, 32)}
    arrays = {f"a_{part}": rng.random(shape) < 0.5 for part, shape in shapes.items()}
    arrays |= {f"u_{part}": np.full(shape, 50.0) for part, shape in shapes.items()}
    np.savez(tmp_path / "darcy.npz", **arrays)
    table = figures("darcy")
    assert table["FNO"]["32²"] > 0.9  # it has no units, and has hardly left 0
    assert max(table["Geometric"][mesh] for mesh in ("16²", "32²", "Graded")) < 0.5


def test_darcy_85(figures):
    table = figures("darcy_85")
    assert 0.05 < table["The mean solution"]["Relative L²"] < 0.5


def test_particles(figures):
    table = figures("particles")
    assert table["A radial kernel, by least squares"]["Fresh swarms"] < 0.05
    assert table["Equivariant"]["In 3 dimensions"] > 0.3  # after three steps


def test_swarm_law(figures):
    untrained = figures("swarm_law")["Riders"]
    assert untrained["Drift, relative error"] == pytest.approx(1, abs=0.3)


def test_swarm_forecast(figures):
    table = figures("swarm_forecast")
    floor = table["A second true simulation"]["W₂, t = 4"]
    assert 0 < floor < min(table[name]["W₂, t = 4"] for name in ("Equivariant", "Context-free"))


def test_lorenz_63(figures):
    """The published figure of the square-root filter is 0.844."""
    assert figures("lorenz_63")["Square-root filter"]["RMSE"] == pytest.approx(0.844, rel=0.2)


def test_lorenz_96(figures):
    """The published figure of the LETKF is 0.467."""
    assert figures("lorenz_96")["LETKF"]["10 members"] == pytest.approx(0.467, rel=0.2)


def test_time_courses(figures, tmp_path):
    """The cells shift by 3 and double in each step, so interpolation is exact."""
    x = np.random.default_rng(0).normal(size=(20, 2))
    cells = np.concatenate(
        [np.c_[[t] * 20, x[:, 0] + 3 * t, x[:, 1]].repeat(2**t, 0) for t in range(3)]
    )
    for name in ("growing_cells", "emt"):
        pl.DataFrame(cells, ["samples", "x1", "x2"]).write_csv(tmp_path / f"{name}.csv")
    table = figures("time_courses")
    assert table["emt, Nearest snapshot"]["Mean W₁"] == pytest.approx(3)
    assert max(table["growing_cells, Transport"].values()) < 1e-5
    assert table["growing_cells, Nearest snapshot"]["Worst mass error, %"] == 50


def test_cells(tmp_path):
    for name, table in zip(("control", "stimulated"), treated(4, 30), strict=True):
        table = table.with_columns(pl.col("kind").replace({"t0": "cd8+", "t1": "igm-"}))
        table = table.rename({"kind": "celltype", "drug": "stimulus"}, strict=False)
        table.write_parquet(tmp_path / f"cells_{name}.parquet")
    done = start("cells", "--data . --steps 3 --parts test", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = dict(re.findall(r"^(no change|mean shift) +\S+ +\S+ +(\S+)", done.stdout, re.M))
    assert float(rows["mean shift"]) < 0.2 * float(rows["no change"])
    assert "Training used" not in done.stdout


def test_genes_beside_the_rivals(tmp_path):
    data = cell_data.cells(3, 30, ("ctrl", "stim"))
    data.obs["cell_type"] = data.obs["type"]
    data.write_h5ad(tmp_path / "kang.h5ad")
    done = start("cells", "--data . --steps 2 --parts rivals", tmp_path)
    assert done.returncode == 0, done.stderr
    first_table = done.stdout.split("The blend minus")[0]
    rows = re.findall(r"^\| ([\w ]+) \| (\S+) ± \S+ \| (\S+) ±", first_table, re.M)
    correlation, energy = ({row[0]: float(row[i]) for row in rows} for i in (1, 2))
    assert correlation["no change"] == 0 < 0.9 < correlation["blend"]
    assert energy["blend"] < energy["no change"] / 2 < min(energy["CellOT"], energy["scGen"])


def test_bags(tmp_path):
    owners = np.arange(24 * 3) // 3
    x = np.random.default_rng(0).normal(size=len(owners)) + 9 * (owners % 2)
    table = pl.DataFrame({"bag": owners, "label": np.array(["no", "yes"])[owners % 2], "f0": x})
    table.write_parquet(tmp_path / "easy.parquet")
    done = start("bags", "--data . --sets easy --folds 2 --repeats 1 --steps 1", tmp_path)
    assert done.returncode == 0, done.stderr
    for method in ("blend", "SVM"):
        assert f"| easy | {method} | 1.000 ± 0.000 | 1.000 ± 0.000 |" in done.stdout


def test_robustness(tmp_path):
    done = start("robustness", "--kinds dilution --variations units --steps 1", tmp_path)
    assert done.returncode == 0, done.stderr
    (row,) = re.findall(r"^\| A dilution series.*", done.stdout, re.M)
    blend, best = map(float, row.split("|")[3:5])
    assert 0.01 < best < 1  # the noise has the variance 0.01, and the labels about 1
    assert 0.01 < blend < 1


def test_depth_as_time(figures, tmp_path):
    table = figures("depth_as_time")
    assert table["Softmax"]["W₂, n = 128, t = 0"] < table["Softmax"]["W₂, n = 8, t = 0"]
    assert table["L2"] == pytest.approx(table["Softmax"], rel=1e-3)  # as they are on the sphere
    with Image.open(tmp_path / "out" / "depth_as_time.gif") as film:
        assert film.n_frames == 5


def test_gaussian(figures):
    table = figures("gaussian")
    assert table["Collapses, t = 20"]["Exponent"] == pytest.approx(-0.5, abs=0.12)


def test_lipschitz(figures):
    table = figures("lipschitz")
    assert table["Searched, R = 4"]["Exponent"] == pytest.approx(0.5, abs=0.25)
    assert table["Searched, R = 4"]["n = 16"] > 3 * table["Random, R = 4"]["n = 16"]


def test_sinkhorn(figures):
    imbalance = figures("sinkhorn")["Imbalance, β = 1"]
    assert imbalance["10"] < 1e-5 < 1e-2 < imbalance["1"]


def test_causal(figures):
    table = figures("causal")
    assert table["Compiled, depth 5"]["Searched"] < 0.2 < table["Trained, depth 1"]["Searched"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("maximum", "--steps 0", "--steps must be at least 1"),
        ("functionals", "--targets Median", "There is no target Median"),
        ("ages", "--data nowhere", "ages.csv"),
        ("embedding", "--data nowhere", "mnist.npz"),
        ("darcy", "--data nowhere", "darcy.npz"),
        ("time_courses", "--data nowhere", "growing_cells.csv"),
        ("cells", "--data nowhere", "cells_control.parquet"),
        ("bags", "--data nowhere", "elephant.parquet"),
    ],
)
def test_bad_settings_are_named_before_any_training(name, arguments, message, tmp_path):
    done = start(name, arguments, tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_density(figures):
    table = figures("density")
    assert set(table) == {"200 points, d = 2", "150 weighted points, d = 2"}
    for row in table.values():
        best = max(row[name] for name in ("Kernel", "Adaptive", "Mixture", "Local covariances"))
        assert row["Lead"] == pytest.approx(row["mtt"] - best)
        assert row["mtt"] > row["Kernel"] == 0


def test_known_laws(figures):
    table = figures("known_laws")
    assert (
        table["Density, 500 points"]["mtt"] < table["Density, 500 points"]["Sheather–Jones"] < 0.02
    )
    assert table["Score, d = 2"]["mtt"] < table["Score, d = 2"]["Scott"]
    assert max(table["Information, Gaussian"].values()) < 0.1


def test_pretraining_goes_on_from_its_checkpoint_to_the_same_network(tmp_path):
    tiny = "--steps 60 --width 8 --depth 1 --shapes 1 --batch-size 2 --every 2"
    assert start("pretrain", f"{tiny} --out whole", tmp_path).returncode == 0
    command = [sys.executable, ROOT / "experiments" / "pretrain.py", *tiny.split(), "--out", "cut"]
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=quick, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Step 2,")
        process.kill()
    assert not (tmp_path / "cut" / "network").exists()
    assert "other settings" in start("pretrain", f"{tiny} --steps 70 --out cut", tmp_path).stderr
    assert "Going on from step" in start("pretrain", f"{tiny} --out cut", tmp_path).stdout

    whole, cut = (
        mtt.load(tmp_path / name / "network").output.bias[...] for name in ("whole", "cut")
    )
    assert np.abs(whole).max() > 0  # it starts at zero
    np.testing.assert_allclose(cut, whole, atol=1e-6)
