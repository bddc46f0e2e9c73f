"""The annotation files of `stainops tiles`: which slides have one, and what they do to their tiles."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import shapely

from stainops.archive.annotations import IGNORE, Annotation, find_files, read_annotations
from stainops.errors import SetupError, StorageError, UnreadableError, some
from stainops.slides.opening import open_slide
from stainops.storage import Entry, Location
from stainops.store.records import Record
from stainops.training.cutting import score
from stainops.training.labels import areas_by_class, covered_shares, tile_labels
from stainops.training.options import TileOptions


class Drawings:
    """All files are read at once, so that a bad one stops the work before it starts, and none is kept."""

    def __init__(self, slide_ids: Sequence[str], options: TileOptions, notices: list[str]) -> None:
        self._options, self._notices = options, notices
        self._files: dict[str, Entry] = {}
        self.classes: dict[str, set[str]] = {}
        """Of each slide whose polygons label its tiles."""
        if options.annotations is None:
            return
        self._files, strays = find_files(Location.parse(options.annotations), slide_ids)
        met, ignored = set(), 0
        for slide_id, file in self._files.items():
            drawn, others = read_annotations(file)
            met |= {area.label for area in drawn if area.label}
            labels = {area.label for area in self._renamed(drawn) if area.label}
            if not labels or any(map(_is_class, labels)):
                self.classes[slide_id] = set(filter(_is_class, labels))
            ignored += others
        if unmet := sorted(options.rename.keys() - met):
            raise SetupError(
                f"--rename: no polygon is of class {some(unmet)}; there are {', '.join(sorted(met))}"
            )
        classes = set(filter(None, [options.background])).union(*self.classes.values())
        spellings = Counter(name.casefold() for name in classes)
        if alike := sorted(name for name in classes if spellings[name.casefold()] > 1):
            notices.append(f"the classes {some(alike)} differ only in case; if they are one, give --rename")
        if strays:
            notices.append(f"{len(strays)} annotation files ({some(strays)}) are named after no slide")
        if ignored:
            notices.append(f"{ignored} points, lines and detections among the annotations label nothing")

    def whole_slide_label(self, label: str | None) -> str | None:
        """Beside polygons, "tumour" on a whole slide says only that some tile is; "normal" holds for all."""
        return label if not self.classes or label == self._options.background else None

    def applied(self, tiles: pa.Table, span: int, record: Record) -> pa.Table:
        """A slide's tiles without those that touch an ignored region, and with any labels of its polygons."""
        if (file := self._files.get(record.slide_id)) is None:
            return tiles
        drawn, scale = self._renamed(read_annotations(file, self._origin(record))[0]), record.downsample
        frame = shapely.box(0, 0, record.width * scale, record.height * scale)
        if drawn and not any(frame.intersects(area.shape) for area in drawn):
            raise SetupError(
                f"all polygons of {file.location} lie outside it; they must be in its level-0 pixels"
            )
        xs, ys = (tiles[axis].to_numpy() * scale for axis in "xy")
        if ignored := [area.shape for area in drawn if str(area.label).casefold() == IGNORE.casefold()]:
            clear = covered_shares(shapely.union_all(ignored), xs, ys, span * scale) < 1e-6
            tiles, xs, ys = tiles.filter(clear), xs[clear], ys[clear]
        if record.slide_id not in self.classes:
            return tiles
        areas = areas_by_class([area for area in drawn if area.label is None or _is_class(area.label)])
        background, least = self._options.background, self._options.min_label
        names, codes, shares = tile_labels(areas, xs, ys, span * scale, background=background, least=least)
        labels = pa.array(names, pa.string()).take(codes)
        return tiles.append_column("label", labels).append_column("label_share", score(shares))

    def _origin(self, record: Record) -> tuple[int, int]:
        """Format 1 did not record it, and its datasets are indexed with or without their sources."""
        if record.format_version > 1:
            return record.origin
        try:
            return open_slide(record.unchanged_source()).origin
        except (StorageError, UnreadableError) as error:
            self._notices.append(
                f"the polygons of {record.slide_id} are placed as if it had no bounds: {error}"
            )
            return 0, 0

    def _renamed(self, drawn: Sequence[Annotation]) -> list[Annotation]:
        """A class that is renamed to nothing is left out."""
        named = [
            Annotation(label and self._options.rename.get(label, label), shape) for label, shape in drawn
        ]
        return [area for area in named if area.label != ""]


def _is_class(label: str) -> bool:
    """QuPath ends in a star the names of those that label nothing."""
    return not label.endswith("*")
