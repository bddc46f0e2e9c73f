"""The table that `--patches` names: each slide's patches, and what holds for the slide as a whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from stainops.archive import cells
from stainops.archive.cohort import HEADINGS, CohortRow, CohortTable, cohort_row
from stainops.archive.patch_list import OTHER
from stainops.archive.spreadsheet import Line, Spreadsheet, on_line, open_spreadsheet
from stainops.errors import SetupError
from stainops.storage import Location

_HEADINGS = HEADINGS | {
    "patch": ("patch", "patchpath", "patchfile", "patchname", "tile", "tilepath", "path", "filepath",
              "filename", "file", "imagepath", "image"),
    "slide": ("slide", "slideid", "slidename", "wsi", "wsiid"),
}  # fmt: skip
_OF_A_SLIDE = ("centre", "patient", "mpp", "stain", "split")
_WILDS_COLUMNS = {"node", "x_coord", "y_coord", "tumor"}
_WILDS_MPP = 1.0  # it is cut at 10x
_BATCH_LINES = 1 << 13
_SPLITS_GO_BY_PATIENT = (
    "a patient must lie in one split, or the test would not be of new patients. "
    "Correct the column, or rename it to keep it without having it obeyed"
)


@dataclass(frozen=True)
class PatchTable:
    patches: pa.Table
    """The `line`, `slide`, `patch`, `label` and other columns of each."""
    slides: CohortTable


def read_patch_table(location: Location, source: Location) -> PatchTable:
    """Lines are read a batch at a time, and kept as Arrow columns. Raises `SetupError`."""
    with open_spreadsheet(location, "table of patches", _HEADINGS, keys=("patch", "slide")) as sheet:
        if "patch" not in sheet.known and _WILDS_COLUMNS.issubset(sheet.others):
            sheet = _from_wilds(sheet)
        if lacking := [column for column in ("patch", "slide") if column not in sheet.known]:
            raise SetupError(
                f"it has no {lacking[0]} column; it needs patch, each file's path under SOURCE, "
                "and slide, the name of the slide that the patch was cut from"
            )
        slides, batches = _Slides(), []
        rows = ((_path(line, source), slides.add(_row(line, sheet))) for line in sheet.lines)
        headings = [*sheet.others, *filter(None, [sheet.known.get("split")])]
        while batch := list(islice(rows, _BATCH_LINES)):
            batches.append(_columns(batch, headings))
        if not batches:
            raise SetupError("it has no rows beneath its header")
        patches = pa.concat_tables(batches)
        empty = [OTHER + name for name in headings if patches[OTHER + name].null_count == len(patches)]
        return PatchTable(patches.drop_columns(empty), slides.table(sheet))


class _Slides:
    """What the rows of each slide agree on."""

    def __init__(self) -> None:
        self._rows: dict[str | None, CohortRow] = {}
        self._varying: set[str] = set()

    def add(self, row: CohortRow) -> CohortRow:
        first = self._rows.setdefault(row.slide, row)
        facts = {fact: _agreed(fact, first, row) for fact in _OF_A_SLIDE if getattr(row, fact)}
        label = first.label if first.label == row.label else None
        columns = dict(item for item in first.columns.items() if item in row.columns.items())
        self._varying |= (first.columns.keys() | row.columns.keys()) - columns.keys()
        if first.label != row.label:
            self._varying.add("label")
        self._rows[row.slide] = replace(first, **facts, label=label, columns=columns)
        return row

    def table(self, sheet: Spreadsheet) -> CohortTable:
        rows, name = tuple(self._rows.values()), "the table of patches"
        _require_one_split_a_patient(rows)
        notices = [f"the sheet {title!r} of {name} is not read" for title in sheet.unread_sheets]
        if sheet.known.get("split") in self._varying.union(*(row.columns for row in rows)):
            if any(row.split for row in rows):
                raise SetupError(
                    "its split column holds other values beside train, val or test; "
                    "correct them, or rename the column to keep it without having it obeyed"
                )
            notices.append(
                f"the split column of {name} does not hold train, val or test; "
                "it is kept like any other column, and is not obeyed"
            )
        return CohortTable(rows, False, name, tuple(notices), frozenset(self._varying))


def _require_one_split_a_patient(slides: Iterable[CohortRow]) -> None:
    firsts: dict[str, CohortRow] = {}
    for row in slides:
        if row.patient and row.split and (first := firsts.setdefault(row.patient, row)).split != row.split:
            raise SetupError(
                f"lines {first.line} and {row.line} put the patient {row.patient!r} in {first.split} "
                f"and in {row.split}; {_SPLITS_GO_BY_PATIENT}"
            )


def _agreed(fact: str, first: CohortRow, row: CohortRow) -> Any:
    earlier, value = getattr(first, fact), getattr(row, fact)
    if earlier not in (None, value):
        advice = "correct one or, if they are two slides, name them differently"
        raise SetupError(
            f"line {row.line} gives the slide {row.slide!r} the {fact} {value!r}, and an earlier line "
            f"{earlier!r}; {_SPLITS_GO_BY_PATIENT if fact == 'split' else advice}"
        )
    return value


def _row(line: Line, sheet: Spreadsheet) -> CohortRow:
    if (split := cells.other(line.known.get("split"))) and not cells.names_a_split(split):
        line.others[sheet.known["split"]] = line.known.pop("split")
    if not (row := cohort_row(line)).slide:
        raise SetupError(f"line {line.number} names no slide")
    return row


def _path(line: Line, source: Location) -> str:
    with on_line(line.number):
        if not (given := cells.text(line.known["patch"])):
            raise SetupError("it names no patch")
        path = given.replace("\\", "/").removeprefix("./").removeprefix(f"{source.url}/")
        if {"", ".", ".."}.intersection(path.split("/")):
            raise SetupError(f"the patch {given!r} is not a path under SOURCE, {source}")
    return path


def _columns(batch: list[tuple[str, CohortRow]], headings: list[str]) -> pa.Table:
    paths, rows = zip(*batch, strict=True)
    texts = {
        "slide": [row.slide for row in rows],
        "patch": paths,
        "label": [row.label for row in rows],
        **{OTHER + heading: [row.columns.get(heading) for row in rows] for heading in headings},
    }
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    return pa.table({"line": pa.array([row.line for row in rows], pa.int32()), **columns})


def _from_wilds(sheet: Spreadsheet) -> Spreadsheet:
    """Camelyon17-WILDS's metadata.csv, which names no files.

    Its `slide` is a serial number, and its `split` divides each slide's patches, so both are renamed.
    """

    def translated() -> Iterator[Line]:
        for number, known, others in sheet.lines:
            patient = f"patient_{cells.text(known.get('patient')):0>3}"
            node, x, y = (cells.text(others[name]) for name in ("node", "x_coord", "y_coord"))
            slide = f"{patient}_node_{node}"
            others |= {"wilds_slide": known["slide"], "wilds_split": known.pop("split", None)}
            patch, label = f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png", others.pop("tumor")
            ours = {"patch": patch, "slide": slide, "patient": patient, "label": label}
            yield Line(number, {"mpp": _WILDS_MPP} | known | ours, others)

    others = (*(name for name in sheet.others if name != "tumor"), "wilds_slide", "wilds_split")
    return Spreadsheet({"patch": "patch", "slide": "slide"}, others, translated(), sheet.unread_sheets)
