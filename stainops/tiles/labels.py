"""Label tiles from a folder of annotation files, each of which holds polygons or is a label mask.

`AnnotationFiles` matches the files to slides, applies them, and tells the user what they left unlabelled. The
reading and the geometry are in `slides/annotations`.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import shapely

from stainops.archive.names import MASK_ENDING, MASK_SUFFIXES, find_annotation_files
from stainops.errors import SetupError, StorageError, UnreadableError, counted, quote_first
from stainops.formats.recognition import CZI
from stainops.notices import notify, notify_each
from stainops.slides.annotations.coverage import Coverage, Squares, idle_polygons
from stainops.slides.annotations.drawing import Drawing, is_class, qupath_origin
from stainops.slides.annotations.formats import read_drawing
from stainops.slides.annotations.label_masks import LabelMask
from stainops.slides.opening import open_slide
from stainops.storage import Entry, Location
from stainops.store.records import Record
from stainops.store.tables import SlideRow
from stainops.tiles.cutting import score_column
from stainops.tiles.options import TileOptions

# These are the notices that count tiles, in the order in which they are given.
_IGNORED = "[touches|touch] an area of class Ignore*, and [is|are] left out"
_OUTSIDE = "[lies|lie] outside the annotated areas, and --annotated-only leaves [it|them] out"
_BORDERLINE = (
    "[has|have] no label: [it touches|they touch] an annotation, so [it is|they are] not background, "
    "but no class covers --min-label "
    "of them"
)


class AnnotationFiles:
    """The annotation files of a dataset's slides. There are none unless `options.annotations` is given.

    Every file is read at the start, so that a bad one stops the command before any slide is cut. The
    polygons can be large, so they are not kept: a file is read again when its slide is labelled.
    """

    def __init__(self, rows: Sequence[SlideRow], options: TileOptions) -> None:
        self._options = options
        self._centres = {row.slide_id: row.centre for row in rows}
        self._files: dict[str, Entry] = {}
        self._found: set[str] = set()
        self._tile_counts = dict.fromkeys((_IGNORED, _OUTSIDE, _BORDERLINE), 0)
        self._idle: list[str] = []
        self._left_out: list[str] = []
        self._unlabelled: list[str] = []
        self.classes: dict[str, set[str]] = {}
        """The classes of each slide whose tiles are labelled by its annotations, by slide ID."""
        if options.annotations is None:
            return
        files, unmatched = _find_files(Location.parse(options.annotations), rows)
        usable = {row.slide_id for row in rows if row.usable}
        self._files = {i: file for i, file in files.items() if i in usable or not _is_image(file)}
        marks = skipped = 0
        for slide_id, file in self._files.items():
            if _is_image(file):
                self._survey_mask(slide_id, file)
            else:
                drawing = self._survey_drawing(slide_id, file)
                marks, skipped = marks + len(drawing.marks), skipped + drawing.skipped
        # The survey of a mask may miss a rare class, so with masks this waits until they have been read.
        if not any(map(_is_image, self._files.values())) and (fault := self._rename_fault()):
            raise SetupError(fault)
        classes = set(filter(None, [options.background])).union(*self.classes.values())
        spellings = Counter(name.casefold() for name in classes)
        if alike := sorted(name for name in classes if spellings[name.casefold()] > 1):
            notify(f"the classes {quote_first(alike)} differ only in case; if they are one, give --rename")
        if unmatched:
            notify(f"{counted(unmatched, 'annotation files', '[is|are]')} named after no slide")
        if marks:
            notify(
                f"{counted(marks, 'shapes', '[labels|label]')} no tile, as points, open lines and ASAP "
                "polygons of no group never do, but the tiles that they touch are not background"
            )
        if skipped:
            notify(f"{skipped:,} detections, rulers, arrows and empty shapes in the annotations are ignored")

    def label_tiles(self, tiles: pa.Table, span: int, record: Record, slide_label: str | None) -> pa.Table:
        """Return a slide's tiles with their `label`, or unchanged if the index has no annotations.

        Tiles that touch an `Ignore*` area are left out, and so are those that `--annotated-only` excludes.
        """
        options, slide_id, scale = self._options, record.slide_id, record.downsample
        if options.annotations is None:
            return tiles
        squares = Squares(tiles["x"].to_numpy() * scale, tiles["y"].to_numpy() * scale, span * scale)
        coverage, drawing = self._measure(squares, record)
        kept = ~coverage.ignored
        self._tile_counts[_IGNORED] += int(coverage.ignored.sum())
        if options.annotated_only:
            outside = kept & ~coverage.is_annotated(options.min_label)
            kept &= ~outside
            if kept.any():
                self._tile_counts[_OUTSIDE] += int(outside.sum())
            elif len(tiles):
                self._left_out.append(slide_id)

        if slide_id in self.classes:
            labels = coverage.labels(options.background, options.min_label)
            column = pa.array(labels.names, pa.string()).take(labels.codes)
            tiles = tiles.append_column("label", column).append_column(
                "label_share", score_column(labels.shares)
            )
            borderline = labels.borderline
            if drawing:
                idle = idle_polygons(drawing, squares.where(kept), labels._replace(codes=labels.codes[kept]))
                file = self._files[slide_id].location.name
                self._idle += [
                    f"{file}: {counted(count, 'polygons', f'of class {name!r} [labels|label]')} no tile; "
                    "lower --min-label, --size or, on little tissue, --min-tissue"
                    for name, count in idle.items()
                ]
        else:
            label = self._inherited_label(slide_label)
            if self.classes and kept.any() and not label:
                self._unlabelled.append(slide_id)
            borderline = coverage.marked & (label is not None and label == options.background)
            tiles = tiles.append_column(
                "label", pa.array([label, None], pa.string()).take(borderline.astype(np.int8))
            )
        if options.background:
            self._tile_counts[_BORDERLINE] += int((borderline & kept).sum())
        return tiles.filter(kept)

    def give_notices(self) -> None:
        """Tell the user what the annotations have left out or unlabelled. Call this after the last slide."""
        if fault := self._rename_fault():
            notify(fault)
        for what, count in self._tile_counts.items():
            if count:
                notify(counted(count, "tiles", what))
        notify_each(self._idle, "files and classes have polygons that label no tile")
        if self._left_out:
            notify(
                f"{counted(self._left_out, 'slides', '[has|have]')} no annotated tile, "
                "and --annotated-only leaves such slides out"
            )
        if self._unlabelled:
            notify(
                f"{counted(self._unlabelled, 'slides', '[has|have]')} no outline or mask of any class, so "
                "the tiles have no label; if one is all background, give it that label in the cohort table"
            )

    def _survey_drawing(self, slide_id: str, file: Entry) -> Drawing:
        """Note the classes of a file of polygons, and return its shapes as renamed."""
        drawing = read_drawing(file)
        self._found |= {annotation.label for annotation in drawing.annotations if annotation.label}
        drawing = drawing.renamed(self._options.rename)
        classes = {area.label for area in drawing.areas if area.label and is_class(area.label)}
        is_empty = not drawing.skipped and not any(annotation.label for annotation in drawing.annotations)
        if classes or is_empty:
            self.classes[slide_id] = classes
        return drawing

    def _survey_mask(self, slide_id: str, file: Entry) -> None:
        mask = LabelMask(file, self._centres[slide_id])
        mask.survey()
        self._found |= mask.classes
        renamed = {self._options.rename.get(name, name) for name in mask.classes}
        self.classes[slide_id] = {name for name in renamed if name and is_class(name)}

    def _rename_fault(self) -> str | None:
        """Return a message if `--rename` names a class that has not been found."""
        if not (unknown := sorted(self._options.rename.keys() - self._found)):
            return None
        found = ", ".join(sorted(self._found)) or "none"
        return f"--rename: no annotation is of class {quote_first(unknown)}; there are {found}"

    def _inherited_label(self, slide_label: str | None) -> str | None:
        """Return the label of the tiles of a slide on which no class is drawn.

        Beside drawn classes, only the background is inherited: "normal" holds for every tile of a slide,
        whereas "tumour" says only that some tile is tumour. With `--annotated-only`, all the tiles that are
        left lie in a `Region*`, which someone chose as showing the slide's label.
        """
        is_inherited = (
            not self.classes or self._options.annotated_only or slide_label == self._options.background
        )
        return slide_label if is_inherited else None

    def _measure(self, tiles: Squares, record: Record) -> tuple[Coverage, Drawing | None]:
        """Return what a slide's annotations cover of its tiles, and the polygons if it has any."""
        if (file := self._files.get(record.slide_id)) is None:
            return Coverage.of_shares({}, len(tiles.xs)), None
        size = record.width * record.downsample, record.height * record.downsample
        if _is_image(file):
            mask = LabelMask(file, self._centres[record.slide_id])
            coverage = mask.coverage(tiles, size, record.downsample, self._options.rename)
            self._found |= mask.classes
            return coverage, None
        drawing = read_drawing(file).renamed(self._options.rename)
        drawing = drawing.in_pixels(lambda: _origin(record), lambda: open_slide(record.unchanged_source()))
        extent = shapely.box(0, 0, *size)
        if drawing.areas and not any(extent.intersects(area.shape) for area in drawing.areas):
            raise SetupError(
                f"all polygons of {file.location} are outside the slide; give them in its level-0 pixels"
            )
        return Coverage.of_drawing(drawing, tiles, self._options.background), drawing


