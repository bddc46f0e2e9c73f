"""The attributes that make a slide's arrays into OME-Zarr 0.5 images."""

import math
from typing import Any

from stainops.stains.density import transmitted
from stainops.stains.profile import STAIN_NAMES, StainProfile
from stainops.store.pixels import ImageName
from stainops.store.records import Record

Document = dict[str, Any]

_SHOWN_FIRST: tuple[ImageName, ...] = ("normalized", "concentrations")


def slide_group(record: Record) -> Document:
    """The slide's own zarr.json: its record, and an image for a viewer that is pointed at the slide."""
    shown = next((name for name in _SHOWN_FIRST if name in record.outputs), None)
    image = image_attributes(record, shown, f"{shown}/") if shown else {}
    attributes = {"stainops": record.model_dump(mode="json"), **image}
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def image_attributes(record: Record, name: ImageName, folder: str = "") -> Document:
    """For a group whose levels lie under `folder`."""
    assert record.profile, "only a slide with a profile has images"
    space = {"type": "space"} | ({"unit": "micrometer"} if record.mpp else {})
    multiscale = {
        "name": name,
        "type": "mean",
        "axes": [{"name": "c", "type": "channel"}, {"name": "y", **space}, {"name": "x", **space}],
        "datasets": [
            {"path": f"{folder}{level}", "coordinateTransformations": _placement(level, record.mpp or 1.0)}
            for level in range(record.levels)
        ],
    }
    omero = {"channels": _channels(name, record.profile), "rdefs": {"model": "color"}}
    return {"ome": {"version": "0.5", "multiscales": [multiscale], "omero": omero}}


def _placement(level: int, unit: float) -> list[Document]:
    # Coordinates are those of pixel centres, so a coarser pixel lies in the middle of those it averages.
    scale, shift = unit * 2**level, unit * (2**level - 1) / 2
    return [
        {"type": "scale", "scale": [1.0, scale, scale]},
        {"type": "translation", "translation": [0.0, shift, shift]},
    ]


def _channels(name: ImageName, profile: StainProfile) -> list[Document]:
    if name == "normalized":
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
