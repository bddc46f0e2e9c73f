"""Random 256 px training tiles from a local store, beside tiffslide and torchstain on the source slide.

    python -m benchmarks.tiles

Both sides read the same tiles in the same order, in one thread, from files in the page cache.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tiffslide
import torch
from threadpoolctl import threadpool_limits
from torchstain import normalizers

from benchmarks import slides
from stainops import TileDataset, write_tiles
from tests.support.datasets import build_dataset

SIDE = 6144
SIZE = 256
TILES = 120
ROUNDS = 3
STRIDES = {"on the grid of `stainops tiles`": SIZE, "at any offset": 101}

Reader = Callable[[int], object]


def peers(slide: Path, tiles: TileDataset) -> dict[str, Reader]:
    """The usual recipe: read a region, and normalise it by Macenko's method."""
    source = tiffslide.TiffSlide(slide)
    with_torch, with_numpy = map(normalizers.MacenkoNormalizer, ("torch", "numpy"))

    def read(number: int) -> np.ndarray:
        tile = tiles.tile(number)
        return source.read_region((tile.x, tile.y), 0, (SIZE, SIZE), as_array=True)

    return {
        "tiffslide, torchstain (torch)": lambda number: with_torch.normalize(
            torch.from_numpy(read(number)).permute(2, 0, 1), stains=False
        ),
        "tiffslide, torchstain (numpy)": lambda number: with_numpy.normalize(read(number), stains=False),
    }


def milliseconds(read: Reader, numbers: Sequence[int]) -> float:
    """CPU time per tile, once the slide is open."""
    read(numbers[0])
    start = time.process_time()
    for number in numbers:
        read(number)
    return 1000 * (time.process_time() - start) / len(numbers)


def compare(slide: Path, stored: Path, bare: Path) -> None:
    tiles = TileDataset(stored)
    ours = {
        "stored RGB": tiles,
        "stored concentrations": TileDataset(stored, output="concentrations"),
        "augmented RGB": TileDataset(stored, augment=True),
        "RGB on the fly": TileDataset(bare, tiles=stored / "tiles.parquet"),
    }
    theirs = peers(slide, tiles)
    readers = theirs | {name: dataset.__getitem__ for name, dataset in ours.items()}
    numbers = np.random.default_rng(0).choice(len(tiles), TILES, replace=False).tolist()
    rounds = [[milliseconds(read, numbers) for read in readers.values()] for _ in range(ROUNDS)]
    costs = dict(zip(readers, np.median(rounds, axis=0), strict=True))
    best_peer = min(costs[name] for name in theirs)
    for name, cost in costs.items():
        print(f"  {name:<32} {cost:6.2f} CPU ms a tile {best_peer / cost:6.1f} x the faster peer")


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        slide, stored, bare = (Path(scratch, name) for name in ("slide.tiff", "stored", "bare"))
        slides.write_mosaic(slide, SIDE)
        build_dataset(slide, stored)
        build_dataset(slide, bare, outputs="none")
        for placing, stride in STRIDES.items():
            print(f"{'Real' if slides.DATA else 'Synthetic'} tissue, tiles {placing}")
            write_tiles(stored, size=SIZE, stride=stride, focus_samples=0)
            compare(slide, stored, bare)


if __name__ == "__main__":
    main()
