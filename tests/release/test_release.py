"""What release 0.1.0 offered and left unfinished, recorded by `tests/support/released.py`."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import released

RECORDS = Path(__file__).parent / "0.1.0"
LOSSES = json.loads((RECORDS / "losses.json").read_text())
# The changelog has a step for each of these.
REMOVED_ARGUMENTS = {"mtt.fit": "pad_batch", "mtt.Comparison.__init__": "beaten_by"}


def test_every_name_and_every_argument_is_still_there():
    now = released.public_names()
    for path, old in json.loads((RECORDS / "names.json").read_text()).items():
        assert path in now
        if path == "mtt.Report.__init__":  # which only `evaluate` calls
            continue
        kept = [parameter for parameter in old if parameter[0] != REMOVED_ARGUMENTS.get(path)]
        for place, (name, kind) in enumerate(kept):
            if kind == "KEYWORD_ONLY":
                assert dict(now[path]).get(name) in (kind, "POSITIONAL_OR_KEYWORD"), (path, name)
            else:
                assert now[path][place] == [name, kind], path


@pytest.mark.slow
@pytest.mark.parametrize("name", released.PROBLEMS)
def test_an_unfinished_checkpoint_resumes(name, tmp_path):
    folder = shutil.copytree(RECORDS / f"checkpoint-{name}", tmp_path / "checkpoint")
    with released.interrupted_after(15):  # too few steps to start again
        losses = released.fit(name, checkpoints=folder).history["loss"]
    np.testing.assert_allclose(losses[::10], LOSSES[name], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", released.NETWORKS)
def test_a_network_trains_on_with_its_own_optimiser_and_units(name, tmp_path):
    folder = shutil.copytree(RECORDS / f"checkpoint-{name}", tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="a different seed"):
        released.fit_network(name, checkpoints=folder, seed=1)
    assert released.fit_network(name, stop=18, checkpoints=folder).stopped
    losses = released.fit_network(name, checkpoints=folder).history["loss"]
    np.testing.assert_allclose(losses, LOSSES[name], rtol=1e-4)


def test_a_checkpoint_of_another_architecture_is_refused(tmp_path):
    folder = shutil.copytree(RECORDS / "checkpoint-geometric", tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="a different model"):
        released.fit_network("transformer", checkpoints=folder)


@pytest.mark.slow
def test_an_unfinished_run_resumes_as_often_as_it_is_broken(tmp_path):
    folder = shutil.copytree(RECORDS / "unfinished-run", tmp_path / "run")
    before = (folder / "metrics.jsonl").read_text().splitlines()
    with released.interrupted_after(20):
        released.fit_ages(folder)
    scores = released.fit_ages(folder).figures
    assert (folder / "metrics.jsonl").read_text().splitlines()[:100] == before
    lines = pl.read_ndjson(folder / "metrics.jsonl", infer_schema_length=None)
    assert lines.drop_nulls()["step"].to_list() == [100, 200]
    assert scores["transformer"]["W1"] < 0.1 * scores["no change"]["W1"]
