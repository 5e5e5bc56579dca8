"""Sets the methods' predictions beside snapshots that they did not see."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtt.measure import Indices, Ragged
from mtt.sklearn._data._samples import Atoms, concatenated
from mtt.sklearn._dynamics._courses import Outlook, title
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._populations import MOST_ATOMS, distances, halves, spread_ratio
from mtt.sklearn._scores._verdict import BLEND, TRANSFORMER, Errors, judged
from mtt.tasks import TimeCourse

MASS_ERROR = "mass error"


class Trial(NamedTuple):
    """One held-out snapshot, and each method's prediction of it, in the user's units."""

    name: str
    family: int  # trials that share it count as one draw
    true: Atoms
    true_log_mass: float | None
    predicted: dict[str, Atoms]
    log_masses: dict[str, float]


def first_sample(course: TimeCourse) -> Atoms:
    """Return as many atoms of the first snapshot as a score can use."""
    atoms = course.samples[0].live()
    rows, weights = atoms.some(MOST_ATOMS, np.random.default_rng(0))
    return Atoms(np.asarray(atoms.points[rows], float), weights)


def trials_of(
    name: str,
    course: TimeCourse,
    scored: Indices,
    families: Indices,
    outlooks: Mapping[str, Outlook],
) -> list[Trial]:
    """Pair the `scored` snapshots of a population with the outlooks for their times."""
    masses = course.log_masses
    return [
        Trial(
            title(name, course.times[t]),
            families[i],
            course.samples[t],
            None if masses is None else float(masses[t] - masses[0]),
            {method: outlook.samples[i] for method, outlook in outlooks.items()},
            {method: float(outlook.log_masses[i]) for method, outlook in outlooks.items()},
        )
        for i, t in enumerate(scored)
    ]


def compared(trials: Sequence[Trial], shares: dict[str, float], notes: list[str]) -> Comparison:
    """Score each method. The energy distance decides the verdict."""
    targets = concatenated([trial.true.live() for trial in trials])
    each: dict[str, Errors] = {}
    figures = {}
    for method in trials[0].predicted:
        predicted = concatenated([trial.predicted[method] for trial in trials])
        if not (np.isfinite(predicted.points).all() and np.isfinite(predicted.shares).all()):
            notes = [*notes, f"The {method} has no figures, as its predictions were not finite."]
            continue
        each[method] = distances(predicted, targets)
        if trials[0].true_log_mass is not None:
            errors = [x.log_masses[method] - (x.true_log_mass or 0) for x in trials]
            each[method][MASS_ERROR] = np.abs(np.expm1(errors))
        figures[method] = _means(each[method], predicted, targets)

    verdict, reasons = "loss", []
    if TRANSFORMER in each:
        energies = {method: {"energy": errors["energy"]} for method, errors in each.items()}
        families = np.array([trial.family for trial in trials])
        verdict, reasons = judged(energies, families, figures[TRANSFORMER]["spread"])
    two_samples = halves(targets)
    return Comparison(
        figures,
        len(trials),
        [*reasons, "Each group is one snapshot.", *notes],
        verdict,
        floor=_means(distances(*two_samples), *two_samples) if two_samples else {},
        shares={
            method: shares.get(method, 0.0) for method in trials[0].predicted if method != BLEND
        },
        by_group={
            trial.name: {method: {x: float(own[x][i]) for x in own} for method, own in each.items()}
            for i, trial in enumerate(trials)
        },
    )


def _means(errors: Errors, predicted: Ragged, targets: Ragged) -> dict[str, float]:
    means = {name: float(values.mean()) for name, values in errors.items()}
    return means | {"spread": spread_ratio(predicted, targets)}
