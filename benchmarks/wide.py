"""Everything that users wait for, on 40x Aperio slides, each beside its floor and a peer. Linux only.

    python -m benchmarks.wide [--scale FACTOR] [--every-output]

It prints the tables of docs/performance.md. Each codec has a process of its own, which does the work with the
inline engine, on a disk and then on a local S3 server, and counts its own CPU time. What starting a command
and using Ray add is measured afterwards, and needs an otherwise idle machine.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import stainops
from benchmarks import processes, slides
from benchmarks.bench import WORKERS, Bench
from benchmarks.yardsticks import EXPORT_QUALITY, Floors, Peers, checksum_floor, cpu_seconds, exhaust
from stainops.curation.export import export
from stainops.curation.verify import verify
from stainops.storage import Location
from stainops.store.dataset import Dataset
from tests.support.datasets import run_here
from tests.support.s3 import MINIO, S3Server, s3_server

MEGAPIXELS = {"JPEG": 320, "JPEG 2000": 110}  # of tissue
TISSUE_SHARE = 0.8
SIZE, MPP = 224, 0.5
DEFAULT = "concentrations,normalized"
READS = {"in order": 120, "at random": 40}  # tiles in one try
READ_TRIES = 2

_WARM_UP_SIDE = 1200
_ENCODER = """
import torch

def features():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""


class Row(NamedTuple):
    """The CPU time of one task, in the unit of its table."""

    task: str
    disk: float
    s3: float
    floor: float = math.nan
    peer: float = math.nan


class Workload:
    """One slide, on a disk and in a bucket. Its methods time a task in both places."""

    def __init__(self, folder: Path, server: S3Server, codec: str, side: int) -> None:
        self.folder, self.source, self.dest = folder, folder / "in/slide.svs", folder / "out"
        slides.write_aperio(self.source, side, codec, TISSUE_SHARE)
        server.upload(self.source.parent, f"{(bucket := server.new_bucket())}/in")
        self.places = str(folder), bucket
        self.slide_rows: list[Row] = []
        self.tile_rows: list[Row] = []

    def warm_up(self) -> None:
        for mpp in (None, MPP):
            self._time(partial(_run, f"{DEFAULT},tiff", mpp))
            self._time(_index)
            self._time(self._embed)
            self._clear()

    def measure(self, outputs: Sequence[str]) -> None:
        for mpp in (None, MPP):
            for output in ("none", *outputs):
                self.run(output, mpp)
                if output == "none" or (output, mpp) == (DEFAULT, MPP):
                    self.index(output, mpp)
                    self.tile_rows += self.read(output, mpp)
                if (output, mpp) == ("none", None):
                    self.embed()
                if (output, mpp) == (DEFAULT, None):
                    self.export_and_verify()
                self._clear()

    def run(self, outputs: str, mpp: float | None) -> None:
        row = Row(_run_name(outputs, mpp), *self._time(partial(_run, outputs, mpp)))
        self.floors = Floors(self.source, dataset := Dataset.open(self.dest))
        self.peers = Peers(self.source, dataset, self.folder / "peer")
        if outputs != "none":
            floor = self.floors.decode() + sum(map(self.floors.encode, outputs.split(",")))
            row = row._replace(floor=floor, peer=self.peers.write(outputs.split(",")))
        self.slide_rows.append(row)

    def index(self, outputs: str, mpp: float | None) -> None:
        seconds = self._time(_index)
        if (outputs, mpp) == ("none", None):
            self.slide_rows.append(Row("`tiles`", *seconds))
        index = pq.read_table(self.dest / "tiles.parquet")
        self.corners, self.span = np.column_stack([index["x"], index["y"]]), index["span"][0].as_py()

    def read(self, outputs: str, mpp: float | None) -> Iterator[Row]:
        """Yield the ms a tile, in each order. Every try opens the slide again, and reads other tiles."""
        rng, total = np.random.default_rng(0), len(self.corners)
        pixels = "Stored pixels" if outputs != "none" else "Nothing stored"
        for order, count in READS.items():
            tries, count, in_order = [], min(count, total), order == "in order"
            for _ in range(READ_TRIES):
                start = rng.integers(total - count + 1)
                numbers = np.arange(start, start + count) if in_order else rng.permutation(total)[:count]
                corners = self.corners[numbers]
                ours = [_read_tiles(f"{place}/out", numbers.tolist()) for place in self.places]
                floor = self.floors.decode_under(corners, self.span)
                peer = self.peers.read_tiles(corners, self.span, SIZE)
                tries.append([*ours, floor if outputs == "none" else math.nan, peer])
            task = f"{pixels}{f', `--mpp {mpp}`' if mpp else ''}, {order}"
            yield Row(task, *1000 * np.min(tries, axis=0) / count)

    def embed(self) -> None:
        floor = self.floors.decode_under(self.corners, self.span)
        peer = self.tile_rows[0].peer / 1000 * len(self.corners)
        self.slide_rows.append(Row("`embed`, nothing stored", *self._time(self._embed), floor, peer))

    def export_and_verify(self) -> None:
        def export_all(place: str) -> None:
            (result,) = export(f"{place}/out", ["*"], f"{place}/export", quality=EXPORT_QUALITY)
            assert not result.failure, result

        floor = self.floors.decompress("normalized") + self.floors.encode("tiff", EXPORT_QUALITY)
        self.slide_rows.append(Row("`export`", *self._time(export_all), floor, self.peers.export()))
        seconds = self._time(lambda place: list(verify(Dataset.open(f"{place}/out"))))
        floor, peer = checksum_floor(self.dest / "slides"), self.peers.verify(DEFAULT.split(","))
        self.slide_rows.append(Row("`verify`", *seconds, floor, peer))

    def _embed(self, place: str) -> None:
        (encoder := self.folder / "mean.py").write_text(_ENCODER)
        assert stainops.embed(f"{place}/out", f"{encoder}:features", engine="inline").written == 1

    def _clear(self) -> None:
        """Delete what was written, to save space."""
        for place, name in itertools.product(self.places, ("out", "export")):
            Location.parse(f"{place}/{name}", "dest").delete_tree()

    def _time(self, work: Callable[[str], object]) -> list[float]:
        return [cpu_seconds(partial(work, place)) for place in self.places]


