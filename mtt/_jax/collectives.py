"""What processes need of JAX's distributed runtime, and JAX has no public name for."""

import jax.extend.backend


def listen_only_on(host: str) -> None:
    """Exchange arrays at this address. JAX takes that of the machine's name, and has no setting.

    Raises:
        RuntimeError: If JAX has already started its back ends.
    """

    def client():  # noqa: ANN202  (jaxlib's class is private)
        from jax._src import distributed, xla_bridge
        from jaxlib import _jax  # pyright: ignore[reportAttributeAccessIssue]

        runtime = distributed.global_state.client
        gloo = None
        if runtime:
            gloo = _jax.make_gloo_tcp_collectives(runtime, hostname=host)
        return xla_bridge.make_cpu_client(gloo)

    jax.extend.backend.register_backend_factory("cpu", client, fail_quietly=False)


def announce(key: str, value: str) -> None:
    """Leave a note with the coordinator, without waiting for any other process."""
    from jax._src.distributed import global_state

    if global_state.client:
        global_state.client.key_value_set(key, value)


def announcements(prefix: str) -> list[tuple[str, str]]:
    """The keys that start so, and their values."""
    from jax._src.distributed import global_state

    return global_state.client.key_value_dir_get(prefix) if global_state.client else []
