"""The files of a run. Each is replaced in one step, and `results.json` comes last."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtt._util.files import Json, others, read_json, replacing, write_text
from mtt.distributed import _processes as processes
from mtt.maps import Model
from mtt.measure._validation import read_npz
from mtt.runs._baselines import Fitted
from mtt.runs._comparison import Comparison
from mtt.runs._data import Question
from mtt.runs._plan import Plan, Request, Scale
from mtt.runs._ranges import Ranges
from mtt.saving._architecture import describe_model, named_arrays
from mtt.saving._folder import check_whole, holds_arrays, remove_model, write_model
from mtt.saving._manifest import MODEL, RUN
from mtt.tables._groups import Columns, Key
from mtt.training._history import History

_PACKAGES = "mtt", "jax", "jaxlib", "flax", "optax", "ott-jax", "numpy", "polars"
_RESULTS = "results.json"
_METRICS = "metrics.jsonl"
_REPORT = "report.html"
_BASELINES = "baselines.npz"


class Run(NamedTuple):
    """What `run.json` holds."""

    question: Question
    request: Request
    data: str  # a checksum of the table's contents
    plan: Plan
    split: dict[str, list[Key]]  # the groups to train on, to validate on and to test on
    notes: list[str]  # the choices, in words
    files: list[str]  # checksums of the tables' files, which `predict` must not replace
    ranges: Ranges | None  # of the training points, which mtt 0.1.0 did not record


class Folder:
    """A run's folder. Only the holder of its lock may write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint = self.path / "checkpoint"
        self.report = self.path / _REPORT

    @property
    def started(self) -> bool:
        """Whether it holds a run."""
        return RUN.is_in(self.path)

    @property
    def finished(self) -> bool:
        """Whether every file is written."""
        return (self.path / _RESULTS).is_file()

    def check_is_ours(self) -> None:
        """Refuse a folder that holds anything but a run, whole or damaged."""
        if not others(self.path):
            return
        try:
            RUN.read(self.path)
        except ValueError as error:
            if not self._has_lost_its_manifest():
                raise ValueError(f"{error} Nothing changed. Choose another folder.") from None

    def _has_lost_its_manifest(self) -> bool:
        """Whether the other files show that mtt ran here, and no newer mtt."""
        has_arrays = holds_arrays(self.path) or holds_arrays(self.checkpoint)
        trained = has_arrays and (self.path / _METRICS).is_file()
        if not self.started:
            return trained and (self.path / _BASELINES).is_file()
        contents = (self.path / RUN.file).read_bytes()
        with contextlib.suppress(ValueError, TypeError, LookupError):
            if json.loads(contents)["format_version"] > RUN.version:
                return False
        only_cut_short = RUN.opening.startswith(contents) and len(others(self.path)) == 1
        return trained or only_cut_short or contents.startswith(RUN.opening)

    def damage(self) -> str | None:
        """What is wrong with a file that resuming or using the run needs, if anything is."""
        if not others(self.path):
            return None
        try:
            self.read()
            if self.finished:
                check_whole(self.path)
                self.results()
                self.baselines()
            elif MODEL.is_in(self.checkpoint):
                check_whole(self.checkpoint)
        except (ValueError, FileNotFoundError) as error:
            return str(error)
        return None

    def start(self, run: Run) -> None:
        """Remove any earlier run, in an order that a crash cannot make look whole, and begin."""
        (self.path / _RESULTS).unlink(missing_ok=True)
        if self.checkpoint.exists():
            remove_model(self.checkpoint)
            if not self.checkpoint.is_symlink():
                shutil.rmtree(self.checkpoint)
        remove_model(self.path)
        for name in (_METRICS, _REPORT, _BASELINES):
            (self.path / name).unlink(missing_ok=True)
        versions = {"python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
        RUN.write(self.path, {"versions": versions} | _plain(run))

    def read(self) -> Run:
        """The run's configuration."""
        saved = RUN.read(self.path)
        try:
            return _run(saved)
        except (KeyError, TypeError, AttributeError) as error:
            path = self.path / RUN.file
            raise ValueError(f"{path} is damaged or was edited: {error!r}.") from None

    def write_metrics(self, history: History) -> None:
        """A line for each step so far. A resumed run so has no line twice."""
        pairs = zip(history["loss"], history["gradient_norm"], strict=True)
        lines = [
            {"step": step, "loss": loss, "gradient_norm": norm}
            for step, (loss, norm) in enumerate(pairs, 1)
        ]
        for step, loss in validation_losses(history).items():
            lines[step - 1]["validation_loss"] = loss
        write_text(self.path / _METRICS, "".join(json.dumps(line) + "\n" for line in lines))

    def write_model(self, model: Model) -> None:
        """What `mtt.load` returns of the run."""
        # An unfinished run may have left one, in any state.
        processes.on_leader(lambda: remove_model(self.path))
        write_model(self.path.absolute(), describe_model(model), named_arrays(model))

    def finish(self, fitted: Fitted, report: str, comparison: Comparison) -> None:
        """Write all that follows the model."""
        with replacing(self.path / _BASELINES) as file:
            np.savez(file, allow_pickle=False, **fitted)
        write_text(self.report, report)
        write_text(
            self.path / _RESULTS, json.dumps(dataclasses.asdict(comparison), indent=1) + "\n"
        )

    def results(self) -> Comparison:
        """The held-out figures."""
        try:
            return Comparison(**read_json(self.path / _RESULTS))
        except TypeError as error:
            raise ValueError(f"{self.path / _RESULTS} is damaged or was edited: {error}.") from None

    def baselines(self) -> Fitted:
        """The fitted baselines."""
        return read_npz(self.path / _BASELINES)

    def holds(self, path: Path) -> bool:
        """Whether a table written there would replace a file of the run."""
        return path.resolve() == (self.path / _BASELINES).resolve()


def validation_losses(history: History) -> dict[int, float]:
    """The finite ones, by their steps."""
    pairs = zip(history.get("validation_step", ()), history.get("validation_loss", ()), strict=True)
    return {int(step): float(loss) for step, loss in pairs if np.isfinite(loss)}


def _plain(value: Json) -> Json:
    """Named tuples as dictionaries, at any depth."""
    if not hasattr(value, "_asdict"):
        return value
    return {name: _plain(part) for name, part in value._asdict().items()}


def _run(saved: Json) -> Run:
    asked = saved["question"]
    plan = saved["plan"]
    classes = asked["classes"] and tuple(asked["classes"])
    return Run(
        Question(Columns.of(**asked["columns"]), asked["kind"], tuple(asked["targets"]), classes),
        Request(**saved["request"]),
        saved["data"],
        Plan(**plan | {"x": Scale(**plan["x"]), "y": plan["y"] and Scale(**plan["y"])}),
        {name: list(map(tuple, keys)) for name, keys in saved["split"].items()},
        saved["notes"],
        saved["files"],
        Ranges(**saved["ranges"]) if "ranges" in saved else None,
    )
