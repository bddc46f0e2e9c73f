"""Joining the rows of cohort tables to slides and to patients."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from stainops.archive.cohort.cells import unique_spellings
from stainops.archive.cohort.keys import KeyFinder
from stainops.archive.cohort.naming_rules import UNKNOWN_CENTRE, is_normal_tissue
from stainops.archive.cohort.table import FACTS, OTHER_COLUMN_PREFIX, Cells, CohortRow, CohortTable
from stainops.archive.names import Closeness, match_names
from stainops.errors import SetupError, counted, quote_first
from stainops.notices import notify, notify_each

_RowsOf = dict[str, list[CohortRow]]
"""The rows of one table that apply to each slide or patient, by ID."""


class _Slide(Protocol):
    """A slide with its names, and with its patient as far as that is known before the tables are joined."""

    @property
    def former_ids(self) -> Sequence[str]: ...
    @property
    def centre(self) -> str: ...
    @property
    def patient(self) -> str | None: ...
    @property
    def patient_in_doubt(self) -> bool: ...


@dataclass(frozen=True)
class Joined:
    """The cells of some cohort tables, each under the slide or the patient that its row names."""

    by_slide: dict[str, Cells]
    by_patient: dict[str, Cells]
    """The cells of the tables that have no slide column, whether or not the patient has a slide."""
    table_patient_of: dict[str, str]
    """The patient of each slide whose patient has a row, by slide ID."""
    unambiguous_patients: set[str]
    """The keys in `by_patient` that look like no other patient's ID."""
    understood: list[str]
    """A line for each table, which tells the user how it was read and what it matched."""


def join_tables(
    tables: Sequence[CohortTable], slides: Mapping[str, _Slide], keeps: Callable[[str], bool]
) -> Joined:
    """Return what the tables say of slides and patients, and give notices for what is left out.

    Args:
        tables: The tables of one command. Raises `SetupError` if they give a slide two values for one fact.
        slides: The slides that a row may name, by ID, whether or not their files still exist.
        keeps: A function that says whether to copy the column with a heading that has no role.
    """
    known = _ids_by_name(slides)
    by_slide = [(table, _join_by_slide(table, known)) for table in tables if not table.by_patient]
    given = {i: row.patient for _, rows in by_slide for i in rows for row in rows[i] if row.patient}
    patients = {i: given.get(i) or slide.patient for i, slide in slides.items()}
    by_patient = [(table, _join_by_patient(table, patients)) for table in tables if table.by_patient]

    with_rows = {patient for _, rows in by_patient for patient in rows}
    table_patient_of = {i: patient for i, patient in patients.items() if patient and patient in with_rows}
    if in_doubt := [i for i in table_patient_of if slides[i].patient_in_doubt and i not in given]:
        notify(
            f"{counted(in_doubt, 'slides', '[gets|get]')} no patient's row, because the ID in the path "
            "occurs at several centres and may belong to several people; give a table of slide and patient"
        )
    for slide_id in in_doubt:
        del table_patient_of[slide_id]
    applied = by_slide + [
        (table, {i: rows[patient] for i, patient in table_patient_of.items() if patient in rows})
        for table, rows in by_patient
    ]
    normal = set(filter(is_normal_tissue, table_patient_of))
    _require_agreement(applied, normal)
    if normal:
        notify(
            f"{counted(sorted(normal), 'slides', '[is|are]')} of normal tissue, by the TCGA barcode. Such "
            "slides get none of their patient's targets; a table with a slide column can give them their own"
        )
    lacking = {
        "centre": any(slide.centre == UNKNOWN_CENTRE for slide in slides.values()),
        "patient": not all(patients.values()),
        "label": True,
    }
    _notify_left_out(tables, [fact for fact in lacking if lacking[fact]], keeps)
    everyone = with_rows.union(filter(None, patients.values()))
    return Joined(
        _combine_rows(by_slide, keeps),
        _combine_rows(by_patient, keeps),
        table_patient_of,
        set(unique_spellings(everyone).values()),
        [_describe(table, rows_of, patients) for table, rows_of in applied if table.roles],
    )


def key_finder(slides: Mapping[str, _Slide]) -> KeyFinder:
    """Return the finder of key columns for tables that may name these slides, which are given by ID."""
    return KeyFinder(_ids_by_name(slides), {slide_id: slide.patient for slide_id, slide in slides.items()})


