"""Run `stainops` as users do."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def start(*arguments, env=None, **options):
    command = [sys.executable, "-m", "stainops", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return psutil.Popen(command, env=os.environ | (env or {}), text=True, **options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=380)
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    return subprocess.CompletedProcess(process.args, status, out, err)


def stainops(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def wait_until(condition, seconds=200, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def titled(process, prefix):
    """The descendants of a process whose title starts so. Ray's workers show their task in it."""
    found = []
    for child in process.children(recursive=True):
        try:
            if " ".join(child.cmdline()).startswith(prefix):
                found.append(child)
        except psutil.NoSuchProcess:
            continue
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))
