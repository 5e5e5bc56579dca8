"""Turns what an earlier mtt stored, which is one network and its plan, into a `Predictor`."""

import jax
import jax.numpy as jnp
from flax import nnx

from mtt.maps import Chain, InContextMap, Pointwise, Recoded
from mtt.saving import Fields, Make
from mtt.sklearn._data._examples import Schema
from mtt.sklearn._data._ranges import Ranges
from mtt.sklearn._maps._blend import Blend
from mtt.sklearn._predictor import Coding, Predictor, body_of
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._verdict import TRANSFORMER


def network_in(model: nnx.Module) -> InContextMap:
    """Return the network of such a model, without its changes of units."""
    network = body_of(model)
    return network.body if isinstance(network, Recoded) else network


def of_one_network(
    network: InContextMap,
    schema: Schema,
    plan: Fields,
    ranges: Ranges | None = None,
    given_ranges: Ranges | None = None,
) -> Predictor:
    """Return the predictor whose only method is this network."""
    if plan["squash"]:
        network = Chain(Pointwise(jax.nn.tanh), network)
    return Predictor(
        coding=Coding(schema, plan["head"], plan["x"], plan["y"], plan["c"]),
        methods=(TRANSFORMER,),
        shares=(1.0,),
        loss=plan["loss"],
        ranges=ranges or Ranges.likely(plan["x"]),
        codes=[],
        given_ranges=given_ranges or Ranges([], []),
        max_atoms=plan["atoms"],
        blend=Blend([network], jnp.ones((1, 1)), jnp.zeros(1), [0]),
        covariates=None,
    )


def with_a_predictor(fields: Fields, make: Make) -> Fields:
    """Bring the attributes of a pickled classifier or regressor from version 1 to version 2."""
    fields = {"folds": None, "class_weight": None} | fields
    if "model_" not in fields:
        return fields
    plan = fields.pop("_plan")
    if "classes_" in fields:
        schema = Schema("label", ("y",), tuple(map(str, fields["classes_"])))
    else:
        schema = Schema("label", tuple(f"y{j}" for j in range(len(plan["y"].centre))))
    predictor = of_one_network(network_in(fields.pop("model_")), schema, plan)
    note = "mtt 0.1 fitted this estimator, and held no group out. Fit it again for figures."
    comparison = Comparison({}, 0, [note], shares=predictor.named_shares)
    return fields | {"_predictor": predictor, "comparison_": comparison}


def without_space(fields: Fields, make: Make) -> Fields:
    """Give a pickled estimator the default of the setting `space`."""
    return fields | {"space": None}


def without_components(fields: Fields, make: Make) -> Fields:
    """Give a pickled estimator the default of the setting `components`."""
    return fields | {"components": None}


def without_groups(fields: Fields, make: Make) -> Fields:
    """Give a pickled comparison no figures for single groups, and no intervals."""
    return fields | {"by_group": {}, "intervals": {}}
