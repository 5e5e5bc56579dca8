"""The files of a run. Each is replaced in one step, and `results.json` comes last."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mtt._util.files import others, read_json, replacing, write_text
from mtt.measure._validation import read_npz
from mtt.runs._baselines import Fitted
from mtt.runs._comparison import Comparison
from mtt.runs._data import Question
from mtt.runs._plan import Plan, Request, Scale
from mtt.saving._model import RUN, sweep
from mtt.tables._groups import Columns, Key
from mtt.training._resume import Progress

FORMAT_VERSION = 1
_PACKAGES = "mtt", "jax", "jaxlib", "flax", "optax", "ott-jax", "numpy", "polars"
_RESULTS, _METRICS, _REPORT, _BASELINES = (
    "results.json",
    "metrics.jsonl",
    "report.html",
    "baselines.npz",
)


class Run(NamedTuple):
    """What `run.json` holds."""

    question: Question
    request: Request
    data: str  # a checksum of the table's contents
    plan: Plan
    split: dict[str, list[Key]]  # the groups to train on, to validate on and to test on
    notes: list[str]  # the choices, in words
    files: list[str]  # checksums of the tables' files, which `predict` must not replace


class Folder:
    """A run's folder. Only the holder of its lock may write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint, self.report = self.path / "checkpoint", self.path / _REPORT

    @property
    def started(self) -> bool:
        """Whether it holds a run."""
        return (self.path / RUN).is_file()

    @property
    def finished(self) -> bool:
        """Whether every file is written."""
        return (self.path / _RESULTS).is_file()

    def check_is_ours(self) -> None:
        """Refuse a folder that holds anything but a run."""
        if others(self.path):
            try:
                self.read()
            except ValueError as error:
                raise ValueError(f"{error} Nothing changed. Choose another folder.") from None

    def start(self, run: Run) -> None:
        """Remove any earlier run, in an order that a crash cannot make look whole, and begin."""
        (self.path / _RESULTS).unlink(missing_ok=True)
        if self.checkpoint.exists():
            sweep(self.checkpoint, model_too=True)
            shutil.rmtree(self.checkpoint)
        sweep(self.path, model_too=True)
        for name in (_METRICS, _REPORT, _BASELINES):
            (self.path / name).unlink(missing_ok=True)
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        head = {"format": "mtt-run", "format_version": FORMAT_VERSION}
        head["versions"] = {"python": platform.python_version()} | versions
        entries = [f" {json.dumps(k)}: {json.dumps(x)}" for k, x in (head | _plain(run)).items()]
        write_text(self.path / RUN, "{\n" + ",\n".join(entries) + "\n}\n")

    def read(self) -> Run:
        """The run's configuration."""
        if not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist. Pass the folder of a run.")
        saved = read_json(self.path / RUN) if self.started else None
        if not isinstance(saved, dict) or saved.get("format") != "mtt-run":
            raise ValueError(f"{self.path} is not a run of mtt fit: it has no {RUN} of mtt's.")
        if saved.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {saved.get('format_version')}, and this mtt "
                f"knows {FORMAT_VERSION}. Upgrade mtt."
            )
        try:
            return _run(saved)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.path / RUN} is damaged or was edited: {error!r}.") from None

    def write_metrics(self, progress: Progress) -> None:
        """A line for each step so far. A resumed run so has no line twice."""
        scores = {step: x for step, x in progress.scores if np.isfinite(x)}
        lines = []
        for step, (loss, norm, _) in enumerate(progress.records[: progress.step], 1):
            line = {"step": step, "loss": loss, "gradient_norm": norm}
            lines.append(line | ({"validation_loss": scores[step]} if step in scores else {}))
        write_text(self.path / _METRICS, "".join(json.dumps(line) + "\n" for line in lines))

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


def _plain(value: Any) -> Any:
    """Named tuples as dictionaries, at any depth."""
    return (
        {k: _plain(x) for k, x in value._asdict().items()} if hasattr(value, "_asdict") else value
    )


def _run(saved: dict[str, Any]) -> Run:
    asked, plan = saved["question"], saved["plan"]
    classes = asked["classes"] and tuple(asked["classes"])
    return Run(
        Question(Columns.of(**asked["columns"]), asked["kind"], tuple(asked["targets"]), classes),
        Request(**saved["request"]),
        saved["data"],
        Plan(**plan | {"x": Scale(**plan["x"]), "y": plan["y"] and Scale(**plan["y"])}),
        {name: list(map(tuple, keys)) for name, keys in saved["split"].items()},
        saved["notes"],
        saved["files"],
    )
