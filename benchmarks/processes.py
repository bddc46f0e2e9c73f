"""What a command costs the machine."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

_POLL = 0.1


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    """The whole machine's, the kernel's own threads included, less the benchmark's and its S3 server's."""
    process_cpu: float
    """That of the command's processes alone. Far below `cpu`, it shows that the machine was not idle."""
    driver_cpu: float
    driver_mib: float
    worker_mib: float
    """The largest peak of any other process."""
    processes: int


def stainops(*arguments: object) -> Cost:
    """Run the command. Ray kills its processes rather than waits for them, so each is watched from here."""
    cpu: dict[psutil.Process, float] = {}
    peak: dict[psutil.Process, float] = {}
    bystanders = [psutil.Process(), *psutil.Process().children(recursive=True)]
    start, busy = time.perf_counter(), _busy_seconds(bystanders)
    with tempfile.TemporaryFile("w+") as log:
        driver = psutil.Popen(
            [sys.executable, "-m", "stainops", *map(str, arguments)], stdout=log, stderr=log
        )
        while driver.status() != psutil.STATUS_ZOMBIE:
            for process in [driver, *driver.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, StopIteration):
                    cpu[process] = sum(process.cpu_times()[:2])
                    peak[process] = _peak_mib(process)
            time.sleep(_POLL)
        wall = time.perf_counter() - start
        os.sync()
        busy = _busy_seconds(bystanders) - busy
        if status := driver.wait():
            log.seek(0)
            raise subprocess.CalledProcessError(status, [*driver.args, log.read()[-3000:]])
    driver_mib = peak.pop(driver)
    worker_mib = max(peak.values(), default=0)
    return Cost(wall, busy, sum(cpu.values()), cpu[driver], driver_mib, worker_mib, len(cpu))


def _busy_seconds(bystanders: list[psutil.Process]) -> float:
    times = psutil.cpu_times()
    busy = times.user + times.nice + times.system + times.irq + times.softirq
    return busy - sum(sum(process.cpu_times()[:2]) for process in bystanders)


def _peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark, which no polling can miss."""
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return int(next(line for line in status if line.startswith("VmHWM")).split()[1]) / 1024
