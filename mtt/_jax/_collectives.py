"""The parts of JAX's distributed runtime that mtt needs, and that have no public name."""

from collections.abc import Callable

import jax.extend.backend


def detected_coordinator(timeout: int) -> str | None:
    """Return the host:port of process 0, if JAX detects Slurm, Open MPI or a TPU pod."""
    from jax._src.clusters import ClusterEnv

    detect = ClusterEnv.auto_detect_unset_distributed_params
    # JAX looks for each of the first four that is None.
    coordinator, *_ = detect(None, 1, 0, [0], None, timeout)
    return coordinator


def listen_only_on(address: Callable[[], str]) -> None:
    """Make this process's CPUs exchange arrays at `address()` alone.

    By default JAX listens at the machine's host name, and it has no setting for that. So this
    registers a CPU back end with JAX's public hook for back ends.

    Raises:
        RuntimeError: If JAX has already started its back ends.
    """

    def client():  # noqa: ANN202  (jaxlib's class is private)
        from jax._src import distributed, xla_bridge
        from jaxlib import _jax  # pyright: ignore[reportAttributeAccessIssue]

        runtime = distributed.global_state.client
        gloo = None
        if runtime and jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
            gloo = _jax.make_gloo_tcp_collectives(runtime, hostname=address())
        return xla_bridge.make_cpu_client(gloo)

    jax.extend.backend.register_backend_factory("cpu", client, fail_quietly=False)


def announce(key: str, value: str) -> None:
    """Store a value with the coordinator, without waiting for any other process."""
    from jax._src.distributed import global_state

    if global_state.client:
        global_state.client.key_value_set(key, value)


def announcements(prefix: str) -> list[tuple[str, str]]:
    """Return the keys with this prefix that any process has announced, and their values."""
    from jax._src.distributed import global_state

    return global_state.client.key_value_dir_get(prefix) if global_state.client else []
