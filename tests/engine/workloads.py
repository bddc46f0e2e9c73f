"""Work for the engine's tests. Ray's workers import it."""

import os
import time
import uuid
from functools import partial
from pathlib import Path

from dask.task_spec import Task, TaskRef

from stainops.engine.watchdog import block_done, restart_timeout
from stainops.errors import UnreadableError


class Caller:
    """An actor that calls what it is given."""

    def __call__(self, function):
        return function()


class Tally:
    """An actor that says who it is, and how many calls it has had."""

    def __init__(self, factor=1):
        self.name, self.factor, self.calls = uuid.uuid4().hex, factor, 0

    def __call__(self, number):
        self.calls += 1
        time.sleep(0.05)
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
        return {"name": self.name, "calls": self.calls, "value": self.factor * number, "gpu": gpu}


def add(*numbers):
    return sum(numbers)


def tree(leaves):
    """A graph whose `top` is the sum of what the leaves return, by way of a sum for every three."""
    graph = {f"leaf-{i}": Task(f"leaf-{i}", leaf) for i, leaf in enumerate(leaves)}
    refs = list(map(TaskRef, graph))
    sums = {f"sum-{i}": Task(f"sum-{i}", add, *refs[i : i + 3]) for i in range(0, len(refs), 3)}
    return graph | sums | {"top": Task("top", add, *map(TaskRef, sums))}


def saved_blocks(folder, numbers, seconds):
    """Work through blocks, skipping those that are saved. Each leaves a file with the ID of its process."""
    for number in numbers:
        if not (file := Path(folder) / str(number)).exists():
            time.sleep(seconds)
            file.write_text(str(os.getpid()))
        block_done()
    return len(numbers)


def runs_of(folder, blocks, seconds, length):
    """The graph of some blocks, in runs of `length`."""
    starts = range(0, blocks, length)
    return tree([partial(saved_blocks, folder, range(blocks)[i : i + length], seconds) for i in starts])


def noted(folder, value=1):
    """Leave a file, by which a test can count the calls."""
    (Path(folder) / uuid.uuid4().hex).touch()
    return value


def crowd(folder):
    """How many calls of this function were under way, at most, during this one."""
    (mark := Path(folder) / uuid.uuid4().hex).touch()
    time.sleep(0.1)
    present = len(list(Path(folder).iterdir()))
    mark.unlink()
    return present


def meet(folder, calls):
    """Wait until this many calls are under way, and so each has a worker."""
    noted(folder)
    while len(list(Path(folder).iterdir())) < calls:
        time.sleep(0.05)
    return 1


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return 1


def refuse():
    raise UnreadableError("a reason")


def crash(folder, times):
    noted(folder)
    if len(list(Path(folder).iterdir())) <= times:
        os._exit(1)
    return 1


def hang(folder, times):
    noted(folder)
    if len(list(Path(folder).iterdir())) <= times:
        restart_timeout(0.2)
        time.sleep(100)
    return 1
