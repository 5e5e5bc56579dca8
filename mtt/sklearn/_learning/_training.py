"""Trains a network for each fold, in stages, so that all folds can stop at the best one."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mtt._util import progress_bar
from mtt.maps import InContextMap, Model
from mtt.measure import Indices
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._maps._blend import Blend
from mtt.tasks import Dataset
from mtt.training import FitResult, History, Progress, checkpoint_period, fit

_STAGES = 1 / 9, 1 / 3, 1  # the shares of the steps after which a network is scored


class Workspace(NamedTuple):
    """Where and how visibly the networks train.

    Attributes:
        mesh: The devices.
        progress: Whether to show progress bars.
        folder: Where to keep checkpoints, from which the same call resumes.
        log: It gets the history of the first fold's transformer, as that grows.
        fingerprint: A checksum of the examples, by which checkpoints recognise their data.
    """

    mesh: Mesh | None = None
    progress: bool = False
    folder: Path | None = None
    log: Callable[[History], None] = lambda history: None
    fingerprint: str | None = None


class Lesson(Protocol):
    """What one kind of network needs to train on the examples of one fold."""

    options: dict[str, object]  # further arguments of `fit`

    def untrained(self, seed: int) -> Model:
        """Build the network, with its head."""
        ...

    def dataset(self, model: Model) -> Dataset:
        """Return the examples for the model's next stage."""
        ...

    def as_map(self, model: Model) -> InContextMap:
        """Return the trained network as a map in the units of the problem."""
        ...


def stage_ends(steps: int) -> list[int]:
    """Return the steps after which a network is scored."""
    return sorted({max(round(share * steps), 1) for share in _STAGES})


def trained(
    problem: Problem,
    name: str,
    lesson_for: Callable[[Indices], Lesson],
    seed: int,
    workspace: Workspace,
    notes: list[str],
) -> Candidate:
    """Train the folds' networks. Their variants are the stages, and their mean predicts."""
    plan, splits = problem.plan, list(problem.splits())
    ends = stage_ends(plan.steps)
    first_network = splits[0][0] * plan.members
    title = name if problem.only_fold is None else f"{name} {problem.only_fold + 1}"
    total = len(splits) * plan.members * plan.steps
    bar = progress_bar(workspace.progress, desc=title, total=total, delay=0.1)

    def stages(lesson: Lesson, number: int) -> list[InContextMap]:
        own_seed = (seed + number * 2**16) % 2**32
        latest: Model | FitResult[Model] = lesson.untrained(own_seed)
        maps = []

        def report(now: Progress | FitResult[Model]) -> None:
            bar.update((number - first_network) * plan.steps + len(now.history["loss"]) - bar.n)
            if number == 0:
                workspace.log(now.history)

        for first, last in itertools.pairwise([0, *ends]):
            folder = None
            if workspace.folder is not None:
                own = f"-{name.replace(' ', '-')}-{number + 1}-step-{last}"
                is_kept = (name, number, last) == ("transformer", 0, plan.steps)
                folder = workspace.folder / f"checkpoint{'' if is_kept else own}"
            data = lesson.dataset(latest.model if isinstance(latest, FitResult) else latest)
            data.fingerprint = workspace.fingerprint
            latest = resumed(
                latest,
                data,
                last - first,
                notes,
                every=checkpoint_period(last - first),
                callback=report,
                seed=own_seed,
                checkpoints=folder,
                mesh=workspace.mesh,
                **lesson.options,
            )
            report(latest)
            maps.append(lesson.as_map(on_one_device(latest.model)))
        return maps

    def mean(maps: Sequence[InContextMap]) -> Blend:
        return Blend.of(maps, keeps_spread=problem.moves_atoms)

    by_fold = []
    with bar:
        for fold, train, _ in splits:
            lesson = lesson_for(train)
            members = [stages(lesson, fold * plan.members + i) for i in range(plan.members)]
            by_fold.append([mean(stage) for stage in zip(*members, strict=True)])
    return Candidate(by_fold, lambda stage: mean([fold[stage] for fold in by_fold]))


def resumed(
    model: Model | FitResult[Model], data: Dataset, steps: int, notes: list[str], **options: object
) -> FitResult[Model]:
    """Call `fit`. Ctrl-C is raised again, and any other early end becomes a note."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training stopped early")
        result = fit(model, data, steps, **{"progress": False} | options)  # pyright: ignore[reportArgumentType]
    if result.interrupted:
        raise KeyboardInterrupt(f"After {len(result.history['loss'])} steps of a network.")
    if result.stopped:
        notes.append(result.stopped.partition(" The model after")[0])
    return result


def on_one_device(model: Model) -> Model:
    """Copy a model's arrays to this process's default device."""
    return jax.tree.map(lambda array: jnp.asarray(np.asarray(array)), model)
