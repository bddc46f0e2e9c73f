"""Make bags with the small encoders of `encoders.py`, and compare them with the tiles that they stand for."""

from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

import stainops


def embed(dest, encoder="encoders:means", **options):
    return stainops.embed(dest, encoder, **{"engine": "inline", "batch_size": 4} | options)


def counts(result):
    return result.written, result.kept, result.removed, len(result.failures)


def stored_bags(folder):
    """The features of every bag in a folder, set aside or not, by its path there."""
    features = {}
    for path in (*Path(folder).rglob("*.h5"), *Path(folder).rglob("*.old")):
        with h5py.File(path) as bag:
            features[str(path.relative_to(folder))] = bag["features"][:]
    return features


def bag_table(folder):
    table = pd.read_parquet(f"{folder}/slides.parquet").set_index("file")
    return table.astype(object).where(table.notna(), None)


def means_by_slide(tiles):
    """What `encoders:means` gives for the tiles of a TileDataset, by slide ID."""
    means = defaultdict(list)
    for number in range(len(tiles)):
        means[tiles.tile(number).slide_id].append(tiles[number][0].mean((1, 2)) / 255)
    return {slide_id: np.array(rows) for slide_id, rows in means.items()}


def served(bags):
    return {bags.slide(number).slide_id: bags[number][0] for number in range(len(bags))}


def assert_same_features(found, expected):
    assert found.keys() == expected.keys()
    for name, features in found.items():
        np.testing.assert_allclose(features, expected[name], atol=1e-5)
