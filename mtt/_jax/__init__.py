"""All of mtt's code that uses JAX's internals, which a new release of JAX can break."""

from mtt._jax._batching import anywhere
from mtt._jax._collectives import announce, announcements, detected_coordinator, listen_only_on
from mtt._jax._compiling import for_several_cpus, quick_jit, quick_options
from mtt._jax._differentiated import is_differentiated
from mtt._jax._guard import guard_gradient
from mtt._jax._host import call_either
from mtt._jax._layer import define_layer
from mtt._jax._library_calls import call_on_gpu, unless_exported
from mtt._jax._linear import apply_linear
from mtt._jax._loops import bounded_loop, with_derivative_of
from mtt._jax._precision import highest_precision
from mtt._jax._reuse import reusing_jit
from mtt._jax._sending import send_to_host
from mtt._jax._sharding import automatic, largest_along, on_automatic_axes, split_like, varying
from mtt._jax._shortcut import Arrays, Attributes, Definition
from mtt._jax._static import Packed, pack, unpack
from mtt._jax._tracers import belongs_to, current_program, current_trace, is_outermost, is_tracer

__all__ = [
    "Arrays",
    "Attributes",
    "Definition",
    "Packed",
    "announce",
    "announcements",
    "anywhere",
    "apply_linear",
    "automatic",
    "belongs_to",
    "bounded_loop",
    "call_either",
    "call_on_gpu",
    "current_program",
    "current_trace",
    "define_layer",
    "detected_coordinator",
    "for_several_cpus",
    "guard_gradient",
    "highest_precision",
    "is_differentiated",
    "is_outermost",
    "is_tracer",
    "largest_along",
    "listen_only_on",
    "on_automatic_axes",
    "pack",
    "quick_jit",
    "quick_options",
    "reusing_jit",
    "send_to_host",
    "split_like",
    "unless_exported",
    "unpack",
    "varying",
    "with_derivative_of",
]