def _ids_by_name(slides: Mapping[str, _Slide]) -> dict[str, str]:
    """Map each slide's ID, and each former ID that only one slide has had, to the slide's ID."""
    former = Counter(name for slide in slides.values() for name in slide.former_ids)
    known = {name: i for i, slide in slides.items() for name in slide.former_ids if former[name] == 1}
    return known | {slide_id: slide_id for slide_id in slides}


def _describe(table: CohortTable, rows_of: _RowsOf, patients: Mapping[str, str | None]) -> str:
    """Return a line that says which column has which role, and how many slides and patients have a row."""
    roles = ", ".join(f"{role} = {heading!r}" for role, heading in table.roles.items())
    matched = f"{len(rows_of):,} of {counted(len(patients), 'slides')}"
    if everyone := set(filter(None, patients.values())):
        found = everyone & {patients[i] for i in rows_of}
        matched += f" and {len(found):,} of {counted(len(everyone), 'patients')}"
    return f"Read {table.name}: {roles}. It matches {matched}."


class _Cell(NamedTuple):
    """A value, and the line and table that it came from."""

    value: Any
    line: int
    table: str


class _MatchRank(NamedTuple):
    """A sort key for the rows that match one slide. Only the rows that sort first apply to it."""

    is_by_former_name: bool
    is_loose: bool


def _join_by_slide(table: CohortTable, known: Mapping[str, str]) -> _RowsOf:
    """Match the rows of a table to slides by name, and give notices for rows that match none or several."""
    matches = match_names({row.slide for row in table.rows if row.slide}, known)
    ids_of = {name: list(dict.fromkeys(map(known.__getitem__, m.slide_ids))) for name, m in matches.items()}
    candidates: dict[str, list[tuple[_MatchRank, CohortRow]]] = defaultdict(list)
    unmatched, ambiguous = [], []

    def cite(row: CohortRow) -> str:
        return f"line {row.line} of {table.name}: {row.slide!r}"

    for row in table.rows:
        if not row.slide:
            unmatched.append(f"line {row.line} of {table.name} names no slide")
        elif not (slide_ids := ids_of.get(row.slide)):
            unmatched.append(f"{cite(row)} matches no slide")
        elif len(slide_ids) > 1:
            ambiguous.append(
                f"{cite(row)} matches {counted(slide_ids, 'slides')} "
                "and is applied to none; write its whole path under SOURCE"
            )
        else:
            match = matches[row.slide]
            rank = _MatchRank(slide_ids[0] not in match.slide_ids, match.closeness > Closeness.SHORTENED)
            candidates[slide_ids[0]].append((rank, row))
    # A table that has both "7" and "007", "b/x.svs" and "a/x.svs", or a slide's old and new names, means two
    # different slides by them. Only the closest match is applied.
    rows_of: _RowsOf = {}
    for slide_id, ranked_rows in candidates.items():
        best = min(rank for rank, _ in ranked_rows)
        rows = [row for rank, row in ranked_rows if rank == best]
        if best.is_loose and len({row.slide for row in rows}) > 1:
            rows = []
        else:
            rows_of[slide_id] = rows
        unmatched += [
            f"{cite(row)} matches no slide: another row may be that of {slide_id!r}"
            for rank, row in ranked_rows
            if rank != best or not rows
        ]
    notify_each(unmatched, f"rows of {table.name} match no slide")
    notify_each(ambiguous, f"rows of {table.name} match several slides")
    return rows_of


def _join_by_patient(table: CohortTable, patients: Mapping[str, str | None]) -> _RowsOf:
    """Return the rows of a table with no slide column by patient, spelt as the patient's slides have it."""
    rows_of: _RowsOf = defaultdict(list)
    for row in table.rows:
        rows_of[row.patient or ""].append(row)
    if nameless := rows_of.pop("", None):
        fault = counted(len(nameless), "rows", f"of {table.name} [names|name] no patient")
        notify(f"{fault}, from line {nameless[0].line}")
    slide_patients = set(filter(None, patients.values()))
    spellings = {patient: patient for patient in slide_patients if patient in rows_of}
    # A spreadsheet drops leading zeros. Such IDs are matched only if that is unambiguous on both sides.
    table_patients = unique_spellings(rows_of)
    for spelling_key, patient in unique_spellings(slide_patients).items():
        if spelling_key in table_patients:
            spellings[patient] = table_patients[spelling_key]
    if respelled := sorted(patient for patient, spelling in spellings.items() if patient != spelling):
        notify(
            counted(len(respelled), "patients", f"[is|are] spelt otherwise in {table.name}, and [gets|get] ")
            + f"its rows: {spellings[respelled[0]]!r} is taken for {respelled[0]!r}"
        )
    if without_slide := sorted(rows_of.keys() - set(spellings.values())):
        fault = counted(len(without_slide), "patients", f"of {table.name} [has|have] no slide")
        notify(f"{fault}: {quote_first(without_slide)}")
    if unknown := [slide_id for slide_id, patient in patients.items() if not patient]:
        notify(
            f"{table.name} has no slide column, so it says nothing of {counted(len(unknown), 'slides')} "
            f"whose patient is unknown ({quote_first(unknown)}); also give a table of slide and patient"
        )
    return {patient: rows_of[patient] for patient in without_slide} | {
        patient: rows_of[spelling] for patient, spelling in sorted(spellings.items())
    }


