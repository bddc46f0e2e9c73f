"""Start an embedded Ray cluster, or join one. Ray is imported late: it reads its environment on import."""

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

_DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the working directory, slides included
    "RAY_task_oom_retries": "2",  # or a task that Ray kills for its memory is retried for ever
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only
    "RAY_enable_open_telemetry": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Every task allocates and frees the same 200 MB. Left with malloc, it is not paged in each time.
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_ARENA_MAX": "1",  # or each thread that talks to storage keeps spare memory of its own
}
_SYSTEM = {"idle_worker_killing_time_threshold_ms": 600_000, "enable_metrics_collection": False}
_OBJECT_STORE_BYTES = 512 << 20  # it holds only small results, on their way to the next task
_LONGEST_TMPDIR = 30  # bytes: Ray's sockets lie deep inside it, and a socket's path may have about 104


class Cluster:
    """The cluster that this process is connected to. Ray would wait for ever for a node that has died."""

    def __init__(self) -> None:
        import ray

        self._node = ray.get_runtime_context().get_node_id()
        self._own: dict[str, psutil.Process] = {}
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.name() in ("raylet", "gcs_server") and _is_running(child):
                    self._own[child.name()] = child
        self.is_embedded = "gcs_server" in self._own

    def require_alive(self) -> None:
        for name, process in self._own.items():
            if not _is_running(process):
                raise _lost(f"Ray's {name} process has died, perhaps for want of memory")

    def resources(self) -> Counter[str]:
        import ray

        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        if self._node not in nodes:
            raise _lost("the Ray node that this run works through has died")
        return sum(map(Counter, nodes.values()), Counter())


@contextmanager
def connect(address: str | None, cpus: int | None, gpus: int | None) -> Iterator[Cluster]:
    """A connection that the caller has already made is used, and left open.

    `cpus` and `gpus` are those of an embedded cluster; None means all that this machine has.
    """
    with ExitStack() as cleanup:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            address = address or os.environ.get("RAY_ADDRESS") or "local"  # as a Ray job has it
            with _environment(_DRIVER), _keeping_sigterm():
                if address == "local":
                    with _environment(_EMBEDDED | _token()):
                        _embed(cpus, gpus, cleanup)
                else:
                    _join(address, cleanup)
        yield Cluster()


def _embed(cpus: int | None, gpus: int | None, cleanup: ExitStack) -> None:
    import ray

    from stainops.engine.ray_internals import keeping_to_loopback

    folder = cleanup.enter_context(_node_folder())
    cleanup.callback(ray.shutdown)
    with keeping_to_loopback():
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
                _system_config=_SYSTEM,
            )
        except Exception as error:  # noqa: BLE001 - Ray raises plain Exception
            raise SetupError(f"Ray did not start: {_first_line(error)}") from None


@cache
def _token() -> dict[str, str]:
    """Keeps the machine's other users out. Ray takes one token a process, and only before its import."""
    return {} if "ray" in sys.modules else {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _join(address: str, cleanup: ExitStack) -> None:
    import ray

    from stainops.engine.ray_internals import ON_HEAD, has_local_node, local_node

    folder = None
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            if parts.scheme.startswith("http"):
                raise ValueError("that is its dashboard; give the head's host:6379 with --address, or local")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
            if not parts.scheme and not has_local_node(address):  # a driver works only through one
                folder = cleanup.enter_context(_node_folder())
                cleanup.enter_context(local_node(address, folder, _OBJECT_STORE_BYTES))
        cleanup.callback(ray.shutdown)
        ray.init(address=address, _temp_dir=folder, log_to_driver=False, logging_level=logging.ERROR)
        theirs = ray.get(ray.remote(num_cpus=0, resources=ON_HEAD)(version).remote("stainops"))
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot use the Ray cluster at {address}: {_first_line(error)}") from None
    if theirs != version("stainops"):
        raise SetupError(f"the Ray cluster at {address} has stainops {theirs}, not {version('stainops')}")


def _node_folder() -> "tempfile.TemporaryDirectory[str]":
    wanted = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    parent = wanted if len(os.fsencode(wanted)) <= _LONGEST_TMPDIR else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _lost(cause: str) -> StainopsError:
    return StainopsError(f"{cause}. What is finished stays finished; run again")


def _first_line(error: Exception) -> str:
    return str(getattr(error, "cause", error)).strip().partition("\n")[0]


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler that the CLI or Prefect relies on to stop cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(earlier)
