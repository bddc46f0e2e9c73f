"""Stage 1: compare the archive with the dataset, and decide what each slide needs."""

import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from stainops.archive.cohort import read_table
from stainops.archive.description import Description
from stainops.archive.labelling import Facts, from_names, from_table
from stainops.archive.listing import ListedSlide, list_slides
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.records import SourceFile
from stainops.store.tables import SlideRow, read_slides


@dataclass(frozen=True)
class Archive:
    """The slides under SOURCE, and what is known of them without reading a pixel."""

    source: Location
    slides: list[ListedSlide]
    named: dict[str, Facts]
    """What each slide's name says."""
    tabled: dict[str, Facts]
    """What the cohort table says, also of the dataset's slides that are not listed."""
    notices: list[str]
    memo: bytes | None
    """What was learnt from files' contents, if it is worth saving for the next run."""


@dataclass(frozen=True, slots=True)
class Job:
    slide: ListedSlide
    description: Description
    accept: bool

    def particulars(self) -> dict[str, Any]:
        """The part of a record that comes from the listing and the cohort table."""
        files = tuple(map(SourceFile.of, self.slide.files))
        source = {"source": self.slide.url, "source_version": self.slide.version, "source_files": files}
        return self.description.model_dump() | source

    def failure(self, reason: str, earlier: SlideRow | None) -> SlideRow:
        """If its ID is another slide's, it gets a row under its URL, and the other's stays as it is."""
        has_record = earlier and (earlier.has_output or earlier.status == "rejected")
        is_newcomer = earlier and has_record and earlier.source != self.slide.url
        if earlier and earlier.has_output and not is_newcomer:
            # The output that is kept was made with the old table_mpp.
            described = self.description.model_dump(exclude={"table_mpp"})
            return earlier.replace(
                status="failed", reason=f"{reason}; the earlier output is kept", **described
            )
        return SlideRow(
            slide_id=self.slide.url if is_newcomer else self.slide.id,
            status="failed",
            reason=reason,
            flags=[],
            has_output=False,
            source=self.slide.url,
            source_version=self.slide.version,
            **self.description.model_dump(),
        )


@dataclass
class Backlog:
    to_process: list[Job] = field(default_factory=list)
    to_amend: list[Job] = field(default_factory=list)
    """Their pixels stand. Only the record changes."""
    to_redescribe: dict[str, Description] = field(default_factory=dict)
    """Likewise, but they are no longer in the archive."""
    refused: list[tuple[Job, str]] = field(default_factory=list)
    up_to_date: int = 0


def memo_file(dest: Location) -> Location:
    return dest / "ledger/recognised.json"


def list_archive(source: Location, dest: Location, settings: Settings) -> Archive:
    """List the slides and join the cohort table. Writes nothing."""
    table = read_table(Location.parse(settings.table)) if settings.table else None
    saved = {}
    with suppress(ValueError):  # it only saves time
        saved = json.loads(memo_file(dest).read_if_present() or b"{}")
    memo = deepcopy(saved)
    slides = list_slides(source, exclude=dest, memo=memo)
    named = from_names((slide.id for slide in slides), settings.centre_from)
    tabled: dict[str, Facts] = {}
    notices: list[str] = []
    if table:
        departed = [row.slide_id for row in read_slides(dest) or () if row.slide_id not in named]
        tabled, notices = from_table(table, named, departed)
    new_memo = None if memo == saved else json.dumps(memo).encode()
    return Archive(source, slides, named, tabled, notices, new_memo)


def discover(
    archive: Archive, recorded: Mapping[str, SlideRow], rows: Mapping[str, SlideRow], settings: Settings
) -> Backlog:
    """Sort the archive's slides, given the rows of those that have a record, and the rows of all."""
    backlog = Backlog()
    moved_from = _moved_from(settings)
    for slide in archive.slides:
        row = recorded.get(slide.id)
        accept = any(pattern == slide.id or fnmatchcase(slide.id, pattern) for pattern in settings.accept)
        facts = archive.named[slide.id], archive.tabled.get(slide.id, {})
        job = Job(slide, _description(*facts, row or rows.get(slide.id)), accept)
        moved = row is not None and row.source != slide.url
        if slide.fault:
            backlog.refused.append((job, slide.fault))
        elif row is None:
            backlog.to_process.append(job)
        elif moved and row.source not in (moved_from, f"{moved_from}/{slide.id}"):
            backlog.refused.append((job, taken(row.source, slide.url)))
        elif not moved and (row.source_version != slide.version or (row.status == "rejected" and accept)):
            backlog.to_process.append(job)
        elif moved or row.description != job.description:
            backlog.to_amend.append(job)
        else:
            backlog.up_to_date += 1
    for slide_id in (archive.tabled.keys() - archive.named.keys()) & recorded.keys():
        row, said = recorded[slide_id], archive.tabled[slide_id]
        said = {fact: value for fact, value in said.items() if fact != "mpp"}
        named = from_names([slide_id], settings.centre_from)[slide_id]
        if (description := _description(named, said, row)) != row.description:
            backlog.to_redescribe[slide_id] = description
    return backlog


def failures_ended(
    archive: Archive, rows: Mapping[str, SlideRow], backlog: Backlog, settings: Settings
) -> list[str]:
    """Slides that failed, and whose bad file has since been taken away or put back as it was.

    A newcomer that was refused another's ID is among them. If it is still there, it is refused again.
    """
    again = {job.slide.id for job in backlog.to_process} | {job.slide.id for job, _ in backlog.refused}
    ours = tuple(f"{root}/" for root in (archive.source.url, _moved_from(settings)) if root)
    return [
        slide_id
        for slide_id, row in rows.items()
        if row.status == "failed"
        and slide_id not in again
        and (f"{row.source}/".startswith(ours) or slide_id == row.source)
    ]


def _moved_from(settings: Settings) -> str | None:
    return Location.parse(settings.moved_from).url if settings.moved_from else None


def taken(owner: str, newcomer: str) -> str:
    return (
        f"its ID belongs to {owner}, not to {newcomer}; "
        "use another DEST, or --moved-from if the archive has moved"
    )


def _description(named: Facts, tabled: Facts, row: SlideRow | None) -> Description:
    """A table wins over the name, and over earlier tables only in the slides and columns that it has."""
    kept = {}
    if row:
        earlier = dict(row) | {"mpp": row.table_mpp}
        kept = {fact: earlier[fact] for fact in row.from_table}
    given = {fact: value for fact, value in (kept | tabled).items() if value is not None}
    facts = named | given
    return Description(
        centre=facts["centre"],
        patient=facts["patient"],
        label=facts.get("label"),
        table_mpp=facts.get("mpp"),
        from_table=sorted(given),
    )
