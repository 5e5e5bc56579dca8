"""Trains the networks of a plan."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from mtt.maps import InContextMap, Model
from mtt.runs._data import Data
from mtt.runs._model import body, network, network_of, with_head
from mtt.runs._objective import RunObjective
from mtt.runs._plan import Plan
from mtt.runs._tasks import for_the_network
from mtt.training import FitResult, History, checkpoint_period, fit, validation_losses


class Trained(NamedTuple):
    """The mean of the best networks, in their own units, and how each fared."""

    body: InContextMap
    results: list[FitResult[Model]]

    @property
    def early_stops(self) -> list[str]:
        """A sentence for each reason that ended a network's training."""
        causes = dict.fromkeys(_cause(result.stopped) for result in self.results if result.stopped)
        return [f"Training stopped early: {cause}" for cause in causes]


def train(
    data: Data,
    plan: Plan,
    seed: int,
    *,
    validation: Data | None = None,
    checkpoints: Sequence[Path] | None = None,
    log: Callable[[History], None] | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Trained:
    """Each network from a seed of its own. `log` follows the first."""
    question = data.question
    examples = for_the_network(data, plan, plan.noise)
    held_out = None if validation is None else for_the_network(validation, plan, 0)

    def member(index: int) -> FitResult[Model]:
        own_seed = (seed + index * 2**16) % 2**32
        record = log if index == 0 else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Training stopped early")  # it is told with the rest
            result = fit(
                with_head(question, plan, body(plan, [network(question, plan, own_seed)])),
                examples,
                plan.steps,
                batch_size=plan.batch_size,
                objective=RunObjective(plan.loss, plan.noise > 0),
                optimizer=plan.optimizer,
                learning_rate=plan.learning_rate,
                validation=held_out,
                every=checkpoint_period(plan.steps),
                callback=record and (lambda now: record(now.history)),
                seed=own_seed,
                progress=progress,
                checkpoints=None if checkpoints is None else checkpoints[index],
                mesh=mesh,
            )
        _check_usable(result)
        if record:
            record(result.history)
        return result

    results = [member(index) for index in range(plan.members)]
    return Trained(body(plan, [network_of(result.best) for result in results]), results)


def _check_usable(result: FitResult[Model]) -> None:
    if result.interrupted:
        raise KeyboardInterrupt(f"After {len(result.history['loss'])} steps.")
    if result.stopped and not validation_losses(result.history):
        raise ValueError(f"Training failed: {_cause(result.stopped)}")


def _cause(stopped: str) -> str:
    """Without what `fit` says of the last model, as a run keeps the best."""
    return stopped.removeprefix("Training stopped early: ").partition(" The model after")[0]
