"""Carries a run out: trains its models, scores them beside the baselines, and writes the folder."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from mtt._util import processes
from mtt.distributed import Layout
from mtt.maps import InContextMap
from mtt.measure import Indices
from mtt.runs._baselines import baselines, fit_baselines
from mtt.runs._comparison import Comparison
from mtt.runs._data import Data, Targets
from mtt.runs._folder import Folder
from mtt.runs._html import report
from mtt.runs._kernel_machine import Fitted
from mtt.runs._model import in_users_units
from mtt.runs._plan import Plan
from mtt.runs._predict import decided, predictions
from mtt.runs._run import Run
from mtt.runs._scoring import compare
from mtt.runs._split import MOST_VALIDATED
from mtt.runs._training import Trained, train
from mtt.runs._verdict import MODEL
from mtt.tables import Groups
from mtt.training import History, validation_losses


class Setting(NamedTuple):
    """Where a run takes place."""

    folder: Folder
    mesh: Mesh | None
    progress: bool
    say: Callable[[str], None]


def carry_out(run: Run, data: Data, setting: Setting) -> Comparison:
    """From whatever checkpoints the folder holds."""
    folder, plan, layout = setting.folder, run.plan, Layout.of(setting.mesh)
    parts = {name: data.part(keys) for name, keys in run.split.items() if keys}

    def log(history: History) -> None:
        processes.on_leader(lambda: folder.write_metrics(history))

    trained = train(
        parts["train"],
        plan,
        run.request.seed,
        validation=parts.get("validation"),
        checkpoints=folder.checkpoints(plan.members),
        log=log,
        mesh=setting.mesh,
        progress=setting.progress,
    )
    notes = [*trained.early_stops, *_best_steps(trained)]
    fitted = fit_baselines(parts["train"], plan)
    held_out = _held_out(run, data, notes)
    if not any(map(len, held_out)):
        shown = data.part(run.split["train"][:MOST_VALIDATED])
        predicted = all_predictions(trained.body, None, plan, shown, layout)
        scores = Comparison({}, 0, [*notes, "No group was held out, so there are no figures."])
    else:
        shown = data.take(np.concatenate(held_out))
        if run.folds:
            predicted = _cross_validated(run, data, held_out, setting)
        else:
            predicted = all_predictions(trained.body, fitted, plan, shown, layout)
        scores = compare(shown, plan, predicted, notes)

    def write() -> None:
        guesses = decided(run.question, predicted[MODEL])
        folder.finish(
            fitted, report(run, trained.results[0].history, scores, shown, guesses), scores
        )

    folder.write_model(in_users_units(run.question, plan, trained.body))
    processes.on_leader(write)
    return scores


def all_predictions(
    body: InContextMap, fitted: Fitted | None, plan: Plan, data: Data, layout: Layout
) -> dict[str, Targets]:
    """Those of the model, and of any baselines."""
    ours = predictions(body, data.question, plan, data.inputs, data.given, layout)
    return {MODEL: ours} | ({} if fitted is None else baselines(fitted, plan, data))


def _best_steps(trained: Trained) -> list[str]:
    curves = [validation_losses(result.history) for result in trained.results]
    steps = [f"{min(reversed(curve), key=curve.__getitem__):,}" for curve in curves if curve]
    if len(steps) > 1:
        return [f"The networks are the best checkpoints, from steps {', '.join(steps)}."]
    return [f"The model is the best checkpoint, from step {step}." for step in steps]


def _held_out(run: Run, data: Data, notes: list[str]) -> list[Indices]:
    """The examples to score, in each fold or the one test, less those of a class never met."""
    classes = data.given[:, ~data.question.number_columns]
    tests = [data.places(keys) for keys in run.folds or [run.split["test"]]]
    trained_on = data.places(run.split["train"])
    known = []
    for test in tests:
        seen = classes[np.setdiff1d(trained_on, test)].any(0)
        known.append(test[~classes[test][:, ~seen].any(1)])
    lost = sum(map(len, tests)) - sum(map(len, known))
    if lost:
        notes.append(
            f"The figures leave out {lost:,} of the held-out examples, whose class of a condition "
            "no group had that their model trained on."
        )
    return known


def _cross_validated(
    run: Run, data: Data, held_out: list[Indices], setting: Setting
) -> dict[str, Targets]:
    """Fold after fold, the predictions of what never saw it."""
    by_fold = []
    for fold, (keys, places) in enumerate(zip(run.folds, held_out, strict=True), 1):
        if not len(places):
            continue
        setting.say(f"Fold {fold} of {len(held_out)}.")
        rest = data.take(np.setdiff1d(np.arange(len(data.inputs)), data.places(keys)))
        plan = run.plan.scaled_to(rest)
        trained = train(
            rest,
            plan,
            run.request.seed,
            checkpoints=setting.folder.checkpoints(plan.members, fold),
            mesh=setting.mesh,
            progress=setting.progress,
        )
        fitted = fit_baselines(rest, plan)
        layout = Layout.of(setting.mesh)
        by_fold.append(all_predictions(trained.body, fitted, plan, data.take(places), layout))
    # One fold may find a grid where another does not, and so have other baselines.
    methods = [name for name in by_fold[0] if all(name in fold for fold in by_fold)]
    return {name: _joined([fold[name] for fold in by_fold]) for name in methods}


def _joined(parts: list[Targets]) -> Targets:
    if not isinstance(parts[0], Groups):
        return np.concatenate(parts)
    sizes = np.concatenate([part.sizes for part in parts])
    return replace(
        parts[0],
        starts=np.r_[0, sizes.cumsum()],
        points=np.concatenate([part.points for part in parts]),
        shares=np.concatenate([part.shares for part in parts]),
        order=np.concatenate([part.order for part in parts]),
        names=[key for part in parts for key in part.names],
        spellings=[key for part in parts for key in part.spellings],
    )
