"""The training loop: its steps, what happens between them, and its reasons to stop."""

import contextlib
import math
import signal
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from mtt._util import processes, progress_bar
from mtt.distributed import abandon
from mtt.evaluation import FAULTS
from mtt.training._checkpoints import Checkpoints
from mtt.training._history import UPDATE_NORM, Best, Position, Row, record_of
from mtt.training._result import INTERRUPTED, Progress
from mtt.training._signals import deferred, end_as
from mtt.training._step import State, StepMetrics
from mtt.training._trainer import Trainer
from mtt.training._validation import Validator
from mtt.transport import report

T = TypeVar("T")
Callback = Callable[[Progress], object]

BY_CALLBACK = "the callback asked for it."
_BY_SIGNAL = "a process got a signal."

# The device runs ahead of the host for about so many seconds, and at most so many steps.
_AHEAD, _MOST_AHEAD = 0.25, 100


class Ending(NamedTuple):
    """The last position whose loss was finite, and the reason if training stopped early."""

    position: Position
    stopped: str | None


class _Pending(NamedTuple):
    """Steps that have been sent to the device, and whose metrics have not been read yet."""

    first: int
    origin: State  # that the first of them starts from
    latest: State  # that the last of them starts from
    results: tuple[StepMetrics, ...]


def checkpoint_period(steps: int) -> int:
    """Return the number of steps between two checkpoints."""
    return max(100, math.ceil(steps / 20))


