"""What a dataset stores about each slide: its `Record`, its `Plan`, and its OME-Zarr attributes.

A plan is stored before a slide's first pixel is written. The record is written last, into the slide's
zarr.json, next to the attributes that make its arrays OME-Zarr 0.5 images.
"""

import base64
import math
import zlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from stainops.archive.cohort.naming_rules import UNKNOWN_CENTRE
from stainops.archive.cohort.table import OTHER_COLUMN_PREFIX, Cells
from stainops.archive.identity import Identity
from stainops.errors import UnreadableError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Mosaic, Slide
from stainops.models import Frozen
from stainops.settings import Output
from stainops.slides.fitting import Appearance
from stainops.stains.density import RGB, Mask, transmitted_rgb
from stainops.stains.profile import STAIN_NAMES, StainProfile
from stainops.storage import Entry, Location
from stainops.store import upgrades
from stainops.store.layout import FlatLayout, ImageName, Layout, chunk_grid, level_count

SOFTWARE = f"stainops {version('stainops')}"

OVERRULED = "overruled"
"""The flag of a slide whose rejection a person has overruled."""

Decision = Literal["keep", "exclude"]
Status = Literal["done", "rejected", "failed"]
Document = dict[str, Any]  # a JSON object
_VIEWER_PREFERENCE: tuple[ImageName, ...] = ("normalized", "concentrations")


class SourceFile(Frozen):
    """The URL, size in bytes and storage version of one input file, as they were when it was read."""

    url: str
    size: int
    version: str

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(url=entry.location.url, size=entry.size, version=entry.version)


class Description(Frozen):
    """A slide's facts, which `memory.facts` derives from what people have said. No record stores them."""

    centre: str = UNKNOWN_CENTRE
    patient: str | None = None
    patient_in_doubt: bool = False
    """Whether the patient's ID comes from the path and occurs at several centres, so may be shared."""
    label: str | None = None
    stain: str | None = None
    split: str | None = None
    stated_mpp: float | None = None
    """The scale in µm per pixel that a table gives. A run applies it, and records it as `table_mpp`."""
    columns: dict[str, str] = {}
    """The cells of the kept columns that have no role, by heading."""
    from_table: list[str] = []
    """The facts, such as the centre, that come from a table and not from the path."""
    decision: Decision | None = None
    """A reviewer's decision to keep or exclude the slide."""
    note: str | None = None
    decided: str | None = None
    """The date of the decision, or of its withdrawal."""
    outlines: str | None = None
    """A digest of the polygons that a person drew for the slide's masks."""

    def table_cells(self) -> Cells:
        """Return the values that come from tables."""
        facts = {fact: getattr(self, "stated_mpp" if fact == "mpp" else fact) for fact in self.from_table}
        return facts | {OTHER_COLUMN_PREFIX + heading: cell for heading, cell in self.columns.items()}


class Result(Identity):
    """A slide and its outcome: the fields that its record and its row in slides.parquet have in common."""

    status: Status
    reason: str | None = None
    """Why the slide was rejected or failed."""
    flags: list[str] = []
    amounts: dict[str, float] = {}
    """The measured amount of what each flag names, such as pen, by flag."""
    arrival: int = 0
    """The ordinal of the run that added the slide. Of two copies, the one that came first is the original."""
    fitted_version: str
    """The `source_version` that the profile was fitted on. It stays if the file is only moved or touched."""
    fitted_outlines: str | None = None
    """The digest of the edited masks that the profile was fitted with, if any."""
    outputs: tuple[Output, ...] = ()
    """The outputs that are stored for this slide."""
    format: str | None = None
    mpp: float | None = None
    table_mpp: float | None = None
    """The scale in µm per pixel from a table that was used in place of the file's own."""
    outdated_mpp: float | None = None
    """The scale that a table gave for an earlier file of this name. It is ignored if it is given again."""
    patch_facts: str | None = None
    """A digest of the paths and table cells of the slide's patches, if it consists of patches."""
    patch_count: int | None = None
    patch_size: tuple[int, int] | None = None
    """The (width, height) in pixels of each patch, if the slide consists of patches."""
    stain_evidence: dict[str, float] | None = None
    """The measurements from which `stain_doubts` judges whether the slide is H&E."""
    nucleus_width: float | None = None
    """The typical width of a nucleus in stored pixels, against which the scale is checked."""
    glass: str | None = None
    """The fingerprint of the overview, by which a rescan of the same physical slide is recognised."""
    may_be_rescanned_as: str | None = None
    """The source key of the file that superseded this slide, if it may show the same tissue."""

    _upgraded = model_validator(mode="before")(staticmethod(upgrades.slide))


