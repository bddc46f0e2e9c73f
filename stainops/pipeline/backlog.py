"""The work that a run has to do (`Backlog`, a `Job` for each slide), and its `Progress`.

The functions here decide when a person has overruled a slide's rejection: with --accept, with a `keep` in
review, or with the cohort table's stain.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from stainops.archive.identity import Identity
from stainops.archive.names import match_glob
from stainops.archive.sources import SlideSource
from stainops.digests import digest
from stainops.notices import notify
from stainops.settings import Output
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import Statements
from stainops.store.records import OVERRULED, Result
from stainops.store.tables import SlideRow


@dataclass(frozen=True, slots=True)
class Job:
    """A slide to process. If `identity` has a key, the slide is finished and only lacks some of `outputs`."""

    slide: SlideSource
    identity: Identity
    outputs: tuple[Output, ...] = ()
    arrival: int = 0
    accept: bool = False
    known_he: bool = False
    table_mpp: float | None = None
    outdated_mpp: float | None = None
    outlines: str | None = None
    patch_facts: str | None = None
    predecessor: SlideRow | None = None
    """The slide whose file this one has replaced under the same name. It may be of other tissue."""
    forgotten_tissue: tuple[str, ...] = ()
    """The fingerprints that a new slide must not have."""
    used_keys: tuple[str, ...] = ()
    """The keys of the slides that have, or once had, this slide's name. Its new key must differ."""
    present: tuple[Output, ...] = ()
    """The outputs that the slide already has, if it is finished."""

    @property
    def affected_ids(self) -> list[str]:
        """The slide's ID, and then the one that its predecessor's output gets if it is of other tissue."""
        earlier = self.predecessor
        return [
            self.slide.id,
            *([earlier.as_superseded().slide_id] if earlier and earlier.has_output else []),
        ]

    def failure(self, reason: str) -> SlideRow:
        """Return the table row that reports this slide as failed."""
        return SlideRow(
            **dict(self.identity), fitted_version=self.identity.source_version, status="failed", reason=reason
        )


@dataclass
class Backlog:
    """The slides of an archive, sorted by what a run has to do for each."""

    statements: Statements
    """The dataset's statements, with what this run's tables and options say."""
    forgotten: Forgotten
    centre_rule: str | None = None
    """The --centre-from that is in force for this SOURCE, or None if an earlier release did not record it."""
    understood: list[str] = field(default_factory=list)
    """A line for each of the run's tables, which says how it was read and what it matched."""
    to_update: dict[str, SlideRow] = field(default_factory=dict)
    """The new rows of the slides whose pixels need no work, by their current ID in the dataset."""
    to_process: list[Job] = field(default_factory=list)
    refused: list[SlideRow] = field(default_factory=list)
    """The failure rows of the slides that cannot be processed at all."""
    set_aside: list[str] = field(default_factory=list)
    """The IDs of the failures that are not tried again, because they are excluded and unchanged."""
    ended_failures: list[str] = field(default_factory=list)
    """The IDs of the failures to clear, because the bad file was removed or restored."""
    listed: dict[str, SlideSource] = field(default_factory=dict)
    """The source of every slide in the archive, by ID, except the forgotten ones."""

    @property
    def to_try(self) -> set[str]:
        """The IDs of the slides that this run will process or refuse."""
        return {job.slide.id for job in self.to_process} | {row.slide_id for row in self.refused}

    @property
    def up_to_date(self) -> int:
        """The number of listed slides that need no processing."""
        return len(self.listed) - len(self.to_process) - len(self.refused) - len(self.set_aside)


@dataclass
class Progress:
    """The counts of the slides and blocks that a run has handled so far."""

    slides: int
    estimated: int = 0
    ended: int = 0
    blocks: int = 0
    """The number of blocks in the slides that have been estimated so far."""
    blocks_written: int = 0

    @contextmanager
    def writing(self, blocks: int) -> Iterator[Callable[[int], None]]:
        """Add a slide's blocks to the total, and yield a function that counts those that are written.

        On exit, any blocks that were not written are taken off the total again.
        """
        self.blocks += blocks

        def count_blocks(written: int) -> None:
            nonlocal blocks
            blocks -= written
            self.blocks_written += written

        try:
            yield count_blocks
        finally:
            self.blocks -= blocks


Watcher = Callable[[Progress], None]


def match_globs(slide_ids: Collection[str], patterns: Iterable[str]) -> set[str]:
    """Return the IDs that match any of these patterns, by path or by file name."""
    return {
        slide_id for pattern in patterns for slide_id in match_glob(slide_ids, pattern, or_file_name=True)
    }


def unused_key(key: str, used: Collection[str]) -> str:
    """Return `key`, or a digest of it if it is in use."""
    while key in used:
        key = digest(key)
    return key


def is_overruled(slide: Result, job: Job) -> bool:
    """Return whether a rejected slide is to be tried again, although its source has not changed."""
    if slide.status != "rejected" or OVERRULED in slide.flags:
        return False
    return job.accept or (job.known_he and (slide.reason or "").startswith("not H&E"))


def explain_unaccepted(patterns: Iterable[str], rows: Sequence[SlideRow]) -> None:
    """Notify the user of each --accept pattern or slide that did not get into training, and say why."""
    for pattern in patterns:
        if not (matched := match_globs([row.slide_id for row in rows], [pattern])):
            notify(
                f"--accept {pattern!r} fits no slide; give a slide's path under SOURCE, its name or a glob"
            )
        for row in (row for row in rows if row.slide_id in matched):
            if not row.has_output:
                notify(f"--accept cannot overrule {row.slide_id}: {row.reason}")
            elif row.held and not row.decision:
                notify(f"{row.slide_id} is held ({row.held}), not rejected; keep it with `stainops review`")
