"""The types of f = Γ(μ, ·) and of its arguments."""

from jaxtyping import Array, Float

from mtt.measure import Function, QueryFunction, Times, query_function

Points = Float[Array, "m d"]

__all__ = ["Function", "Points", "QueryFunction", "Times", "query_function"]
