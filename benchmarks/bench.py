"""The slides, runs and start-up costs that the sections of the throughput benchmark share."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import processes, slides
from benchmarks.processes import Cost
from stainops.synthetic import write_slide
from tests.support.proxy import Proxy, proxy_to
from tests.support.s3 import s3_server

SIDES = {"0.3": 17_321, "1": 31_623, "3": 54_773}  # by gigapixels
OUTPUTS = {"default": "concentrations,normalized", "tiff": "tiff"}
WORKERS = 2

_TINY = 320


def show(measure: str, value: str) -> None:
    print(f"  {measure:<52} {value}", flush=True)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.dest = folder / "out"
        self.slide, self.start_up = cache(self._slide), cache(self._start_up)

    def run(self, source: Path, outputs: str = "default", workers: int = WORKERS) -> Cost:
        """A whole run into an empty `dest`."""
        shutil.rmtree(self.dest, ignore_errors=True)
        os.sync()
        return processes.stainops(
            "run", source, self.dest, "--outputs", OUTPUTS[outputs], "--workers", workers
        )

    def per_megapixel(self, cost: Cost, megapixels: float) -> float:
        """CPU ms, start-up apart."""
        return 1000 * (cost.cpu - self.start_up(WORKERS).cpu) / megapixels

    def described(self, cost: Cost, megapixels: float) -> str:
        return (
            f"{self.per_megapixel(cost, megapixels):.1f} CPU ms/Mpx, "
            f"{cost.wall - self.start_up(WORKERS).wall:.1f} s, "
            f"worker {cost.worker_mib:.0f} MiB, driver {cost.driver_mib:.0f} MiB"
        )

    def tiny_slides(self, count: int) -> Path:
        """A folder of slides that all differ, since a copy would not be processed like the others."""
        folder = self.folder / f"tiny-{count}"
        if not folder.exists():
            folder.mkdir()
            crops, rng = slides.crops(), np.random.default_rng(0)
            for number in range(count):
                crop = crops[number % len(crops)]
                y, x = rng.integers(0, len(crop) - _TINY, 2)
                write_slide(folder / f"{number}.tiff", crop[y : y + _TINY, x : x + _TINY], mpp=slides.MPP)
        return folder

    @contextmanager
    def bucket_with(self, source: Path) -> Iterator[tuple[str, Proxy]]:
        """A new server's bucket, with the files of `source` under in/. Commands go through the proxy."""
        with s3_server(folder := self.folder / "s3") as server, proxy_to(server) as proxy:
            server.upload(source, f"{(bucket := server.new_bucket())}/in")
            os.environ.update(server.environment, AWS_ENDPOINT_URL=proxy.endpoint)
            yield bucket, proxy
        shutil.rmtree(folder, ignore_errors=True)

    def _slide(self, side: int, tissue_share: float = 1) -> tuple[Path, float]:
        """A mosaic, and its megapixels of tissue."""
        path = self.folder / f"{side}/slide.tiff"
        return path, slides.write_mosaic(path, side, tissue_share)

    def _start_up(self, workers: int) -> Cost:
        """The cheaper of two runs with a tiny slide for each worker: a cold start would flatter us."""
        runs = (self.run(self.tiny_slides(workers), workers=workers) for _ in range(2))
        return min(runs, key=lambda cost: cost.cpu)
