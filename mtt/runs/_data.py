"""A table's measures, with what is to be predicted of them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mtt.measure import Indices
from mtt.runs._question import Question
from mtt.tables import Groups, Key

# Numbers (count, k) or classes (count,), for each row or each group. Or a measure for each group.
# A predicted label has a score for each class.
Targets = Any


class Data(NamedTuple):
    """Examples. A group recurs among the inputs once for each of its target measures."""

    question: Question
    inputs: Groups
    y: Targets
    given: Float[np.ndarray, "examples covariates"]  # a class is zeros and a one
    families: Int[np.ndarray, " examples"]  # equal for those of one group, or of related groups

    def take(self, examples: Indices) -> "Data":
        """Some of the examples."""
        if self.question.kind == "measure":
            y = self.y.take(examples)
        else:
            y = self.y[self.inputs.rows(examples) if self.question.kind == "rows" else examples]
        inputs = self.inputs.take(examples)
        return Data(self.question, inputs, y, self.given[examples], self.families[examples])

    def places(self, keys: list[Key]) -> Indices:
        """The examples of the groups that have these keys, in the order of the keys."""
        numbers = self.inputs.numbers
        ranks = {numbers[key]: rank for rank, key in enumerate(keys)}
        found = np.array([ranks.get(numbers[key], -1) for key in self.inputs.names])
        return np.argsort(found, kind="stable")[(found < 0).sum() :]

    def part(self, keys: list[Key]) -> "Data":
        """Those examples themselves."""
        return self.take(self.places(keys))

    @property
    def keys(self) -> list[Key]:
        """Each group's key, once."""
        return list(dict.fromkeys(self.inputs.names))

    @property
    def family_count(self) -> int:
        """How many independent pieces of evidence it holds."""
        return len(np.unique(self.families))

    @property
    def weights(self) -> np.ndarray:
        """What each number or class counts for. The groups count equally."""
        each = self.inputs.shares if self.question.kind == "rows" else np.ones(len(self.inputs))
        return each / len(self.inputs)