def _find_files(folder: Location, rows: Sequence[SlideRow]) -> tuple[dict[str, Entry], list[str]]:
    """Match the folder's files to slides. The folder may hold the slides too, which are not masks."""
    # A slide is known by its name and size, which still hold if the archive is reached by another path.
    slides = {(row.slide_id.rpartition("/")[2], row.source_size) for row in rows}

    def is_mask(image: Entry) -> bool:
        name = image.location.name
        return name.lower().rpartition(".")[0].endswith(MASK_ENDING) or (name, image.size) not in slides

    return find_annotation_files(folder, [row.slide_id for row in rows], is_mask)


def _is_image(file: Entry) -> bool:
    return file.location.name.lower().endswith(MASK_SUFFIXES)


def _origin(record: Record) -> tuple[int, int]:
    """Return the corner of the slide's bounds, from which QuPath measures its coordinates.

    Only the source tells whether a CZI has several scenes. The source is also read if the record holds no
    origin, but such a dataset must remain indexable without its sources, so the fallback is (0, 0).
    """
    if record.format == CZI:
        return qupath_origin(open_slide(record.unchanged_source()))
    if record.conventions.has_origin:
        return record.origin
    try:
        return open_slide(record.unchanged_source()).origin
    except (StorageError, UnreadableError) as error:
        notify(f"the polygons of {record.slide_id} are placed as if it had no bounds: {error}")
        return 0, 0
