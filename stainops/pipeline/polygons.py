"""A slide's masks as QuPath's GeoJSON, and what a person has changed in such a file."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import shapely

from stainops.archive.annotations import IGNORE, read_annotations
from stainops.archive.slide_ids import fitting
from stainops.errors import DamagedError, SetupError, StainopsError
from stainops.slides.outlines import Outlines
from stainops.storage import Entry, Location
from stainops.store.dataset import Dataset
from stainops.store.drawn import read_drawn
from stainops.store.index import Index
from stainops.store.shares import read_shares
from stainops.store.sources import open_source

_PRECEDENCE = ("excluded", "pen", "tissue")  # where they overlap


@dataclass(frozen=True)
class Masks:
    """One slide's, in whole pixels of its source's level 0, which QuPath gives back unrounded."""

    origin: tuple[int, int]
    extent: shapely.Polygon
    drawn: Outlines
    shown: Outlines
    """Of each kind what was drawn, or else what was found."""

    @classmethod
    def of(cls, dataset: Dataset, slide_id: str) -> Self:
        if (record := dataset.record(slide_id)) is None:
            raise SetupError("it has not been read yet; see `stainops status`")
        if record.patch_facts:
            raise SetupError(
                "it is a slide of patches, which has no masks; take unwanted rows out of their table"
            )
        if record.status == "done" and record.format_version > 1:
            origin, size = (
                record.origin,
                (record.width * record.downsample, record.height * record.downsample),
            )
        else:  # no other record knows its origin
            slide = open_source(dataset, record)
            origin, size = slide.origin, (slide.levels[0].width, slide.levels[0].height)
        found = drawn = Outlines()
        if record.status == "done":
            found = replace(read_shares(dataset.ledger(record.key)).outlines(*size), excluded=None)
        with suppress(DamagedError):  # so that they can be given again
            drawn = read_drawn(dataset, record.outlines)
        shown = {kind: getattr(drawn, kind) or _snapped(getattr(found, kind)) for kind in _PRECEDENCE}
        return cls(origin, shapely.box(0, 0, *size), drawn, Outlines(**shown))

    def geojson(self) -> bytes:
        return json.dumps(
            {"type": "FeatureCollection", "features": self.shown.features(self.origin)}
        ).encode()

    def redrawn(self, file: Entry) -> Outlines:
        """What is drawn once `file` is applied. A mask that comes back as it went out stays as it is."""
        annotations, _ = read_annotations(file, self.origin)
        given = Outlines.of((label or IGNORE, shape) for label, shape in annotations)
        areas, covered = {}, shapely.Polygon()
        for kind in _PRECEDENCE:
            area, shown = _snapped(getattr(given, kind)), getattr(self.shown, kind)
            if area and not area.intersects(self.extent):
                raise SetupError(f"its {kind} area lies outside the slide; was it drawn on another image?")
            is_untouched = area and shown and (area.symmetric_difference(shown) - covered).area < 1
            areas[kind] = getattr(self.drawn, kind) if is_untouched else area
            covered = covered.union(area) if area else covered
        return Outlines(**areas)


def write_masks(dataset: Dataset, folder: Location, only: str) -> Iterator[tuple[Location, str | None]]:
    """Write a file for each slide that fits the glob. Yields its place, and why it is not written, if so."""
    if folder.resolved == dataset.root.resolved or folder.resolved.key_under(dataset.root.resolved):
        raise SetupError(f"{folder} lies in the dataset, which is for stainops alone; choose another folder")
    finished = [row.slide_id for row in Index(dataset).sorted_rows() if row.has_output]
    if not (chosen := fitting(finished, only, or_name=True)):
        raise SetupError(f"no slide that is done fits {only!r}; see `stainops status`")
    for slide_id in sorted(chosen):
        file = folder / f"{slide_id}.geojson"
        try:
            is_written = file.create(Masks.of(dataset, slide_id).geojson())
            yield file, None if is_written else "another file is there, and may hold your edits"
        except StainopsError as error:
            yield file, str(error)


def _snapped(area: shapely.Geometry | None) -> shapely.Geometry | None:
    return area and (shapely.set_precision(area, 1).normalize() or None)
