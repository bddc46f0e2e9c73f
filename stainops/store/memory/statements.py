"""What people have said of slides and patients, as DEST/statements.json stores it.

Each statement is stored once, under the slide or the patient that it was made about, and holds until a later
one replaces it. A slide is known here by its `source_key`, so a rename changes nothing, and other tissue
under the same name finds nothing. A patient is known by a digest of their ID. `facts` joins the two.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Self

from pydantic import BaseModel, ValidationError

from stainops.archive.cohort.cells import canonical_spelling
from stainops.archive.cohort.joining import Joined
from stainops.archive.cohort.naming_rules import AUTOMATIC, facts_from_paths, is_normal_tissue
from stainops.archive.cohort.spreadsheet import Choices
from stainops.archive.cohort.table import OTHER_COLUMN_PREFIX, Cells
from stainops.digests import digest
from stainops.errors import SetupError
from stainops.models import Frozen
from stainops.storage import Location
from stainops.store.memory.forgotten import Forgotten
from stainops.store.records import Decision, Description, Result
from stainops.store.tables import SlideRow

STATEMENTS_FILE = "statements.json"  # It is outside the ledger, because the ledger may be lost and rebuilt.
FORGOTTEN_PATIENT = "(forgotten)"
"""The cell that is stored in place of the ID of a patient whom `stainops forget` has removed."""


def patient_digest(patient: str) -> str:
    """Return the digest under which a patient is stored. It is the same for every spelling of their ID."""
    return digest(canonical_spelling(patient))


class SlideStatements(Frozen):
    """All that has been said of one slide."""

    cells: Cells = {}
    """The cells of the table rows that named the slide. A cell that was cleared is None."""
    decision: Decision | None = None
    note: str | None = None
    decided: str | None = None
    outlines: str | None = None
    former_patients: tuple[str, ...] = ()
    """The digests of the patient IDs that the slide has had, by which `forget` finds what they left."""

    # The remaining fields are set only by `Statements.from_rows`.
    by_lost_rule: Cells = {}
    """The centre and patient from a --centre-from that was not recorded. The next one replaces them."""
    copied: tuple[str, ...] = ()
    """The names of the cells that may have come from a patient's row, and so go if the patient changes."""
    copied_from: str | None = None
    """The digest of that patient's ID."""

    def updated(self, newer: Self) -> Self:
        """Return these statements, with those that `newer` makes in their place."""
        review = {"decision", "note", "decided"} if newer.decided or newer.note else set()
        return self.with_cells(newer.cells).replace(
            **newer.model_dump(include=review),
            outlines=newer.outlines or self.outlines,
            former_patients=tuple(dict.fromkeys(self.former_patients + newer.former_patients)),
        )

    def with_cells(self, cells: Cells) -> Self:
        if cells.items() <= self.cells.items() and not self.copied:
            return self
        copied = tuple(name for name in self.copied if name not in cells)
        return self.replace(cells=self.cells | cells, copied=copied)

    def without_cells(self, names: Collection[str]) -> Self:
        cells = {name: cell for name, cell in self.cells.items() if name not in names}
        return self.replace(cells=cells, copied=tuple(name for name in self.copied if name in cells))

    def outdated_copies(self, patient: str | None) -> tuple[str, ...]:
        """Return the names of the cells that were copied for another patient than this one."""
        return (
            ()
            if not self.copied or (patient and patient_digest(patient) == self.copied_from)
            else self.copied
        )


_NOTHING = SlideStatements()


