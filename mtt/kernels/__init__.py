"""Weighted attention on bare arrays.

A kernel is a frozen, hashable value. All kernels compute the same function: pass one to
`mtt.attend` or to a layer as `kernel=`, or leave the choice to mtt.
"""

from mtt.kernels._attend import attend
from mtt.kernels._attend import warn_if_attention_is_slow as warn_if_attention_is_slow
from mtt.kernels._builtin import Dense, Fused, Scalar, Tiled
from mtt.kernels._flash import Flash
from mtt.kernels._geometric import geometric_heads as geometric_heads
from mtt.kernels._geometric import head_outputs as head_outputs
from mtt.kernels._kernel import Kernel
from mtt.kernels._kernel import check_kernel as check_kernel
from mtt.kernels._layer import fuses as fuses
from mtt.kernels._layer import layer as layer
from mtt.kernels._library import cuda_is_built as cuda_is_built
from mtt.kernels._library import cuda_problem as cuda_problem
from mtt.kernels._library import has_cuda as has_cuda
from mtt.kernels._library import library as library
from mtt.kernels._places import squared_norm as squared_norm
from mtt.kernels._recording import is_recording as is_recording
from mtt.kernels._recording import record as record
from mtt.kernels._recording import recording as recording
from mtt.kernels._ring import Ring
from mtt.kernels._softmax import peak as peak
from mtt.kernels._softmax import softmax as softmax
from mtt.kernels._softmax import tilt as tilt
from mtt.kernels._types import Averages as Averages
from mtt.kernels._types import Keys as Keys
from mtt.kernels._types import Queries as Queries
from mtt.kernels._types import Times as Times
from mtt.kernels._types import Values as Values
from mtt.kernels._types import Weights as Weights

__all__ = ["Dense", "Flash", "Fused", "Kernel", "Ring", "Scalar", "Tiled", "attend"]
