"""Sets up splash attention for a full or a triangular mask.

JAX's own set-up reads the whole m × n mask on the host. Here the blocks' pattern is written down.
"""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as library
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

_BLOCK = 512  # atoms, at most


def splash_kernel(m: int, n: int, causal: bool, interpret: bool) -> library.SplashAttentionKernel:
    """Build the kernel for m queries and n keys, in whole blocks. If it is causal, m equals n."""
    rows, columns = math.gcd(m, _BLOCK), math.gcd(n, _BLOCK)
    by_rows = by_columns = MaskInfo(None, None, None, None, None)
    if causal:
        by_rows, by_columns = jax.tree.map(jnp.asarray, triangle(n, columns))
    return library.SplashAttentionKernel(
        fwd_mask_info=by_rows,
        dq_mask_info=by_rows,
        dkv_mask_info=by_columns,
        block_sizes=library.BlockSizes(
            block_q=rows,
            block_kv=columns,
            block_q_dkv=rows,
            block_kv_dkv=columns,
            block_q_dq=rows,
            block_kv_dq=columns,
        ),
        is_mqa=False,
        save_residuals=False,
        mask_value=library.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        mask_function=operator.ge if causal else None,
        interpret=interpret,
    )


def triangle(n: int, block: int) -> tuple[MaskInfo, MaskInfo]:
    """Describe the causal mask, for the passes along rows of blocks and for those along columns."""
    count = n // block
    i, j = np.indices((count, count))[:, None]
    visible = (np.sign(i - j) + 1).astype(np.int8)  # none of the block, some or all
    places = np.arange(n, dtype=np.int32)

    def info(fetched: np.ndarray) -> MaskInfo:
        dtype = np.min_scalar_type(-count)  # the table must fit in a TPU's scalar memory
        return MaskInfo(fetched.astype(dtype), None, visible, None, places)

    # At a hidden block, the kernel fetches the first.
    return info(np.where(j <= i, j, 0)), info(np.where(j <= i, i, 0))
