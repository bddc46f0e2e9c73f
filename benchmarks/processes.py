"""What a command costs, over every process that it starts."""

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
    driver_cpu: float
    driver_mib: float
    worker_mib: float
    """The largest peak of any other process."""
    processes: int


def stainops(*arguments: object) -> Cost:
    """Run the command. Ray kills its processes rather than waits for them, so each is watched from here."""
    cpu: dict[psutil.Process, float] = {}
    peak: dict[psutil.Process, float] = {}
    start = time.perf_counter()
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
        if status := driver.wait():
            log.seek(0)
            raise subprocess.CalledProcessError(status, [*driver.args, log.read()[-3000:]])
    driver_mib = peak.pop(driver)
    return Cost(wall, sum(cpu.values()), cpu[driver], driver_mib, max(peak.values(), default=0), len(cpu))


def _peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark, which no polling can miss."""
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return int(next(line for line in status if line.startswith("VmHWM")).split()[1]) / 1024
