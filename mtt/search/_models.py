"""What a search needs to know about a model: how to call it, and the dimension of its points."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import PyTree

from mtt.maps import Chain, InContextMap, Mixer, Pointwise
from mtt.measure import Measure
from mtt.tasks import MeasureFunction


class Signature(NamedTuple):
    """The arguments that a model takes. It is hashable, so it can enter `jit` beside the model."""

    takes_queries: bool
    takes_times: bool

    @staticmethod
    def of(model: Callable[..., PyTree]) -> "Signature":
        """Read the signature of a model or a plain function."""
        function = MeasureFunction.of_model(model)
        return Signature(function.takes_queries, function.takes_times)

    def call(self, model: Callable[..., PyTree], mu: Measure, queries: Measure) -> PyTree:
        """Call the model. Of a prediction such as error bars, return the estimate alone."""
        takes_times = self.takes_times and queries.times is not None
        y = MeasureFunction(model, self.takes_queries, takes_times, takes_key=False)(mu, queries)
        return y.estimate() if hasattr(y, "estimate") else y


def input_dim(model: object) -> int | None:
    """Return the dimension of the points that a model takes, or `None` if it does not fix one."""
    if isinstance(model, Chain):
        return input_dim(model.layers[0]) if model.layers else None
    if isinstance(model, Pointwise):
        return getattr(model.fn, "in_features", None)
    for name in ("body", "field", "network"):  # in a head, a flow, or a network under a condition
        if isinstance(getattr(model, name, None), InContextMap) and not hasattr(model, "in_dim"):
            return input_dim(getattr(model, name))
    if isinstance(model, Mixer) and model.token_dim is not None:
        return model.token_dim
    return getattr(model, "in_dim", None)
