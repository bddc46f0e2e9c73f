"""What people say of a slide. It can change while the pixels stay.

Which slides each row of the cohort tables speaks of, and what the rows say together.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from stainops.archive.cohort.naming_rules import Facts, canonical, from_names
from stainops.archive.cohort.table import FACTS, CohortRow, CohortTable
from stainops.archive.names import Fit, match_names
from stainops.errors import SetupError, some
from stainops.models import Frozen
from stainops.notices import notify, notify_each

Decision = Literal["keep", "exclude"]
_FIELDS = {fact: fact for fact in ("centre", "patient", "label", "stain", "split")} | {"mpp": "table_mpp"}


class Description(Frozen):
    centre: str
    patient: str | None = None
    label: str | None = None
    stain: str | None = None
    split: str | None = None
    table_mpp: float | None = None
    columns: dict[str, str] = {}
    """The cohort table's other columns."""
    from_table: list[str] = []
    """Which of the facts above a table gave. They last until a table says otherwise."""
    decision: Decision | None = None
    note: str | None = None
    decided: str | None = None
    """The date of the decision, or of its withdrawal."""
    outlines: str | None = None
    """A digest of the polygons that a person drew for the slide's masks."""
    patch_facts: str | None = None
    """For a slide of patches, a digest of their paths and of all that the table says of each."""


def describe(
    listed: Sequence[str],
    earlier: Mapping[str, Description],
    former_ids: Mapping[str, str],
    tables: Sequence[CohortTable],
    centre_from: str | None,
) -> dict[str, Description]:
    """The description of each slide of one SOURCE, listed or not.

    `earlier` has what DEST knew of each, by its present ID, to which `former_ids` leads. A table wins over
    the name, and over earlier tables only in the slides and columns that it has.
    """
    named = from_names(sorted({*listed, *earlier}), centre_from)
    patients = {i: _merged(facts, {}, earlier.get(i)).patient for i, facts in named.items()} if tables else {}
    tabled = from_tables(tables, {**former_ids, **{i: i for i in named}}, patients)
    return {i: _merged(facts, tabled.get(i, {}), earlier.get(i)) for i, facts in named.items()}


def _merged(named: Facts, tabled: Facts, earlier: Description | None) -> Description:
    earlier = Description.part_of(earlier) if earlier else Description(centre="")
    tabled = dict(tabled)
    columns = _given(earlier.columns | tabled.pop("columns", {}))
    given = _given({fact: getattr(earlier, _FIELDS[fact]) for fact in earlier.from_table} | tabled)
    facts = {field: (named | given).get(fact) for fact, field in _FIELDS.items()}
    return earlier.replace(**facts, columns=columns, from_table=sorted(given))


def _given(facts: Facts) -> Facts:
    return {fact: value for fact, value in facts.items() if value is not None}


RowsOf = dict[str, list[CohortRow]]


class _Said(NamedTuple):
    value: Any
    line: int
    table: str


class _Standing(NamedTuple):
    """Of the rows that fit one slide, those that sort first speak for it."""

    is_by_former_name: bool
    is_loose: bool


def from_tables(
    tables: Sequence[CohortTable], known: Mapping[str, str], patients: Mapping[str, str | None]
) -> dict[str, Facts]:
    """What the tables say of each slide that they name.

    `known` leads from every name that a slide of this SOURCE has had to its present ID, whether or not it is
    still there. `patients` has the patient of each slide, as far as it is known without these tables.
    An empty cell is None, and a column with no value at all is left out. The other columns are in "columns".
    """
    joined = [(table, _by_slide(table, known)) for table in tables if not table.by_patient]
    named = {i: row.patient for _, of in joined for i, rows in of.items() for row in rows if row.patient}
    present = {slide_id: named.get(slide_id) or patients.get(slide_id) for slide_id in known.values()}
    # What a clinical table said of the wrong patient must not outlast the correction.
    corrected: RowsOf = {i: [] for i, patient in named.items() if patients.get(i) not in (None, patient)}
    joined += [(t, corrected | _by_patient(t, present)) for t in tables if t.by_patient]
    facts = _agreed(joined)
    _misnamed(tables, present)
    return facts


def _by_slide(table: CohortTable, known: Mapping[str, str]) -> RowsOf:
    matches = match_names({row.slide for row in table.rows if row.slide}, known)
    fitting = {name: list(dict.fromkeys(map(known.__getitem__, m.slide_ids))) for name, m in matches.items()}
    claims: dict[str, list[tuple[_Standing, CohortRow]]] = defaultdict(list)
    unmatched, ambiguous = [], []

    def cite(row: CohortRow) -> str:
        return f"line {row.line} of {table.name}: {row.slide!r}"

    for row in table.rows:
        if not row.slide:
            unmatched.append(f"line {row.line} of {table.name} names no slide")
        elif not (slide_ids := fitting.get(row.slide)):
            unmatched.append(f"{cite(row)} matches no slide")
        elif len(slide_ids) > 1:
            ambiguous.append(
                f"{cite(row)} matches {len(slide_ids)} slides ({some(slide_ids)}) "
                "and is applied to none; write its whole path under SOURCE"
            )
        else:
            match = matches[row.slide]
            standing = _Standing(slide_ids[0] not in match.slide_ids, match.fit > Fit.SHORTENED)
            claims[slide_ids[0]].append((standing, row))
    # Where "7" stands beside "007", "b/x.svs" beside "a/x.svs", or a slide's old name beside its new one,
    # the table tells two slides apart.
    rows_of: RowsOf = {}
    for slide_id, own in claims.items():
        best = min(standing for standing, _ in own)
        rows = [row for standing, row in own if standing == best]
        if best.is_loose and len({row.slide for row in rows}) > 1:
            rows = []
        else:
            rows_of[slide_id] = rows
        unmatched += [
            f"{cite(row)} matches no slide: another row may be that of {slide_id!r}"
            for standing, row in own
            if standing != best or not rows
        ]
    notify_each(unmatched, f"rows of {table.name} match no slide")
    notify_each(ambiguous, f"rows of {table.name} match several slides")
    return rows_of


