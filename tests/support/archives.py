"""Small synthetic archives, and ways to compare what runs make of them."""

import hashlib
from functools import cache

import numpy as np

from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.synthetic import CENTRES, render, tissue, write_slide


@cache
def field(centre="centre-a", seed=0, size=(400, 300)):
    """An image that is all tissue."""
    return render(tissue(*size, seed=seed, glass=False), CENTRES[centre], seed=seed)


def put_slide(path, centre="centre-a", seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_slide(path, field(centre, seed), **options)
    return path


def islands(width, height, corners):
    """Glass, with a 400 x 300 field of tissue at each (x, y)."""
    rgb = np.empty((height, width, 3), np.uint8)
    rgb[:] = CENTRES["centre-a"].white
    for seed, (x, y) in enumerate(corners):
        patch = rgb[y : y + 300, x : x + 400]
        patch[:] = field(seed=seed % 3)[: patch.shape[0], : patch.shape[1]]
    return rgb


def put_long_slide(path, blocks):
    """A strip that is `blocks` blocks long, with tissue in each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_slide(path, islands(4096 * blocks - 999, 500, [(4096 * i + 700, 90) for i in range(blocks)]))
    return path


def contents(dest, folder="slides"):
    """A digest of every file in a folder of a dataset, by key, but for records: they name their source."""
    root = Location.parse(dest, "dest") / folder
    return {
        entry.location.path_under(root): hashlib.sha256(entry.location.read()).hexdigest()
        for entry in root.entries()
        if not entry.location.path.endswith(".zarr/zarr.json")
    }


def stamps(folder):
    """When each file under a local folder was written."""
    return {
        str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()
    }


def table(dest):
    """slides.parquet, as any reader sees it, by slide."""
    location = Location.parse(dest, "dest") / "slides.parquet"
    return {row["slide_id"]: row for row in open_parquet(location.read()).read().to_pylist()}
