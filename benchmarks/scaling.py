"""The longer sections of the throughput benchmark: larger slides, more workers, more slides."""

import time

from PIL import Image

import stainops
from benchmarks import processes, slides
from benchmarks.bench import OUTPUTS, SIDES, WORKERS, Bench, show
from stainops.archive.listing import list_slides
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.index import Index

LATENCY = 0.03


def growth(bench: Bench) -> None:
    """Time and memory as the slide grows"""
    for gigapixels, side in SIDES.items():
        path, megapixels = bench.slide(side)
        for outputs in OUTPUTS:
            show(f"{gigapixels} Gpx, {outputs}", bench.described(bench.run(path, outputs), megapixels))


def workers(bench: Bench) -> None:
    """Two workers against one"""
    sources = {"one 1 Gpx slide": bench.slide(SIDES["1"])[0], "600 tiny slides": bench.tiny_slides(600)}
    for name, source in sources.items():
        one, two = (bench.run(source, workers=n).wall - bench.start_up(n).wall for n in (1, 2))
        show(name, f"{one:.1f} s / {two:.1f} s = {one / two:.2f}")


def estimate(bench: Bench) -> None:
    """A default estimate"""
    stainops.fit(slides.crops()[0])
    for side, share in [(SIDES["0.3"], 1), (SIDES["3"], 1), (100_000, 0.02)]:
        path, start = bench.slide(side, share)[0], time.process_time()
        stainops.fit(path)
        show(f"{side:,} px square, {share:.0%} tissue", f"{time.process_time() - start:.2f} CPU s")


def size(bench: Bench) -> None:
    """Bytes at level 0, the default outputs together, over the crops"""
    crops = slides.crops()
    (source := bench.folder / "crops").mkdir()
    for number, crop in enumerate(crops):
        Image.fromarray(crop).save(source / f"{number}.png", compress_level=1)
    bench.run(source)
    stored = sum(path.stat().st_size for path in bench.dest.glob("slides/*/*/0/c/0/*/*"))
    tissue = sum((crop.mean(2) < 220).sum() for crop in crops)
    show("per pixel", f"{stored / sum(crop.size // 3 for crop in crops):.2f}")
    show("per tissue pixel (mean RGB under 220)", f"{stored / tissue:.2f}")


def latency(bench: Bench) -> None:
    """A 0.3 Gpx slide from bucket to bucket, with and without a delay on every request"""
    with bench.bucket_with(bench.slide(SIDES["0.3"])[0].parent) as (bucket, proxy):
        walls = []
        for proxy.delay in (LATENCY, 0):
            walls.append(processes.stainops("run", f"{bucket}/in", f"{bucket}/out{len(walls)}").wall)
    show(f"with {LATENCY * 1000:.0f} ms / without", "{:.1f} s / {:.1f} s".format(*walls))


def many(bench: Bench) -> None:
    """Many small slides"""
    idle = bench.start_up(WORKERS)
    for count in (200, 2000):
        cost = bench.run(bench.tiny_slides(count))
        each = 1000 * (cost.driver_cpu - idle.driver_cpu) / count
        driver = f"driver {cost.driver_mib:.0f} MiB and {each:.1f} CPU ms a slide"
        show(f"{count:,} tiny slides", f"{count / (cost.wall - idle.wall):.0f} a second, {driver}")


def idle(bench: Bench) -> None:
    """A run with nothing new, on a bucket whose index holds 20,000 slides (one real row, repeated)"""
    with bench.bucket_with(bench.tiny_slides(1)) as (bucket, proxy):
        processes.stainops("run", f"{bucket}/in", f"{bucket}/out", "--engine", "inline")
        source, index = Location.parse(f"{bucket}/in"), Index(Dataset.open(f"{bucket}/out"))
        concurrently(lambda number: (source / f"{number}.tiff").write(b"."), range(1, 20_000))
        [row] = index.sorted_rows()
        for slide in list_slides(source, exclude=None, header_cache={}):
            place = {"slide_id": slide.id, "source": slide.url, "source_version": slide.version}
            unique = {"source_placement": slide.placement, "source_digest": slide.id, "glass": None}
            unique |= {"source_key": slide.id}
            index.put(slide.id, row.replace(**place, **unique))
        index.save()
        index.end()
        lines = (f"{slide_id},patient{n // 2},{n // 2 % 2}\n" for n, slide_id in enumerate(index.rows))
        table = Location.parse(f"{bucket}/cohort.csv")
        table.write(f"slide,patient,label\n{''.join(lines)}".encode())
        processes.stainops("run", f"{bucket}/in", f"{bucket}/out", "--table", table.url)
        for name, options in {"no table": (), "the same table": ("--table", table.url)}.items():
            proxy.requests.clear()
            cost = processes.stainops("run", f"{bucket}/in", f"{bucket}/out", *options)
            counts = f"{len(proxy.requests)} requests, {cost.processes} processes"
            show(name, f"{counts}, {cost.wall:.1f} s, driver {cost.driver_mib:.0f} MiB")


SECTIONS = (growth, workers, estimate, size, latency, many, idle)
