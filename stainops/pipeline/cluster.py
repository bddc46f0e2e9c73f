"""Start an embedded Ray cluster, or join one. Ray is imported late: it reads its environment on import."""

import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from stainops.errors import SetupError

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
_DRIVER_NODE = "stainops-driver"
_OBJECT_STORE_BYTES = 512 << 20  # it holds only the coarse chunks on their way to be merged


@contextmanager
def cluster(address: str | None, cpus: int | None) -> Iterator[None]:
    """Be connected to Ray. A connection that the caller has already made is used, and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        with mock.patch.dict(os.environ, _DRIVER), _keeping_sigterm():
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
    # Ray has no options for these three processes. Even with the dashboard and usage statistics off, the
    # first probes cloud metadata addresses. The autoscaler and the log forwarder only slow the start.
    unwanted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # if Ray was imported before
        mock.patch.multiple(node.Node, **unwanted),
    ):
        try:
            context: Any = ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                resources={"TPU": 0},
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _system_config=_SYSTEM,
            )
        except Exception as error:  # noqa: BLE001 - Ray raises plain Exception
            raise SetupError(f"Ray did not start: {_first_line(error)}") from None
    cleanup.callback(shutil.rmtree, context["session_dir"], ignore_errors=True)
    cleanup.callback(ray.shutdown)  # before its folder is removed


@cache
def _token() -> dict[str, str]:
    """Keeps the machine's other users out. Ray takes one token a process, and only before its import."""
    return {} if "ray" in sys.modules else {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _join(address: str, cleanup: ExitStack) -> None:
    import ray

    own_node = None
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
            if not parts.scheme:
                own_node = _ensure_local_node(address, cleanup)
        cleanup.callback(ray.shutdown)
        ray.init(address=address, _temp_dir=own_node, log_to_driver=False, logging_level=logging.ERROR)
        on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
        theirs = ray.get(on_head(version).remote("stainops"))
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot use the Ray cluster at {address}: {_first_line(error)}") from None
    if theirs != version("stainops"):
        raise SetupError(f"the Ray cluster at {address} has stainops {theirs}, not {version('stainops')}")


def _ensure_local_node(address: str, cleanup: ExitStack) -> str | None:
    """A driver works only through a node on its own host. If there is none, add one that takes no work.

    Returns the folder by which Ray knows the added node. Another run's will not do: it ends with that run.
    """
    from ray._private import node, parameter, services
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    ensure_token_if_auth_enabled(None, create_token_if_missing=False)  # without one, GcsClient aborts
    head = services.canonicalize_bootstrap_address_or_die(address)
    members = GcsClient(address=head).get_all_node_info().items()
    if {key.hex() for key, info in members if info.node_name != _DRIVER_NODE} & services.find_node_ids():
        return None
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True))
    parameters = parameter.RayParams(
        gcs_address=head,
        node_name=_DRIVER_NODE,
        temp_dir=folder,
        node_ip_address=services.get_node_ip_address(head),
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_log_monitor=False,  # type: ignore[arg-type]
    )
    local = node.Node(parameters, head=False, shutdown_at_exit=False)
    cleanup.callback(local.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)
    return folder


def _first_line(error: Exception) -> str:
    return str(getattr(error, "cause", error)).strip().partition("\n")[0]


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler that the CLI or Prefect relies on to stop cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
