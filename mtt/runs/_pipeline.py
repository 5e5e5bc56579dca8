"""Carries a run out: has its estimator learn, scores it, and writes the folder."""

import numpy as np

from mtt._util import processes
from mtt.distributed import Layout
from mtt.runs._data import Data
from mtt.runs._earlier import resume
from mtt.runs._folder import Folder
from mtt.runs._report import report
from mtt.runs._run import Run
from mtt.sklearn import Comparison, Learnt, Setup, Workspace, learn
from mtt.training import History


def carry_out(
    run: Run, data: Data, setup: Setup, folder: Folder, workspace: Workspace
) -> Comparison:
    """Go on from whatever checkpoints the folder holds."""
    history: History = {}

    def log(latest: History) -> None:
        history.update(latest)
        processes.on_leader(lambda: folder.write_metrics(history))

    workspace = workspace._replace(folder=folder.path, log=log, fingerprint=data.checksum)
    if run.recipe is None:
        learnt = _on_test_groups(learn(setup, workspace), run, data, Layout.of(workspace.mesh))
    else:
        learnt, baselines = resume(
            run.recipe, run.request.settings, data.dense(), run.split, run.folds, workspace
        )
        folder.write_baselines(baselines)
    if learnt.stage_losses:
        steps, losses = np.transpose(list(learnt.stage_losses.items()))
        log({"validation_step": steps, "validation_loss": losses})
    scores = learnt.comparison()
    folder.write_predictor(learnt.predictor, run.question.arcsinh)
    held_out = "treatments" if data.holds_out_treatments else "groups"
    processes.on_leader(
        lambda: folder.finish(report(run.notes, history, scores, learnt, held_out), scores)
    )
    return scores


def _on_test_groups(learnt: Learnt, run: Run, data: Data, layout: Layout) -> Learnt:
    """Put predictions for the groups of `holdout`, if there are any, in the place of the folds'."""
    if not run.split["test"]:
        return learnt
    test = data.examples().take(data.places(run.split["test"]))
    is_known = learnt.predictor.knows(test.given)
    notes = learnt.notes
    if not is_known.all():
        notes = [
            *notes,
            f"The figures leave out {(~is_known).sum():,} of the held-out examples, whose class of "
            "a condition no training group had.",
        ]
    if not is_known.any():
        return learnt._replace(notes=[*notes, "So the folds give the figures."])
    test = test.take(np.flatnonzero(is_known))
    predicted = learnt.predictor.predict_all(test, layout)
    return learnt._replace(held_out=test, predicted=predicted, notes=notes, left_out=0, folds=None)
