"""Prefect's own commands, as child processes that end with their parent."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stainops.errors import SetupError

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
