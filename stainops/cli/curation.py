"""The commands that inspect and curate a dataset.

`status`, `verify`, `report` and `method` describe it. `review` and `masks` exchange decisions and masks with
a person, and `forget` deletes slides.
"""

import functools
import json
import sys
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

import typer

from stainops.cli.options import Command, Dest
from stainops.cli.outcome import advise_setting_aside
from stainops.cli.terminal import complain, say, show_table
from stainops.errors import SetupError, StainopsError, StorageError, counted


def status(dest: Dest, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Count a dataset's slides, and give the reason for each that failed, was rejected or is held."""
    from stainops.store.dataset import Dataset
    from stainops.store.index import Index
    from stainops.tiles.bags.folders import survey_folders

    index = Index(Dataset.open(dest))
    index.drop_deleted()
    rows = index.sorted_rows()
    set_aside = index.set_aside
    statuses = {row.slide_id: "set aside" if row.slide_id in set_aside else row.status for row in rows}
    tally = Counter(statuses.values())
    counts = {name: tally[name] for name in ("done", "rejected", "failed")} | {"pending": len(index.pending)}
    counts |= {"set_aside": len(set_aside)} if set_aside else {}
    reasons = {
        name.replace(" ", "_"): [
            {"slide_id": row.slide_id, "reason": row.reason} for row in rows if statuses[row.slide_id] == name
        ]
        for name in ("failed", "set aside", "rejected")
    }
    reasons["held"] = [{"slide_id": row.slide_id, "reason": row.held} for row in rows if row.held]
    flagged = [{"slide_id": row.slide_id, "flags": row.flags} for row in rows if row.flags]
    usable, damaged = sum(row.usable for row in rows), index.slides_without_plan()
    surveys = survey_folders(index.dataset)
    if as_json:
        report = {"counts": counts, "usable": usable, **reasons, "flagged": flagged, "damaged": damaged}
        print(json.dumps(report | {"features": {s.name: s.summary() for s in surveys}}, indent=2))
    else:
        for name, slides in reasons.items():
            if slides:
                lines = ([str(value) for value in slide.values()] for slide in slides)
                show_table(name.replace("_", " ").capitalize(), ["slide", "reason"], lines, text_columns=2)
        for survey in surveys:
            if survey.out_of_date and not survey.problem:
                lines = ([row.file, row.reason or ""] for row in survey.out_of_date)
                show_table(f"Out of date in features/{survey.name}", ["bag", "reason"], lines, text_columns=2)
            say(survey.headline)
        tallies = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
        say(f"{tallies}; {len(flagged)} flagged; {usable} usable, {len(reasons['held'])} held")
        if failed := [str(slide["slide_id"]) for slide in reasons["failed"]]:
            advise_setting_aside(dest, failed)
        if damaged:
            say(
                f"{counted(len(damaged), 'slides', '[has|have] lost [its|their]')} files under ledger/, and "
                "cannot be read until those are restored, or rebuilt by `stainops verify --repair` or the "
                "next run"
            )
    if counts["failed"] or damaged:
        raise typer.Exit(1)


def verify(
    dest: Dest,
    repair: Annotated[bool, typer.Option("--repair", help="Rewrite what is damaged, and only that.")] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Look for missing shards without reading any.")
    ] = False,
    slide: Annotated[str, typer.Option(help="Only slides whose ID matches this glob.")] = "*",
) -> None:
    """Check every shard of a dataset against its checksums."""
    from stainops.curation.verify import verify
    from stainops.store.dataset import Dataset

    checked = damaged = repaired = 0
    for inspection in verify(Dataset.open(dest), only=slide, quick=quick, repair=repair):
        checked += 1
        for damage in inspection.damage:
            say(str(damage))
        if inspection.repair_error:
            say(f"{inspection.slide_id} is not repaired: {inspection.repair_error}")
        damaged += bool(inspection.damage)
        repaired += bool(repair and inspection.damage and not inspection.repair_error)
    if not checked and slide != "*":
        raise SetupError(f"no finished slide matches {slide!r}; see `stainops status`")
    repairs = f", {repaired} repaired" if repair else ""
    say(f"{counted(checked, 'slides')} checked, {damaged} damaged{repairs}")
    if damaged > repaired:
        raise typer.Exit(1)


def report(dest: Dest) -> None:
    """Write DEST/report.html again."""
    from stainops.report.page import write_report
    from stainops.store.dataset import Dataset
    from stainops.store.index import current_rows

    dataset = Dataset.open(dest)
    say(str(write_report(dataset, current_rows(dataset))))


