"""What a slide costs the driver, and how busy the driver keeps a wide cluster.

python -m benchmarks.driver cost    # real runs on two workers
python -m benchmarks.driver wide    # the real engine on 100 logical CPUs, with tasks that sleep; 12 GB
"""

import argparse
import logging
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from dask.task_spec import Task, TaskRef

import stainops
from stainops.engine import open_engine
from stainops.engine.cluster import connect
from stainops.engine.watchdog import block_done
from stainops.settings import Computing

BLOCK_SECONDS, ESTIMATE_SECONDS = 0.21, 0.5  # about what a worker spends on a block of `tiff`, and on a fit
GIGAPIXEL = 60  # blocks

# Dask on Ray loads pandas for an optimiser of data frames, which is unused and doubles a worker's memory.
_LIGHT_WORKERS = """import sys, types
sys.modules["ray.util.dask.optimizations"] = types.SimpleNamespace(dataframe_optimize=None)
"""


def cost(slides: int) -> None:
    """The driver's CPU time in whole runs, from the listing to the report, with a log line for each slide.

    It is the difference between a long run and a short one, which has the same start and the same end.
    """
    from tests.support.archives import put_long_slide

    with tempfile.TemporaryDirectory() as name, connect(None, cpus=2, gpus=0):
        folder = Path(name)
        logging.getLogger("stainops").addHandler(logging.FileHandler(folder / "log"))
        logging.getLogger("stainops").setLevel(logging.INFO)

        def run(content: bytes, count: int) -> np.ndarray:
            source = Path(tempfile.mkdtemp(dir=folder))
            for number in range(count):  # Each is a little different, so that none is another's duplicate.
                (source / f"{number}.tiff").write_bytes(content + bytes(number))
            start = np.array([time.process_time(), time.perf_counter()])
            assert stainops.run(source, f"{source}-out", outputs="tiff", workers=2).succeeded
            return np.array([time.process_time(), time.perf_counter()]) - start

        for blocks in (1, 16):
            content = put_long_slide(folder / f"{blocks}.tiff", blocks).read_bytes()
            run(content, 2)
            short, long = run(content, 8), run(content, 8 + slides)
            cpu, wall = 1000 * (long - short) / slides
            print(
                f"slides of {blocks} blocks: {cpu:.1f} CPU ms each in the driver, in {wall:.0f} ms",
                flush=True,
            )
        with open_engine(Computing()) as engine:
            start = time.process_time()
            list(engine.map(time.sleep, [10]))
            print(f"of which waiting costs {100 * (time.process_time() - start):.1f} CPU ms a second")


def _sleep(blocks: int, seconds: float) -> float:
    """Return the seconds that the blocks were to take, so that no delay counts as work."""
    for _ in range(blocks):
        time.sleep(seconds)
        block_done()
    return blocks * seconds


def _meet(folder: Path, count: int) -> None:
    """Wait until `count` processes are in this function."""
    (folder / f"{os.getpid()}.here").touch()
    while len(list(folder.glob("*.here"))) < count:
        time.sleep(2)


def _graph(blocks: int, length: int) -> dict[str, Task]:
    """Return a graph of the same shape as a slide's."""
    if blocks <= length:
        return {"slide": Task("slide", _sleep, blocks, BLOCK_SECONDS)}
    lengths = {f"run-{start}": min(length, blocks - start) for start in range(0, blocks, length)}
    runs = {key: Task(key, _sleep, count, BLOCK_SECONDS) for key, count in lengths.items()}
    return runs | {"slide": Task("slide", lambda *seconds: sum(seconds), *map(TaskRef, runs))}


def wide(slides: int, cpus: int) -> None:
    """The share of the CPUs' time spent in work, from the first slide's start to the last one's end."""
    start_up = tempfile.TemporaryDirectory()
    Path(start_up.name, "sitecustomize.py").write_text(_LIGHT_WORKERS)
    os.environ["PYTHONPATH"] = os.pathsep.join([start_up.name, str(Path.cwd())])
    # A few real cores must start all the workers, which Ray would also give a low priority.
    os.environ.update(
        RAY_worker_register_timeout_seconds="600",
        RAY_worker_niceness="0",
        RAY_worker_maximum_startup_concurrency="8",
    )
    sizes = np.random.default_rng(0).lognormal(np.log(GIGAPIXEL) - 0.125, 0.5, slides).astype(int).tolist()
    with start_up, connect(None, cpus=cpus, gpus=0), open_engine(Computing(workers=cpus)) as engine:
        estimators = engine.actors(partial, _sleep, 1)

        async def process(blocks: int) -> float:
            seconds = await estimators.ask(ESTIMATE_SECONDS)
            return seconds + await engine.compute(partial(_graph, blocks), "slide", blocks)

        async def start_worker(number: int) -> None:
            graph = {"meet": Task("meet", _meet, Path(start_up.name), cpus)}
            await engine.compute(lambda _: graph, "meet", 1)

        list(engine.map(start_worker, range(cpus)))
        print("Every CPU has a worker process.", flush=True)
        driver, start, busy, threads, marks = psutil.Process(), time.perf_counter(), 0.0, 0, []
        for ended in engine.map(process, sizes, weight=float):
            busy += sum(seconds for _, seconds in ended)
            marks += [time.process_time()] * len(ended)
            threads = max(threads, driver.num_threads())
        wall, half = time.perf_counter() - start, slides // 2
        print(
            f"{slides} slides in {wall:.0f} s, {cpus} CPUs {busy / wall / cpus:.1%} busy; "
            f"driver {1000 * (marks[half] - marks[0]) / half:.1f} CPU ms a slide in the first half, "
            f"{1000 * (marks[-1] - marks[0]) / slides:.1f} in all, {threads} threads, "
            f"{driver.memory_info().rss >> 20} MiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("section", choices=["cost", "wide"])
    parser.add_argument("--slides", type=int)
    parser.add_argument("--cpus", type=int, default=100)
    options = parser.parse_args()
    if options.section == "cost":
        cost(options.slides or 100)
    else:
        wide(options.slides or 24 * options.cpus, options.cpus)
