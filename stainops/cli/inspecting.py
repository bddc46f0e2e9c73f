"""`stainops status`, `verify` and `report`."""

import json
from collections import Counter
from typing import Annotated

import typer

from stainops.cli.options import Dest
from stainops.cli.terminal import say, show_table
from stainops.errors import SetupError


def status(dest: Dest, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Count a dataset's slides, and give the reason for each that failed, was rejected or is held."""
    from stainops.store.dataset import Dataset
    from stainops.store.index import Index

    index = Index(Dataset.open(dest))
    index.notice_deletions()
    rows = index.sorted_rows()
    tally = Counter(row.status for row in rows)
    counts = {name: tally[name] for name in ("done", "rejected", "failed")} | {"pending": len(index.pending)}
    reasons = {
        name: [{"slide_id": row.slide_id, "reason": row.reason} for row in rows if row.status == name]
        for name in ("failed", "rejected")
    }
    reasons["held"] = [{"slide_id": row.slide_id, "reason": row.held} for row in rows if row.held]
    flagged = [{"slide_id": row.slide_id, "flags": row.flags} for row in rows if row.flags]
    usable, damaged = sum(row.usable for row in rows), index.without_ledger()
    if as_json:
        report = {"counts": counts, "usable": usable, **reasons, "flagged": flagged, "damaged": damaged}
        print(json.dumps(report, indent=2))
    else:
        for name, slides in reasons.items():
            if slides:
                lines = ([str(value) for value in slide.values()] for slide in slides)
                show_table(name.capitalize(), ["slide", "reason"], lines, text=2)
        tallies = ", ".join(f"{count} {name}" for name, count in counts.items())
        say(f"{tallies}; {len(flagged)} flagged; {usable} usable, {len(reasons['held'])} held")
        if damaged:
            say(
                f"{len(damaged)} slides have lost their files under ledger/, and cannot be read until those "
                "are restored, or rebuilt by `stainops verify --repair` or the next run"
            )
    if counts["failed"] or damaged:
        raise typer.Exit(1)


def verify(
    dest: Dest,
    repair: Annotated[bool, typer.Option("--repair", help="Rewrite what is damaged, and only that.")] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Look for missing shards without reading any.")
    ] = False,
    slide: Annotated[str, typer.Option(help="Only slides whose ID fits this glob.")] = "*",
) -> None:
    """Check every shard of a dataset against its checksums."""
    from stainops.pipeline import repair as repairing
    from stainops.store.dataset import Dataset

    checked = damaged = repaired = 0
    for inspection in repairing.verify(Dataset.open(dest), only=slide, quick=quick, repair=repair):
        checked += 1
        for damage in inspection.damage:
            say(str(damage))
        if inspection.unrepaired:
            say(f"{inspection.slide_id} is not repaired: {inspection.unrepaired}")
        damaged += bool(inspection.damage)
        repaired += bool(repair and inspection.damage and not inspection.unrepaired)
    if not checked and slide != "*":
        raise SetupError(f"no finished slide fits {slide!r}; see `stainops status`")
    say(f"{checked} slides checked, {damaged} damaged" + (f", {repaired} repaired" if repair else ""))
    if damaged > repaired:
        raise typer.Exit(1)


def report(dest: Dest) -> None:
    """Write DEST/report.html again."""
    from stainops.report.page import write_report
    from stainops.store.dataset import Dataset
    from stainops.store.index import current_rows

    dataset = Dataset.open(dest)
    say(str(write_report(dataset, current_rows(dataset))))
