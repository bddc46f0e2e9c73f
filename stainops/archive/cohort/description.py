"""A slide's description: its centre, patient, label and other metadata, and how tables are joined to it.

`facts_from_tables` matches the rows of cohort tables to slides, by slide name or by patient. `describe`
merges the result with what the slide's path gives and with what the dataset stored before.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from stainops.archive.cohort.naming_rules import Facts, canonical_spelling, facts_from_paths
from stainops.archive.cohort.table import FACTS, CohortRow, CohortTable
from stainops.archive.names import Closeness, match_names
from stainops.errors import SetupError, counted, quote_first
from stainops.models import Frozen
from stainops.notices import notify, notify_each

Decision = Literal["keep", "exclude"]
_FIELDS = {fact: fact for fact in ("centre", "patient", "label", "stain", "split")} | {"mpp": "table_mpp"}

_RowsBySlide = dict[str, list[CohortRow]]
"""The rows of one table that apply to each slide, by slide ID."""


class Description(Frozen):
    """The metadata that people give a slide, which can change while its pixels stay the same."""

    centre: str
    patient: str | None = None
    label: str | None = None
    stain: str | None = None
    split: str | None = None
    table_mpp: float | None = None
    """The scale in µm per pixel that a table gives, which overrides the file's own."""
    columns: dict[str, str] = {}
    """The cells of the cohort table's columns that stainops does not interpret, by heading."""
    from_table: list[str] = []
    """The fields, such as the centre, that came from a table. They are kept until a table changes them."""
    decision: Decision | None = None
    """A reviewer's decision to keep or exclude the slide."""
    note: str | None = None
    decided: str | None = None
    """The date of the decision, or of its withdrawal."""
    outlines: str | None = None
    """A digest of the polygons that a person drew for the slide's masks."""
    patch_facts: str | None = None
    """A digest of the paths and table cells of the slide's patches, if it consists of patches."""


def describe(
    listed: Sequence[str],
    earlier: Mapping[str, Description],
    former_ids: Mapping[str, str],
    tables: Sequence[CohortTable],
    centre_from: str | None,
) -> dict[str, Description]:
    """Return the description of each slide of one SOURCE, whether it is listed or only in `earlier`.

    `earlier` holds the stored descriptions by present ID, and `former_ids` maps old IDs to present ones. A
    table overrides what the path gives. It overrides earlier tables only in the slides and columns that it
    has.
    """
    by_path = facts_from_paths(sorted({*listed, *earlier}), centre_from)
    patients = (
        {i: _merge(facts, {}, earlier.get(i)).patient for i, facts in by_path.items()} if tables else {}
    )
    by_table = facts_from_tables(tables, {**former_ids, **{i: i for i in by_path}}, patients)
    return {i: _merge(facts, by_table.get(i, {}), earlier.get(i)) for i, facts in by_path.items()}


def facts_from_tables(
    tables: Sequence[CohortTable], known: Mapping[str, str], patients: Mapping[str, str | None]
) -> dict[str, Facts]:
    """Return the values that the tables give for each slide that they name, by slide ID.

    `known` maps every ID that a slide of this SOURCE has had to its present ID, whether or not its file still
    exists. `patients` has the patient of each slide, as far as it is known without these tables. In the
    result an empty cell is None, a column with no value at all is left out, and the columns with no role are
    under "columns".
    """
    joined = [(table, _join_by_slide(table, known)) for table in tables if not table.by_patient]
    given = {
        i: row.patient for _, rows_of in joined for i, rows in rows_of.items() for row in rows if row.patient
    }
    present = {slide_id: given.get(slide_id) or patients.get(slide_id) for slide_id in known.values()}
    # When a slide's patient is corrected, the values that it got from the wrong patient's rows are cleared.
    corrected: _RowsBySlide = {
        i: [] for i, patient in given.items() if patients.get(i) not in (None, patient)
    }
    joined += [(t, corrected | _join_by_patient(t, present)) for t in tables if t.by_patient]
    facts = _combine_rows(joined)
    _notify_missing_columns(tables, present)
    return facts


def _merge(path_facts: Facts, table_facts: Facts, earlier: Description | None) -> Description:
    """Merge a slide's values from its path, earlier tables and the present tables, the last winning.

    An empty cell in a present table clears the value that an earlier table gave.
    """
    earlier = Description.part_of(earlier) if earlier else Description(centre="")
    table_facts = dict(table_facts)
    columns = _without_none(earlier.columns | table_facts.pop("columns", {}))
    stated = _without_none(
        {fact: getattr(earlier, _FIELDS[fact]) for fact in earlier.from_table} | table_facts
    )
    facts = {field: (path_facts | stated).get(fact) for fact, field in _FIELDS.items()}
    return earlier.replace(**facts, columns=columns, from_table=sorted(stated))


def _without_none(facts: Facts) -> Facts:
    return {fact: value for fact, value in facts.items() if value is not None}


class _Cell(NamedTuple):
    """A value, and the line and table that it came from."""

    value: Any
    line: int
    table: str


class _MatchRank(NamedTuple):
    """A sort key for the rows that match one slide. Only the rows that sort first apply to it."""

    is_by_former_name: bool
    is_loose: bool


def _join_by_slide(table: CohortTable, known: Mapping[str, str]) -> _RowsBySlide:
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
    rows_of: _RowsBySlide = {}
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