class Statements(BaseModel):
    """The content of statements.json. The methods that return None change the object; `draft` copies it."""

    rules: dict[str, str] = {}
    """The --centre-from of each SOURCE, by its URL. A SOURCE that is not listed gets the last one."""
    keep_columns: tuple[str, ...] = ()
    """The headings, or globs, of the columns that have no role and are copied into the dataset anyway."""
    choices: Choices = Choices()
    """The --column and --sheet that are in force."""
    like: str | None = None
    """The URL of the dataset whose statements this one started from."""
    slides: dict[str, SlideStatements] = {}
    """The statements about each slide, by its `source_key`."""
    patients: dict[str, dict[str, Cells]] = {}
    """The cells of each patient's rows, by `patient_digest` and then by a digest of the exact spelling."""
    awaited: dict[str, Result] = {}
    """The slides that have statements and no record yet, by `source_key`. A run recognises their files."""

    @classmethod
    def read(cls, root: Location) -> Self | None:
        """Return the statements of the dataset at `root`, or None if it has no such file."""
        content = (root / STATEMENTS_FILE).read_if_present()
        try:
            return None if content is None else cls.model_validate_json(content)
        except ValidationError:
            raise SetupError(
                f"{root / STATEMENTS_FILE} is damaged; restore it, "
                "or delete it to take its facts from slides.parquet"
            ) from None

    def write(self, root: Location) -> None:
        (root / STATEMENTS_FILE).write(self.model_dump_json(exclude_defaults=True).encode())

    @classmethod
    def from_rows(cls, rows: Sequence[SlideRow]) -> Self:
        """Return statements that give these rows their facts, for a dataset that has no statements.json."""
        by_path = facts_from_paths([row.path for row in rows], AUTOMATIC)
        slides, undescribed = {}, Description()
        for row in filter(lambda row: row.description != undescribed, rows):
            cells = row.table_cells()
            by_rule = {"centre": row.centre, "patient": row.patient}
            copied = [name for name in cells if name in ("label", "split") or _is_other_column(name)]
            said = SlideStatements(
                **row.model_dump(include={"decision", "note", "decided", "outlines"}),
                cells=cells,
                by_lost_rule={
                    f: v for f, v in by_rule.items() if f not in cells and v != by_path[row.path][f]
                },
                copied=tuple(copied) if row.patient else (),
                copied_from=patient_digest(row.patient) if row.patient and copied else None,
            )
            if said != _NOTHING:
                slides[row.source_key] = said
        headings = sorted({heading for row in rows for heading in row.columns})
        return cls(slides=slides, keep_columns=tuple(headings))

    def draft(self) -> Self:
        """Return a copy to change."""
        return self.model_copy(update={name: dict(value) for name, value in self if isinstance(value, dict)})

    def about(self, slide: Result) -> SlideStatements:
        return self.slides.get(slide.source_key, _NOTHING)

    def about_patients(self, patients: Iterable[str]) -> dict[str, Cells]:
        """Return the cells of each of these patients. `patients` must be all those that have slides.

        A spreadsheet drops leading zeros, so another spelling counts if each side has only one.
        """
        spellings = defaultdict(list)
        for patient in set(patients) if self.patients else ():
            spellings[patient_digest(patient)].append(patient)
        found = {}
        for key, alike in spellings.items():
            stored = self.patients.get(key, {})
            if len(alike) == len(stored) == 1:
                [found[alike[0]]] = stored.values()
            else:
                found |= {patient: stored.get(digest(patient), {}) for patient in alike}
        return found

    def patient_rows(self) -> Iterator[Cells]:
        """Yield the cells of every patient, whether or not they have a slide."""
        return (cells for stored in self.patients.values() for cells in stored.values())

    def rule_for(self, root: str) -> str:
        """Return the --centre-from that is in force for the SOURCE at this URL."""
        return self.rules.get(root) or next(reversed(self.rules.values()), AUTOMATIC)

    def set_rule(self, slides: Collection[Result], rule: str | None) -> None:
        """Make `rule` the --centre-from of the SOURCE that has these slides. None keeps the one in force."""
        for root in dict.fromkeys(slide.root for slide in slides):
            in_force = rule or self.rule_for(root)
            if self.rules.get(root) != in_force:
                self.rules.pop(root, None)
                self.rules[root] = in_force
        for slide in slides if rule else ():
            if (said := self.about(slide)).by_lost_rule:
                self.slides[slide.source_key] = said.replace(by_lost_rule={})

    def move_rule(self, old_root: str, new_root: str) -> None:
        """Give a SOURCE that has no rule yet the rule of the one that its slides have come from."""
        if old_root in self.rules and new_root not in self.rules:
            self.rules = {new_root: self.rules[old_root]} | self.rules

    def keeps(self, heading: str) -> bool:
        """Return whether the column with this heading, which has no role, is copied into the dataset."""
        name = heading.casefold()
        return any(name == glob or fnmatchcase(name, glob) for glob in map(str.casefold, self.keep_columns))

    def keep_only_columns(self, globs: Iterable[str]) -> None:
        """Replace `keep_columns`, and withdraw the cells of the columns that it no longer names."""
        if (globs := tuple(dict.fromkeys(globs))) != self.keep_columns:
            self.keep_columns = globs
            self.withdraw_columns(lambda heading: not self.keeps(heading))

    def withdraw_columns(self, is_withdrawn: Callable[[str], bool]) -> None:
        """Remove the columns that have no role and certain headings."""
        self.withdraw_cells(
            lambda name: _is_other_column(name) and is_withdrawn(name.removeprefix(OTHER_COLUMN_PREFIX))
        )

    def withdraw_cells(self, is_withdrawn: Callable[[str], bool]) -> None:
        """Remove the cells with certain names from every slide and patient."""
        self.slides = {
            key: said.without_cells(list(filter(is_withdrawn, said.cells)))
            for key, said in self.slides.items()
        }
        self.patients = {
            key: {
                spelling: {name: cell for name, cell in cells.items() if not is_withdrawn(name)}
                for spelling, cells in stored.items()
            }
            for key, stored in self.patients.items()
        }

    def tell(self, joined: Joined, slides: Mapping[str, Result], forgotten: Forgotten) -> None:
        """Store the cells of cohort tables. `slides` are those that the tables were joined to, by ID.

        Nothing is stored of a forgotten patient, except that a slide is now said to be theirs.
        """
        for slide_id, patient in joined.table_patient_of.items():
            # What a patient's row says now replaces what an earlier table said of their slide.
            said, cells = self.about(slides[slide_id]), joined.by_patient.get(patient, {})
            applying = filled(cells_for_slide(cells, slides[slide_id]))
            if replaced := [n for n in said.cells if n in applying or (n in cells and n in said.copied)]:
                self.slides[slides[slide_id].source_key] = said.without_cells(replaced)
        for slide_id, cells in joined.by_slide.items():
            if forgotten.has_patient(cells.get("patient")):
                cells = {"patient": FORGOTTEN_PATIENT}
            self.slides[slides[slide_id].source_key] = self.about(slides[slide_id]).with_cells(cells)
        for patient, cells in joined.by_patient.items():
            if not forgotten.has_patient(patient):
                stored = self.patients.get(key := patient_digest(patient), {})
                # The table may spell the ID otherwise than an earlier one did.
                is_same = len(stored) == 1 and patient in joined.unambiguous_patients
                earlier = next(iter(stored.values())) if is_same else stored.get(digest(patient), {})
                self.patients[key] = ({} if is_same else stored) | {digest(patient): filled(earlier | cells)}

    def add(self, newer: Self) -> None:
        """Add the cells that other statements give to slides and patients."""
        for key, said in newer.slides.items():
            self.slides[key] = self.slides.get(key, _NOTHING).with_cells(said.cells)
        for key, stored in newer.patients.items():
            earlier = self.patients.get(key, {})
            self.patients[key] = earlier | {s: earlier.get(s, {}) | cells for s, cells in stored.items()}

    def merge_slides(self, older: str, newer: str, into: str) -> None:
        """Combine the statements under two source keys that have turned out to be about one slide."""
        if older in self.slides or newer in self.slides:
            first, second = (self.slides.pop(key, _NOTHING) for key in (older, newer))
            self.slides[into] = first.updated(second)

    def following(self, slides: Iterable[Result]) -> Self:
        """Return these statements, with those about each rescanned file moved to the file that replaced it.

        Edited masks and a stated scale describe a file and not its tissue, so they are left behind.
        """
        moves = [(key, slide) for slide in slides for key in reversed(slide.rescanned)]
        if not any(key in self.slides or key in self.awaited for key, _ in moves):
            return self
        moved = self.draft()
        for key, slide in moves:
            moved.awaited.pop(key, None)
            if said := moved.slides.get(key):
                outdated = [] if said.cells.get("mpp") == slide.table_mpp else ["mpp"]
                moved.slides[key] = said.without_cells(outdated).replace(outlines=None)
                moved.merge_slides(key, slide.source_key, into=slide.source_key)
        return moved

    def pruned(self, rows: Sequence[SlideRow]) -> Self:
        """Return these statements without those that no longer apply to `rows` or to an awaited slide."""
        kept, by_key = self.following(rows).draft(), {row.source_key: row for row in rows}
        kept.awaited = {key: slide for key, slide in kept.awaited.items() if key not in by_key}
        for key, said in list(kept.slides.items()):
            if key in by_key:
                if outdated := said.outdated_copies(by_key[key].patient):
                    kept.slides[key] = said.without_cells(outdated)
            elif said.cells.get("patient") == FORGOTTEN_PATIENT and key not in kept.awaited:
                kept.slides[key] = SlideStatements(cells={"patient": FORGOTTEN_PATIENT})  # It stays out.
            elif key not in kept.awaited:
                del kept.slides[key]
        if roots := {slide.root for slide in (*rows, *kept.awaited.values())}:
            in_force = {root: kept.rule_for(root) for root in sorted(roots - kept.rules.keys())}
            kept.rules = in_force | {root: rule for root, rule in kept.rules.items() if root in roots}
        return kept

    def forget(self, source_keys: Collection[str], patients: Collection[str]) -> None:
        """Remove all that was said of these slides, and of the patients with these digests."""
        self.slides = {
            key: said.replace(former_patients=tuple(p for p in said.former_patients if p not in patients))
            for key, said in self.slides.items()
            if key not in source_keys
        }
        self.patients = {key: stored for key, stored in self.patients.items() if key not in patients}
        self.awaited = {key: slide for key, slide in self.awaited.items() if key not in source_keys}


def _is_other_column(name: str) -> bool:
    return name.startswith(OTHER_COLUMN_PREFIX)


def cells_for_slide(of_patient: Cells, slide: Result) -> Cells:
    """Return those of a patient's cells that apply to a slide. Normal tissue shares no label or target."""
    if of_patient and is_normal_tissue(slide.path):
        return {name: cell for name, cell in of_patient.items() if name in ("centre", "split")}
    return of_patient


def filled(cells: Cells) -> Cells:
    """Return the cells that have not been cleared."""
    return {name: cell for name, cell in cells.items() if cell is not None}
