"""Primitives, lowering and sharding internals: all that a release of JAX can break."""
