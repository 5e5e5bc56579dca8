"""All the methods, fitted on some populations."""

from collections.abc import Collection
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
