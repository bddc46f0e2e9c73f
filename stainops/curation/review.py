"""Store what a person has decided about slides and drawn on them: all of it or, after any fault, none.

The table of slide, decision and note that the report saves, or that a person types.

A slide's masks as QuPath's GeoJSON, and what a person has changed in such a file.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple, Self

import shapely

from stainops.archive.cohort import cells
from stainops.archive.cohort.description import Decision, Description
from stainops.archive.cohort.spreadsheet import Line, on_line, open_spreadsheet
from stainops.archive.cohort.table import HEADINGS
from stainops.archive.identity import Identity
from stainops.archive.names import find_annotation_files, match_glob, match_names
from stainops.errors import DamagedError, RejectedError, SetupError, StainopsError, some
from stainops.pipeline.backlog import OVERRULED
from stainops.pipeline.updates import editing
from stainops.slides.annotations import IGNORE, Outlines, read_annotations
from stainops.storage import Entry, Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.masks import read_masks, read_outlines, store_outlines
from stainops.store.tables import SlideRow

_DECISIONS = {"keep": "kept", "exclude": "excluded", None: "decision withdrawn"}


class Revision(NamedTuple):
    slide_id: str
    change: str
    outcome: str


@dataclass(frozen=True)
class Review:
    revisions: list[Revision]
    unchanged: int
    """The slides that were named, and were so already."""


def review(dest: str, table: str | None = None, masks: str | None = None) -> Review:
    """Apply a table of decisions, a folder of edited masks, or both. Raises `SetupError`."""
    with editing(dest) as editor:
        dataset, before = editor.index.dataset, editor.index.sorted_rows()
        rows = {row.slide_id: row for row in before}
        rulings = read_decisions(Location.parse(table), before) if table is not None else {}
        drawings = dict(_drawings(dataset, Location.parse(masks), rows)) if masks is not None else {}

        today = datetime.now(UTC).date().isoformat()
        said = {i: ruling.applied_to(rows[i].description, today) for i, ruling in rulings.items()}
        for i, outlines in drawings.items():
            said[i] = said.get(i, rows[i].description).replace(outlines=store_outlines(dataset, outlines))
        changed = {i: description for i, description in said.items() if description != rows[i].description}
        editor.describe(changed)

        after = editor.index.sorted_rows()
        for name in {row.outlines for row in before if row.outlines} - {row.outlines for row in after}:
            (dataset.ledger.outlines / name).delete()
    revisions = dataset.root.each(
        lambda row: Revision(row.slide_id, _change(rows[row.slide_id], row), _outcome(dataset, row)),
        [row for row in after if row.slide_id in changed],
    )
    return Review(revisions, len(said) - len(changed))


def _drawings(
    dataset: Dataset, folder: Location, rows: Mapping[str, SlideRow]
) -> Iterator[tuple[str, Outlines]]:
    files, strays = find_annotation_files(folder, list(rows))
    if strays:
        raise SetupError(f"no slide is named like {some(strays)} in {folder}; rename or remove such files")
    for slide_id, file in files.items():
        try:
            yield slide_id, Masks.of(dataset, slide_id).redrawn(file)
        except StainopsError as error:
            raise SetupError(f"the masks of {slide_id}: {error}. Nothing was changed") from None


def _change(before: SlideRow, after: SlideRow) -> str:
    changes = []
    if after.decision != before.decision:
        changes.append(_DECISIONS[after.decision])
    if after.outlines != before.outlines:
        changes.append("masks edited" if after.outlines else "masks withdrawn")
    return ", ".join(changes) or "new note"


def _outcome(dataset: Dataset, row: SlideRow) -> str:
    is_redrawn = row.outlines != row.fitted_outlines
    if row.status == "failed":
        return f"failed, which no review can overrule: {row.reason}"
    if row.status == "done":
        return (f"held: {row.held}" if row.held else "usable") + "; the next run fits it again" * is_redrawn
    if not (is_redrawn or row.decision == "keep"):
        return f"rejected: {row.reason}"
    if OVERRULED in row.flags or _cannot_be_opened(dataset, row):
        return f"rejected, and that cannot be overruled: {row.reason}"
    return "rejected until the next run processes it"


def _cannot_be_opened(dataset: Dataset, row: SlideRow) -> bool:
    """Whether the file was rejected before any pixel was read. If it is out of reach, the run will tell."""
    with suppress(StainopsError):
        try:
            if record := dataset.record(row.slide_id):
                dataset.open_source(record)
        except RejectedError:
            return True
    return False


_HEADINGS = {
    "slide": HEADINGS["slide"],
    "decision": ("decision", "decisions", "verdict"),
    "note": ("note", "notes", "comment", "comments", "remark", "remarks"),
}
_DECISION_WORDS: dict[str, Decision | None] = {"keep": "keep", "exclude": "exclude", "undecided": None}
# The report puts this apostrophe before whatever a spreadsheet would take for a formula, or would trim.
_GUARD = re.compile(r"^'(?=[=+\-@'\s\ufeff])")
_MAX_FAULTS = 5  # in a message


@dataclass(frozen=True)
class DecisionLine:
    """One line of the table."""

    line: int = field(compare=False)
    slide: str = field(compare=False)
    says: dict[str, str | None]
    """The `decision`, the `note` or both. None withdraws one."""

    def applied_to(self, description: Description, today: str) -> Description:
        if self.says.get("decision", description.decision) == description.decision:
            return description.replace(**self.says)
        return description.replace(**{"note": None} | self.says, decided=today)


def read_decisions(location: Location, slides: Sequence[Identity]) -> dict[str, DecisionLine]:
    """By slide ID. Raises `SetupError` unless every line names one slide, and no two lines disagree."""
    with open_spreadsheet(location, "table of decisions", _HEADINGS, keys=("slide",)) as sheet:
        if "decision" not in sheet.known:
            raise SetupError("it has no column named decision")
        rulings = [ruling for ruling in map(_ruling, sheet.lines) if ruling.says]
        return _by_slide(rulings, _fitting({ruling.slide for ruling in rulings}, slides))


def _ruling(line: Line) -> DecisionLine:
    says: dict[str, str | None] = {}
    with on_line(line.number):
        if word := cells.name(line.known["decision"], "decision"):
            if word.casefold() not in _DECISION_WORDS:
                raise SetupError(f"the decision {word!r} is not keep, exclude or undecided")
            says["decision"] = _DECISION_WORDS[word.casefold()]
    note = _verbatim(line.known.get("note")).rstrip("\0").strip()
    if note or (says and "note" in line.known):
        says["note"] = note or None
    return DecisionLine(line.number, _verbatim(line.known["slide"]), says)


def _verbatim(cell: object) -> str:
    return _GUARD.sub("", cell) if isinstance(cell, str) else cells.text(cell)


def _fitting(names: Iterable[str], slides: Sequence[Identity]) -> dict[str, list[str]]:
    """A name is taken as an ID to the letter, then as a former ID, and then as a cohort table takes it."""
    exact: dict[str, list[str]] = {}
    for slide in slides:
        for former in slide.former_ids:
            exact.setdefault(former, []).append(slide.slide_id)
    exact |= {slide.slide_id: [slide.slide_id] for slide in slides}
    tidied = {name: cells.text(name) for name in names}
    loose = match_names(set(tidied.values()), [slide.slide_id for slide in slides])
    return {
        name: exact.get(name) or (loose[tidy].slide_ids if tidy in loose else [])
        for name, tidy in tidied.items()
    }


def _by_slide(rulings: Sequence[DecisionLine], fitting: Mapping[str, list[str]]) -> dict[str, DecisionLine]:
    found: dict[str, DecisionLine] = {}
    faults = []
    for ruling in rulings:
        match fitting[ruling.slide]:
            case []:
                faults.append(f"line {ruling.line}: no slide is named {ruling.slide!r}")
            case [slide_id]:
                if (first := found.setdefault(slide_id, ruling)) != ruling:
                    faults.append(f"lines {first.line} and {ruling.line} disagree about {slide_id}")
            case several:
                faults.append(f"line {ruling.line}: {ruling.slide!r} fits {some(several)}")
    if faults:
        more = f"; and {len(faults) - _MAX_FAULTS} more" if len(faults) > _MAX_FAULTS else ""
        raise SetupError(
            f"{'; '.join(faults[:_MAX_FAULTS])}{more}. Nothing was changed; "
            "give each slide one line, with its name as the report shows it"
        )
    return found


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
        if record.status == "done" and record.conventions.has_origin:
            origin, size = (
                record.origin,
                (record.width * record.downsample, record.height * record.downsample),
            )
        else:  # no other record knows its origin
            slide = dataset.open_source(record)
            origin, size = slide.origin, (slide.levels[0].width, slide.levels[0].height)
        found = drawn = Outlines()
        if record.status == "done":
            found = replace(read_masks(dataset.ledger.slide(record.key)).outlines(*size), excluded=None)
        with suppress(DamagedError):  # so that they can be given again
            drawn = read_outlines(dataset, record.outlines)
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
    if not (chosen := match_glob(finished, only, or_name=True)):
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
