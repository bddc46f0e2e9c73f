"""What a dataset knows about each slide."""

import base64
import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator

from stainops.errors import UnreadableError
from stainops.slides.appearance import Appearance
from stainops.stains.density import Mask
from stainops.stains.profile import StainProfile
from stainops.storage import Entry, Location
from stainops.store.layout import CHUNK, Layout

_SAMPLES, _SAMPLE_BYTES = 8, 4096


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class SourceFile(Frozen):
    url: str
    size: int
    version: str

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(url=entry.location.url, size=entry.size, version=entry.version)


def sampled_digest(files: Sequence[Entry]) -> str:
    file = max(files, key=lambda file: file.size)
    starts = (file.size * i // _SAMPLES for i in range(_SAMPLES))
    samples = file.location.read_ranges([(start, min(start + _SAMPLE_BYTES, file.size)) for start in starts])
    return hashlib.sha256(b"".join(samples)).hexdigest()[:32]


class Description(Frozen):
    """What the centre rule and the cohort table say of a slide. It can change while the pixels stay."""

    centre: str
    patient: str | None
    label: str | None
    table_mpp: float | None
    from_table: list[str]
    """Which of centre, patient, label and mpp a table gave. They last until a table says otherwise."""


class Record(Description):
    """`attributes.stainops` of a slide's zarr.json. It is written last, and marks the slide complete."""

    slide_id: str
    status: Literal["done", "rejected"]
    source: str
    source_version: str
    source_files: tuple[SourceFile, ...]
    source_digest: str
    """Of a few samples of the content, to know the slide by after a move has changed its version."""
    software: str
    reason: str | None = None
    flags: tuple[str, ...] = ()

    # The rest is known only of a slide that is done.
    format: str | None = None
    icc: str | None = None
    width: int = 0
    height: int = 0
    mpp: float | None = None
    downsample: float = 1
    """The width of a stored pixel, in pixels of the source's level 0."""
    profile: StainProfile | None = None
    before: Appearance | None = None
    after: Appearance | None = None

    def unchanged_source(self, files: Sequence[Location] | None = None) -> tuple[Entry, ...]:
        """The files that this slide was made from. Raises `UnreadableError` if they are not as they were."""
        places = files or [Location.parse(file.url) for file in self.source_files]
        entries = tuple(filter(None, places[0].each(Location.entry, places)))
        if tuple(map(SourceFile.of, entries)) != self.source_files:
            what = "has changed" if len(entries) == len(places) else "is gone"
            raise UnreadableError(f"{self.source} {what} since its profile was fitted; run again")
        return entries


class Plan(Frozen):
    """All that is decided about a slide before its first shard: the record to be, and the chunks to write."""

    record: Record
    kept: str
    """One bit for each chunk of level 0, in reading order, deflated and in base 64."""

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
    def profile(self) -> StainProfile:
        assert self.record.profile, "only a slide with a profile gets a plan"
        return self.record.profile

    def layout(self) -> Layout:
        width, height = self.record.width, self.record.height
        rows, columns = math.ceil(height / CHUNK), math.ceil(width / CHUNK)
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.kept)), np.uint8)
        return Layout(
            width, height, np.unpackbits(packed, count=rows * columns).view(bool).reshape(rows, columns)
        )
