"""`evaluate_table`: a finished run's figures on another table."""

import os

import numpy as np
from jax.sharding import Mesh

from mtt.distributed import Layout, without_set_mesh
from mtt.runs._data import Data
from mtt.runs._descriptors import with_more_descriptors
from mtt.runs._folder import finished_run
from mtt.runs._question import Table
from mtt.runs._reading import read_data
from mtt.runs._run import Run
from mtt.runs._time import evaluated_in_time
from mtt.sklearn import Comparison
from mtt.tables import Key, fuzzy_keys


@without_set_mesh
def evaluate_table(
    run: str | os.PathLike[str],
    table: Table,
    *,
    target_table: Table | None = None,
    descriptors: Table | None = None,
    mesh: Mesh | None = None,
) -> Comparison:
    """Score each of a run's methods and their blend on a table, as `mtt evaluate` does.

    Args:
        run: The folder that `fit_table` wrote. It knows the columns.
        table: A file or a frame, with the target's or the label's column if the run has one. For
            a run on snapshots, each population's later ones are predicted from its first.
        target_table: The true measures, if the run predicts measures and has no `control`.
        descriptors: A table like that of `fit_table`, with further treatments.
        mesh: The devices, as for `mtt.fit`.

    >>> import mtt
    >>> mtt.evaluate_table("runs/cells", "other_cells.csv").verdict  # doctest: +SKIP
    """
    layout = Layout.of(mesh)
    folder, saved = finished_run(run)
    question = with_more_descriptors(saved.question, descriptors)
    notes: list[str] = []
    if (question.control or question.timing) and target_table is not None:
        what = "a control" if question.control else "a column of times"
        raise ValueError(f"{folder.path} has {what}, and takes both kinds of row from one table.")
    if question.timing is not None:
        return evaluated_in_time(folder, saved, table)
    if question.kind == "measure" and question.control is None and target_table is None:
        raise ValueError(f"{folder.path} predicts measures. Give a target table of the true ones.")
    if question.kind != "measure" and target_table is not None:
        raise ValueError(f"{folder.path} predicts columns of the table, and takes no target table.")
    classify = question.classes is not None
    data = read_data(question, table, target_table, classify, notes, trained=True)
    examples, predictor = data.examples(), folder.predictor(saved)
    if saved.recipe is not None:
        examples = examples.dense()
    predictor.check(examples.inputs, examples.given)
    predicted = predictor.predict_all(examples, layout)
    if (others := folder.other_baselines(saved)) is not None:
        predicted |= others.predict_all(examples, layout)
        predicted.pop("blend", None)  # of those alone, which does not predict
    notes += _on_overlap(data, saved)
    return predictor.compare(examples, predicted, notes)


def _on_overlap(data: Data, run: Run) -> list[str]:
    """Say how many of the groups, or of their relatives, took part in training."""
    notes = []
    if seen := _count_trained_on(data.names, run):
        notes.append(
            f"Training used the keys of {seen:,} of these groups. If they are the same groups, the "
            "figures are not held out."
        )
    if data.relatives is not None and (is_seen := np.isin(data.relatives, run.relatives)).any():
        notes.append(
            f"Training used groups with the same {run.question.related} as "
            f"{len(data.keys(np.flatnonzero(is_seen))):,} of these groups. So the figures are not "
            f"held out, and may be far better than on a new {run.question.related}."
        )
    return notes


def _count_trained_on(names: list[Key], run: Run) -> int:
    used = set(fuzzy_keys(run.split["train"] + run.split.get("validation", [])))
    held_out = set(run.split["test"])  # which may only look like one that was used
    names = list(dict.fromkeys(names))
    keys = zip(names, fuzzy_keys(names), strict=True)
    return sum(likeness in used and key not in held_out for key, likeness in keys)
