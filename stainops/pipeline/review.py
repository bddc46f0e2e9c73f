"""Store what a person has decided about slides and drawn on them: all of it or, after any fault, none."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from stainops.archive.annotations import find_files
from stainops.archive.decisions import read_rulings
from stainops.errors import RejectedError, SetupError, StainopsError, some
from stainops.pipeline.accepting import OVERRULED
from stainops.pipeline.editing import editing
from stainops.pipeline.polygons import Masks
from stainops.slides.outlines import Outlines
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.drawn import drawn_file, store_drawn
from stainops.store.sources import open_source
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
        rulings = read_rulings(Location.parse(table), before) if table is not None else {}
        drawings = dict(_drawings(dataset, Location.parse(masks), rows)) if masks is not None else {}

        today = datetime.now(UTC).date().isoformat()
        said = {i: ruling.applied_to(rows[i].description, today) for i, ruling in rulings.items()}
        for i, outlines in drawings.items():
            said[i] = said.get(i, rows[i].description).replace(outlines=store_drawn(dataset, outlines))
        changed = {i: description for i, description in said.items() if description != rows[i].description}
        editor.describe(changed)

        after = editor.index.sorted_rows()
        for name in {row.outlines for row in before if row.outlines} - {row.outlines for row in after}:
            drawn_file(dataset, name).delete()
    revisions = dataset.root.each(
        lambda row: Revision(row.slide_id, _change(rows[row.slide_id], row), _outcome(dataset, row)),
        [row for row in after if row.slide_id in changed],
    )
    return Review(revisions, len(said) - len(changed))


def _drawings(
    dataset: Dataset, folder: Location, rows: Mapping[str, SlideRow]
) -> Iterator[tuple[str, Outlines]]:
    files, strays = find_files(folder, list(rows))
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
                open_source(dataset, record)
        except RejectedError:
            return True
    return False
