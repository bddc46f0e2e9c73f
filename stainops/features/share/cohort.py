"""What `share` says of each slide, in the words that OUT is to have. Every tool's tables are made from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from stainops.features.share.names import as_cell, csv_bytes

Task = Literal["classification", "regression", "survival"]

_TARGET_COLUMNS = {"classification": ("label",), "regression": ("value",), "survival": ("time", "event")}


class Image(NamedTuple):
    """The slide file whose coordinates a bag has."""

    file: str
    """Its absolute path or URL."""
    paired: str | None
    """A path to it, perhaps relative to OUT, whose stem is the bag's name. None if there is no such path."""
    mpp: float | None
    """The scale of its level 0, in µm per pixel."""


@dataclass(frozen=True)
class SharedSlide:
    """One slide in OUT. If pseudonyms were asked for, all of its names are such, and it has no image."""

    name: str
    """The stem of its bag's file."""
    patient: str | None
    centre: str
    label: str | None
    value: float | None
    event: bool | None
    split: str | None
    fold_splits: tuple[str | None, ...]
    """Its split while each fold in turn is the test set."""
    image: Image | None = None

    @property
    def case(self) -> str:
        """The cell for its patient. A slide of no known patient stands for one."""
        return as_cell(self.patient or self.name)


@dataclass(frozen=True)
class Cohort:
    """The shared slides, in the order of their names."""

    slides: Sequence[SharedSlide]

    @property
    def folds(self) -> range:
        return range(len(self.slides[0].fold_splits))

    @cached_property
    def task(self) -> Task:
        if any(slide.event is not None for slide in self.slides):
            return "survival"
        return "regression" if any(slide.value is not None for slide in self.slides) else "classification"

    @property
    def target_columns(self) -> tuple[str, ...]:
        return _TARGET_COLUMNS[self.task]

    def target(self, slide: SharedSlide) -> tuple[str | float | None, ...]:
        """Return a slide's cells under `target_columns`, which are None if its target is unknown."""
        if self.task == "classification":
            return (slide.label and as_cell(slide.label),)
        event = None if slide.event is None else int(slide.event)
        return (slide.value,) if self.task == "regression" else (slide.value, event)

    def with_target(self) -> list[SharedSlide]:
        """Return the slides that a model can be trained or tested on."""
        return [slide for slide in self.slides if None not in self.target(slide)]

    def paired(self) -> list[tuple[str, float | None]]:
        """Return the path and the scale of each slide file from which a tool can find the bag."""
        images = (slide.image for slide in self.slides)
        return [(image.paired, image.mpp) for image in images if image and image.paired]

    def overview(self) -> bytes:
        """Return slides.csv, which has a row for every bag, whatever the tool."""
        folds = [f"fold_{fold}" for fold in self.folds]
        headings = ["name", "patient", "centre", *self.target_columns, "split", *folds, "file"]
        return csv_bytes(headings, map(self._overview_row, self.slides))

    def _overview_row(self, slide: SharedSlide) -> list[object]:
        names = [slide.name, slide.patient and slide.case, as_cell(slide.centre)]
        splits = [slide.split, *slide.fold_splits]
        return [*names, *self.target(slide), *splits, slide.image and slide.image.file]