def _by_patient(table: CohortTable, patients: Mapping[str, str | None]) -> RowsOf:
    rows_of: RowsOf = defaultdict(list)
    for row in table.rows:
        rows_of[row.patient or ""].append(row)
    if nameless := rows_of.pop("", None):
        notify(f"{len(nameless):,} rows of {table.name} name no patient, from line {nameless[0].line}")
    ours = set(filter(None, patients.values()))
    spellings = {patient: patient for patient in ours if patient in rows_of}
    # A spreadsheet drops leading zeros. That is forgiven only where neither side has a second such ID.
    theirs = _alone_of_their_gist(rows_of)
    for like, patient in _alone_of_their_gist(ours).items():
        if like in theirs:
            spellings[patient] = theirs[like]
    if respelled := sorted(patient for patient, spelling in spellings.items() if patient != spelling):
        notify(
            f"{len(respelled):,} patients are spelt otherwise in {table.name}, and get its rows: "
            f"{spellings[respelled[0]]!r} is taken for {respelled[0]!r}"
        )
    if strangers := sorted(rows_of.keys() - set(spellings.values())):
        notify(f"{len(strangers):,} patients of {table.name} have no slide: {some(strangers)}")
    if unknown := [slide_id for slide_id, patient in patients.items() if not patient]:
        notify(
            f"{table.name} has no slide column, so it says nothing of {len(unknown):,} slides whose patient "
            f"is unknown ({some(unknown)}); also give a table of slide and patient"
        )
    return {i: rows_of[spellings[patient]] for i, patient in patients.items() if patient in spellings}


def _alone_of_their_gist(values: Iterable[str]) -> dict[str, str]:
    alike = defaultdict(list)
    for value in values:
        alike[canonical(value)].append(value)
    return {like: values[0] for like, values in alike.items() if len(values) == 1}


def _agreed(joined: Sequence[tuple[CohortTable, RowsOf]]) -> dict[str, Facts]:
    """Rows may not disagree on a fact. On another column they may, as a patient's treatments do."""
    said: dict[str, dict[str, _Said | None]] = defaultdict(dict)
    others: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for table, rows_of in joined:
        facts = [fact for fact in FACTS if _has(table, fact)]
        facts = [fact for fact in facts if not (table.by_patient and fact == "patient")]
        columns = dict.fromkeys(column for row in table.rows for column in row.columns)
        columns |= dict.fromkeys(sorted(table.varying - {*FACTS}))
        for slide_id, rows in rows_of.items():
            own = said[slide_id]
            for fact in facts:
                own.setdefault(fact, None)
                for row in rows:
                    if (value := getattr(row, fact)) is not None:
                        this = _Said(value, row.line, table.name)
                        own[fact] = first = own[fact] or this
                        _require_agreement(slide_id, fact, first, this)
            for column in columns:
                values = others[slide_id].setdefault(column, set())
                values.update(row.columns[column] for row in rows if column in row.columns)
    if disputed := sorted({c for own in others.values() for c, values in own.items() if len(values) > 1}):
        notify(f"where a slide's rows disagree, these columns are left empty: {some(disputed, 10)}")
    result = {i: {fact: first and first.value for fact, first in own.items()} for i, own in said.items()}
    for slide_id, kept in others.items():
        result[slide_id]["columns"] = {c: v.pop() if len(v) == 1 else None for c, v in kept.items()}
    return result


def _has(table: CohortTable, fact: str) -> bool:
    return fact in table.varying or any(getattr(row, fact) for row in table.rows)


def _require_agreement(slide_id: str, fact: str, first: _Said, second: _Said) -> None:
    if first.value == second.value:
        return
    places = f"line {first.line} of {first.table} and line {second.line} of {second.table}"
    if first.table == second.table:
        places = f"lines {first.line} and {second.line} of {first.table}"
    raise SetupError(
        f"{places} give {slide_id!r} the {fact} {first.value!r} and {second.value!r}; "
        "remove one, or name each slide with its folder"
    )


def _misnamed(tables: Sequence[CohortTable], patients: Mapping[str, str | None]) -> None:
    """A column such as `case_id` or `site` may have been meant as one that no table has."""
    rows = [row for table in tables for row in table.rows]
    missing = [f for f in ("centre", "patient", "label") if not any(_has(table, f) for table in tables)]
    if patients and all(patients.values()):
        missing = [fact for fact in missing if fact != "patient"]
    others = list(dict.fromkeys(column for row in rows for column in row.columns))
    if not (missing and others):
        return
    subject = f"{tables[0].name} has" if len(tables) == 1 else "the cohort tables have"
    notify(f"{subject} no {' or '.join(missing)} column; rename one if it is among these: {some(others, 10)}")
