"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.mixers._geometric import Geometric
from mtt.mixers._inducing import Inducing
from mtt.mixers._l2 import L2
from mtt.mixers._pool import Pool
from mtt.mixers._sigmoid import Sigmoid
from mtt.mixers._sinkhorn import Sinkhorn
from mtt.saving import add_saved

add_saved("L2", L2, "token_dim heads key_dim value_dim causal skip bias")
add_saved("Sigmoid", Sigmoid, "token_dim heads key_dim value_dim causal skip bias")
add_saved("Sinkhorn", Sinkhorn, "token_dim heads key_dim value_dim causal skip bias iterations")
add_saved("Pool", Pool, "token_dim hidden skip")
add_saved("Geometric", Geometric, "token_dim heads key_dim value_dim space causal skip circles")
add_saved("Inducing", Inducing, "token_dim heads key_dim value_dim inducing space skip")
