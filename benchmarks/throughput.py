"""Speed, memory, requests and bytes, each beside its yardstick from the same run. Linux only.

    python -m benchmarks.throughput [SECTION ...]

It needs about 30 GB of temporary space, and an otherwise idle machine.
"""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import stainops
from benchmarks import processes, slides, yardsticks
from benchmarks.processes import Cost
from stainops.archive.listing import list_slides
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.synthetic import write_slide
from tests.support.proxy import proxy_to
from tests.support.s3 import s3_server

SIDES = {"0.3": 17_321, "1": 31_623, "3": 54_773}  # by gigapixels
PEER_SIDE = 6144
ROUNDS = 3
LATENCY = 0.03


def show(measure: str, value: str) -> None:
    print(f"  {measure:<52} {value}", flush=True)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.dest = folder / "out"

    def slide(self, side: int, tissue_share: float = 1) -> tuple[Path, float]:
        path = self.folder / f"{side}/slide.tiff"
        return path, slides.write_mosaic(path, side, tissue_share)

    def run(self, source: Path, *options: object) -> Cost:
        shutil.rmtree(self.dest, ignore_errors=True)
        os.sync()
        return processes.stainops("run", source, self.dest, *options)

    def tiny_slides(self, count: int) -> Path:
        folder = self.folder / f"tiny-{count}"
        if not folder.exists():
            write_slide(folder / "0.tiff", slides.crops()[0][:320, :320], mpp=slides.MPP)
            for number in range(1, count):
                (folder / f"{number}.tiff").hardlink_to(folder / "0.tiff")
        return folder

    @cached_property
    def start_up(self) -> dict[int, Cost]:
        """By workers: a whole run on one tiny slide for each, once the compiled code is cached."""
        self.run(self.tiny_slides(1))
        return {workers: self.run(self.tiny_slides(workers), "--workers", workers) for workers in (1, 2)}

    def speed(self) -> None:
        """CPU per tissue megapixel, in rounds, because a shared machine's speed drifts"""
        idle = self.start_up[2]
        show("start-up, left out below", f"{idle.wall:.1f} s, {idle.cpu:.1f} CPU s")
        (path, megapixels), (small, few) = self.slide(SIDES["1"]), self.slide(PEER_SIDE)
        rounds = []
        for _ in range(ROUNDS):
            ours = 1000 * (self.run(path, "--workers", 2).cpu - idle.cpu) / megapixels
            floor = 1000 * yardsticks.floor_seconds(path, Dataset.open(self.dest)) / megapixels
            peers = yardsticks.peer_seconds(small, self.folder / "peer", Dataset.open(self.dest))
            backend = min(peers, key=peers.__getitem__)
            peer = 1000 * peers[backend] / few
            show(f"CPU ms/Mpx: ours, floor, peer ({backend})", f"{ours:.1f}, {floor:.1f}, {peer:.1f}")
            rounds.append((ours / floor, peer / ours))
        show("medians: ours / floor, peer / ours", "{:.2f}, {:.1f}".format(*np.median(rounds, axis=0)))

    def growth(self) -> None:
        """Time and memory as the slide grows, start-up apart"""
        sizes = {f"{gigapixels} Gpx": (side, 1.0) for gigapixels, side in SIDES.items()}
        for name, size in (sizes | {"100,000 px square, 2% tissue": (100_000, 0.02)}).items():
            path, megapixels = self.slide(*size)
            show(name, _described(self.run(path, "--workers", 2), self.start_up[2], megapixels))

    def workers(self) -> None:
        """Two workers against one, start-up apart"""
        for name, source in [
            ("one 3 Gpx slide", self.slide(SIDES["3"])[0]),
            ("600 tiny slides", self.tiny_slides(600)),
        ]:
            one, two = (self.run(source, "--workers", n).wall - self.start_up[n].wall for n in (1, 2))
            show(name, f"{one:.1f} s / {two:.1f} s = {one / two:.2f}")

    def estimate(self) -> None:
        """A default estimate"""
        stainops.fit(slides.crops()[0])
        for side, share in [(SIDES["0.3"], 1), (SIDES["3"], 1), (100_000, 0.02)]:
            path, start = self.slide(side, share)[0], time.process_time()
            stainops.fit(path)
            show(f"{side:,} px square, {share:.0%} tissue", f"{time.process_time() - start:.2f} CPU s")

    def size(self) -> None:
        """Bytes at level 0, both outputs together, over the crops"""
        crops = slides.crops()
        (source := self.folder / "crops").mkdir()
        for number, crop in enumerate(crops):
            Image.fromarray(crop).save(source / f"{number}.png", compress_level=1)
        self.run(source)
        stored = sum(path.stat().st_size for path in self.dest.glob("slides/*/*/0/c/0/*/*"))
        show("per pixel", f"{stored / sum(crop.size // 3 for crop in crops):.2f}")
        show(
            "per tissue pixel (mean RGB under 220)",
            f"{stored / sum((c.mean(2) < 220).sum() for c in crops):.2f}",
        )

    def s3(self) -> None:
        """A 1 Gpx slide from bucket to bucket, through a proxy"""
        path, megapixels = self.slide(SIDES["1"])
        with tifffile.TiffFile(path) as tiff:
            needed = sum(tiff.pages[0].databytecounts)
        with s3_server(self.folder / "s3") as server, proxy_to(server) as proxy:
            bucket = server.new_bucket()
            server.upload(path.parent, f"{bucket}/in")
            os.environ.update(server.environment, AWS_ENDPOINT_URL=proxy.endpoint)
            costs = []
            for proxy.delay in (0, LATENCY):
                proxy.requests.clear()
                os.sync()
                costs.append(processes.stainops("run", f"{bucket}/in", f"{bucket}/out{len(costs)}"))
        walls = [cost.wall for cost in costs]
        show("without the delay, start-up apart", _described(costs[0], self.start_up[2], megapixels))
        reads = [request.size for request in proxy.requests if "/in/" in request.path]
        shards = [request for request in proxy.requests if "/c/0/" in request.path]
        methods = Counter(request.method for request in shards)
        show("bytes fetched / level 0's tiles", f"{sum(reads) / needed:.2f}, in {len(reads):,} requests")
        show("requests for shards", f"{dict(methods)} for {len({request.path for request in shards})} shards")
        show(
            f"with {LATENCY * 1000:.0f} ms a request / without",
            f"{walls[1]:.1f} s / {walls[0]:.1f} s = {walls[1] / walls[0]:.2f}",
        )

    def many(self) -> None:
        """Many small slides"""
        for count in (200, 2000):
            cost = self.run(self.tiny_slides(count))
            rate = count / (cost.wall - self.start_up[2].wall)
            each = 1000 * (cost.driver_cpu - self.start_up[2].driver_cpu) / count
            driver = f"driver {cost.driver_mib:.0f} MiB and {each:.1f} CPU ms a slide"
            show(f"{count:,} tiny slides", f"{rate:.0f} a second, {driver}")

    def idle(self) -> None:
        """A run with nothing new, on a bucket whose index holds 20,000 slides (one real row, repeated)"""
        with s3_server(self.folder / "s3-idle") as server, proxy_to(server) as proxy:
            bucket = server.new_bucket()
            os.environ.update(server.environment)
            server.upload(self.tiny_slides(1), f"{bucket}/in")
            processes.stainops("run", f"{bucket}/in", f"{bucket}/out")
            source, index = Location.parse(f"{bucket}/in"), Index(Dataset.open(f"{bucket}/out"))
            concurrently(lambda number: (source / f"{number}.tiff").write(b"."), range(1, 20_000))
            [row] = index.sorted_rows()
            for slide in list_slides(source, exclude=None, memo={}):
                index.put(row.replace(slide_id=slide.id, source=slide.url, source_version=slide.version))
            index.save()
            index.settle()
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            cost = processes.stainops("run", f"{bucket}/in", f"{bucket}/out")
        show("requests, processes", f"{len(proxy.requests)}, {cost.processes}")
        show("time, driver", f"{cost.wall:.1f} s, {cost.driver_mib:.0f} MiB")


def _described(cost: Cost, idle: Cost, megapixels: float) -> str:
    return (
        f"{1000 * (cost.cpu - idle.cpu) / megapixels:.1f} CPU ms/Mpx, {cost.wall - idle.wall:.1f} s, "
        f"worker {cost.worker_mib:.0f} MiB, driver {cost.driver_mib:.0f} MiB "
        f"and {1000 * (cost.driver_cpu - idle.driver_cpu) / megapixels:.2f} CPU ms/Mpx"
    )


SECTIONS = ("speed", "growth", "workers", "estimate", "size", "s3", "many", "idle")


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    print(f"{'Real' if slides.DATA else 'Synthetic'} tissue, {os.cpu_count()} CPUs, NumPy {np.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for name in sys.argv[1:] or SECTIONS:
            section = getattr(bench, name)
            print(f"{name}: {section.__doc__}", flush=True)
            section()


if __name__ == "__main__":
    main()
