"""What the objectives for flows share: finding the flow, and the target of an example."""

from mtt._util import describe
from mtt.evaluation import for_example
from mtt.maps import Flow, Model
from mtt.measure import Measure
from mtt.tasks import Example, Snapshot


def flow_in(model: object) -> Flow | None:
    """Return the model if it is a flow, or the flow under a head such as `Pushforward`."""
    flow = model if isinstance(model, Flow) else getattr(model, "body", None)
    return flow if isinstance(flow, Flow) else None


def flow_and_target(model: Model, example: Example, objective: object) -> tuple[Flow, Snapshot]:
    """Return the flow under the example's condition, and the sample that it is to reach.

    A plain measure is a sample at the end of the flow's duration.
    """
    name, flow = type(objective).__name__, flow_in(model)
    if flow is None:
        raise ValueError(
            f"{name} trains an mtt.Flow, got a {type(model).__name__}. Build the field with "
            "covariates=1, and pass mtt.Flow(field, time_dependent=True)."
        )
    target = example.y
    if not isinstance(target, Snapshot):
        if not flow.duration:
            raise ValueError(f"{name} follows paths for some time, so the duration cannot be 0.")
        target = Snapshot(target, 0.0, flow.duration)
    dim, nu = example.mu.dim, target.measure
    if not isinstance(nu, Measure) or nu.dim not in (dim, flow.input_geometry().place_dim(dim)):
        raise ValueError(
            f"{name} needs a target that is a measure of dimension {dim}, as the input is, or of "
            f"its places alone, got {describe(nu)}."
        )
    conditional = for_example(flow, example)
    assert isinstance(conditional, Flow)
    return conditional, target
