"""What a run has to do, slide by slide."""

from dataclasses import dataclass, field

from stainops.archive.description import Description
from stainops.archive.identity import Identity
from stainops.archive.listing import ListedSlide
from stainops.settings import Output
from stainops.store.tables import SlideRow


@dataclass(frozen=True, slots=True)
class Job:
    """A slide to process. If its identity has a key, it is finished, and only lacks some of `outputs`."""

    slide: ListedSlide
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
    listed: dict[str, ListedSlide] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def to_try(self) -> set[str]:
        """The IDs of the slides that this run will end, one way or another."""
        return {job.slide.id for job in self.to_process} | {row.slide_id for row in self.refused}

    @property
    def up_to_date(self) -> int:
        return len(self.listed) - len(self.to_process) - len(self.refused)