def _combine_rows(
    joined: Sequence[tuple[CohortTable, _RowsOf]], keeps: Callable[[str], bool]
) -> dict[str, Cells]:
    """Combine the rows of each slide or patient into one set of cells.

    A cell is left empty where the rows disagree, as they do in a table of a patient's treatments.
    """
    values: dict[str, dict[str, set[Any]]] = defaultdict(lambda: defaultdict(set))
    for table, rows_of in joined:
        names = [
            name
            for name in table.cell_names()
            if (name in FACTS or keeps(name.removeprefix(OTHER_COLUMN_PREFIX)))
            and not (table.by_patient and name == "patient")
        ]
        for key, rows in rows_of.items():
            cells = [row.cells() for row in rows]
            for name in names:
                values[key][name].update(of_row[name] for of_row in cells if name in of_row)
    disputed = {name for cells in values.values() for name, distinct in cells.items() if len(distinct) > 1}
    if headings := sorted(name.removeprefix(OTHER_COLUMN_PREFIX) for name in disputed):
        notify(f"where a slide's rows disagree, these columns are left empty: {quote_first(headings, 10)}")
    return {
        key: {name: distinct.pop() if len(distinct) == 1 else None for name, distinct in cells.items()}
        for key, cells in values.items()
    }


def _require_agreement(by_slide: Sequence[tuple[CohortTable, _RowsOf]], normal: set[str]) -> None:
    """Raise if two rows give a slide different values for one fact, such as the centre.

    A patient's label does not apply to the slides in `normal`, which are of normal tissue.
    """
    firsts: dict[tuple[str, str], _Cell] = {}
    for table, rows_of in by_slide:
        facts = [fact for fact in FACTS if not (table.by_patient and fact == "patient")]
        for slide_id, row in ((slide_id, row) for slide_id, rows in rows_of.items() for row in rows):
            for fact in facts:
                applies = not (table.by_patient and fact == "label" and slide_id in normal)
                if applies and (value := getattr(row, fact)) is not None:
                    cell = _Cell(value, row.line, table.name)
                    if (first := firsts.setdefault((slide_id, fact), cell)).value != value:
                        raise _disagreement(slide_id, fact, first, cell)


def _disagreement(slide_id: str, fact: str, first: _Cell, second: _Cell) -> SetupError:
    places = f"line {first.line} of {first.table} and line {second.line} of {second.table}"
    if first.table == second.table:
        places = f"lines {first.line} and {second.line} of {first.table}"
    return SetupError(
        f"{places} give {slide_id!r} the {fact} {first.value!r} and {second.value!r}; "
        "remove one, or name each slide with its folder"
    )


def _notify_left_out(
    tables: Sequence[CohortTable], lacking: Sequence[str], keeps: Callable[[str], bool]
) -> None:
    """Give a notice of the columns that are not copied, and one if no column has a `lacking` fact.

    A column such as `case_id` or `site` may have been meant as that one.
    """
    filled = {name: None for table in tables for row in table.rows for name in row.cells()}
    for name in sorted(name for table in tables for name in table.varying):
        filled[name if name == "label" else OTHER_COLUMN_PREFIX + name] = None
    others = [name.removeprefix(OTHER_COLUMN_PREFIX) for name in filled if name not in FACTS]
    if left_out := [heading for heading in others if not keeps(heading)]:
        notify(
            f"these columns are not copied into the dataset: {quote_first(left_out, 100)}; "
            "name any that you need with --keep-columns"
        )
    missing = [fact for fact in lacking if fact not in filled]
    if missing == ["label"] and left_out != others:  # A column that the user keeps is likely their target.
        return
    if missing and others:
        subject = f"{tables[0].name} has" if len(tables) == 1 else "the cohort tables have"
        notify(
            f"{subject} no {' or '.join(missing)} column; if it is among {quote_first(others, 10)}, "
            f"give --column {missing[0]}=HEADING"
        )
