"""The command keeps its compiled programs on disk, so that its next run starts sooner."""

import os
from pathlib import Path

import jax

FAILED = "Error (reading|writing) persistent compilation cache"  # which costs only time
_MOST_BYTES = 2**30  # beyond which the programs that were used longest ago are removed


def keep_programs() -> None:
    """Turn on JAX's cache in the user's cache folder, unless JAX has been told otherwise."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if settings["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtt"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write there runs code
    except (OSError, RuntimeError):  # a home that is read-only or missing only costs time
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
