"""What a run has to do, slide by slide.

How far a run has come.

How a person overrules a rejection: by --accept, by a `keep` in review, or by the table's stain.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from stainops.archive.cohort.description import Description
from stainops.archive.identity import Identity
from stainops.archive.names import match_glob
from stainops.archive.sources import SlideSource
from stainops.notices import notify
from stainops.settings import Output
from stainops.slides.stain_check import is_he
from stainops.store.records import Result
from stainops.store.tables import SlideRow


@dataclass(frozen=True, slots=True)
class Job:
    """A slide to process. If its identity has a key, it is finished, and only lacks some of `outputs`."""

    slide: SlideSource
    identity: Identity
    description: Description
    outputs: tuple[Output, ...] = ()
    arrival: int = 0
    accept: bool = False
    used_keys: tuple[str, ...] = ()
    """Of the slides that have or once had its name. Its own must differ."""
    present: tuple[Output, ...] = ()
    """The outputs that it has, if it is finished."""

    def failure(self, reason: str) -> SlideRow:
        return SlideRow(**dict(self.identity), **dict(self.description), status="failed", reason=reason)


@dataclass
class Backlog:
    to_update: dict[str, SlideRow] = field(default_factory=dict)
    """By their ID in the dataset, the slides whose pixels stand while their rows become these."""
    to_process: list[Job] = field(default_factory=list)
    refused: list[SlideRow] = field(default_factory=list)
    ended_failures: list[str] = field(default_factory=list)
    """The bad file has been taken away, or put back as it was."""
    listed: dict[str, SlideSource] = field(default_factory=dict)

    @property
    def to_try(self) -> set[str]:
        """The IDs of the slides that this run will end, one way or another."""
        return {job.slide.id for job in self.to_process} | {row.slide_id for row in self.refused}

    @property
    def up_to_date(self) -> int:
        return len(self.listed) - len(self.to_process) - len(self.refused)


@dataclass
class Progress:
    slides: int
    estimated: int = 0
    ended: int = 0
    blocks: int = 0
    """Of the slides that have been estimated so far."""
    blocks_written: int = 0

    @contextmanager
    def writing(self, blocks: int) -> Iterator[Callable[[], None]]:
        """Count a slide's blocks. Gives the function to call for each; any left over are taken back."""
        self.blocks += blocks

        def written() -> None:
            nonlocal blocks
            blocks -= 1
            self.blocks_written += 1

        try:
            yield written
        finally:
            self.blocks -= blocks


Watcher = Callable[[Progress], None]


OVERRULED = "overruled"


def accepted(slide_ids: Collection[str], patterns: Iterable[str]) -> set[str]:
    return {slide_id for pattern in patterns for slide_id in match_glob(slide_ids, pattern, or_name=True)}


def is_overruled(slide: Result, *, accept: bool) -> bool:
    """Whether a rejected slide is to be tried again, although it has not changed."""
    if slide.status != "rejected" or OVERRULED in slide.flags:
        return False
    return accept or (is_he(slide.stain) and (slide.reason or "").startswith("not H&E"))


def explain_unaccepted(patterns: Iterable[str], rows: Sequence[SlideRow]) -> None:
    """Why --accept did not bring a slide into training, wherever it did not."""
    for pattern in patterns:
        if not (meant := accepted([row.slide_id for row in rows], [pattern])):
            notify(
                f"--accept {pattern!r} fits no slide; give a slide's path under SOURCE, its name or a glob"
            )
        for row in (row for row in rows if row.slide_id in meant):
            if not row.has_output:
                notify(f"--accept cannot overrule {row.slide_id}: {row.reason}")
            elif row.held and not row.decision:
                notify(f"{row.slide_id} is held ({row.held}), not rejected; keep it with `stainops review`")
