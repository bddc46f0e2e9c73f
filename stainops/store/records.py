"""What a dataset knows about each slide.

The attributes that make a slide's arrays into OME-Zarr 0.5 images.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from stainops.archive.cohort.description import Description
from stainops.archive.identity import Identity
from stainops.errors import UnreadableError
from stainops.formats.slide import Mosaic
from stainops.models import Frozen
from stainops.settings import Output
from stainops.slides.fitting import Appearance
from stainops.stains.density import Mask, transmitted
from stainops.stains.profile import STAIN_NAMES, StainProfile
from stainops.storage import Entry, Location
from stainops.store import upgrades
from stainops.store.layout import FlatLayout, ImageName, Layout, chunk_grid, level_count

SOFTWARE = f"stainops {version('stainops')}"

Status = Literal["done", "rejected", "failed"]


class SourceFile(Frozen):
    url: str
    size: int
    version: str

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(url=entry.location.url, size=entry.size, version=entry.version)


class Result(Description, Identity):
    """A slide and what became of it: all that its record and its row in slides.parquet have in common."""

    status: Status
    reason: str | None = None
    flags: list[str] = []
    amounts: dict[str, float] = {}
    """How much there is of what a flag names."""
    arrival: int = 0
    """Later runs give higher numbers. Of two copies, the earlier is the original."""
    fitted_version: str
    """The `source_version` that the profile was fitted on, whatever has touched the file since."""
    fitted_outlines: str | None = None
    outputs: tuple[Output, ...] = ()
    """What is stored of this slide."""
    format: str | None = None
    mpp: float | None = None
    patch_count: int | None = None
    patch_size: tuple[int, int] | None = None
    """Width and height, in a slide of patches."""
    stain_evidence: dict[str, float] | None = None
    glass: str | None = None
    """A fingerprint of the overview, by which another scan of the same glass is known."""

    _upgraded = model_validator(mode="before")(staticmethod(upgrades.slide))

    @property
    def description(self) -> Description:
        return Description.part_of(self)


class Record(Result):
    """`attributes.stainops` of a slide's zarr.json. It is written last, and marks the slide complete."""

    source_files: tuple[SourceFile, ...]
    """Empty for a slide of patches: see `sources`."""
    software: str
    format_version: int = 1
    """Of the release that wrote its images. A migration rewrites none."""

    # The rest is known only of a slide that is done.
    icc: str | None = None
    width: int = 0
    height: int = 0
    downsample: float = 1
    """The width of a stored pixel, in pixels of the source's level 0."""
    origin: tuple[int, int] = (0, 0)
    """Where the scanned area begins, in pixels of the source's level 0. QuPath counts from there."""
    profile: StainProfile | None = None
    before: Appearance | None = None
    after: Appearance | None = None

    @property
    def conventions(self) -> upgrades.ImageConventions:
        return upgrades.image_conventions(self.format_version)

    @property
    def mosaic(self) -> Mosaic | None:
        """Where the patches of a finished slide of patches lie in its images."""
        if not (self.patch_count and self.patch_size):
            return None
        return Mosaic(self.patch_count, *self.patch_size, columns=self.width // self.patch_size[0])

    @property
    def levels(self) -> int:
        return 1 if self.mosaic else level_count(self.width, self.height)

    def unchanged_source(self, files: Sequence[Location] | None = None) -> tuple[Entry, ...]:
        """The files that this slide was made from. Raises `UnreadableError` if they are not as they were."""
        places = files or [Location.parse(file.url) for file in self.source_files]
        entries = tuple(filter(None, places[0].each(Location.entry, places))) if places else ()
        if tuple(map(SourceFile.of, entries)) != self.source_files:
            what = "has changed" if len(entries) == len(places) else "is gone"
            raise UnreadableError(f"{self.source} {what} since its profile was fitted; run again")
        return entries


class Plan(Frozen):
    """All that is decided about a slide before its first shard: its record, and the chunks to write."""

    record: Record
    kept: str
    """One bit for each chunk of level 0, in reading order, deflated and in base 64."""
    present: tuple[Output, ...] = ()
    """The outputs that an earlier run stored, when more are added to a finished slide."""

    replaces: bool = False
    """Whether an earlier version has output, which must stay until this one is whole."""

    @field_validator("kept")
    @classmethod
    def _check_kept(cls, kept: str) -> str:
        try:
            zlib.decompress(base64.b64decode(kept))  # which has a checksum
        except zlib.error:
            raise ValueError("is damaged") from None
        return kept

    @classmethod
    def of(cls, record: Record, kept: Mask) -> Self:
        return cls(record=record, kept=base64.b64encode(zlib.compress(np.packbits(kept).tobytes())).decode())

    @property
    def missing(self) -> tuple[Output, ...]:
        """The outputs to write."""
        return tuple(output for output in self.record.outputs if output not in self.present)

    @property
    def profile(self) -> StainProfile:
        assert self.record.profile, "only a slide with a profile gets a plan"
        return self.record.profile

    def layout(self) -> Layout:
        width, height = self.record.width, self.record.height
        shape = chunk_grid(width, height)
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.kept)), np.uint8)
        kept = np.unpackbits(packed, count=math.prod(shape)).view(bool).reshape(shape)
        return (FlatLayout if self.record.mosaic else Layout)(width, height, kept)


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
