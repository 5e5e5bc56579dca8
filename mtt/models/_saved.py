"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.maps import SoftNorm
from mtt.models._block import Block
from mtt.models._equivariant import EquivariantTransformer
from mtt.models._error_bars import ErrorBars, Normal
from mtt.models._geometric import GeometricTransformer
from mtt.models._geometric_parts import GatedMLP, SpatialResidual
from mtt.models._given import Given
from mtt.models._heads import Pushforward, Readout
from mtt.models._networks import ContextFree, DeepSets, Transformer
from mtt.models._residual import Residual
from mtt.saving import add_pickled, add_saved

add_saved(
    "Transformer",
    Transformer,
    "in_dim out_dim width depth hidden octaves residual standardize heads causal "
    "covariates mixer condition_mixers dtype remat",
)
add_saved(
    "GeometricTransformer",
    GeometricTransformer,
    "in_dim out_dim width depth hidden octaves residual standardize heads space "
    "causal covariates inducing standardize_features dtype remat "
    "query_features symmetry period move_features",
)
add_saved(
    "EquivariantTransformer",
    EquivariantTransformer,
    "features scalars vectors width depth heads anisotropic covariates",
)
add_saved(
    "DeepSets",
    DeepSets,
    "in_dim out_dim width depth hidden octaves residual standardize covariates dtype remat",
)
add_saved(
    "ContextFree",
    ContextFree,
    "in_dim out_dim width depth hidden octaves residual covariates dtype remat",
)
add_saved("Block", Block, "mixer mlp norm cross residual")
add_saved("Residual", Residual, "norm_first dropout")
add_saved("GatedMLP", GatedMLP, "space width hidden")
add_saved("SoftNorm", SoftNorm)
add_saved("SpatialResidual", SpatialResidual, "space")
add_saved("Given", Given, "network c")
add_saved("Pushforward", Pushforward, "body")
add_saved("Readout", Readout, "body then")
add_saved("ErrorBars", ErrorBars, "body")

add_pickled("Normal", Normal)
