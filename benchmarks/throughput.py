"""Speed, memory, requests and bytes, each beside its yardstick from the same run. Linux only.

    python -m benchmarks.throughput [SECTION ... | all]

It needs an otherwise idle machine, and about 20 GB of temporary space; 30 GB for `all`.
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tifffile

from benchmarks import processes, scaling, slides, yardsticks
from benchmarks.bench import OUTPUTS, SIDES, WORKERS, Bench, show
from stainops.store.dataset import Dataset
from stainops.store.layout import CHUNK

PEER_SIDE = 4096
ROUNDS = 3


def speed(bench: Bench) -> None:
    """CPU ms per megapixel of a 1 Gpx slide, in rounds, because a shared machine's speed drifts"""
    idle = bench.start_up(WORKERS)
    show("start-up, left out of all below", f"{idle.wall:.1f} s, {idle.cpu:.1f} CPU s")
    (path, megapixels), (small, few) = bench.slide(SIDES["1"]), bench.slide(PEER_SIDE)
    rounds = []
    for number in range(1, ROUNDS + 1):
        tiff = bench.run(path, "tiff")
        tiff_bytes = _bytes(bench.dest)
        default, dataset = bench.run(path), Dataset.open(bench.dest)
        floors = yardsticks.floor_seconds(path, dataset)
        figures = {
            "default": bench.per_megapixel(default, megapixels),
            "its floor": 1000 * floors["default"] / megapixels,
            "peer": 1000 * yardsticks.peer_seconds(small, bench.folder / "peer", dataset) / few,
            "tiff": bench.per_megapixel(tiff, megapixels),
            "tiff's floor": 1000 * floors["tiff"] / megapixels,
        }
        show(f"round {number}", ", ".join(f"{name} {value:.1f}" for name, value in figures.items()))
        rounds.append(list(figures.values()))
    ours, floor, peer, ours_tiff, tiff_floor = np.transpose(rounds)
    show(
        "medians", ", ".join(f"{name} {m:.1f}" for name, m in zip(figures, np.median(rounds, 0), strict=True))
    )
    show("peer / default", f"{np.median(peer / ours):.1f}")
    show("default / floor", f"{np.median(ours / floor):.2f}")
    show("tiff / floor", f"{np.median(ours_tiff / tiff_floor):.2f}")
    show("share of the CPU in the command's own processes", f"{default.process_cpu / default.cpu:.0%}")
    for name, cost, size in (("default", default, _bytes(bench.dest)), ("tiff", tiff, tiff_bytes)):
        show(
            name,
            f"{bench.described(cost, megapixels)}, DEST {size / path.stat().st_size:.2f} × the source",
        )


def real(bench: Bench) -> None:
    """The real H&E slides of STAINOPS_TEST_DATA in one run, per megapixel written"""
    if not slides.DATA:
        return show("skipped", "no real slides")
    (source := bench.folder / "real").mkdir()
    for path in Path(slides.DATA).resolve().glob("whole/he_*.tif"):
        (source / path.name).symlink_to(path)
    costs, sizes = {}, {}
    for outputs in reversed(OUTPUTS):  # the floors need the default's dataset
        costs[outputs], sizes[outputs] = bench.run(source, outputs), _bytes(bench.dest)
    dataset, paths = Dataset.open(bench.dest), sorted(source.iterdir())
    megapixels = sum(dataset.finished_plan(path.name).layout().kept.sum() for path in paths) * CHUNK**2 / 1e6
    floors = [yardsticks.floor_seconds(path, dataset) for path in paths]
    show("slides, megapixels written", f"{len(paths)}, {megapixels:.0f}")
    for outputs in OUTPUTS:
        ours = bench.per_megapixel(costs[outputs], megapixels)
        floor = 1000 * sum(seconds[outputs] for seconds in floors) / megapixels
        size = f"DEST {sizes[outputs] / _bytes(source):.2f} × the source"
        show(outputs, f"{ours:.1f} CPU ms/Mpx / floor {floor:.1f} = {ours / floor:.2f}, {size}")
    return None


def s3(bench: Bench) -> None:
    """A 1 Gpx slide from bucket to bucket, through a proxy that counts requests, and then on the disk"""
    path, megapixels = bench.slide(SIDES["1"])
    with tifffile.TiffFile(path) as tiff:
        needed = sum(tiff.pages[0].databytecounts)
    costs = []
    for source in (bench.tiny_slides(2 * WORKERS), path.parent):  # more workers start, to wait on storage
        with bench.bucket_with(source) as (bucket, proxy):
            os.sync()
            costs.append(processes.stainops("run", f"{bucket}/in", f"{bucket}/out", "--workers", WORKERS))
    idle, remote = costs
    ours, local = (
        1000 * (remote.cpu - idle.cpu) / megapixels,
        bench.per_megapixel(bench.run(path), megapixels),
    )
    show("start-up on S3, left out", f"{idle.wall:.1f} s, {idle.cpu:.1f} CPU s")
    show("worker, driver", f"{remote.worker_mib:.0f} MiB, {remote.driver_mib:.0f} MiB")
    show("S3 / local", f"{ours:.1f} / {local:.1f} = {ours / local:.2f}")
    reads = [request.size for request in proxy.requests if "/in/" in request.path]
    shards = [request for request in proxy.requests if "/c/0/" in request.path]
    methods = Counter(request.method for request in shards)
    show("bytes fetched / level 0's tiles", f"{sum(reads) / needed:.2f}, in {len(reads):,} requests")
    show("requests for shards", f"{dict(methods)} for {len({request.path for request in shards})} shards")
    show("all requests", f"{dict(Counter(request.method for request in proxy.requests))}")


def sparse(bench: Bench) -> None:
    """A 10 Gpx slide, of which 2% is tissue: memory stays flat, and glass costs almost nothing"""
    path, megapixels = bench.slide(100_000, 0.02)
    for outputs in OUTPUTS:
        cost = bench.run(path, outputs)
        show(outputs, f"{bench.described(cost, megapixels)}, DEST {_bytes(bench.dest) / 1e6:,.0f} MB")


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


MAIN = (speed, real, s3, sparse)
SECTIONS = {section.__name__: section for section in (*MAIN, *scaling.SECTIONS)}


def main() -> None:
    names = list(SECTIONS) if sys.argv[1:] == ["all"] else sys.argv[1:]
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}, or all")
    print(f"{'Real' if slides.DATA else 'Synthetic'} tissue, {os.cpu_count()} CPUs, NumPy {np.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        warm = bench.slide(PEER_SIDE)[0]  # so that no timed run compiles anything
        processes.stainops(
            "run", warm, bench.dest, "--engine=inline", "--outputs=concentrations,normalized,tiff"
        )
        bench.start_up(WORKERS)
        for section in [SECTIONS[name] for name in names] or MAIN:
            print(f"{section.__name__}: {section.__doc__}", flush=True)
            section(bench)


if __name__ == "__main__":
    main()