class Loop:
    """Takes a trainer from a start to its last step.

    It sends steps to the device without waiting, and reads their metrics a few times a second.
    If one went wrong, it goes back to the last state whose loss was finite. Validation,
    checkpoints and the callback come between steps.
    """

    def __init__(
        self,
        trainer: Trainer,
        start: Position,
        steps: int,
        every: int,
        validate: Validator | None,
        callback: Callback | None,
        store: Checkpoints | None,
    ) -> None:
        self._trainer = trainer
        self._first = start.step
        self._last = start.step + steps
        self._every = every
        self._period = checkpoint_period(steps)
        self._validate = validate
        self._callback = callback
        self._store = store
        self._good = start  # the latest position whose own loss is known to be finite
        self._saved = start.step
        self._in_lockstep = trainer.layout.spans_hosts or (
            store is not None and not processes.alone()
        )
        self._unread: _Pending | None = None
        self._stride = 1  # the steps between two readings of the metrics
        self._caught: list[int] = []
        self._signal: int | None = None  # that all processes know of
        self._warned: set[str] = set()

    def run(self, show: bool) -> Ending:
        """Train, from the checkpoint if there is one."""
        store = self._store
        with store.held() if store else contextlib.nullcontext():
            if store:
                self._good = store.restore(self._trainer, self._good, self._validate)
                self._saved = self._good.step
            with deferred(self._signals_to_defer()) as self._caught:
                stopped = self._until_stopped(show)
                if stopped in (INTERRUPTED, BY_CALLBACK, _BY_SIGNAL):
                    self._save()
                if self._signal is not None:
                    self._answers(None)  # none ends before all have saved
                    self._caught.clear()
        if self._signal is not None:
            end_as(self._signal, self._how_to_go_on())
        return Ending(self._good, stopped)

    def _signals_to_defer(self) -> list[signal.Signals]:
        """Several processes must all stop at one step. A single one can take Ctrl-C at any time."""
        if self._in_lockstep:
            return [signal.SIGINT, signal.SIGTERM]
        return [signal.SIGTERM] if self._store else []

    def _how_to_go_on(self) -> str:
        if self._store is None:
            return f"Training stopped after {self._good.step} steps, with no checkpoints=."
        return f"The checkpoint has {self._good.step} steps, and the same call resumes from it."

    def _until_stopped(self, show: bool) -> str | None:
        total, done = self._last - self._first, self._good.step - self._first
        with progress_bar(show, total=total, initial=done, unit="step") as bar:
            try:
                return self._take_steps(bar)
            except KeyboardInterrupt:
                if self._in_lockstep:  # each has stopped at a step of its own, so none can save
                    raise KeyboardInterrupt(
                        "The same call resumes from the last checkpoint."
                    ) from None
                self._read()
                return INTERRUPTED
            except SystemExit:
                if self._in_lockstep:
                    abandon()
                raise

    def _take_steps(self, bar: tqdm) -> str | None:
        state = self._good.state
        since = time.monotonic()
        # A step gives the loss of the state that it starts from. Hence the extra round.
        for index in range(self._good.step, self._last + 1):
            state = self._send(state, index)
            assert self._unread is not None
            count = len(self._unread.results)
            if count >= self._stride or self._is_due(index):
                trouble = self._read()
                pace = (time.monotonic() - since) / count
                if self._good.step == index and self._between_steps():
                    return BY_CALLBACK
                if trouble or index == self._last:
                    return trouble and self._reason_to_stop(*trouble)
                self._agree_on(pace)
                if self._signal is not None:
                    return _BY_SIGNAL
                recent = [record["loss"] for record in self._good.records[-20:]]
                bar.set_postfix_str(f"loss {sum(recent) / len(recent):.3g}", refresh=False)
                since = time.monotonic()
            bar.update()
        return None

    def _send(self, state: State, index: int) -> State:
        """Start a step, and return the next state without waiting for it."""
        following, metrics = self._trainer.step(state, index)
        unread = self._unread or _Pending(index, state, state, ())
        self._unread = unread._replace(latest=state, results=(*unread.results, metrics))
        return following

    def _is_due(self, step: int) -> bool:
        """Whether something is to happen between this step and the next."""
        reports = self._validate is not None or self._callback is not None
        saves = self._store is not None and step % self._period == 0
        return step == self._last or saves or (reports and step % self._every == 0)

    def _read(self) -> tuple[int, StepMetrics] | None:
        """Wait for the pending steps and record them. Return the first that went wrong, if any."""
        if self._unread is None:
            return None
        first, origin, latest, results = self._unread
        records = self._good.records
        trouble = None
        step = self._good.step
        for index, metrics in enumerate(jax.device_get(results), first):
            if math.isfinite(metrics.loss):
                step = index
            if not self._is_sound(index, metrics):
                trouble = index, metrics
                break
            records[index:] = [record_of(metrics)]
            self._warn_of_unconverged(index, metrics)
        if step == first + len(results) - 1:
            self._good = self._good._replace(step=step, state=latest)
        elif step >= first:
            self._good = self._good._replace(step=step, state=self._repeat(origin, first, step))
        self._unread = None
        return trouble

    def _is_sound(self, index: int, metrics: StepMetrics) -> bool:
        can_go_on = index == self._last or math.isfinite(metrics.gradient_norm)
        return can_go_on and math.isfinite(metrics.loss) and not FAULTS[int(metrics.fault)]

    def _repeat(self, state: State, first: int, step: int) -> State:
        """Compute the state at a pending step again, as keeping each would take much memory."""
        for index in range(first, step):
            state, _ = self._trainer.step(state, index)
        return state

    def _warn_of_unconverged(self, index: int, metrics: StepMetrics) -> None:
        for unconverged in metrics.unconverged:
            new = {text: x for text, x in unconverged.items() if x and text not in self._warned}
            self._warned.update(new)
            report(new, f"First at step {index}: ")

    def _agree_on(self, pace: float) -> None:
        """Agree on how many steps of `pace` seconds to send next, and on any signal received."""
        stride = int(_AHEAD / max(pace, _AHEAD / _MOST_AHEAD))
        strides, signals = zip(*self._answers((stride, self._caught[:1])), strict=True)
        self._stride = max(min(strides), 1)
        self._signal = next((number for caught in signals for number in caught), None)

    def _between_steps(self) -> bool:
        """Validate, save and call back, as far as each is due. Return whether to stop early."""
        step = self._good.step
        if step == self._first:
            return False
        is_last = step == self._last
        reports = is_last or step % self._every == 0
        if reports:
            self._score()
        if is_last or step % self._period == 0:
            self._save()
        return reports and self._call_back() and not is_last

    def _score(self) -> None:
        now = self._good
        is_scored = bool(now.scores) and now.scores[-1]["step"] == now.step
        if self._validate is None or is_scored:
            return
        parameters = self._trainer.parameters(now.state)
        score = self._validate(parameters)
        best = now.best
        if math.isfinite(score["loss"]) and (best is None or score["loss"] <= best.loss):
            best = Best(parameters, score["loss"])
        self._good = now._replace(scores=[*now.scores, {"step": now.step} | score], best=best)

    def _save(self) -> None:
        if self._store and self._good.step != self._saved:
            self._store.save(self._trainer, self._good)
            self._saved = self._good.step

    def _call_back(self) -> bool:
        """Return whether any process's callback asks to stop. If one fails, all save first."""
        if self._callback is None:
            return False
        try:
            answer = self._callback(Progress(self._trainer, self._good, self._metrics()))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not self._in_lockstep:
                raise
            self._answers("failed")
            self._save()
            raise
        answers = self._answers("stop" if _is_true(answer) else "go on")
        if "failed" in answers:
            self._save()
            raise RuntimeError(f"The callback failed in process {answers.index('failed')}.")
        return "stop" in answers

    def _answers(self, own: T) -> list[T]:
        """Exchange a value with the other processes, and return that of each."""
        return processes.gather(own, "training") if self._in_lockstep else [own]

    def _metrics(self) -> Row:
        now = self._good
        metrics = {name: x for name, x in now.records[now.step - 1].items() if name != UPDATE_NORM}
        if self._validate is not None:
            score = now.scores[-1]
            metrics |= {f"validation_{name}": x for name, x in score.items() if name != "step"}
        return metrics

    def _reason_to_stop(self, index: int, metrics: StepMetrics) -> str:
        fault = FAULTS[int(metrics.fault)]
        if not fault and not math.isfinite(metrics.loss):
            fault, refusal = self._trainer.diagnose(index, int(metrics.first_bad))
            if refusal and index == self._first:  # no training is lost
                raise ValueError(f"The model or the loss refuses an example. {refusal}")
            if refusal:
                return f"the model or the loss refuses an example at step {index}. {refusal}"
        if fault and not math.isfinite(metrics.loss):
            origin = self._trainer.blame(index, int(metrics.first_bad))
            return f"an example at step {index} {fault}.{origin}"
        if fault:
            return f"an example at step {index} {fault}."
        if not math.isfinite(metrics.loss):
            return (
                f"the loss is {metrics.loss} at step {index}. "
                "Lower the learning rate, or check the loss."
            )
        return (
            f"the gradient's norm is {metrics.gradient_norm} at step {index}. "
            "Check the loss for roots or logs of 0."
        )


def _is_true(answer: object) -> bool:
    """Only a boolean stops training, and not what a last line such as `file.write(…)` returns."""
    is_array = isinstance(answer, np.ndarray | np.generic | jax.Array)
    return answer is True or (is_array and answer.dtype == bool and bool(answer))
