"""Start an embedded Ray cluster, or join one. Ray is imported late: it reads its environment on import."""

import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from stainops.errors import SetupError

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the working directory, slides included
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
}
_OBJECT_STORE_BYTES = 512 << 20  # it holds only the coarse chunks on their way to be merged


@contextmanager
def cluster(address: str | None, cpus: int | None) -> Iterator[None]:
    """Be connected to Ray. A connection that the caller has already made is used, and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        with mock.patch.dict(os.environ, _QUIET), _keeping_sigterm():
            if address:
                _join(address, cleanup)
            else:
                _embed(cpus, cleanup)
        yield


def _embed(cpus: int | None, cleanup: ExitStack) -> None:
    os.environ.update(_EMBEDDED | _token())
    import ray
    from ray._private import node, ray_constants

    cleanup.callback(ray.shutdown)
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # if Ray was imported before
        # Even with the dashboard and usage statistics off, this process probes cloud metadata addresses.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        context: Any = ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _system_config={
                "idle_worker_killing_time_threshold_ms": 600_000,
                "enable_metrics_collection": False,
            },
        )
    cleanup.callback(shutil.rmtree, context["session_dir"], ignore_errors=True)
    cleanup.callback(ray.shutdown)


def _token() -> dict[str, str]:
    """Keeps the machine's other users out. It is too late for that once Ray has been imported."""
    global _TOKEN
    if "ray" not in sys.modules:
        _TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return _TOKEN


_TOKEN: dict[str, str] = {}


def _join(address: str, cleanup: ExitStack) -> None:
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
        cleanup.callback(ray.shutdown)
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        theirs = ray.get(ray.remote(num_cpus=0)(version).remote("stainops"))
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
        raise SetupError(f"cannot use the Ray cluster at {address}: {cause}") from None
    if theirs != version("stainops"):
        raise SetupError(f"the Ray cluster at {address} has stainops {theirs}, not {version('stainops')}")


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler that the CLI or Prefect relies on to stop cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
