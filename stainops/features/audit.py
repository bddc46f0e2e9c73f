"""A balanced sample of an index's tiles.

`stainops audit`: encode a sample of tiles raw and normalised, and compare what the features show.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stainops.engine import Failure
from stainops.errors import SetupError, UnreadableError, some
from stainops.features.batches import SlidePass, start_encoders
from stainops.features.encoders import Encoder, find_encoder, require_extra
from stainops.features.options import AuditOptions, EncoderInput
from stainops.notices import Counting, collect_notices, notify
from stainops.report import probes
from stainops.report.audit import Audit, Measure
from stainops.report.page import write_report
from stainops.stains.density import Floats
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.tiles.index import CurrentSlides, IndexReader, index_file
from stainops.training.selection import UNLABELLED, Selection, Wanted, select
from stainops.training.slide_tiles import Positions

MIN_CENTRE_PATIENTS = 2  # in a centre: one to learn it from, and one to guess


@dataclass(frozen=True, eq=False)
class TileSample:
    tiles: pd.DataFrame
    """slide_id, key, patient, centre, label, x, y, span, size and the `row` in the index, in its order."""

    @classmethod
    def draw(cls, dataset: Dataset, index: IndexReader, most: int, seed: int) -> Self:
        """Within a centre every label gets as many tiles, and no centre more than its share of `most`.

        The tiles come from as many patients as they can.
        """
        present, rng = CurrentSlides(dataset), np.random.default_rng(seed)
        selection = select(index, Wanted(), present)
        groups, rows = _groups(selection, present)
        groups = _of_centres_to_judge(_labelled(groups))
        chosen = []
        for _, centre in groups.groupby("centre"):
            cells = [cell for _, cell in centre.groupby("label")]
            share = max(most // groups["centre"].nunique() // len(cells), 1)
            count = min(share, *(cell["count"].sum() for cell in cells))
            chosen += [pick for cell in cells for pick in _picks(cell, rows, count, rng)]
        picks = pd.concat(chosen).sort_values("row", ignore_index=True)
        places = selection.tiles[picks["row"]]
        picks = picks.assign(x=places["x"], y=places["y"], span=places["span"])
        return cls(picks.drop(columns=["start", "count"]))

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


def _labelled(groups: pd.DataFrame) -> pd.DataFrame:
    known = groups[groups["label"] != UNLABELLED]
    if known["label"].nunique() > 1 and known["centre"].nunique() > 1:
        return known
    notify("without two classes, and labels at two centres, only the guess of the centre is measured")
    return groups.assign(label=UNLABELLED)


def _of_centres_to_judge(groups: pd.DataFrame) -> pd.DataFrame:
    patients = groups.groupby("centre")["patient"].nunique()
    small = patients.index[patients < MIN_CENTRE_PATIENTS].tolist()
    if len(patients) - len(small) < 2:
        raise SetupError(
            f"an audit needs two centres with {MIN_CENTRE_PATIENTS} patients each, and the index has "
            f"{len(patients) - len(small)}; name the centres with --table or --centre-from in `stainops run`"
        )
    if small:
        notify(f"{len(small)} centres ({some(small)}) have a single patient, and are left out")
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


def audit(
    dest: str | os.PathLike[str],
    encoder: str | os.PathLike[str],
    *,
    progress: Counting | None = None,
    **values: Any,
) -> Audit:
    """Measure whether normalising helps an encoder on a dataset's own tiles, as `stainops audit` does.

    `dest`, `encoder` and `progress` are as for `embed`, and the keywords are the command's options. The
    result is also written to DEST/audit.json, and shown in the report. It has the `verdict`, the `findings`
    in words, and the measures `centre_guessed`, `robustness` and `label_auc`.

        print(stainops.audit("demo", "facebook/dinov2-small").robustness.change)
    """
    options, dataset = AuditOptions.checked(encoder=encoder, **values), Dataset.open(dest)
    require_extra("torch", "sklearn")
    file = index_file(dataset.root, options.index)
    with collect_notices() as notices:
        sample = TileSample.draw(dataset, IndexReader(file), options.sample, options.seed)
    pinned = find_encoder(options.encoder).pinned(None)
    features = _encoded(dataset, sample, pinned, options, progress or (lambda *_: None))
    result = Audit(
        encoder=pinned.name,
        revision=str(pinned.revision),
        index=str(file.key_under(dataset.root)),
        seed=options.seed,
        made=datetime.now(UTC).isoformat(),
        notices=notices,
        **compared(features["raw"], features["normalized"], design_of(sample.tiles)),
    )
    result.write(dataset.root)
    write_report(dataset, current_rows(dataset))
    return result


def design_of(tiles: pd.DataFrame) -> probes.Design:
    return probes.Design(
        *(pd.factorize(tiles[name], sort=True)[0] for name in ("patient", "centre", "label"))
    )


def compared(raw: Floats, normalized: Floats, design: probes.Design) -> dict[str, Any]:
    """The fields of an `Audit` that follow from the features."""
    both = [probes.standardised(features) for features in (raw, normalized)]

    def measure(jackknives: list[Any], better: int) -> Measure | None:
        before, after = jackknives
        if before is None or after is None:
            return None
        change = design.interval(after - before, -1)
        return Measure.of(design.interval(before), design.interval(after), change, better)

    centres, classes = int(design.centre.max()) + 1, int(design.label.max()) + 1
    guesses = [probes.centre_guessed(features, design) for features in both]
    # Where no centre shows, there is none to hide, and a change in these two is noise.
    shows = any(design.interval(guess).low > 1 / centres for guess in guesses)
    scores = [probes.left_out_scores(features, design) for features in both]
    return {
        "tiles": len(raw),
        "patients": int(design.patient.max()) + 1,
        "centres": centres,
        "classes": classes if classes > 1 else 0,
        "shows_centre": shows,
        "centre_guessed": measure(guesses, -shows),
        "robustness": measure([probes.robustness_index(features, design) for features in both], +shows),
        "label_auc": measure([probes.mean_auc(score, design) for score in scores], 1),
    }


def _encoded(
    dataset: Dataset, sample: TileSample, encoder: Encoder, options: AuditOptions, progress: Counting
) -> dict[EncoderInput, Floats]:
    size, done = int(sample.tiles["size"].iloc[0]), 0
    parts: dict[EncoderInput, list[Floats]] = {pixels: [] for pixels in get_args(EncoderInput)}
    visits = ((SlidePass(dataset, slide_id, key), positions) for slide_id, key, positions in sample.slides())
    batches = (
        batch
        for visit, positions in visits
        for pixels in parts
        for batch in visit.batches(positions, pixels, options.batch(size))
    )
    with start_encoders(dataset, encoder, size, options) as encoders:
        for batch, features in encoders.encode(batches):
            if isinstance(features, Failure):
                raise UnreadableError(
                    f"the {batch.pixels} tiles of {batch.visit.slide_id} failed: {features.reason}"
                )
            parts[batch.pixels].append(features)
            progress(done := done + len(features), len(parts) * len(sample.tiles))
    return {pixels: np.concatenate(features) for pixels, features in parts.items()}
