"""A table's measures, with what is to be predicted of them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from mtt.measure import Indices
from mtt.runs._question import Question
from mtt.sklearn import Examples, Given, Samples
from mtt.tables import Groups, Key

Relatives = Shaped[np.ndarray, " examples"]  # the text of each in the related column


class Data(NamedTuple):
    """The examples of a table. A group recurs among the inputs once for each of its targets."""

    question: Question
    inputs: Groups
    y: Any  # numbers or classes for each row or each group, or `Groups`
    given: Given
    relatives: Relatives | None
    owners: Indices  # equal for the examples of one group
    checksum: str = ""  # of the numbers as the tables hold them; only training takes it

    @property
    def families(self) -> Indices:
        """Equal numbers for the examples that must be held out together."""
        if self.relatives is None:
            return self.owners
        return np.unique(self.relatives, return_inverse=True)[1]

    def examples(self) -> Examples:
        """Return them as an estimator takes them."""
        y = self.y
        if self.question.kind != "label":
            y = self.inputs.split(y) if self.question.kind == "rows" else samples_of(y)
        weights = np.ones(len(self.inputs))
        inputs = samples_of(self.inputs)
        return Examples(self.question.schema, inputs, y, self.given, self.families, weights)

    def keys(self, examples: Indices) -> list[Key]:
        """Return the keys of these examples' groups, each once."""
        return list(dict.fromkeys(self.inputs.names[i] for i in examples))

    def places(self, keys: list[Key]) -> Indices:
        """Return the examples of the groups that have these keys, in the order of the keys."""
        numbers = self.inputs.numbers
        ranks = {numbers[key]: rank for rank, key in enumerate(keys)}
        found = np.array([ranks.get(numbers[key], -1) for key in self.inputs.names])
        return np.argsort(found, kind="stable")[(found < 0).sum() :]


def samples_of(groups: Groups) -> Samples:
    """View a table's groups under their own keys and names."""
    return Samples.of(groups, groups.spellings, groups.columns.points)
