"""The training loop: its steps, its checkpoints, and its reasons to stop."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from mtt.distributed import _processes as processes
from mtt.evaluation._outcome import FAULTS
from mtt.training._resume import Checkpoints, Progress
from mtt.training._step import Trainer

INTERRUPTED = "it was interrupted."


def train(
    trainer: Trainer,
    steps: int,
    show: bool,
    store: Checkpoints | None = None,
    validate: Callable[[Any], float] | None = None,
    saved: Callable[[Progress], None] = lambda _: None,
) -> tuple[Progress, str | None]:
    """The last good state, and any reason to stop. Each checkpoint is validated, then saved."""
    period = max(100, -(-steps // 20))

    def checkpoint(now: Progress) -> Progress:
        due = now.step == steps or now.step % period == 0
        if store is None or not due or now.step == (now.scores[-1][0] if now.scores else 0):
            return now
        score = math.nan if validate is None else validate(trainer.model(now.state))
        if math.isfinite(score) and not any(earlier < score for _, earlier in now.scores):
            now = now._replace(best=trainer.parameters(now.state))
        now = now._replace(scores=[*now.scores, (now.step, score)])
        store.save(trainer, now)
        saved(now)
        return now

    with store.held() if store else contextlib.nullcontext():
        start = (store and store.restore(trainer)) or Progress(0, trainer.start, [], [], [])
        end, stopped = _loop(trainer, start, steps, show and processes.leads(), checkpoint)
        if stopped == INTERRUPTED and (
            trainer.layout.spans_hosts or (store and not processes.alone())
        ):
            # Each process has stopped at a step of its own, so they cannot save or go on.
            raise KeyboardInterrupt("The same call resumes from the last checkpoint.")
        if store and stopped == INTERRUPTED and end.step:
            store.save(trainer, end)
    return end, stopped


def _loop(
    trainer: Trainer,
    good: Progress,
    steps: int,
    show: bool,
    checkpoint: Callable[[Progress], Progress],
) -> tuple[Progress, str | None]:
    state, records = good.state, good.records
    with tqdm(total=steps, initial=good.step, unit="step", disable=not show) as bar:
        try:
            # A state is good once its own loss is known to be finite. Hence the extra round.
            for index in range(good.step, steps + 1):
                following, figures = trainer.step(state, index)
                loss, norm, change, code, suspect = np.asarray(figures, float)
                fault = FAULTS[int(code)]
                if math.isfinite(loss):
                    good = checkpoint(good._replace(step=index, state=state))
                elif not fault and (cause := trainer.refusal(index, int(suspect))):
                    if index == 0:  # no training is lost
                        raise ValueError(f"The model refuses an example. {cause}")
                    return good, f"the model refuses an example at step {index}. {cause}"
                if stopped := _reason_to_stop(index, loss, norm if index < steps else 0, fault):
                    return good, stopped
                records.append((loss, norm, change))
                state = following
                if index < steps:
                    recent = [record[0] for record in records[-20:]]
                    bar.set_postfix_str(f"loss {sum(recent) / len(recent):.3g}", refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            return good, INTERRUPTED
    return good, None


def _reason_to_stop(index: int, loss: float, norm: float, fault: str | None) -> str | None:
    if fault:
        return f"an example at step {index} {fault}."
    if not math.isfinite(loss):
        return f"the loss is {loss} at step {index}. Lower the learning rate, or scale the data."
    if not math.isfinite(norm):
        return (
            f"the gradient's norm is {norm} at step {index}. Check the loss for roots or logs of 0."
        )
    return None