class Record(Result):
    """All that was computed of one slide, stored as `attributes.stainops` in the slide's zarr.json.

    The record is written after the slide's outputs, so its presence marks the slide as complete.
    """

    source_files: tuple[SourceFile, ...]
    """The slide's input files. This is empty for a slide of patches: see `Dataset.file_list`."""
    software: str
    format_version: int = 1
    """The dataset format that the slide's images were written in. An upgrade does not rewrite images."""
    old_description: Description | None = None
    """The facts that records of older formats held. The upgrade moves them to statements.json."""

    # The remaining fields are set only if the status is "done".
    icc: str | None = None
    width: int = 0
    height: int = 0
    downsample: float = 1
    """The width of a stored pixel, in pixels of the source's level 0."""
    from_half_level: bool = False
    """Whether the stored pixels come from source tiles that were decoded at half size."""
    origin: tuple[int, int] = (0, 0)
    """The (x, y) at which the scanned area begins, in level-0 source pixels. QuPath counts from there."""
    patch_sizes: tuple[tuple[int, int], ...] | None = None
    """The (width, height) of each patch, if they are regions. `patch_size` is then the room for each."""
    profile: StainProfile | None = None
    before: Appearance | None = None
    after: Appearance | None = None

    _described = model_validator(mode="before")(staticmethod(upgrades.described))

    @property
    def conventions(self) -> upgrades.ImageConventions:
        return upgrades.image_conventions(self.format_version)

    @property
    def mosaic(self) -> Mosaic | None:
        """The grid in which a finished slide's patches are stored, or None for a whole slide."""
        if not (self.patch_count and self.patch_size):
            return None
        return Mosaic(self.patch_count, *self.patch_size, self.width // self.patch_size[0], self.patch_sizes)

    @property
    def levels(self) -> int:
        """The number of pyramid levels in the slide's images."""
        return 1 if self.mosaic else level_count(self.width, self.height)

    def read_source(self, slide: Slide, boxes: Sequence[Box], level: int = 0) -> Iterator[RGB]:
        """Yield boxes of a stored level as they were scanned, given the slide's open source."""
        filter = "area" if level else self.conventions.filter  # The stored levels are made so too.
        source = slide.with_half_levels if self.from_half_level else slide
        return read_scaled(source, self.downsample * 2**level, boxes, filter)

    def unchanged_source(self, files: Sequence[Location] | None = None) -> tuple[Entry, ...]:
        """Return the slide's input files, or raise `UnreadableError` if they have changed or are gone.

        They are looked up at `files` if that is given, and otherwise at the URLs in the record.
        """
        places = files or [Location.parse(file.url) for file in self.source_files]
        entries = tuple(filter(None, places[0].each(Location.entry, places))) if places else ()
        if tuple(map(SourceFile.of, entries)) != self.source_files:
            what = "has changed" if len(entries) == len(places) else "is gone"
            raise UnreadableError(f"{self.source} {what} since its profile was fitted; run again")
        return entries


class DescribedRecord(Description, Record):
    """A slide's record together with its facts, as `open_slide` gives it."""


class Plan(Frozen):
    """All that is decided about a slide before any pixel is written: its record, and the chunks to write."""

    record: Record
    kept: str
    """The chunks of level 0 to write, as one bit for each in row-major order, deflated and in base 64."""
    present: tuple[Output, ...] = ()
    """The outputs that an earlier run stored, when more are added to a finished slide."""

    replaces: bool = False
    """Whether the slide has earlier outputs, which must stay until the new ones are complete."""

    @field_validator("kept")
    @classmethod
    def _check_kept(cls, kept: str) -> str:
        try:
            zlib.decompress(base64.b64decode(kept))  # This verifies zlib's checksum.
        except zlib.error:
            raise ValueError("is damaged") from None
        return kept

    @classmethod
    def of(cls, record: Record, kept: Mask) -> Self:
        """Return the plan for a record and a (rows, columns) mask of the level-0 chunks to write."""
        return cls(record=record, kept=base64.b64encode(zlib.compress(np.packbits(kept).tobytes())).decode())

    @property
    def missing(self) -> tuple[Output, ...]:
        """The outputs that still have to be written."""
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


def slide_group(record: Record) -> Document:
    """Return a slide's own zarr.json: its record, and the image that a viewer shows if given the slide."""
    shown = next((name for name in _VIEWER_PREFERENCE if name in record.outputs), None)
    image = image_attributes(record, shown, f"{shown}/") if shown else {}
    attributes = {"stainops": record.model_dump(mode="json"), **image}
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def image_attributes(record: Record, name: ImageName, folder: str = "") -> Document:
    """Return the OME-Zarr attributes of an image whose levels are under `folder`, relative to its group."""
    assert record.profile, "only a slide with a profile has images"
    space = {"type": "space"} | ({"unit": "micrometer"} if record.mpp else {})
    multiscale = {
        "name": name,
        "type": "mean",
        "axes": [{"name": "c", "type": "channel"}, {"name": "y", **space}, {"name": "x", **space}],
        "datasets": [
            {"path": f"{folder}{level}", "coordinateTransformations": _transforms(level, record.mpp or 1.0)}
            for level in range(record.levels)
        ],
    }
    omero = {"channels": _channels(name, record.profile), "rdefs": {"model": "color"}}
    return {"ome": {"version": "0.5", "multiscales": [multiscale], "omero": omero}}


def _transforms(level: int, unit: float) -> list[Document]:
    """Return the scale and translation of a level, where `unit` is the width of a level-0 pixel."""
    # Coordinates are those of pixel centres, so a coarser pixel lies in the middle of those it averages.
    scale, shift = unit * 2**level, unit * (2**level - 1) / 2
    return [
        {"type": "scale", "scale": [1.0, scale, scale]},
        {"type": "translation", "translation": [0.0, shift, shift]},
    ]


def _channels(name: ImageName, profile: StainProfile) -> list[Document]:
    """Return the `omero` channels, which tell a viewer each channel's name, colour and display range."""
    if name == "normalized":
        colours = {"red": "FF0000", "green": "00FF00", "blue": "0000FF"}
        return [_channel(label, colour, 255, 255) for label, colour in colours.items()]
    stains = [bytes(transmitted_rgb(vector)).hex().upper() for vector in profile.matrix.T[:2]]
    return [
        _channel(label, colour, p99, math.ceil(2 * p99))
        for label, colour, p99 in zip(
            STAIN_NAMES, [*stains, "808080"], abs(profile.p99).tolist(), strict=False
        )
    ]


def _channel(label: str, colour: str, end: float, limit: float) -> Document:
    window = {"start": 0, "end": end, "min": 0, "max": limit}
    return {"label": label, "color": colour, "active": True, "window": window}
