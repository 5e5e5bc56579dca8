"""The files of a run. Each is replaced in one step, and `results.json` comes last."""

import contextlib
import dataclasses
import json
import os
import platform
import re
import shutil
from pathlib import Path

from mtt._util import others, read_json, version_of, write_text
from mtt.measure import read_npz
from mtt.runs._earlier import SavedBaselines
from mtt.runs._models import predictor_in, write_predictor
from mtt.runs._run import Run
from mtt.saving import (
    MODEL,
    RUN,
    check_whole,
    holds_arrays,
    load,
    read_manifest,
    remove_model,
)
from mtt.sklearn import Comparison, Predictor, network_in, of_one_network
from mtt.training import History, validation_losses

_PACKAGES = "mtt", "jax", "jaxlib", "flax", "optax", "ott-jax", "numpy", "polars"
_CHECKPOINT = re.compile(r"checkpoint(-fold-\d+)?(-member-\d+)?|checkpoint-[a-z-]+-\d+-step-\d+")
_RESULTS = "results.json"
_METRICS = "metrics.jsonl"
_REPORT = "report.html"
# Only a run that an earlier mtt began keeps its baselines apart from its model. They are in the
# file if that mtt finished it too, and otherwise in the folder.
_BASELINES = "baselines.npz"
_BASELINES_FOLDER = "baselines"


class Folder:
    """A run's folder. Only the holder of its lock may write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint = self.path / "checkpoint"
        self.report = self.path / _REPORT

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
            return trained and self.report.is_file()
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
            run = self.read()
            if self.finished:
                check_whole(self.path)
                self.results()
                self.other_baselines(run)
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
        if MODEL.is_in(self.path / _BASELINES_FOLDER):
            _remove(self.path / _BASELINES_FOLDER)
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

    def write_predictor(self, predictor: Predictor, arcsinh: float | None) -> None:
        """Write what `mtt.load` returns of the run."""
        write_predictor(self.path, predictor, arcsinh)

    def write_baselines(self, baselines: Predictor) -> None:
        """Write the simple methods of a run that an earlier mtt began."""
        write_predictor(self.path / _BASELINES_FOLDER, baselines, None)

    def finish(self, report: str, comparison: Comparison) -> None:
        """Write all that follows the model, and keep only the first network's checkpoint."""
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

    def predictor(self, run: Run) -> Predictor:
        """Load the fitted methods."""
        if run.recipe is None or self._has_predictor():
            return predictor_in(self.path)
        return of_one_network(network_in(load(self.path)), run.question.schema, *run.recipe)

    def _has_predictor(self) -> bool:
        return "predictor" in read_manifest(self.path)

    def other_baselines(self, run: Run) -> Predictor | SavedBaselines | None:
        """Load the simple methods that are no part of the predictor, if there are any."""
        if run.recipe is None:
            return None
        if self._has_predictor():
            return predictor_in(self.path / _BASELINES_FOLDER)
        return SavedBaselines(read_npz(self.path / _BASELINES), run.recipe)

    def holds(self, path: Path) -> bool:
        """Whether a table written there would replace a file of the run."""
        return path.resolve() == (self.path / _BASELINES).resolve()


def finished_run(path: str | os.PathLike[str]) -> tuple[Folder, Run]:
    """Open a run that is to be used."""
    folder = Folder(path)
    run = folder.read()
    if not folder.finished:
        raise ValueError(
            f"The run in {folder.path} is not finished. Repeat its command to resume it."
        )
    return folder, run


def _remove(checkpoint: Path) -> None:
    remove_model(checkpoint)
    if not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
