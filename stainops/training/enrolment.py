"""The columns of an index that are the same for all of a slide's tiles: its facts, target, split and fold."""

from collections.abc import Mapping, Sequence
from typing import Any

from stainops.archive.cohort import read_tables
from stainops.archive.joining import from_tables
from stainops.archive.labelling import cohort_notices
from stainops.errors import SetupError, some
from stainops.store.tables import SlideRow
from stainops.training.grouping import grouped
from stainops.training.options import TileOptions
from stainops.training.roster import Roster
from stainops.training.stamps import stamp
from stainops.training.targets import Target

SlideColumns = dict[str, Any]


def enrol(
    rows: Sequence[SlideRow],
    examples: Sequence[SlideRow],
    drawn: Mapping[str, set[str]],
    roster: Roster,
    options: TileOptions,
    notices: list[str],
) -> tuple[list[SlideColumns], Target]:
    """The cells of each usable slide, and what is predicted.

    `examples` are slides as some of their patches describe them, and `drawn` has the classes of polygons.
    """
    recorded = {row.key: row for row in rows if row.has_output}
    replaced = roster.follow(list(recorded.values()))
    slides = _described(rows, options.table, roster, notices)
    usable = [row for row in slides if row.usable]
    labelled = [*usable, *examples]
    target = Target.of(options.target, options.target_kind, labelled) if options.target else Target()
    notices += cohort_notices([row.replace(label=target.cells(row)["slide_label"]) for row in labelled])
    if target.kind != "class":
        notices.append(f"the target {target} is taken as a {target.kind}")

    strata, groups = target.strata(labelled), grouped(slides)
    labels = {row.key: strata.get(row.key, set()) | drawn.get(row.slide_id, set()) for row in usable}
    if moved := roster.splits.assign(groups, labels, replaced):
        notices.append(
            f"{len(moved)} patients ({some(moved)}) have changed their split: to the table's or, where they "
            "prove to share an ID or a glass with others, to the first of train, val and test among them"
        )
    folds, placed = roster.splits.fold(groups, labels, options), roster.splits.slides
    _require_centres(options.hold_out, usable, placed)
    if unknown := [row.slide_id for row in usable if row.key not in placed]:
        notices.append(
            f"{len(unknown)} slides ({some(unknown)}) are in no split, because their patient is unknown; "
            "give --table, --patient-from REGEX or, if each is a patient of its own, --patient-from slide"
        )
    if options.folds and (aside := [r.slide_id for r in usable if r.key in placed and r.key not in folds]):
        notices.append(
            f"{len(aside)} slides ({some(aside)}) are in no fold: the table reserves them for the test, "
            "or their patient's home is a centre of another fold"
        )

    def cells(row: SlideRow) -> SlideColumns:
        split, home, _ = placed.get(row.key, (None, None, None))
        name = str(target) if options.target else None
        return {
            **row.model_dump(include={"slide_id", "key", "patient", "centre"}),
            **target.cells(row),
            "target": name,
            "split": split,
            "usual_split": split,
            "home_centre": home,
            "fold": folds.get(row.key),
            "stamp": None if options.name else stamp(recorded[row.key], name),
        }

    return [cells(row) for row in usable], target


def _described(
    rows: Sequence[SlideRow], tables: Sequence[str], roster: Roster, notices: list[str]
) -> list[SlideRow]:
    known = {name: row.slide_id for row in rows for name in row.former_ids}
    known |= {row.slide_id: row.slide_id for row in rows}
    patients = {row.slide_id: roster.described(row, {}).patient for row in rows}
    said, remarks = from_tables(read_tables(tables), known, patients)
    notices += remarks
    return [roster.described(row, said.get(row.slide_id, {})) for row in rows if row.has_output]


def _require_centres(held_out: Sequence[str], rows: Sequence[SlideRow], placed: Mapping[str, Any]) -> None:
    centres = sorted({row.centre for row in rows})
    for centre in held_out:
        if centre not in centres or set(centres) <= set(held_out):
            raise SetupError(
                f"cannot hold out {centre!r}: the centres are {', '.join(centres)}, and one must stay"
            )
        if not any(row.key in placed for row in rows if row.centre == centre):
            raise SetupError(f"cannot hold out {centre!r}: none of its patients is known; see --patient-from")
