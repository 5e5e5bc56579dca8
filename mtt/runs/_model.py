"""The model that follows from a plan."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from mtt.maps import Chain, Ensemble, Flow, InContextMap, Model, Pointwise, Recoded
from mtt.models import GeometricTransformer, Pushforward, Readout, Reweighting, Transformer
from mtt.runs._plan import Plan
from mtt.runs._question import Question
from mtt.runs._scale import Scale

# Of the midpoint rule. Training makes the paths nearly straight, and the held-out scores are those
# of these very steps. Adaptive ones would call the network at least seven times as often.
_FLOW_STEPS = 8


def network(question: Question, plan: Plan, seed: int) -> InContextMap:
    """The untrained transformer, in its own units."""
    dim = len(question.columns.points)
    out_dim = len(question.classes or question.targets) or 1
    if plan.head in ("pushforward", "flow"):
        out_dim = dim
    covariates = sum(condition.width for condition in question.given)
    if plan.head == "flow":
        covariates += 1  # the time
    kind = Transformer
    if plan.model == "geometric":
        kind = functools.partial(GeometricTransformer, space=plan.space)
    network = kind(
        dim,
        out_dim,
        width=plan.width,
        depth=plan.depth,
        heads=plan.heads,
        octaves=plan.octaves,
        residual=plan.head == "pushforward",
        covariates=covariates,
        rngs=nnx.Rngs(seed),
    )
    network.units.freeze()  # the plan scales the data
    return network


def body(plan: Plan, networks: Sequence[InContextMap]) -> InContextMap:
    """The mean of the networks, or its flow."""
    mean = networks[0] if len(networks) == 1 else Ensemble(networks)
    if plan.head != "flow":
        return mean
    return Flow(mean, steps=_FLOW_STEPS, method="midpoint", time_dependent=True)


def with_head(question: Question, plan: Plan, body: InContextMap) -> Model:
    """The model that the target calls for."""
    if plan.head == "reweighting":
        return Reweighting(body)
    if plan.head is not None:
        return Pushforward(body)
    return Readout(body) if question.kind == "label" else body


def network_of(trained: Model) -> InContextMap:
    """The network inside a model that has a single one."""
    inner = _headless(trained)
    return inner.field if isinstance(inner, Flow) else inner


def in_users_units(question: Question, plan: Plan, body: InContextMap) -> Model:
    """The trained body between its scales. This is what `mtt.load` returns of a run."""
    if plan.c is not None:
        body = Recoded(body, plan.c.layer())
    squash = [Pointwise(jax.nn.tanh)] if plan.squash else []
    layers = [Pointwise(plan.x.layer()), *squash, body]
    if plan.y is not None:
        layers.append(Pointwise(plan.y.layer(undo=True)))
    if question.arcsinh is not None:
        dim = len(plan.x.centre)
        cofactor = Scale([0.0] * dim, [question.arcsinh] * dim)
        layers = [Pointwise(cofactor.layer()), Pointwise(jnp.arcsinh), *layers]
        if plan.head in ("pushforward", "flow"):
            layers += [Pointwise(jnp.sinh), Pointwise(cofactor.layer(undo=True))]
    return with_head(question, plan, Chain(*layers))


def body_of(saved: Model) -> InContextMap:
    """What `in_users_units` was given."""
    chain = _headless(saved)
    assert isinstance(chain, Chain)
    (inner,) = (layer for layer in chain.layers if not isinstance(layer, Pointwise))
    return inner.body if isinstance(inner, Recoded) else inner


def _headless(model: Model) -> InContextMap:
    body = getattr(model, "body", model)
    assert isinstance(body, InContextMap)
    return body
