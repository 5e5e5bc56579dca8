"""The mean of several maps that were trained separately."""

from collections.abc import Sequence
from typing import final

from flax import nnx
from jaxtyping import PRNGKeyArray, PyTree

from mtt.maps._base import Conditioned, InContextMap, as_context, condition, fold
from mtt.maps._containers import jit_with_parts
from mtt.maps._function import Function, Points, Times, query_function
from mtt.measure import Measure


@final
class Ensemble(InContextMap):
    """The map Γ(μ, x) = (1/k) Σⱼ Γⱼ(μ, x), which averages the outputs of its k members."""

    def __init__(self, members: Sequence[InContextMap]) -> None:
        self.members = nnx.List(members)

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        pairs = [condition(gamma, mu, fold(key, j)) for j, gamma in enumerate(self.members)]
        f = query_function(_mean_answer, mu.dim, [f for f, _ in pairs])
        return f, mu.with_points(_mean([nu.points for _, nu in pairs]))

    def given(self, c: PyTree) -> "Ensemble":
        return Ensemble([gamma.given(c) for gamma in self.members])

    def takes_condition(self) -> bool:
        return self.members[0].takes_condition()


def _mean_answer(fs: list[Function], x: Points, times: Times) -> Points:
    return _mean([f(x, times) for f in fs])


def _mean(outputs: list[Points]) -> Points:
    return sum(outputs[1:], outputs[0]) / len(outputs)
