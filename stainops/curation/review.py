"""`stainops review` and `stainops masks`: store a person's decisions and mask edits.

Decisions come as a table of slide, decision and note, which the report saves or a person types. `write_masks`
writes masks as GeoJSON for editing in QuPath, and `review` reads them back. A review is applied either whole
or, if any of its input is wrong, not at all.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple, Self

import shapely

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import Line, on_line, open_spreadsheet
from stainops.archive.cohort.table import HEADINGS
from stainops.archive.names import find_annotation_files, match_finished, resolve_names
from stainops.errors import DamagedError, RejectedError, SetupError, StainopsError, quote_first
from stainops.formats.recognition import CZI
from stainops.formats.slide import Slide
from stainops.pipeline.updates import edit_dataset
from stainops.slides.annotations import Outlines
from stainops.slides.annotations.drawing import IGNORE, qupath_origin
from stainops.slides.annotations.formats import read_drawing
from stainops.slides.stain_check import is_held_for_colour
from stainops.storage import Entry, Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.masks import read_masks, read_outlines, store_outlines
from stainops.store.memory.statements import SlideStatements
from stainops.store.records import OVERRULED, Decision
from stainops.store.tables import SlideRow

_DECISION_MESSAGES = {"keep": "kept", "exclude": "excluded", None: "decision withdrawn"}

_HEADINGS = {
    "slide": HEADINGS["slide"],
    "decision": ("decision", "decisions", "verdict"),
    "note": ("note", "notes", "comment", "comments", "remark", "remarks"),
    "changed": ("changed",),
}
_DECISION_WORDS: dict[str, Decision | None] = {"keep": "keep", "exclude": "exclude", "undecided": None}
# The report puts this apostrophe before whatever a spreadsheet would take for a formula, or would trim.
_ESCAPE = re.compile(r"^'(?=[=+\-@'\s\ufeff])")
_MAX_FAULTS = 5  # An error message lists no more than this.

_PRECEDENCE = ("excluded", "pen", "tissue")  # Where masks overlap, the earlier kind wins.


class SlideChange(NamedTuple):
    """One slide that a review changed: what changed, and the slide's state now, both in words."""

    slide_id: str
    change: str
    outcome: str


@dataclass(frozen=True)
class Review:
    """The result of a review: the slides that it changed, and a count of those that it did not."""

    changes: list[SlideChange]
    unchanged: int
    """The number of slides that were named, but already had that decision, note and masks."""


def review(
    dest: str, table: str | None = None, masks: str | None = None, keep_centres: Collection[str] = ()
) -> Review:
    """Apply a table of decisions and a folder of edited masks, or raise `SetupError`.

    The slides of `keep_centres` that are held for their colours are kept, unless the table decides otherwise.
    """
    with edit_dataset(dest) as index:
        dataset, before = index.dataset, index.sorted_rows()
        rows = {row.slide_id: row for row in before}
        decisions = _read_decisions(Location.parse(table), before) if table is not None else {}
        drawings = dict(_read_edited_masks(dataset, Location.parse(masks), rows)) if masks is not None else {}

        today = datetime.now(UTC).date().isoformat()
        statements = index.statements.following(before).draft()
        kept = _held_for_colour(keep_centres, before)
        said = {i: statements.about(rows[i]) for i in (*kept, *decisions, *drawings)}
        said |= {i: said[i].replace(decision="keep", decided=today) for i in kept}
        said |= {i: decision.apply(said[i], today) for i, decision in decisions.items()}
        said |= {i: said[i].replace(outlines=store_outlines(dataset, new)) for i, new in drawings.items()}
        changed = {i: new for i, new in said.items() if new != statements.about(rows[i])}
        statements.slides |= {rows[i].source_key: new for i, new in changed.items()}
        index.remember(statements)

        after = index.sorted_rows()
        for name in {row.outlines for row in before if row.outlines} - {row.outlines for row in after}:
            (dataset.ledger.outlines / name).delete()
    revisions = dataset.root.each(
        lambda row: SlideChange(
            row.slide_id, _change_text(rows[row.slide_id], row), _outcome_text(dataset, row)
        ),
        [row for row in after if row.slide_id in changed or row.held != rows[row.slide_id].held],
    )
    return Review(revisions, len(said) - len(changed))


def write_masks(dataset: Dataset, folder: Location, only: str) -> Iterator[tuple[Location, str | None]]:
    """Write a GeoJSON file of masks for each finished slide whose ID or file name matches `only`.

    Yields each file's location, with None if it was written, or else the reason why it was not.
    """
    if folder.resolved == dataset.root.resolved or folder.resolved.path_under(dataset.root.resolved):
        raise SetupError(
            f"{folder} is inside the dataset, where only stainops may write; choose another folder"
        )
    rows = {row.slide_id: row for row in Index(dataset).sorted_rows()}
    if not (slide_ids := match_finished(rows.values(), only, or_file_name=True)):
        raise SetupError(f"no slide that is done fits {only!r}; see `stainops status`")
    for slide_id in slide_ids:
        file = folder / f"{slide_id}.geojson"
        try:
            is_written = file.create(_Masks.of(dataset, rows[slide_id]).geojson())
            yield file, None if is_written else "another file is there, and may hold your edits"
        except StainopsError as error:
            yield file, str(error)


