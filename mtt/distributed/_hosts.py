"""Joins the processes of several hosts, through `jax.distributed`."""

import contextlib
import functools
import ipaddress
import os
import socket
import time

import jax

from mtt._jax import detected_coordinator, listen_only_on
from mtt._util import check_counts
from mtt._util import processes as all_processes
from mtt.distributed._shutdown import exit_after, watch_for_exits

_HEARTBEAT_TIMEOUT = 30  # seconds without a heartbeat, after which a process counts as dead
_ONCE = "Call mtt.distributed.initialize() once, and before anything else uses JAX."
_BY_HAND = (
    "Outside srun, mpirun and TPU pods, set JAX_COORDINATOR_ADDRESS to host:port, and "
    "MTT_PROCESSES and MTT_PROCESS_ID."
)
_BIND = "JAX_COORDINATOR_BIND_ADDRESS"


def initialize(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout: int | None = None,
) -> None:
    """Start `jax.distributed`, with bounded waits and clear errors. Call it before all else.

    Under Slurm or Open MPI, and on a TPU pod, it needs no argument. If a process later dies or
    raises an exception, the others end within 45 seconds. If one exits early, they end at their
    next `fit`, `evaluate`, `save` or `load`.

    Args:
        coordinator: "host:port" of process 0. The default is `JAX_COORDINATOR_ADDRESS`, or else
            the cluster's. Process 0 listens on that address alone, and each other process on the
            one from which it reaches process 0. If process 0 knows itself by another address, as
            in a container, set `JAX_COORDINATOR_BIND_ADDRESS` to that.
        processes: Their number. The default is `MTT_PROCESSES`.
        process_id: This one's, from 0. The default is `MTT_PROCESS_ID`.
        timeout: The seconds to wait for all to join, and at exit for all to leave. The default is
            `MTT_TIMEOUT`, or else 300.

    Raises:
        TimeoutError: If the coordinator does not answer. If it does, and a process fails to join,
            JAX cannot recover, and this one ends with a message.

    >>> import mtt
    >>> mtt.distributed.initialize("node1:8476", processes=2, process_id=0)  # doctest: +SKIP
    """
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    processes = _setting(processes, "processes", 1)
    process_id = _setting(process_id, "process_id", 0)
    timeout = _setting(timeout, "timeout", 1) or 300
    deadline = time.monotonic() + timeout
    if jax.distributed.is_initialized():
        raise RuntimeError(_ONCE)
    is_given = bool(coordinator)
    coordinator = coordinator or detected_coordinator(timeout)
    if not coordinator:
        raise ValueError(f"JAX found no cluster. {_BY_HAND}")
    host, port = _address(coordinator)
    listening = _bind_address(coordinator)

    options = {}
    if is_given and processes is not None and process_id is not None:
        if process_id >= processes:
            raise ValueError(
                f"process_id must be below the {processes} processes, got {process_id}."
            )
        options["cluster_detection_method"] = "deactivate"
        if process_id > 0:
            _await(host, port, deadline, timeout)
    if process_id == 0:
        _check_is_own(listening)
    try:
        listen_only_on(functools.partial(_own_address, host, port))
    except RuntimeError:
        raise RuntimeError(_ONCE) from None

    # JAX's own limit aborts the process with a stack dump, so ours comes first.
    late = (
        f"mtt: not all processes joined the coordinator at {coordinator} within {timeout} s. "
        "Start each with the same address and count, and its own process id. If the address means "
        f"another interface to process 0 than to the others, set {_BIND} there."
    )
    watchdog = exit_after(deadline - time.monotonic(), late)
    # That service would catch SIGTERM, also while nothing trains that could act on it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            coordinator_bind_address=listening,
            local_device_ids=_gpus_under_slurm(),
            initialization_timeout=timeout + 60,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT,
            shutdown_timeout_seconds=timeout,
            **options,
        )
    except ValueError as error:
        raise ValueError(f"JAX found no cluster ({error}) {_BY_HAND}") from None
    finally:
        watchdog.cancel()
    watch_for_exits()
    all_processes.gather(None)  # CPUs connect at their first exchange, and wait only 30 s for it


def _gpus_under_slurm() -> list[int] | None:
    """List this task's GPUs if it has its own, where JAX would take that of `SLURM_LOCALID`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    tasks = os.environ.get("SLURM_NTASKS")
    if not (visible and tasks) or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    count = len(visible.split(","))
    has_the_node = tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    has_its_own = count == 1 or has_the_node or "SLURM_GPUS_PER_TASK" in os.environ
    return list(range(count)) if has_its_own else None


def _setting(given: int | None, name: str, least: int) -> int | None:
    """Return an argument if it was given, and otherwise its environment variable."""
    if given is not None:
        check_counts(least, **{name: given})
        return int(given)
    variable = f"MTT_{name.upper()}"
    text = os.environ.get(variable)
    if not text:
        return None
    value = int(text) if text.strip().isdecimal() else text
    check_counts(least, **{variable: value})
    return int(value)


def _address(coordinator: object) -> tuple[str, int]:
    """Split "host:port" into its parts."""
    host, _, port = str(coordinator).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(
            f"The coordinator must be host:port, as in node1:8476, got {coordinator!r}."
        )
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    """Tell whether only this machine can reach the host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bind_address(coordinator: str) -> str:
    """Choose where process 0 listens. JAX's default is every interface, with no authentication."""
    host, _ = _address(coordinator)
    if _is_loopback(host):
        return coordinator
    return os.environ.get(_BIND) or coordinator


def _check_is_own(address: str) -> None:
    """Refuse an address of another machine, on which JAX would crash."""
    host, _ = _address(address)
    try:
        candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError:
        candidates = []
    for family, kind, *_, place in candidates:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(place)
            return
    raise ValueError(
        f"Process 0 cannot listen on {address}, as {host} is no address of this machine. Start it "
        f"on that host. In a container or behind a proxy, set {_BIND} to its own host:port."
    )


def _own_address(host: str, port: int) -> str:
    """Find this machine's address on the interface that leads to the coordinator."""
    if _is_loopback(host):
        return host
    failure = None
    for family, kind, *_, place in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(place)  # which chooses a route, and sends nothing
                return probe.getsockname()[0]
        except OSError as error:
            failure = error
    raise OSError(f"This machine has no route to the coordinator at {host}: {failure}")


def _await(host: str, port: int, deadline: float, timeout: int) -> None:
    """Wait until the coordinator listens."""
    while True:
        seconds_left = max(deadline - time.monotonic(), 0.1)
        try:
            socket.create_connection((host, port), seconds_left).close()
            return
        except OSError as error:
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"The coordinator at {host}:{port} did not answer within {timeout} s "
                    f"({error}). Check that process 0 runs there, and that the port is open."
                ) from None
            time.sleep(0.2)
