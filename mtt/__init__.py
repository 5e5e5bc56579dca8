"""Measure-theoretic transformers in JAX."""

from mtt import discrete, kernels
from mtt.kernels import attend
from mtt.maps import MLP, Attention, Chain, InContextMap, Model, Pointwise
from mtt.measure import Measure, mixture, stack
from mtt.models import ContextFree, DeepSets, Pushforward, Readout, Reweighting, Transformer
from mtt.transport import ConvergenceWarning, sinkhorn_divergence, sliced_wasserstein, wasserstein