def _held_for_colour(centres: Collection[str], rows: Sequence[SlideRow]) -> list[str]:
    """Return the IDs of the centres' slides that are held for their colours. Every centre must exist."""
    known = {row.centre for row in rows}
    if unknown := sorted(set(centres) - known):
        raise SetupError(
            f"no centre is named {quote_first(unknown)}. Nothing was changed; "
            f"give one of the dataset's centres: {quote_first(sorted(known))}"
        )
    return [row.slide_id for row in rows if row.centre in centres and is_held_for_colour(row.held)]


def _read_edited_masks(
    dataset: Dataset, folder: Location, rows: Mapping[str, SlideRow]
) -> Iterator[tuple[str, Outlines]]:
    """Yield the ID and new outlines of each slide that has a file of edited masks in the folder."""
    files, unmatched = find_annotation_files(folder, list(rows))
    if unmatched:
        raise SetupError(
            f"no slide is named like {quote_first(unmatched)} in {folder}; rename or remove such files"
        )
    for slide_id, file in files.items():
        try:
            yield slide_id, _Masks.of(dataset, rows[slide_id]).apply_edits(file)
        except StainopsError as error:
            raise SetupError(f"the masks of {slide_id}: {error}. Nothing was changed") from None


def _change_text(before: SlideRow, after: SlideRow) -> str:
    """Return a few words on what a review changed in a slide."""
    changes = []
    if after.decision != before.decision:
        changes.append(_DECISION_MESSAGES[after.decision])
    if after.outlines != before.outlines:
        changes.append("masks edited" if after.outlines else "masks withdrawn")
    return ", ".join(changes) or ("new note" if after.note != before.note else "follows from another slide")


def _outcome_text(dataset: Dataset, row: SlideRow) -> str:
    """Return a few words on a slide's state after a review, and on what the next run will do with it."""
    is_redrawn = row.outlines != row.fitted_outlines
    if row.status == "failed":
        state = "and is set aside" if row.decision == "exclude" else "which no review can overrule"
        return f"failed, {state}: {row.reason}"
    if row.status == "done":
        return (f"held: {row.held}" if row.held else "usable") + "; the next run fits it again" * is_redrawn
    if not (is_redrawn or row.decision == "keep"):
        return f"rejected: {row.reason}"
    if OVERRULED in row.flags or _cannot_be_opened(dataset, row):
        return f"rejected, and that cannot be overruled: {row.reason}"
    return "rejected until the next run processes it"


def _cannot_be_opened(dataset: Dataset, row: SlideRow) -> bool:
    """Return whether a slide is rejected on opening, before any pixel is read.

    If the file cannot be reached, this returns False, and the next run will find out.
    """
    with suppress(StainopsError):
        try:
            if record := dataset.record(row.slide_id):
                dataset.open_source(record)
        except RejectedError:
            return True
    return False


@dataclass(frozen=True)
class _DecisionLine:
    """One line of a table of decisions. Two lines are equal if they make the same updates."""

    line: int = field(compare=False)
    slide: str = field(compare=False)
    updates: dict[str, str | None]
    """The new `decision`, `note` or both. None clears the stored value."""
    keeps_note: bool
    """Whether a new decision leaves the stored note. Otherwise that note goes with the old decision."""

    def apply(self, said: SlideStatements, today: str) -> SlideStatements:
        """Return the updated statements. A changed decision is dated."""
        if self.updates.get("decision", said.decision) == said.decision:
            return said.replace(**self.updates)
        return said.replace(**{"note": said.note if self.keeps_note else None} | self.updates, decided=today)


def _read_decisions(location: Location, rows: Sequence[SlideRow]) -> dict[str, _DecisionLine]:
    """Return the line of the table for each slide that it names, by slide ID.

    Raises `SetupError` unless every line names exactly one slide, and no two lines disagree.
    """
    with open_spreadsheet(location, "table of decisions", _HEADINGS, keys=("slide",)) as sheet:
        if "decision" not in sheet.known:
            raise SetupError("it has no column named decision")
        decisions = [decision for decision in map(_parse_decision, sheet.lines) if decision.updates]
        return _decisions_by_slide(
            decisions, resolve_names({decision.slide for decision in decisions}, rows, cells.text)
        )


def _parse_decision(line: Line) -> _DecisionLine:
    updates: dict[str, str | None] = {}
    with on_line(line.number):
        if word := cells.name(line.known["decision"], "decision"):
            if word.casefold() not in _DECISION_WORDS:
                raise SetupError(f"the decision {word!r} is not keep, exclude or undecided")
            updates["decision"] = _DECISION_WORDS[word.casefold()]
    note = _unescape_cell(line.known.get("note")).rstrip("\0").strip()
    # The report's column `changed` tells a note that was deleted from one that was not touched.
    changed = cells.text(line.known.get("changed")).casefold()
    keeps_note = changed == "decision" and not note
    is_deleted = changed == "note" or bool(updates and "note" in line.known and not keeps_note)
    if note or is_deleted:
        updates["note"] = note or None
    return _DecisionLine(line.number, _unescape_cell(line.known["slide"]), updates, keeps_note)


