"""What a dataset knows about each slide."""

import base64
import math
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from stainops.archive.description import Description
from stainops.archive.identity import Identity
from stainops.errors import UnreadableError
from stainops.formats.mosaic import Mosaic
from stainops.models import Frozen
from stainops.settings import Output
from stainops.slides.appearance import Appearance
from stainops.stains.density import Mask
from stainops.stains.profile import StainProfile
from stainops.storage import Entry, Location
from stainops.store.layout import FlatLayout, Layout, chunk_grid, level_count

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

    @model_validator(mode="before")
    @classmethod
    def _version_of_format_1(cls, fields: Any) -> Any:
        return (
            {"fitted_version": fields.get("source_version")} | fields if isinstance(fields, dict) else fields
        )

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
    def filter(self) -> Literal["area", "lanczos"]:
        """How its pixels are resampled."""
        return "area" if self.format_version == 1 else "lanczos"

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
