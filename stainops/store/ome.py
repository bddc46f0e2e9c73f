"""The zarr.json documents that make a slide's shards into OME-Zarr 0.5 images."""

import math
from typing import Any

from stainops.stains.density import transmitted
from stainops.stains.profile import STAIN_NAMES, StainProfile
from stainops.store.layout import CHUNK, Layout
from stainops.store.shards import Pixels

Document = dict[str, Any]


def group(**attributes: Any) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def documents(
    pixels: Pixels, layout: Layout, mpp: float | None, profile: StainProfile
) -> dict[str, Document]:
    """The metadata of one image, by key under the slide."""
    space = {"type": "space"} | ({"unit": "micrometer"} if mpp else {})
    multiscale = {
        "name": pixels.name,
        "type": "mean",
        "axes": [{"name": "c", "type": "channel"}, {"name": "y", **space}, {"name": "x", **space}],
        "datasets": [_placement(level, mpp or 1.0) for level in range(layout.levels)],
    }
    omero = {"channels": _channels(pixels, profile), "rdefs": {"model": "color"}}
    image = group(ome={"version": "0.5", "multiscales": [multiscale], "omero": omero})
    arrays = {
        f"{pixels.name}/{level}/zarr.json": _array(pixels, layout, level) for level in range(layout.levels)
    }
    return arrays | {f"{pixels.name}/zarr.json": image}


def _placement(level: int, unit: float) -> Document:
    # Coordinates are those of pixel centres, so a coarser pixel lies in the middle of those it averages.
    scale, shift = unit * 2**level, unit * (2**level - 1) / 2
    return {
        "path": str(level),
        "coordinateTransformations": [
            {"type": "scale", "scale": [1.0, scale, scale]},
            {"type": "translation", "translation": [0.0, shift, shift]},
        ],
    }


def _channels(pixels: Pixels, profile: StainProfile) -> list[Document]:
    if pixels.name == "normalized":
        colours = {"red": "FF0000", "green": "00FF00", "blue": "0000FF"}
        return [_channel(label, colour, 255, 255) for label, colour in colours.items()]
    stains = [bytes(transmitted(vector)).hex().upper() for vector in profile.matrix.T[:2]]
    return [
        _channel(label, colour, p99, math.ceil(2 * p99))
        for label, colour, p99 in zip(
            STAIN_NAMES, [*stains, "808080"], abs(profile.p99).tolist(), strict=False
        )
    ]


def _channel(label: str, colour: str, end: float, limit: float) -> Document:
    window = {"start": 0, "end": end, "min": 0, "max": limit}
    return {"label": label, "color": colour, "active": True, "window": window}


def _array(pixels: Pixels, layout: Layout, level: int) -> Document:
    width, height = layout.size(level)
    shard = [pixels.channels, *(CHUNK * chunks for chunks in layout.shard_shape(level))]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [pixels.channels, height, width],
        "data_type": pixels.dtype,
        "fill_value": pixels.glass,
        "dimension_names": ["c", "y", "x"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": pixels.codecs(),
        "attributes": {},
    }