def _run_name(outputs: str, mpp: float | None) -> str:
    return f"`run{'' if outputs == DEFAULT else f' --outputs {outputs}'}{f' --mpp {mpp}' if mpp else ''}`"


def _run(outputs: str, mpp: float | None, place: str) -> None:
    run_here(f"{place}/in", f"{place}/out", outputs=outputs, mpp=mpp)


def _index(place: str) -> None:
    stainops.write_tiles(f"{place}/out", size=SIZE, mpp=MPP)


def _read_tiles(dest: str, numbers: Sequence[int]) -> float:
    tiles = stainops.TileDataset(dest)
    tiles[max(numbers[0] - 1, 0)]  # This opens the slide.
    return cpu_seconds(lambda: exhaust(tiles[number] for number in numbers))


def measure_codec(codec: str, folder: Path, side: int, outputs: Sequence[str]) -> tuple[list[Row], list[Row]]:
    """Return the rows for whole slides and for tiles. A tiny slide first pays for imports and compilation."""
    with s3_server(folder / "s3") as server:
        os.environ.update(server.environment)
        Workload(folder / "warm-up", server, codec, _WARM_UP_SIDE).warm_up()
        workload = Workload(folder / "timed", server, codec, side)
        workload.measure(outputs)
    return workload.slide_rows, workload.tile_rows


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    def text(cell: str | float) -> str:
        return cell if isinstance(cell, str) else "" if math.isnan(cell) else f"{cell:.{1 + (cell < 10)}f}"

    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    print(*(f"| {' | '.join(map(text, row))} |" for row in rows), "", sep="\n", flush=True)


def print_slides(title: str, rows: Sequence[Row]) -> None:
    """Print the tasks on whole slides. The first row is the fit, which is a part of every run."""
    fit = rows[0].disk

    def cells(row: Row) -> list[str | float]:
        without_fit = (row.disk - fit) / row.floor if row.task.startswith("`run") else math.nan
        return [*row, row.disk / row.floor, without_fit, row.peer / row.disk, row.s3 / row.disk]

    ratios = "Disk / floor", "Less the fit", "Peer / disk", "S3 / disk"
    print_table([title, "Disk", "S3", "Floor", "Peer", *ratios], [*map(cells, rows)])


def print_tiles(title: str, rows: Sequence[Row]) -> None:
    cells = [[*row, row.disk / row.floor, row.peer / row.disk] for row in rows]
    print_table([title, "Disk", "S3", "Floor", "OpenSlide", "Disk / floor", "OpenSlide / disk"], cells)


def print_commands(bench: Bench, source: Path, inline_seconds: float) -> None:
    """Print the start-up of the real command, and a run on Ray beside the same work inline."""
    inline = processes.stainops("run", bench.tiny_slides(WORKERS), bench.folder / "tiny", "--engine=inline")
    idle, on_ray = bench.start_up(WORKERS), bench.run(source, "tiff")
    rows = [
        ["Two tiny slides, `--engine inline`", inline.wall, inline.cpu, math.nan],
        ["Two tiny slides, on Ray", idle.wall, idle.cpu, math.nan],
        [
            "The JPEG slide as `tiff` on Ray, less the row above",
            on_ray.wall - idle.wall,
            on_ray.cpu - idle.cpu,
            (on_ray.cpu - idle.cpu) / inline_seconds,
        ],
    ]
    print_table(["`stainops run` from the shell", "Seconds", "CPU s", "CPU / inline"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1, help="Multiply the slides' areas by this.")
    parser.add_argument("--every-output", action="store_true", help="Also write each lossless image alone.")
    arguments = parser.parse_args()
    outputs = [DEFAULT, "tiff", *(DEFAULT.split(",") if arguments.every_output else ())]
    areas = {codec: arguments.scale * megapixels for codec, megapixels in MEGAPIXELS.items()}
    print(
        f"{'Real' if slides.DATA else 'Synthetic'} tissue, S3 by {'MinIO' if MINIO else 'moto'}\n", flush=True
    )

    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(len(areas), multiprocessing.get_context("spawn")) as pool:
            sides = {codec: round(1000 * math.sqrt(area / TISSUE_SHARE)) for codec, area in areas.items()}
            futures = {c: pool.submit(measure_codec, c, Path(scratch, c), sides[c], outputs) for c in areas}
            results = {codec: future.result() for codec, future in futures.items()}
        for codec, (_, rows) in results.items():
            print_tiles(f"{codec}, CPU ms a tile", rows)
        for codec, (rows, _) in results.items():
            print_slides(f"{codec}, {areas[codec]:.0f} Mpx of tissue, CPU s", rows)
        tiff = next(row for row in results["JPEG"][0] if row.task == _run_name("tiff", None))
        print_commands(Bench(Path(scratch)), Path(scratch, "JPEG/timed/in"), tiff.disk)


if __name__ == "__main__":
    main()
