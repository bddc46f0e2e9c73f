"""The scheduled service: a Prefect server if there is none, an archive's deployments, and a worker.

Prefect's own commands, as child processes that end with their parent.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from stainops.errors import SetupError, StainopsError
from stainops.flows.credentials import refuse_credentials
from stainops.models import Options
from stainops.settings import Settings
from stainops.storage import Location


def flow_parameters(source: str, dest: str, settings: Settings, **stages: Options | None) -> dict[str, Any]:
    """What Prefect will store, and give to each run. `stages` are the flow's `tiles` and `features`."""
    options = {name: given for name, given in {"settings": settings, **stages}.items() if given}
    parameters = {
        "source": Location.parse(source, "source").url,
        "dest": Location.parse(dest, "dest").url,
        **{name: given.model_dump(mode="json", exclude_defaults=True) for name, given in options.items()},
    }
    refuse_credentials(parameters)
    return parameters


def serve(parameters: dict[str, Any], cron: str, timezone: str, port: int) -> NoReturn:
    """Work until this process is told to stop, or until the server or the worker does."""
    os.environ["DO_NOT_TRACK"] = "1"
    with ExitStack() as stack:
        running = {}
        if not os.environ.get("PREFECT_API_URL"):
            running["server"] = stack.enter_context(local_server(port))
        from stainops.flows.deployments import (
            POOL,  # only now: Prefect reads its URL on import
            register,
        )

        names = register(parameters, cron, timezone)
        print(f"The deployments are stainops/{names.scheduled} and stainops/{names.ad_hoc}", flush=True)
        options = ("--pool", POOL, "--work-queue", names.queue, "--type", "process")
        running["worker"] = stack.enter_context(prefect_command("worker", "start", *options))
        while not (ended := [name for name, process in running.items() if process.poll() is not None]):
            time.sleep(1)
        raise StainopsError(f"the Prefect {ended[0]} has stopped")


LOOPBACK = "127.0.0.1"
_GRACE = 25  # seconds for a process to stop by itself
SERVER_SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # Kept in memory, a lease is lost in a restart, and the slot that it held is never given back.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
}


@contextmanager
def prefect_command(*arguments: str, stdout: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Start `prefect ARGUMENTS`; on the way out, stop it and all that it has started."""
    # In a session of its own, Ctrl-C does not reach it, so a server outlives the runs that report to it.
    process = subprocess.Popen(
        [sys.executable, "-m", "prefect", "--no-prompt", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            _stop(psutil.Process(process.pid))


def _stop(parent: psutil.Process) -> None:
    family = [parent, *parent.children(recursive=True)]
    # A worker that is told to stop kills its flow runs outright, and they would show as running for ever.
    for generation in (parent.children(), [parent]):
        _send(signal.SIGTERM, generation)
        psutil.wait_procs(generation, timeout=_GRACE)
    _send(signal.SIGKILL, family)


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def local_server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run a Prefect server on loopback, and point this process's environment at it."""
    if _listening(port):
        raise SetupError(f"port {port} is in use; give another --port, or set PREFECT_API_URL")
    login = os.environ.get("PREFECT_API_AUTH_STRING") or _saved_login()
    os.environ.update(
        SERVER_SETTINGS,
        PREFECT_API_URL=f"http://{LOOPBACK}:{port}/api",
        PREFECT_API_AUTH_STRING=login,
        PREFECT_SERVER_API_AUTH_STRING=login,
    )
    options = ("--host", LOOPBACK, "--port", str(port))
    with prefect_command("server", "start", *options, stdout=subprocess.DEVNULL) as server:
        while not _listening(port):
            if server.poll() is not None:
                raise SetupError("the Prefect server did not start")
            time.sleep(0.2)
        print(f"Prefect is at http://{LOOPBACK}:{port}", flush=True)
        yield server


def _saved_login() -> str:
    """Whoever can use the API can make the worker run any command, so even loopback needs a password."""
    path = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser() / "stainops-login"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(f"admin:{secrets.token_hex(16)}\n")
    print(f"The login for Prefect is in {path}", flush=True)
    return path.read_text().strip()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