def method(dest: Dest) -> None:
    """Print how the dataset was made, as a paragraph for a paper, with its references."""
    from stainops.report.method import describe_method

    for line in str(describe_method(dest)).splitlines():
        say(line)


def review(
    dest: Dest,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A table of slide, decision (keep, exclude or undecided), note."),
    ] = None,
    masks: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Edited masks: a QuPath GeoJSON file named after each slide."),
    ] = None,
    keep_centre: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep this centre's slides that are held for their colours."),
    ] = None,
    set_aside: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Let runs pass over these failed files until they are replaced."),
    ] = None,
) -> None:
    """Apply the decisions saved from the report, or edited masks. Later runs keep them."""
    from stainops.curation import review as reviewing
    from stainops.pipeline.failures import set_failures_aside
    from stainops.pipeline.updates import edit_dataset

    if set_aside:
        with edit_dataset(dest) as index:
            names = set_failures_aside(index, set_aside)
        say(counted(names, "files", "[is|are] set aside. A run tries [it|each] again once it is replaced."))
    if file is None and masks is None and not keep_centre:
        if set_aside:
            return
        raise SetupError(
            "give FILE, the decisions that the report saves, --masks FOLDER, --keep-centre NAME "
            "or --set-aside GLOB"
        )
    result = reviewing.review(dest, file, masks, keep_centre or ())
    if result.changes:
        show_table("Changed", ["slide", "change", "now"], result.changes, text_columns=3)
    advice = "; run `stainops tiles` to apply these decisions" if result.changes else ""
    say(f"{len(result.changes)} changed, {result.unchanged} unchanged{advice}")


def masks(
    dest: Dest,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where to write them: a path or URL.")],
    slide: Annotated[str, typer.Option(help="Only slides whose ID or file name matches this glob.")] = "*",
) -> None:
    """Write slides' masks as GeoJSON, to edit in QuPath and give to `stainops review --masks`."""
    from stainops.curation.review import write_masks
    from stainops.storage import Location
    from stainops.store.dataset import Dataset

    failed = False
    for file, reason in write_masks(Dataset.open(dest), Location.parse(folder, "dest"), slide):
        if reason:
            complain(f"{file} is not written: {reason}")
            failed = True
        else:
            say(str(file))
    if failed:
        raise typer.Exit(1)


def forget(
    dest: Dest,
    patient: Annotated[list[str] | None, typer.Option(metavar="ID", help="May be repeated.")] = None,
    slide: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="A glob of slide IDs or names. May be repeated.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask for confirmation. Scripts must give this.")
    ] = False,
) -> None:
    """Delete every trace of a patient or of slides from a dataset, and keep later runs from adding them."""
    from stainops.curation.forget import NOT_DELETED_MESSAGE, forget, plan_deletion
    from stainops.pipeline.updates import edit_dataset

    if not (patient or slide):
        raise SetupError("say what to forget, with --patient ID or --slide GLOB")
    with edit_dataset(dest) as index:
        plan = plan_deletion(index, patient or [], slide or [])
        lines = dict.fromkeys((row.slide_id, row.patient or "") for row in plan.slides)
        if lines:
            show_table("To delete", ["slide", "patient"], lines, text_columns=2)
            say(
                "This includes their images, pictures, decisions, splits, tiles in every index, and features."
            )
        if not (yes or sys.stdin.isatty()):
            raise SetupError("there is no terminal to confirm on; give --yes. Nothing is deleted")
        if not (yes or typer.confirm("Delete permanently?", err=True)):
            raise StainopsError("nothing was deleted")
        forget(index, plan)
    count = len({name for name, _ in lines})
    outcome = counted(count, "slides", "[is|are] forgotten") if count else "No slide of theirs is left"
    say(f"{outcome}. {NOT_DELETED_MESSAGE}")
    for slide_id in plan.rescans_kept:
        complain(f"{slide_id} was kept, but may be a rescan of a deleted slide; if so, forget it too")


def after_interrupted_forget(command: Command) -> Command:
    """Return a command on DEST that first finishes any `stainops forget` that was killed there."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        from stainops.storage import Location
        from stainops.store.memory.forgotten import Forgotten

        with suppress(StorageError):  # The command itself reports a dataset that cannot be read.
            if Forgotten.read(Location.parse(values["dest"], "dest")).unfinished:
                _finish_forget(values["dest"])
        command(**values)

    return wrapper


def _finish_forget(dest: str) -> None:
    from stainops.pipeline.updates import edit_dataset

    try:
        with edit_dataset(dest):
            complain("An interrupted `stainops forget` has now been finished.")
    except StainopsError as error:
        complain(
            f"An interrupted `stainops forget` could not be finished, though its slides are hidden: {error}"
        )