def _join_by_patient(table: CohortTable, patients: Mapping[str, str | None]) -> _RowsBySlide:
    """Match the rows of a table with no slide column to slides by their patient."""
    rows_of: _RowsBySlide = defaultdict(list)
    for row in table.rows:
        rows_of[row.patient or ""].append(row)
    if nameless := rows_of.pop("", None):
        notify(f"{len(nameless):,} rows of {table.name} name no patient, from line {nameless[0].line}")
    slide_patients = set(filter(None, patients.values()))
    spellings = {patient: patient for patient in slide_patients if patient in rows_of}
    # A spreadsheet drops leading zeros. Such IDs are matched only if that is unambiguous on both sides.
    table_patients = _unique_spellings(rows_of)
    for spelling_key, patient in _unique_spellings(slide_patients).items():
        if spelling_key in table_patients:
            spellings[patient] = table_patients[spelling_key]
    if respelled := sorted(patient for patient, spelling in spellings.items() if patient != spelling):
        notify(
            f"{len(respelled):,} patients are spelt otherwise in {table.name}, and get its rows: "
            f"{spellings[respelled[0]]!r} is taken for {respelled[0]!r}"
        )
    if without_slide := sorted(rows_of.keys() - set(spellings.values())):
        notify(f"{len(without_slide):,} patients of {table.name} have no slide: {quote_first(without_slide)}")
    if unknown := [slide_id for slide_id, patient in patients.items() if not patient]:
        notify(
            f"{table.name} has no slide column, so it says nothing of {len(unknown):,} slides whose patient "
            f"is unknown ({quote_first(unknown)}); also give a table of slide and patient"
        )
    return {i: rows_of[spellings[patient]] for i, patient in patients.items() if patient in spellings}


def _unique_spellings(values: Iterable[str]) -> dict[str, str]:
    """Map each canonical spelling to its value, leaving out any that several values share."""
    alike = defaultdict(list)
    for value in values:
        alike[canonical_spelling(value)].append(value)
    return {spelling: values[0] for spelling, values in alike.items() if len(values) == 1}


def _combine_rows(joined: Sequence[tuple[CohortTable, _RowsBySlide]]) -> dict[str, Facts]:
    """Combine each slide's rows from all tables into one set of values.

    Rows that disagree on a recognised column raise `SetupError`. Any other column, such as a patient's
    treatments, may differ between rows, and is then left empty.
    """
    by_slide: dict[str, dict[str, _Cell | None]] = defaultdict(dict)
    others: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for table, rows_of in joined:
        facts = [fact for fact in FACTS if _has_values(table, fact)]
        facts = [fact for fact in facts if not (table.by_patient and fact == "patient")]
        columns = dict.fromkeys(column for row in table.rows for column in row.columns)
        columns |= dict.fromkeys(sorted(table.varying - {*FACTS}))
        for slide_id, rows in rows_of.items():
            cells = by_slide[slide_id]
            for fact in facts:
                cells.setdefault(fact, None)
                for row in rows:
                    if (value := getattr(row, fact)) is not None:
                        cell = _Cell(value, row.line, table.name)
                        cells[fact] = first = cells[fact] or cell
                        _require_agreement(slide_id, fact, first, cell)
            for column in columns:
                values = others[slide_id].setdefault(column, set())
                values.update(row.columns[column] for row in rows if column in row.columns)
    if disputed := sorted({c for cells in others.values() for c, values in cells.items() if len(values) > 1}):
        notify(f"where a slide's rows disagree, these columns are left empty: {quote_first(disputed, 10)}")
    result = {
        i: {fact: first and first.value for fact, first in cells.items()} for i, cells in by_slide.items()
    }
    for slide_id, kept in others.items():
        result[slide_id]["columns"] = {c: v.pop() if len(v) == 1 else None for c, v in kept.items()}
    return result


def _has_values(table: CohortTable, fact: str) -> bool:
    """Return whether any row of the table gives a value for this field, such as the centre."""
    return fact in table.varying or any(getattr(row, fact) for row in table.rows)


def _require_agreement(slide_id: str, fact: str, first: _Cell, second: _Cell) -> None:
    """Raise if two rows give a slide different values for one field, such as the centre."""
    if first.value == second.value:
        return
    places = f"line {first.line} of {first.table} and line {second.line} of {second.table}"
    if first.table == second.table:
        places = f"lines {first.line} and {second.line} of {first.table}"
    raise SetupError(
        f"{places} give {slide_id!r} the {fact} {first.value!r} and {second.value!r}; "
        "remove one, or name each slide with its folder"
    )


def _notify_missing_columns(tables: Sequence[CohortTable], patients: Mapping[str, str | None]) -> None:
    """Give a notice if no table has a centre, patient or label column, but other columns exist.

    A column such as `case_id` or `site` may have been meant as the missing one.
    """
    rows = [row for table in tables for row in table.rows]
    missing = [
        f for f in ("centre", "patient", "label") if not any(_has_values(table, f) for table in tables)
    ]
    if patients and all(patients.values()):
        missing = [fact for fact in missing if fact != "patient"]
    others = list(dict.fromkeys(column for row in rows for column in row.columns))
    if not (missing and others):
        return
    subject = f"{tables[0].name} has" if len(tables) == 1 else "the cohort tables have"
    notify(
        f"{subject} no {' or '.join(missing)} column; rename one if it is among these: "
        f"{quote_first(others, 10)}"
    )