def _unescape_cell(cell: object) -> str:
    """Return a cell's text untrimmed, without the apostrophe that the report adds to protect it."""
    return _ESCAPE.sub("", cell) if isinstance(cell, str) else cells.text(cell)


def _decisions_by_slide(
    decisions: Sequence[_DecisionLine], ids_of_name: Mapping[str, list[str]]
) -> dict[str, _DecisionLine]:
    """Return the lines by slide ID, or raise one error for all unmatched, ambiguous and conflicting ones."""
    found: dict[str, _DecisionLine] = {}
    faults = []
    for decision in decisions:
        match ids_of_name[decision.slide]:
            case []:
                faults.append(f"line {decision.line}: no slide is named {decision.slide!r}")
            case [slide_id]:
                if (first := found.setdefault(slide_id, decision)) != decision:
                    faults.append(f"lines {first.line} and {decision.line} disagree about {slide_id}")
            case several:
                faults.append(f"line {decision.line}: {decision.slide!r} fits {quote_first(several)}")
    if faults:
        more = f"; and {len(faults) - _MAX_FAULTS} more" if len(faults) > _MAX_FAULTS else ""
        raise SetupError(
            f"{'; '.join(faults[:_MAX_FAULTS])}{more}. Nothing was changed; "
            "give each slide one line, with its name as the report shows it"
        )
    return found


@dataclass(frozen=True)
class _Masks:
    """One slide's masks as polygons, in whole level-0 pixels, which pass through QuPath unchanged."""

    origin: tuple[int, int]
    """The (x, y) offset between our coordinates and those in an annotation file."""
    open_source: Callable[[], Slide]
    extent: shapely.Polygon
    """The rectangle that the slide covers."""
    drawn: Outlines
    """The outlines that a person has drawn."""
    shown: Outlines
    """The outlines to edit: for each kind of mask the drawn one, or else the detected one."""

    @classmethod
    def of(cls, dataset: Dataset, row: SlideRow) -> Self:
        """Load a slide's masks, or raise `SetupError` if it has no record, or QuPath cannot show them."""
        if (record := dataset.record(row.slide_id)) is None:
            raise SetupError("it has not been read yet; see `stainops status`")
        if record.patch_facts:
            raise SetupError("it is a slide of patches, which has no masks; edit the table of patches")
        if record.status == "done" and record.conventions.has_origin and record.format != CZI:
            origin = record.origin
            size = (record.width * record.downsample, record.height * record.downsample)
        else:  # The record lacks the origin, or does not tell whether a CZI has several scenes.
            slide = dataset.open_source(record)
            origin, size = qupath_origin(slide), (slide.levels[0].width, slide.levels[0].height)
        found = drawn = Outlines()
        if record.status == "done":
            found = replace(read_masks(dataset.ledger.slide(record.key)).outlines(*size), excluded=None)
        with suppress(DamagedError):  # Damaged outlines must not keep a person from replacing them.
            drawn = read_outlines(dataset, row.outlines)
        shown = {kind: getattr(drawn, kind) or _snap_to_pixels(getattr(found, kind)) for kind in _PRECEDENCE}
        return cls(
            origin, partial(dataset.open_source, record), shapely.box(0, 0, *size), drawn, Outlines(**shown)
        )

    def geojson(self) -> bytes:
        features = self.shown.features(self.origin)
        return json.dumps({"type": "FeatureCollection", "features": features}).encode()

    def apply_edits(self, file: Entry) -> Outlines:
        """Return the drawn outlines after applying an edited file.

        A mask that comes back unedited keeps its state, so a detected mask does not become a drawn one.
        """
        drawing = read_drawing(file).in_pixels(lambda: self.origin, self.open_source)
        given = Outlines.of((area.label or IGNORE, area.shape) for area in drawing.areas)
        areas, covered = {}, shapely.Polygon()
        for kind in _PRECEDENCE:
            area, shown = _snap_to_pixels(getattr(given, kind)), getattr(self.shown, kind)
            if area and not area.intersects(self.extent):
                raise SetupError(f"its {kind} area lies outside the slide; was it drawn on another image?")
            is_untouched = area and shown and (area.symmetric_difference(shown) - covered).area < 1
            areas[kind] = getattr(self.drawn, kind) if is_untouched else area
            covered = covered.union(area) if area else covered
        return Outlines(**areas)


def _snap_to_pixels(area: shapely.Geometry | None) -> shapely.Geometry | None:
    """Return an area with its vertices rounded to whole pixels, or None if nothing is left of it."""
    return area and (shapely.set_precision(area, 1).normalize() or None)
