"""All the methods, fitted on some populations, and how a blend of them predicts."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mtt.maps import Flow
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._dynamics._courses import Outlook, Times
from mtt.sklearn._dynamics._flows import FLOWS, Clock, carried
from mtt.sklearn._dynamics._following import PROGRESS, followed
from mtt.sklearn._learning._baselines import NO_CHANGE
from mtt.tasks import TimeCourse

METHODS = *FLOWS, *PROGRESS, NO_CHANGE
LAWS = *FLOWS, NO_CHANGE  # the methods that can go on after the last snapshot

Shares = dict[str, float]  # by method. They are positive, and sum to 1.


class Methods(NamedTuple):
    """The flows, and the snapshots that the simple methods follow. All work on scaled points."""

    flows: dict[str, Flow]
    courses: list[TimeCourse]
    clock: Clock

    def outlooks(
        self, names: Collection[str], x: Atoms, start: float, times: Times, seed: int
    ) -> dict[str, Outlook]:
        """Predict by each of these methods. One that breaks down gives NaN."""
        outlooks = {NO_CHANGE: Outlook.unchanged(x, len(times))}
        for name in set(names) & set(FLOWS):
            rng = np.random.default_rng([seed, FLOWS.index(name)])
            outlooks[name] = carried(self.flows[name], self.clock, x, start, times, rng)
        if set(names) & set(PROGRESS):
            outlooks |= followed(self.courses, x, start, times, np.random.default_rng(seed))
        return {name: outlooks[name] for name in names}


def blended(
    outlooks: Mapping[str, Outlook], shares: Shares, mass_shares: Shares, seed: int
) -> Outlook:
    """Let each atom follow one method, so that the blend is a mixture of the methods' measures.

    A mean of their points would lose the spread.
    """
    first = outlooks[next(iter(shares))]
    count = first.weights.shape[1]
    levels = (np.random.default_rng([seed, len(METHODS)]).permutation(count) + 0.5) / count
    owners = np.searchsorted(np.cumsum(list(shares.values()))[:-1], levels)
    points, weights = np.empty_like(first.points), np.empty_like(first.weights)
    for owner, name in enumerate(shares):
        rows = owners == owner
        points[:, rows] = outlooks[name].points[:, rows]
        weights[:, rows] = outlooks[name].weights[:, rows]
    log_masses = np.sum([s * outlooks[name].log_masses for name, s in mass_shares.items()], 0)
    return Outlook(points, weights / weights.sum(1, keepdims=True), log_masses)
