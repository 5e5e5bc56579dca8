"""The bounds on the width in Theorem 1: a model that meets them, and a check for any model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import check_counts, describe
from mtt.maps import MLP, Attention, Chain, InContextMap, Pointwise, Reweighting, require_map
from mtt.measure import Measure
from mtt.models import Block, ContextFree, DeepSets, Head, Transformer
from mtt.search import input_dim


def fixed_width(
    in_dim: int,
    out_dim: int,
    *,
    depth: int = 4,
    hidden: int = 64,
    causal: bool = False,
    rngs: nnx.Rngs,
) -> Chain:
    """Build a trainable transformer with exactly the width of the universality theorem.

    Every attention layer has tokens of size d + 3d′, and d′ heads whose keys and values are single
    numbers. By Theorem 1 of Furuya, de Hoop and Peyré (2025), such a model can approximate any
    continuous in-context map if it is deep enough. Use it to study that theorem. For a practical
    problem, use `mtt.Transformer`. It has no layer norm, which would use up two of a token's few
    dimensions.

    Args:
        in_dim: The dimension d of the points.
        out_dim: The dimension d′ of the outputs.
        depth: The number of attention layers. An MLP comes before and after each.
        hidden: The width of the MLPs, which the theorem leaves free.
        causal: Whether a query at time t sees only the atoms with time ≤ t, as in Theorem 2.
        rngs: The source of the initial parameters.

    Returns:
        A `Chain` of `Attention` layers and `MLP`s.

    >>> from flax import nnx
    >>> import mtt
    >>> mtt.theory.fixed_width(2, 1, rngs=nnx.Rngs(0)).layers[2]
    Attention(token_dim=5, key_dim=1, value_dim=1)  # 20 parameters
    """
    check_counts(in_dim=in_dim, out_dim=out_dim, depth=depth, hidden=hidden)
    width = in_dim + 3 * out_dim

    def mlp() -> MLP:
        layer = MLP(width, width, hidden, skip=True, rngs=rngs)
        first, last = layer.layers
        # With no biases every unit would bend at the origin. With no norm, steps must start small.
        first.bias = nnx.Param(jax.random.normal(rngs.params(), (hidden,), jnp.float32))
        last.kernel[...] *= 0.1
        return layer

    def attention() -> Attention:
        layer = Attention(width, out_dim, 1, 1, causal=causal, rngs=rngs)
        layer.W[...] *= 0.3 / depth**0.5
        return layer

    blocks: list[InContextMap] = []
    for _ in range(depth):
        blocks += [attention(), mlp()]
    embedding = MLP(in_dim, width, (), rngs=rngs)
    output = MLP(width, out_dim, (), rngs=rngs)
    return Chain(embedding, mlp(), *blocks, output)


@final
@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `check_bounds`, which is true if the model meets the bounds.

    Attributes:
        in_dim: The dimension d of the model's points.
        out_dim: The dimension d′ of its outputs.
        violations: The reason why each layer fails, by its attribute path from the model.

    >>> from flax import nnx
    >>> import mtt
    >>> verdict = mtt.theory.check_bounds(mtt.Attention(2, 1, 3, 1, rngs=nnx.Rngs(0)))
    >>> bool(verdict), verdict.violations
    (False, {'model': 'k = 3 > 1'})
    """

    in_dim: int
    out_dim: int
    violations: dict[str, str]

    def __bool__(self) -> bool:
        return not self.violations

    def __repr__(self) -> str:
        verb = "Meets" if self else "Misses"
        title = f"{verb} the bounds of Theorem 1 for d = {self.in_dim} and d′ = {self.out_dim}"
        lines = [f"{path}: {reason}" for path, reason in self.violations.items()]
        return "\n  ".join([title, *lines])


def check_bounds(model: InContextMap | Head, in_dim: int | None = None) -> Verdict:
    """Check whether a model is within the width of the universality theorem.

    Every attention layer must have

        d_tok ≤ d + 3d′,        k = d_head = 1,        H ≤ d′

    for the size d_tok of a token, the sizes k and d_head of a key and a value, and H heads. A layer
    that may read the context in any other way fails, and so does any map of your own.

    Args:
        model: An in-context map, or a head, whose body is then checked.
        in_dim: The dimension d of the points, if the first layer does not fix it.

    Returns:
        A `Verdict`, which is true or false, and lists the layers that fail.

    >>> from flax import nnx
    >>> import mtt
    >>> mtt.theory.check_bounds(mtt.Transformer(2, 1, width=6, depth=1, heads=1, rngs=nnx.Rngs(0)))
    Misses the bounds of Theorem 1 for d = 2 and d′ = 1
      model.blocks.layers[0].mixer: d_tok = 6 > 5, k = 6 > 1, d_head = 6 > 1
    """
    path = "model"
    if isinstance(model, Head | Reweighting):
        model = model.body
        path = "model.body"
    require_map(model, "model")
    d = input_dim(model) if in_dim is None else in_dim
    if d is None:
        raise ValueError(f"The first layer of {describe(model)} fixes no dimension. Pass in_dim=.")
    check_counts(in_dim=d)

    def image(model: InContextMap) -> Float[Array, "1 d_out"]:
        dirac = Measure(jnp.zeros((1, d)), times=[0])
        return model.push(dirac, key=jax.random.key(0)).points

    d_out = jax.eval_shape(image, model).shape[-1]
    return Verdict(d, d_out, dict(_violations(model, path, d, d_out)))


def _exceeded_bounds(layer: Attention, d: int, d_out: int) -> list[str]:
    """List the bounds that an attention layer exceeds."""
    bounds = [
        ("d_tok", layer.token_dim, d + 3 * d_out),
        ("k", layer.key_dim, 1),
        ("d_head", layer.value_dim, 1),
        ("H", layer.heads, d_out),
    ]
    return [f"{name} = {size} > {bound}" for name, size, bound in bounds if size > bound]


def _violations(layer: object, path: str, d: int, d_out: int) -> Iterator[tuple[str, str]]:
    """Yield the path of each layer that fails, and the reason."""
    if isinstance(layer, Attention):
        excess = _exceeded_bounds(layer, d, d_out)
        if excess:
            yield path, ", ".join(excess)
    elif isinstance(layer, Chain):
        for i, part in enumerate(layer.layers):
            yield from _violations(part, f"{path}.layers[{i}]", d, d_out)
    elif isinstance(layer, Transformer | DeepSets | ContextFree):
        if layer.standardize:
            yield path, "standardize=True reads the context without attention"
        yield from _violations(layer.blocks, f"{path}.blocks", d, d_out)
    elif isinstance(layer, Block):
        for name in ("mixer", "cross", "mlp"):
            yield from _violations(getattr(layer, name), f"{path}.{name}", d, d_out)
    elif not isinstance(layer, MLP | Pointwise | None):
        yield path, f"{type(layer).__name__} is neither attention nor known to be context-free"
