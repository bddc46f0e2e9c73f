"""Folders of pre-cut patches, with their table."""

import csv

import numpy as np
from PIL import Image

from tests.support.archives import field


def cut_patches(centre="centre-a", seed=0, size=(48, 48), count=12):
    """Pieces from all over a field of tissue."""
    rgb, (width, height) = field(centre, seed), size
    corners = np.random.default_rng(seed).integers(0, (300 - height, 400 - width), (count, 2))
    return [rgb[y : y + height, x : x + width] for y, x in corners]


def put_patches(source, slide, patches, suffix=".png", **cells):
    """Write a slide's files, and return its rows. A cell may be a function of the patch's number."""
    (source / slide).mkdir(parents=True, exist_ok=True)
    rows = []
    for number, patch in enumerate(patches):
        path = f"{slide}/{number:04}{suffix}"
        Image.fromarray(patch).save(source / path)
        own = {name: cell(number) if callable(cell) else cell for name, cell in cells.items()}
        rows.append({"patch": path, "slide": slide, **own})
    return rows


def put_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path
