"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.maps._attention import Attention
from mtt.maps._base import Chain
from mtt.maps._coreset import Approximation
from mtt.maps._dropout import Dropout
from mtt.maps._ensemble import Ensemble
from mtt.maps._fit_defaults import FitDefaults
from mtt.maps._flow import Flow, Population
from mtt.maps._flow_time import AwaitingTime
from mtt.maps._noise import LearntNoise
from mtt.maps._pointwise import MLP, Pointwise
from mtt.maps._recoded import Recoded
from mtt.maps._reweighting import Reweighting, Split
from mtt.maps._units import Constant, Scaling, Units, VectorScaling
from mtt.measure import Geometry
from mtt.saving import add_pickled, add_saved

add_saved("Attention", Attention, "token_dim heads key_dim value_dim causal skip bias")
add_saved("Chain", Chain, "layers")
add_saved(
    "Flow", Flow, "field duration steps method sphere time_dependent space period noise growth"
)
add_saved("LearntNoise", LearntNoise, "dim")
add_saved("Reweighting", Reweighting, "body")
add_saved("Split", Split, "body parts")
add_saved("AwaitingTime", AwaitingTime, "field c")
add_saved("Ensemble", Ensemble, "members")
add_saved("Recoded", Recoded, "body code")
add_saved("Units", Units, "in_dim out_dim covariate_dim space standardized residual vectors")
add_saved("Pointwise", Pointwise, "fn")
add_saved("MLP", MLP, "in_dim out_dim hidden activation skip")
add_saved("Dropout", Dropout, "rate")

add_pickled("Approximation", Approximation)
add_pickled("Constant", Constant)
add_pickled("FitDefaults", FitDefaults)
add_pickled("Geometry", Geometry)
add_pickled("Population", Population)
add_pickled("Scaling", Scaling)
add_pickled("VectorScaling", VectorScaling)
