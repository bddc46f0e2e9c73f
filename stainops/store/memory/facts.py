"""The facts and the hold of each slide, which follow from the records and the statements alone.

Nothing here reads or writes. `derive` gives the rows of slides.parquet in three steps: it links the slides
that show the same tissue, gives each its facts (`with_facts`), and then decides which are held.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

from stainops.archive.cohort.cells import canonical_spelling, unique_spellings
from stainops.archive.cohort.naming_rules import facts_from_paths, is_public_patient, patient_in_path
from stainops.archive.cohort.table import OTHER_COLUMN_PREFIX, Cells
from stainops.slides.fingerprint import find_rescans
from stainops.slides.stain_check import IN_DOUBT, stain_doubts
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.scale_flags import with_scale_flags
from stainops.store.memory.statements import FORGOTTEN_PATIENT, Statements, cells_for_slide, filled
from stainops.store.records import OVERRULED
from stainops.store.tables import SlideRow

T = TypeVar("T")

STAIN_CHECK_FIELDS = ("slide_id", "stain_evidence", "stain")
"""The fields of a slide that `stain_doubts` takes, in the order of its arguments."""
OF_FORGOTTEN_PATIENT = "it is listed under a forgotten patient; if that is right, forget it too"
_CONTRADICTED = "its file was replaced by one that failed, and that a table describes otherwise"


def derive(rows: Sequence[SlideRow], statements: Statements, forgotten: Forgotten) -> list[SlideRow]:
    """Return the rows in the same order, with their links, facts, holds and scale flags computed afresh.

    `rows` may hold a slide ID twice: for an output, and for a failure to replace that output.
    """
    unlinked = [row.replace(duplicate_of=None, same_glass_as=None, held=None) for row in rows]
    linked = _with_links(with_facts(unlinked, statements, forgotten))
    return with_scale_flags(_with_holds(with_facts(linked, statements, forgotten)))


def with_facts(
    rows: Sequence[SlideRow],
    statements: Statements,
    forgotten: Forgotten,
    *,
    for_tiles: Statements | None = None,
    patient_from: str | None = None,
) -> list[SlideRow]:
    """Return the rows with their descriptions. A slide of a forgotten patient is held, and has no patient.

    A slide's own cells come first, then its patient's, and then what its path gives. A copy or a rescan that
    no table names has the cells of the slide that one does name.

    Args:
        rows: All slides of a dataset. Only their identities and links are used.
        statements: The dataset's statements.
        forgotten: The slides and patients that have been forgotten.
        for_tiles: What was told to `stainops tiles`, which overrules `statements`.
        patient_from: The --patient-from of `stainops tiles`.
    """
    layers = [layer.following(rows) for layer in (statements, for_tiles) if layer]
    own = [[filled(layer.about(row).cells) for layer in layers] for row in rows]
    told = [*chain.from_iterable(own), *(cells for layer in layers for cells in layer.patient_rows())]
    by_rule = _facts_by_rule(rows, layers[0], patient_from, {cells.get("centre") or "" for cells in told})
    for borrower, lender in _lenders(rows, layers[0], by_rule, own).items():
        own[borrower] = [_without(cells, ("centre", "mpp")) for cells in own[lender]]
        by_rule[borrower] = by_rule[borrower] | {"patient": by_rule[lender]["patient"]}
    stated = [_overlaid(cells) for cells in own]
    patients = [(facts | cells)["patient"] for facts, cells in zip(by_rule, stated, strict=True)]
    in_doubt = _patients_in_doubt(rows, by_rule, stated)
    of_patients = [layer.about_patients(filter(None, patients)) for layer in layers]

    described = []
    for row, facts, slide_cells, patient in zip(rows, by_rule, own, patients, strict=True):
        said, is_stated = layers[0].about(row), any("patient" in cells for cells in slide_cells)
        is_in_doubt = bool(patient and not is_stated and canonical_spelling(patient) in in_doubt)
        slide_cells[0] = _without(slide_cells[0], said.outdated_copies(patient))
        cells = _overlaid(
            cells_for_slide({} if is_in_doubt else of_patient.get(patient, {}), row) | of_slide
            for of_patient, of_slide in zip(of_patients, slide_cells, strict=True)
        )
        is_forgotten = patient == FORGOTTEN_PATIENT or forgotten.has_patient(patient)
        others = [name for name in sorted(cells) if name.startswith(OTHER_COLUMN_PREFIX)]
        described.append(
            row.replace(
                centre=(facts | cells)["centre"],
                patient=None if is_forgotten else patient,
                patient_in_doubt=is_in_doubt,
                label=(facts | cells).get("label"),
                stain=cells.get("stain"),
                split=(facts | cells).get("split"),
                stated_mpp=cells.get("mpp"),
                columns={name.removeprefix(OTHER_COLUMN_PREFIX): cells[name] for name in others},
                from_table=sorted(cells.keys() - others),
                decision=said.decision,
                note=said.note,
                decided=said.decided,
                outlines=said.outlines,
                held=OF_FORGOTTEN_PATIENT if is_forgotten else row.held,
                usable=row.usable and not is_forgotten,
            )
        )
    return described


def linked_groups(links: Iterable[Sequence[T]]) -> dict[T, frozenset[T]]:
    """Map each item of these lists to all the items that any chain of lists connects it with."""
    if not (links := list(links)):
        return {}
    from scipy.cluster.hierarchy import DisjointSet  # Most runs have no links, and need not wait for this.

    linked = DisjointSet(item for link in links for item in link)
    for first, *others in links:
        for other in others:
            linked.merge(first, other)
    return {item: group for group in map(frozenset, linked.subsets()) for item in group}


def _facts_by_rule(
    rows: Sequence[SlideRow], statements: Statements, patient_from: str | None, centres: set[str]
) -> list[Cells]:
    """Return the facts that each slide's path gives: a centre, a patient and perhaps more.

    A centre is spelt as among `centres`, which are those of the tables: the folder "lyon" is their "Lyon".
    """
    rules, paths = [statements.rule_for(row.root) for row in rows], defaultdict(list)
    for row, rule in zip(rows, rules, strict=True):
        paths[rule].append(row.path)
    by_path = {rule: facts_from_paths(paths[rule], rule) for rule in paths}
    found, spellings = [], unique_spellings(filter(None, centres))
    for row, rule in zip(rows, rules, strict=True):
        facts = by_path[rule][row.path]
        centre = spellings.get(canonical_spelling(facts["centre"]), facts["centre"])
        facts = facts | {"centre": centre} | statements.about(row).by_lost_rule
        if patient_from and not facts["patient"]:
            facts["patient"] = patient_in_path(patient_from, row.slide_id)
        found.append(facts)
    return found


def _lenders(
    rows: Sequence[SlideRow], statements: Statements, by_rule: Sequence[Cells], own: Sequence[list[Cells]]
) -> dict[int, int]:
    """Map the position of each slide that no table names to that of its copy or rescan that has facts.

    An excluded slide lends only if no other can, because its facts may be the mistake. Nothing is lent among
    slides whose patients differ, or to a slide that is only suspected to be a rescan.
    """
    suspected = {row.may_be_rescanned_as for row in rows}
    linked = linked_groups(
        [row.slide_id, other] for row in rows for other in (row.duplicate_of, row.same_glass_as) if other
    )
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        is_suspected = row.source_key in suspected and statements.about(row).decision != "keep"
        if row.has_output and row.slide_id in linked and not is_suspected:
            groups[linked[row.slide_id]].append(number)
    lenders: dict[int, int] = {}
    for group in groups.values():
        patients = {number: (by_rule[number] | _overlaid(own[number]))["patient"] for number in group}
        known = [number for number in group if patients[number] or any(own[number])]
        known = [n for n in known if statements.about(rows[n]).decision != "exclude"] or known
        if known and len({canonical_spelling(patients[n]) for n in known if patients[n]}) <= 1:
            lender = min(known, key=lambda n: (not any(own[n]), rows[n].arrival, rows[n].slide_id))
            # A slide whose cells were all cleared has been named, and must not get them back.
            unnamed = [n for n in group if not (any(own[n]) or statements.about(rows[n]).cells)]
            lenders |= {n: lender for n in unnamed if n != lender and patients[n] in (None, patients[lender])}
    return lenders


def _patients_in_doubt(
    rows: Sequence[SlideRow], by_rule: Sequence[Cells], stated: Sequence[Cells]
) -> set[str]:
    """Return the IDs that a rule finds in paths and that occur at several centres, in canonical spelling.

    Hospitals number their patients independently, so such an ID may belong to several people.
    """
    centres, by_path = defaultdict(set), set()
    for row, facts, cells in zip(rows, by_rule, stated, strict=True):
        is_repeat = row.duplicate_of or row.same_glass_as not in (None, row.slide_id)
        if (patient := (facts | cells)["patient"]) and not is_repeat:
            centres[canonical := canonical_spelling(patient)].add((facts | cells)["centre"])
            if "patient" not in cells and not is_public_patient(patient, row.path):
                by_path.add(canonical)
    return {patient for patient in by_path if len(centres[patient]) > 1}


def _with_links(rows: Sequence[SlideRow]) -> list[SlideRow]:
    """Return the rows with `duplicate_of` and `same_glass_as` filled in."""
    done = sorted((row for row in rows if row.has_output), key=_precedence)
    originals, first_scans = _originals(done), _first_scans(done)
    return [
        row.replace(duplicate_of=originals.get(row.slide_id), same_glass_as=first_scans.get(row.slide_id))
        if row.has_output
        else row
        for row in rows
    ]


def _precedence(row: SlideRow) -> tuple[object, ...]:
    """Return a sort key that puts an original before its copies.

    Earlier runs come first, then slides that a cohort table describes, then shorter names, so that "a.svs"
    precedes "a copy.svs". A slide whose file is gone for good comes last.
    """
    return row.superseded, row.arrival, not row.from_table, len(row.slide_id), row.slide_id


def _originals(by_precedence: Sequence[SlideRow]) -> dict[str, str]:
    """Map the ID of each duplicate to the ID of the first slide with the same content."""
    originals, firsts = {}, defaultdict[str, list[SlideRow]](list)
    for row in by_precedence:
        alike = firsts[row.source_digest or row.slide_id]
        if original := next(filter(row.has_content_of, alike), None):
            originals[row.slide_id] = original.slide_id
        else:
            alike.append(row)
    return originals


def _first_scans(by_precedence: Sequence[SlideRow]) -> dict[str, str]:
    """Map the ID of each scan of a rescanned physical slide to the ID of its first scan."""
    ranks = {row.slide_id: rank for rank, row in enumerate(by_precedence)}
    patients = {row.slide_id: row.patient and canonical_spelling(row.patient) for row in by_precedence}
    groups = find_rescans({row.slide_id: row.glass for row in by_precedence}, patients)
    groups += [[new.slide_id, old.slide_id] for old, new in _suspected_rescans(by_precedence)]
    return {slide_id: min(group, key=ranks.__getitem__) for slide_id, group in linked_groups(groups).items()}


def _suspected_rescans(done: Sequence[SlideRow]) -> list[tuple[SlideRow, SlideRow]]:
    """Return the (earlier, later) slides of one name that neither fingerprints nor patients tell apart."""
    by_key = {key: row for row in done for key in (row.source_key, *row.rescanned)}
    pairs = [(row, by_key[row.may_be_rescanned_as]) for row in done if row.may_be_rescanned_as in by_key]
    return [
        (old, new)
        for old, new in pairs
        if "patient" not in new.from_table
        or canonical_spelling(new.patient or "") == canonical_spelling(old.patient or "")
    ]


def _with_holds(rows: Sequence[SlideRow]) -> list[SlideRow]:
    """Return the rows with `usable` and `held` filled in."""
    done = {row.slide_id: row for row in sorted((row for row in rows if row.has_output), key=_precedence)}
    doubts = stain_doubts(*([getattr(row, name) for row in done.values()] for name in STAIN_CHECK_FIELDS))
    questions = {
        new.slide_id: f"it may or may not be a rescan of {old.slide_id}; keep it in `stainops review` if it "
        "is, or else give it its own patient in a table"
        for old, new in _suspected_rescans(list(done.values()))
    }
    contradicted = set()
    for failure in (row for row in rows if not row.has_output and row.slide_id in done):
        row = done[failure.slide_id]
        if not failure.table_cells().items() <= row.table_cells().items() | {("mpp", failure.stated_mpp)}:
            contradicted.add(row.slide_id)
    holds = {
        slide_id: _hold_reason(row, done, questions.get(slide_id), doubt)
        for (slide_id, row), doubt in zip(done.items(), doubts, strict=True)
    }
    holds |= {slide_id: _CONTRADICTED for slide_id in contradicted if not holds[slide_id]}
    return [
        row.replace(usable=not holds[row.slide_id], held=holds[row.slide_id])
        if row.has_output
        else row.replace(usable=False, held=None)
        for row in rows
    ]


def _hold_reason(
    row: SlideRow, done: Mapping[str, SlideRow], question: str | None, stain_doubt: str | None
) -> str | None:
    """Return why a slide is kept out of training, or None if it is usable.

    `done` has all slides with output, by ID. `question` is a doubt about which tissue its facts describe.
    """
    if row.held == OF_FORGOTTEN_PATIENT:
        return row.held
    if row.superseded and row.patch_facts:
        return "its patches now belong to another slide"
    if row.decision:
        return None if row.decision == "keep" else ": ".join(filter(None, ["excluded in review", row.note]))
    if row.duplicate_of:
        is_excluded = done[row.duplicate_of].decision == "exclude"
        return f"duplicate of {row.duplicate_of}" + ", which is excluded; keep this to use it" * is_excluded
    if row.superseded:
        return f"another slide has replaced its file, {row.path}"
    if question:
        return question
    if row.decided and OVERRULED in row.flags:
        return "rejected at first, and the decision on it has been withdrawn"
    if stain_doubt and (row.stain or OVERRULED not in row.flags):  # Whoever gave --accept has seen the stain.
        return IN_DOUBT + stain_doubt
    return None


def _overlaid(layers: Iterable[Cells]) -> Cells:
    return {name: cell for cells in layers for name, cell in cells.items()}


def _without(cells: Cells, names: Sequence[str]) -> Cells:
    return {name: cell for name, cell in cells.items() if name not in names}
