"""The service behind `stainops serve`.

It starts a Prefect server unless PREFECT_API_URL names one, registers the archive's deployments, and runs a
worker. The server and the worker are Prefect's own commands, run as child processes that stop with the
service.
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

_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 25  # A process has this long to stop after SIGTERM, before it is killed.
SERVER_SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # By default Prefect keeps concurrency leases in memory, so a restart would never free their slots.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
}


def flow_parameters(source: str, dest: str, settings: Settings, **stages: Options | None) -> dict[str, Any]:
    """Return the flow's parameters as JSON values for Prefect to store, refusing any with credentials.

    `stages` are the flow's `tiles` and `features`.
    """
    options = {name: given for name, given in {"settings": settings, **stages}.items() if given}
    parameters = {
        "source": Location.parse(source, "source").url,
        "dest": Location.parse(dest, "dest").url,
        **{name: given.model_dump(mode="json", exclude_defaults=True) for name, given in options.items()},
    }
    refuse_credentials(parameters)
    return parameters


def serve(parameters: dict[str, Any], cron: str, timezone: str, port: int) -> NoReturn:
    """Run the service until this process is signalled to stop. Raise if the server or the worker exits."""
    os.environ["DO_NOT_TRACK"] = "1"
    with ExitStack() as stack:
        running = {}
        if not os.environ.get("PREFECT_API_URL"):
            running["server"] = stack.enter_context(_local_server(port))
        # Prefect reads PREFECT_API_URL on import, so this must come after the server has started.
        from stainops.flows.deployments import POOL, register

        names = register(parameters, cron, timezone)
        print(f"The deployments are stainops/{names.scheduled} and stainops/{names.ad_hoc}", flush=True)
        options = ("--pool", POOL, "--work-queue", names.queue, "--type", "process")
        running["worker"] = stack.enter_context(_prefect_command("worker", "start", *options))
        while not (ended := [name for name, process in running.items() if process.poll() is not None]):
            time.sleep(1)
        raise StainopsError(f"the Prefect {ended[0]} has stopped")


@contextmanager
def _local_server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run a Prefect server on loopback, and point this process's environment at it."""
    if _is_listening(port):
        raise SetupError(f"port {port} is in use; give another --port, or set PREFECT_API_URL")
    login = os.environ.get("PREFECT_API_AUTH_STRING") or _load_or_create_login()
    os.environ.update(
        SERVER_SETTINGS,
        PREFECT_API_URL=f"http://{_LOOPBACK}:{port}/api",
        PREFECT_API_AUTH_STRING=login,
        PREFECT_SERVER_API_AUTH_STRING=login,
    )
    options = ("--host", _LOOPBACK, "--port", str(port))
    with _prefect_command("server", "start", *options, stdout=subprocess.DEVNULL) as server:
        while not _is_listening(port):
            if server.poll() is not None:
                raise SetupError("the Prefect server did not start")
            time.sleep(0.2)
        print(f"Prefect is at http://{_LOOPBACK}:{port}", flush=True)
        yield server


def _load_or_create_login() -> str:
    """Return the local server's "user:password", which is generated once and saved in PREFECT_HOME.

    Anyone who can use the API can make the worker run any command, so even loopback needs a password.
    """
    path = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser() / "stainops-login"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(f"admin:{secrets.token_hex(16)}\n")
    print(f"The login for Prefect is in {path}", flush=True)
    return path.read_text().strip()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, port)) == 0


@contextmanager
def _prefect_command(*arguments: str, stdout: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Run `prefect ARGUMENTS` for the duration of the block, then stop it and all its descendants."""
    # A new session shields the process from Ctrl-C, so that the server outlives the runs that report to it.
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
            _stop_process_tree(psutil.Process(process.pid))


def _stop_process_tree(parent: psutil.Process) -> None:
    family = [parent, *parent.children(recursive=True)]
    # Children go first: a stopping worker kills its flow runs, which would then show as running for ever.
    for generation in (parent.children(), [parent]):
        _send_signal(signal.SIGTERM, generation)
        psutil.wait_procs(generation, timeout=_STOP_SECONDS)
    _send_signal(signal.SIGKILL, family)


def _send_signal(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
