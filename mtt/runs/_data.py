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
    """The examples of a table. A group is the input of an example for each of its targets."""

    question: Question
    groups: Groups
    y: Any  # numbers or classes for each row or each group, or `Groups`
    given: Given
    relatives: Relatives | None
    owners: Indices  # the group of each example
    checksum: str = ""  # of the numbers as the tables hold them; only training takes it

    @property
    def families(self) -> Indices:
        """Equal numbers for the examples that must be held out together."""
        if self.relatives is None:
            return self.owners
        return np.unique(self.relatives, return_inverse=True)[1]

    @property
    def holds_out_treatments(self) -> bool:
        """Whether the targets of one group belong to several families."""
        pairs = np.unique(np.c_[self.owners, self.families], axis=0)
        return len(pairs) > len(self.groups)

    @property
    def names(self) -> list[Key]:
        """For each example, the key of what is held out: its group, or else its target."""
        if self.holds_out_treatments:
            return self.y.names
        return [self.groups.names[owner] for owner in self.owners]

    def dense(self) -> "Data":
        """Return the same data, with all points in NumPy's float64."""
        y = self.y.dense() if self.question.kind == "measure" else self.y
        return self._replace(groups=self.groups.dense(), y=y)

    def examples(self) -> Examples:
        """Return them as an estimator takes them."""
        question, y = self.question, self.y
        if question.kind != "label":
            y = self.groups.split(y) if question.kind == "rows" else samples_of(y)
        inputs, weights = samples_of(self.groups).take(self.owners), np.ones(len(self.owners))
        given = question.described(self.given)
        return Examples(question.schema, inputs, y, given, self.families, weights)

    def keys(self, examples: Indices) -> list[Key]:
        """Return the `names` of these examples, each once."""
        names = self.names
        return list(dict.fromkeys(names[i] for i in examples))

    def places(self, keys: list[Key]) -> Indices:
        """Return the examples that have these `names`, in the order of the keys."""
        numbers = (self.y if self.holds_out_treatments else self.groups).numbers
        ranks = {numbers[key]: rank for rank, key in enumerate(keys)}
        found = np.array([ranks.get(numbers[key], -1) for key in self.names])
        return np.argsort(found, kind="stable")[(found < 0).sum() :]


def samples_of(groups: Groups) -> Samples:
    """View a table's groups under their own keys and names."""
    return Samples.of(groups, groups.spellings, groups.columns.points)
