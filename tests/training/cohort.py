"""The slides of these tests, and their outputs as other readers see them."""

import numpy as np
import pandas as pd
import zarr

LARGE = "centre-a/large.tiff"
SMALL = {
    "centre-a/a1.tiff": ("p1", "normal"),
    "centre-a/a2.tiff": ("p1", "tumour"),
    "centre-b/b1.tiff": ("p2", "normal"),
    "centre-b/b2.tiff": ("p3", "tumour"),
    "centre-c/c1.tiff": ("p4", "normal"),
    "centre-c/c2.tiff": ("p5", "tumour"),
    "centre-c/c3.tiff": ("p2", "normal"),
}


def index(dest):
    return pd.read_parquet(dest / "tiles.parquet")


def plain(dest, slide_id, output="normalized", level=0):
    """A whole level, read by zarr."""
    return zarr.open_array(dest / f"slides/{slide_id}.zarr/{output}/{level}", mode="r")[:]


def cut(planes, x, y, side):
    return planes[:, y : y + side, x : x + side]


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(np.asarray(first, np.float32) - np.asarray(second, np.float32)).max()
