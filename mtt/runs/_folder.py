"""The files of a run. Each is replaced in one step, and `results.json` comes last."""

import contextlib
import dataclasses
import json
import os
import platform
import re
import shutil
from pathlib import Path

import numpy as np

from mtt._util import others, processes, read_json, replacing, version_of, write_text
from mtt.maps import Model
from mtt.measure import read_npz
from mtt.runs._comparison import Comparison
from mtt.runs._kernel_machine import Fitted
from mtt.runs._run import Run
from mtt.saving import (
    MODEL,
    RUN,
    check_whole,
    describe_model,
    holds_arrays,
    named_arrays,
    remove_model,
    write_model,
)
from mtt.training import History, validation_losses

_PACKAGES = "mtt", "jax", "jaxlib", "flax", "optax", "ott-jax", "numpy", "polars"
_CHECKPOINT = re.compile(r"checkpoint(-fold-\d+)?(-member-\d+)?")
_RESULTS = "results.json"
_METRICS = "metrics.jsonl"
_REPORT = "report.html"
_BASELINES = "baselines.npz"


class Folder:
    """A run's folder. Only the holder of its lock may write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint = self.path / "checkpoint"
        self.report = self.path / _REPORT

    def checkpoints(self, members: int, fold: int | None = None) -> list[Path]:
        """One for each network of the saved model, or of a fold's."""
        first = "checkpoint" if fold is None else f"checkpoint-fold-{fold}"
        names = [first, *(f"{first}-member-{member + 1}" for member in range(1, members))]
        return [self.path / name for name in names]

    def _all_checkpoints(self) -> list[Path]:
        return [x for x in others(self.path) if _CHECKPOINT.fullmatch(x.name) and x.exists()]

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
            else:
                for checkpoint in filter(MODEL.is_in, self._all_checkpoints()):
                    check_whole(checkpoint)
        except (ValueError, FileNotFoundError) as error:
            return str(error)
        return None

    def start(self, run: Run) -> None:
        """Remove any earlier run, in an order that a crash cannot make look whole, and begin."""
        (self.path / _RESULTS).unlink(missing_ok=True)
        for checkpoint in self._all_checkpoints():
            _remove(checkpoint)
        remove_model(self.path)
        for name in (_METRICS, _REPORT, _BASELINES):
            (self.path / name).unlink(missing_ok=True)
        versions = {"python": platform.python_version()}
        versions |= {name: version_of(name) for name in _PACKAGES}
        RUN.write(self.path, {"versions": versions} | run.as_json())

    def read(self) -> Run:
        """The run's configuration."""
        saved = RUN.read(self.path)
        try:
            return Run.from_json(saved)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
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
        """Write all that follows the model, and keep only the first checkpoint."""
        with replacing(self.path / _BASELINES) as file:
            np.savez(file, allow_pickle=False, **fitted)
        write_text(self.report, report)
        write_text(
            self.path / _RESULTS, json.dumps(dataclasses.asdict(comparison), indent=1) + "\n"
        )
        for checkpoint in set(self._all_checkpoints()) - {self.checkpoint}:
            _remove(checkpoint)

    def results(self) -> Comparison:
        """The held-out figures."""
        try:
            fields = dict(read_json(self.path / _RESULTS))
            fields.pop("beaten_by", None)  # formats 1 and 2 list what the figures show
            return Comparison(**fields)
        except TypeError as error:
            raise ValueError(f"{self.path / _RESULTS} is damaged or was edited: {error}.") from None

    def baselines(self) -> Fitted:
        """The fitted baselines."""
        return read_npz(self.path / _BASELINES)

    def holds(self, path: Path) -> bool:
        """Whether a table written there would replace a file of the run."""
        return path.resolve() == (self.path / _BASELINES).resolve()


def _remove(checkpoint: Path) -> None:
    remove_model(checkpoint)
    if not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
