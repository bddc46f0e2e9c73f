"""`stainops forget`: find all the slides of some patients, and write down that they are to be removed.

`plan_deletion` finds them, so that the user can confirm. `forget` stores that plan in forgotten.json before
anything is deleted, and `pipeline.erasure` carries it out, in this command or in whichever comes after a
kill.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stainops.archive.cohort.cells import canonical_spelling
from stainops.archive.names import match_glob, match_with_former_ids
from stainops.errors import SetupError, quote_first
from stainops.pipeline.erasure import finish_deletion
from stainops.store.index import Index
from stainops.store.memory.facts import with_facts
from stainops.store.memory.forgotten import Deletion
from stainops.store.memory.statements import patient_digest
from stainops.store.records import Result
from stainops.store.tables import SlideRow
from stainops.tiles.memory import TileMemory

NOT_DELETED_MESSAGE = (
    "This cannot reach SOURCE, your cohort tables and annotations, exports and other copies of DEST, a "
    "bucket's old versions, backups, the logs of past runs and of Prefect, or models that were trained."
)
"""The message that tells the user which copies `forget` cannot delete."""


@dataclass(frozen=True)
class DeletionPlan:
    """The slides and patients that `forget` is to remove."""

    slides: list[SlideRow]
    """The rows of every version of each slide: its output, a failure, an unfinished attempt."""
    patients: list[str]
    remaining: list[SlideRow]
    rescans_kept: list[str]
    """The IDs of slides that are not removed, although they seem to be rescans of one that is."""


def plan_deletion(index: Index, patients: Collection[str], globs: Collection[str]) -> DeletionPlan:
    """Find the slides of these patients, the slides that match these globs, and all copies of them.

    A patient matches in any spelling, and a glob also matches former IDs. Raises `SetupError` if a patient or
    glob is ambiguous, or matches nothing that the dataset has or has just forgotten.
    """
    rows = _all_rows(index)
    selected = [row for patient in patients for row in _slides_of(patient, patients, rows, index)]
    selected += [row for glob in globs for row in _slides_matching(glob, rows, index)]
    alike = defaultdict(list)
    for row in selected:
        alike[row.source_digest].append(row)
    copies = [
        row for row in rows if row.source_digest and any(map(row.has_content_of, alike[row.source_digest]))
    ]
    keys, ids = (
        {getattr(row, field) for row in (*selected, *copies)} for field in ("source_key", "slide_id")
    )
    # A file that failed under a slide's name goes with that slide, unless it is said to be someone else's.
    keys |= {row.source_key for row in rows if row.slide_id in ids and not (row.has_output or row.patient)}
    slides, remaining = ([row for row in rows if (row.source_key in keys) == goes] for goes in (True, False))
    rescans = {row.same_glass_as for row in slides if row.same_glass_as}
    relatives = [row.slide_id for row in remaining if row.same_glass_as in rescans]
    return DeletionPlan(slides, list(patients), remaining, relatives)


def forget(index: Index, plan: DeletionPlan) -> None:
    """Remove the planned slides and patients from a dataset. The caller must hold the lease.

    A slide's patient goes with their last slide, and so does any ID that the slide had before.
    """
    staying = {patient_digest(row.patient) for row in plan.remaining if row.patient}
    ids = {row.patient for row in plan.slides if row.patient and patient_digest(row.patient) not in staying}
    former = {digest for row in plan.slides for digest in index.statements.about(row).former_patients}
    slides = [Result.part_of(row) for row in plan.slides]
    deletion = Deletion(
        slides=slides,
        patients=frozenset(map(patient_digest, [*ids, *plan.patients])) | (former - staying),
        patient_ids=frozenset([*ids, *plan.patients]),
    )
    index.remember_forgotten(index.forgotten.adding(slides, plan.patients).replace(unfinished=deletion))
    finish_deletion(index)


def _all_rows(index: Index) -> list[SlideRow]:
    """Return a row for every version of every slide, with the patients that only `stainops tiles` knows."""
    index.derive()
    records = index.dataset.unfinished_records()
    unfinished = [SlideRow(**dict(Result.part_of(slide))) for slide in (*records, *index.awaited().values())]
    rows = [*index.rows.values(), *index.failures.values(), *unfinished]
    memory = TileMemory.load(index)
    for_runs = with_facts(rows, index.statements, index.forgotten)
    for_tiles = memory.with_facts(rows, index.statements, index.forgotten)
    return for_tiles + [
        row
        for row, other in zip(for_runs, for_tiles, strict=True)
        if row.patient not in (None, other.patient)
    ]


def _slides_of(
    patient: str, all_given: Collection[str], rows: Sequence[SlideRow], index: Index
) -> list[SlideRow]:
    """Return a patient's slides, or raise if the ID is unknown or may mean several people."""
    canonical = canonical_spelling(patient)
    matched = [row for row in rows if row.patient and canonical_spelling(row.patient) == canonical]
    if not (matched or index.forgotten.has_patient(patient)):
        digest = patient_digest(patient)
        if former := [row.slide_id for row in rows if digest in index.statements.about(row).former_patients]:
            raise SetupError(
                f"{quote_first(former)} once had the patient {patient!r}, and now none has. "
                "If that is the same "
                "person, give their present ID. Nothing is deleted"
            )
        if digest not in index.statements.patients:
            raise SetupError(
                f"no slide of {index.dataset.root} belongs to the patient {patient!r}; nothing is deleted"
            )
    spellings = sorted({row.patient for row in matched if row.patient})
    if len(spellings) > 1 and not set(spellings) <= set(all_given):
        raise SetupError(
            f"the patients {quote_first(spellings)} look alike. If they are one, "
            "give --patient for each; if not, name the slides with --slide. Nothing is deleted"
        )
    if any(row.patient_in_doubt for row in matched):
        raise SetupError(
            f"the ID {patient!r} occurs at the centres "
            f"{quote_first(sorted({row.centre for row in matched}))}, "
            "and may be that of several people. Say whose each slide is in a table of slide and patient, "
            "or name the slides with --slide. Nothing is deleted"
        )
    return matched


def _slides_matching(glob: str, rows: Sequence[SlideRow], index: Index) -> list[SlideRow]:
    """Return the slides that a glob matches, or raise if there are none, or a plain name means several."""
    matched = match_with_former_ids(rows, glob)
    ids = sorted({row.slide_id for row in matched})
    if len(ids) > 1 and all(slide_id.endswith(f"/{glob}") or slide_id == glob for slide_id in ids):
        if glob in ids:
            return [row for row in matched if row.slide_id == glob]
        raise SetupError(
            f"{quote_first(ids)} are all named {glob!r}; give a whole path, or '*/{glob}' for all. "
            "Nothing is deleted"
        )
    if not (matched or match_glob(index.just_forgotten, glob, or_file_name=True)):
        raise SetupError(f"no slide of {index.dataset.root} fits {glob!r}; nothing is deleted")
    return matched
