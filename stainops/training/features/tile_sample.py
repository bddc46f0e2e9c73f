"""A balanced sample of an index's tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stainops.errors import SetupError, some
from stainops.store.dataset import Dataset
from stainops.training.selection import UNLABELLED, Selection, Wanted, select
from stainops.training.slide_tiles import Positions
from stainops.training.stamps import CurrentSlides
from stainops.training.table import IndexReader

MIN_CENTRE_PATIENTS = 2  # in a centre: one to learn it from, and one to guess


@dataclass(frozen=True, eq=False)
class TileSample:
    tiles: pd.DataFrame
    """slide_id, key, patient, centre, label, x, y, span, size and the `row` in the index, in its order."""
    notices: list[str]

    @classmethod
    def draw(cls, dataset: Dataset, index: IndexReader, most: int, seed: int) -> Self:
        """Within a centre every label gets as many tiles, and no centre more than its share of `most`.

        The tiles come from as many patients as they can.
        """
        present, rng, notices = CurrentSlides(dataset), np.random.default_rng(seed), list[str]()
        selection = select(index, Wanted(), present)
        groups, rows = _groups(selection, present)
        groups = _of_centres_to_judge(_labelled(groups, notices), notices)
        chosen = []
        for _, centre in groups.groupby("centre"):
            cells = [cell for _, cell in centre.groupby("label")]
            share = max(most // groups["centre"].nunique() // len(cells), 1)
            count = min(share, *(cell["count"].sum() for cell in cells))
            chosen += [pick for cell in cells for pick in _picks(cell, rows, count, rng)]
        picks = pd.concat(chosen).sort_values("row", ignore_index=True)
        places = selection.tiles[picks["row"]]
        picks = picks.assign(x=places["x"], y=places["y"], span=places["span"])
        return cls(picks.drop(columns=["start", "count"]), notices)

    def slides(self) -> Iterator[tuple[str, str, Positions]]:
        """Each slide's ID, key and tiles, in turn."""
        for (slide_id, key, span, size), own in self.tiles.groupby(
            ["slide_id", "key", "span", "size"], sort=False
        ):
            yield slide_id, key, Positions(own[["x", "y"]].to_numpy(np.int32), int(span), int(size))


def _groups(selection: Selection, present: CurrentSlides) -> tuple[pd.DataFrame, NDArray[np.intp]]:
    """The tiles of each slide and label are `count` of the rows that are returned, from `start` on."""
    slides = selection.slides.to_pylist()
    for cells in slides:
        row = present.slide(cells | {"stamp": None})
        cells["patient"] = cells["patient"] or (row and row.same_glass_as) or cells["slide_id"]
    slide, label = selection.tiles["slide"], selection.tiles["label"]
    rows = np.lexsort((label, slide))
    starts = np.flatnonzero(np.diff(slide[rows], prepend=-1) | np.diff(label[rows], prepend=-1))
    groups = pd.DataFrame(slides)[["slide_id", "key", "patient", "centre", "size"]].iloc[slide[rows[starts]]]
    counts = np.diff(starts, append=len(rows))
    return groups.assign(label=label[rows[starts]], start=starts, count=counts), rows


def _labelled(groups: pd.DataFrame, notices: list[str]) -> pd.DataFrame:
    known = groups[groups["label"] != UNLABELLED]
    if known["label"].nunique() > 1 and known["centre"].nunique() > 1:
        return known
    notices.append("without two classes, and labels at two centres, only the guess of the centre is measured")
    return groups.assign(label=UNLABELLED)


def _of_centres_to_judge(groups: pd.DataFrame, notices: list[str]) -> pd.DataFrame:
    patients = groups.groupby("centre")["patient"].nunique()
    small = patients.index[patients < MIN_CENTRE_PATIENTS].tolist()
    if len(patients) - len(small) < 2:
        raise SetupError(
            f"an audit needs two centres with {MIN_CENTRE_PATIENTS} patients each, and the index has "
            f"{len(patients) - len(small)}; name the centres with --table or --centre-from in `stainops run`"
        )
    if small:
        notices.append(f"{len(small)} centres ({some(small)}) have a single patient, and are left out")
    return groups[~groups["centre"].isin(small)]


def _picks(
    cell: pd.DataFrame, rows: NDArray[np.intp], count: int, rng: np.random.Generator
) -> Iterator[pd.DataFrame]:
    """The patients with the fewest tiles give first, so that the others make up for what they lack."""
    patients = [own for _, own in cell.groupby("patient")]
    order = sorted(rng.permutation(len(patients)), key=lambda n: min(patients[n]["count"].sum(), count))
    for left, number in zip(range(len(order), 0, -1), order, strict=True):
        own = patients[number]
        ends = own["count"].to_numpy().cumsum()
        drawn = rng.choice(ends[-1], min(count // left, ends[-1]), replace=False)
        count -= len(drawn)
        picked = own.iloc[group := np.searchsorted(ends, drawn, "right")]
        yield picked.assign(row=rows[picked["start"] + picked["count"] + drawn - ends[group]])
