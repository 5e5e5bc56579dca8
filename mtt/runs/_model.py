"""The model that follows from a plan."""

from flax import nnx

from mtt.maps import Chain, InContextMap, Model
from mtt.models import Pushforward, Readout, Reweighting, Transformer
from mtt.runs._data import Question
from mtt.runs._plan import Plan, Request


def network(question: Question, request: Request, plan: Plan) -> Transformer:
    """The untrained transformer, in its own units."""
    dim = len(question.columns.points)
    moves = plan.head == "pushforward"
    return Transformer(
        dim,
        dim if moves else len(question.classes or question.targets) or 1,
        width=request.width,
        depth=request.depth,
        heads=request.heads,
        octaves=plan.octaves,
        residual=moves,
        rngs=nnx.Rngs(request.seed),
    )


def with_head(question: Question, plan: Plan, body: InContextMap) -> Model:
    """The model that the target calls for."""
    heads = {"reweighting": Reweighting, "pushforward": Pushforward}
    if plan.head is not None:
        return heads[plan.head](body)
    return Readout(body) if question.kind == "label" else body


def in_users_units(question: Question, plan: Plan, trained: Model) -> Model:
    """The trained model between two affine maps. This is what `mtt.load` returns of a run."""
    layers = [plan.x.layer(), _body(trained)]
    if plan.y is not None:
        layers.append(plan.y.layer(undo=True))
    return with_head(question, plan, Chain(*layers))


def network_in(saved: Model) -> InContextMap:
    """The transformer inside what `in_users_units` made."""
    chain = _body(saved)
    assert isinstance(chain, Chain)
    return chain.layers[1]


def _body(model: Model) -> InContextMap:
    body = getattr(model, "body", model)
    assert isinstance(body, InContextMap)
    return body
