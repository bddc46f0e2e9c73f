"""Start an embedded Ray cluster, or join an existing one.

Ray is imported inside the functions, because it reads its environment variables on import.
"""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from urllib.parse import urlsplit

import psutil

from stainops.errors import SetupError, StainopsError

_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_task_oom_retries": "2",  # Otherwise a task that runs out of memory is retried for ever.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes Ray listen on loopback only.
    "RAY_enable_open_telemetry": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Every task allocates and frees the same 200 MB. If malloc keeps it, it is not paged in each time.
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_ARENA_MAX": "1",  # Otherwise each thread that uses storage keeps its own spare memory.
}
_SYSTEM_CONFIG = {"idle_worker_killing_time_threshold_ms": 600_000, "enable_metrics_collection": False}
_OBJECT_STORE_BYTES = 512 << 20  # The store holds only small results that pass between tasks.
_LONGEST_TMPDIR = 30  # Ray's sockets are deep inside it, and their paths are limited to about 104 bytes.


class Cluster:
    """The health and resources of the Ray cluster that this process is connected to.

    The engine checks them regularly, because Ray itself would wait for ever for a node that has died.
    """

    def __init__(self) -> None:
        import ray

        self._node = ray.get_runtime_context().get_node_id()
        self._children: dict[str, psutil.Process] = {}
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.name() in ("raylet", "gcs_server") and _is_running(child):
                    self._children[child.name()] = child
        self.is_embedded = "gcs_server" in self._children

    def require_alive(self) -> None:
        """Raise if one of the Ray processes that this process started has died."""
        for name, process in self._children.items():
            if not _is_running(process):
                raise _cluster_lost_error(f"Ray's {name} process has died, perhaps because memory ran out")

    def survey(self) -> tuple[Counter[str], set[str]]:
        """Return the live nodes' total resources, and their IDs. Raise if this process's node has died."""
        import ray

        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        if self._node not in nodes:
            raise _cluster_lost_error("the Ray node that this run is connected to has died")
        return sum(map(Counter, nodes.values()), Counter()), set(nodes)


@contextmanager
def connect(address: str | None, cpus: int | None, gpus: int | None) -> Iterator[Cluster]:
    """Join the cluster at `address` or RAY_ADDRESS, or else start an embedded one, for the block.

    If the caller is already connected to Ray, that connection is used and left open. `cpus` and `gpus` give
    the size of an embedded cluster, where None means all that this machine has.
    """
    with ExitStack() as cleanup:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            address = address or os.environ.get("RAY_ADDRESS") or "local"  # A Ray job sets RAY_ADDRESS.
            with _temporary_environment(_DRIVER_ENVIRONMENT), _preserve_sigterm_handler():
                if address == "local":
                    with _temporary_environment(_EMBEDDED_ENVIRONMENT | _auth_environment()):
                        _start_embedded(cpus, gpus, cleanup)
                else:
                    _join(address, cleanup)
        yield Cluster()


def _start_embedded(cpus: int | None, gpus: int | None, cleanup: ExitStack) -> None:
    """Start a cluster on this machine, and register its shutdown with `cleanup`."""
    import ray

    from stainops.engine.ray_internals import loopback_only, without_uv_upload

    folder = cleanup.enter_context(_node_folder())
    cleanup.callback(ray.shutdown)
    with loopback_only(), without_uv_upload():
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=folder,
                _system_config=_SYSTEM_CONFIG,
            )
        except Exception as error:  # noqa: BLE001 - Ray raises plain Exception
            raise SetupError(f"Ray did not start: {_first_line(error)}") from None


@cache
def _auth_environment() -> dict[str, str]:
    """Return the variables that set a random token, to keep the machine's other users out of the cluster.

    Ray reads one token per process, and only on import, so there are none if Ray is already imported.
    """
    return {} if "ray" in sys.modules else {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _join(address: str, cleanup: ExitStack) -> None:
    """Connect to an existing cluster, and check that its head node has the same version of stainops."""
    import ray

    from stainops.engine.ray_internals import ON_HEAD, has_local_node, local_node, without_uv_upload

    folder = None
    try:
        if address != "auto":  # Check the address first, because Ray would keep trying it for minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            if parts.scheme.startswith("http"):
                raise ValueError("that is its dashboard; give the head's host:6379 with --address, or local")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
            if not parts.scheme and not has_local_node(address):  # A driver needs a node on its own host.
                folder = cleanup.enter_context(_node_folder())
                cleanup.enter_context(local_node(address, folder, _OBJECT_STORE_BYTES))
        cleanup.callback(ray.shutdown)
        with without_uv_upload():
            ray.init(address=address, _temp_dir=folder, log_to_driver=False, logging_level=logging.ERROR)
        installed = ray.get(ray.remote(num_cpus=0, resources=ON_HEAD)(version).remote("stainops"))
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot use the Ray cluster at {address}: {_first_line(error)}") from None
    if installed != version("stainops"):
        raise SetupError(f"the Ray cluster at {address} has stainops {installed}, not {version('stainops')}")


def _node_folder() -> "tempfile.TemporaryDirectory[str]":
    """Return a temporary folder for a Ray node, with a path that is short enough for its sockets."""
    wanted = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    parent = wanted if len(os.fsencode(wanted)) <= _LONGEST_TMPDIR else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _cluster_lost_error(cause: str) -> StainopsError:
    return StainopsError(f"{cause}. Finished work is saved; run the command again")


def _first_line(error: Exception) -> str:
    return str(getattr(error, "cause", error)).strip().partition("\n")[0]


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler after `ray.init` replaces it.

    The CLI and Prefect rely on their own handlers to stop cleanly.
    """
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _temporary_environment(values: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(earlier)
