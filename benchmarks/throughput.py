"""Memory, requests, bytes and growth, with the real command on Ray. Linux only.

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
from PIL import Image

from benchmarks import processes, scaling, slides, yardsticks
from benchmarks.bench import OUTPUTS, SIDES, WORKERS, Bench, show
from stainops.store.dataset import Dataset
from stainops.store.layout import CHUNK
from tests.support.patches import cut_patches, put_table

WARM_UP_SIDE = 4096
PATCH_COUNTS = (10_000, 100_000)
PATCH_SHARES = {
    "centre-a": 0.56,
    "centre-b": 0.44,
}  # The larger slide is as large as any in Camelyon17-WILDS.
PATCH_SIZE = (64, 64)
DIFFERENT_PATCHES = 500  # of a slide, which are then repeated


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
    floors = [yardsticks.Floors(path, dataset) for path in paths]
    show("slides, megapixels written", f"{len(paths)}, {megapixels:.0f}")
    for outputs in OUTPUTS:
        ours = bench.per_megapixel(costs[outputs], megapixels)
        floor = (
            1000
            * sum(f.decode() + sum(map(f.encode, OUTPUTS[outputs].split(","))) for f in floors)
            / megapixels
        )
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


def patches(bench: Bench) -> None:
    """Many tiny patches, with one worker and with start-up"""
    for count in PATCH_COUNTS:
        source, dest = bench.folder / f"patches-{count}", bench.folder / f"patches-{count}-out"
        run = "run", source, dest, "--patches", _write_patches(source, count), "--workers", 1
        for name, arguments in {"run": run, "run again": run, "tiles": ("tiles", dest)}.items():
            cost, objects = processes.stainops(*arguments), sum(path.is_file() for path in dest.rglob("*"))
            memory = f"driver {cost.driver_mib:.0f} MiB, worker {cost.worker_mib:.0f} MiB"
            show(f"{count:,} patches, {name}", f"{cost.process_cpu:.1f} CPU s, {memory}, {objects} objects")


def _write_patches(source: Path, count: int) -> Path:
    rows = []
    for seed, (centre, share) in enumerate(PATCH_SHARES.items()):
        (source / centre).mkdir(parents=True)
        paths = [f"{centre}/{number}.png" for number in range(round(share * count))]
        for path, patch in zip(paths, cut_patches(centre, seed, PATCH_SIZE, DIFFERENT_PATCHES), strict=False):
            Image.fromarray(patch).save(source / path)
        for path, earlier in zip(paths[DIFFERENT_PATCHES:], paths, strict=False):
            (source / path).hardlink_to(source / earlier)
        rows += ({"patch": path, "slide": centre, "label": n % 2} for n, path in enumerate(paths))
    return put_table(source / "patches.csv", rows)


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


MAIN = (real, s3, sparse)
SECTIONS = {section.__name__: section for section in (*MAIN, patches, *scaling.SECTIONS)}


def main() -> None:
    names = list(SECTIONS) if sys.argv[1:] == ["all"] else sys.argv[1:]
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}, or all")
    print(f"{'Real' if slides.DATA else 'Synthetic'} tissue, {os.cpu_count()} CPUs, NumPy {np.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        warm = bench.slide(WARM_UP_SIDE)[0]  # so that no timed run compiles anything
        processes.stainops(
            "run", warm, bench.dest, "--engine=inline", "--outputs=concentrations,normalized,tiff"
        )
        bench.start_up(WORKERS)
        for section in [SECTIONS[name] for name in names] or MAIN:
            print(f"{section.__name__}: {section.__doc__}", flush=True)
            section(bench)


if __name__ == "__main__":
    main()
