"""`stainops audit`: encode a sample of tiles raw and normalised, and compare what the features reveal.

`draw_sample` chooses tiles that are balanced over centres and labels, and `compare_features` applies the
probes of `report.probes` to both sets of features. The result is a `report.audit.Audit`.
"""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from stainops.engine import Failure
from stainops.errors import SetupError, UnreadableError, counted
from stainops.features.batches import Batch, EncoderPool, SlidePass, start_encoders
from stainops.features.encoders.finding import find_encoder, require_extra
from stainops.features.encoders.tiling import require_suitable_index
from stainops.features.options import AuditOptions, EncoderInput
from stainops.notices import Counting, collect_notices, notify
from stainops.report import probes
from stainops.report.audit import Audit, Measure
from stainops.report.page import write_report
from stainops.stains.density import Floats
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.tiles.confounding import dataset_confounding
from stainops.tiles.grid import TilePositions
from stainops.tiles.index import CurrentSlides, IndexReader, index_file
from stainops.training.selection import UNLABELLED, Selection, TileFilter, select_tiles

_MIN_CENTRE_PATIENTS = 2  # A probe needs one patient to learn a centre from, and one to be tested on.


def audit(
    dest: str | os.PathLike[str],
    encoder: str | os.PathLike[str],
    *,
    progress: Counting | None = None,
    **values: Any,
) -> Audit:
    """Measure whether normalising helps an encoder on a dataset's own tiles, as `stainops audit` does.

    The result is also written to DEST/audit.json, and shown in the report. See docs/audit.md for the method.

    Args:
        dest: The path or URL of a dataset that has a tile index. Its source slides must be readable.
        encoder: A preset, a Hugging Face or timm name, a local folder, or "module:function".
        progress: A function that is called with the number of tiles encoded so far, and their total.
        **values: The command's options: `sample` (the most tiles to use), `seed`, `index`, `batch_size`,
            `weights`, `precision`, `any_tiles`, `trust_remote_code`, `engine`, `address`, `workers` and
            `task_timeout`.

    Returns:
        The audit. Its `verdict` is "helped", "hurt", "mixed" or "no difference", and its `findings` are
        sentences. Its measures are `centre_guessed`, `robustness` and `label_auc`; the last two are None
        if the labels do not allow them. Each measure has the scores `raw`, `normalized` and `change`, and
        each score has the floats `value`, `low` and `high`, the last two being its 95% interval.

    Raises:
        SetupError: An option is invalid, the extra `embed` or the index is missing, the encoder does not
            work or is a preset for other tiles, or fewer than two centres have two patients.
        UnreadableError: The tiles of a slide cannot be read or encoded.

    Example:
        >>> _ = stainops.write_tiles("demo", size=56, stride=512)  # Small tiles keep this quick.
        >>> result = stainops.audit("demo", "facebook/dinov2-small", sample=16, engine="inline")
        >>> result.tiles, result.centres
        (16, 4)
        >>> score = result.centre_guessed.normalized
        >>> score.low <= score.value <= score.high
        True
    """
    options, dataset = AuditOptions.checked(encoder=encoder, **values), Dataset.open(dest)
    require_extra("torch", "sklearn")
    file = index_file(dataset.root, options.index)
    index, found = IndexReader(file), find_encoder(options.encoder, options.weights)
    with collect_notices() as notices:
        require_suitable_index(found, index, str(dataset.root), options)
        tiles = draw_sample(dataset, index, options.sample, options.seed)
        confounding = dataset_confounding(dataset.root, current_rows(dataset))
        if confounding and confounding.is_confounded:
            notify(confounding.finding)
    with start_encoders(dataset, found.pin(None), int(tiles["size"].iloc[0]), options) as encoders:
        features = _encode_sample(dataset, tiles, encoders, options, progress or (lambda *_: None))
    result = Audit(
        encoder=encoders.record.preset or encoders.record.name,
        revision=encoders.record.revision,
        encoder_record=encoders.record,
        index=str(file.path_under(dataset.root)),
        seed=options.seed,
        made=datetime.now(UTC).isoformat(),
        notices=notices,
        **compare_features(features["raw"], features["normalized"], design_of(tiles)),
    )
    result.write(dataset.root)
    write_report(dataset, current_rows(dataset))
    return result


def draw_sample(dataset: Dataset, index: IndexReader, max_tiles: int, seed: int) -> pd.DataFrame:
    """Return a balanced sample of an index's tiles, from as many patients as possible, in the index's order.

    No centre gets more than an equal share of `max_tiles`, and within a centre every label gets the same
    number. The columns are slide_id, key, patient, centre, label, x, y, span, size, and `row`, which is the
    tile's row in the index.
    """
    current, rng = CurrentSlides(dataset), np.random.default_rng(seed)
    selection = select_tiles(index, TileFilter(), current)
    runs, rows = _runs(selection, current)
    runs = _drop_small_centres(_drop_unlabelled(runs))
    chosen = []
    for _, centre in runs.groupby("centre"):
        strata = [stratum for _, stratum in centre.groupby("label")]
        share = max(max_tiles // runs["centre"].nunique() // len(strata), 1)
        count = min(share, *(stratum["count"].sum() for stratum in strata))
        chosen += [tiles for stratum in strata for tiles in _draw_by_patient(stratum, rows, count, rng)]
    sample = pd.concat(chosen).sort_values("row", ignore_index=True).drop(columns=["start", "count"])
    places = selection.tiles[sample["row"]]
    return sample.assign(x=places["x"], y=places["y"], span=places["span"])


def design_of(tiles: pd.DataFrame) -> probes.Design:
    """Return the patient, centre and label columns of a table of tiles, as numbers for the probes."""
    columns = (pd.factorize(tiles[name], sort=True)[0] for name in ("patient", "centre", "label"))
    return probes.Design(*columns)


def compare_features(raw: Floats, normalized: Floats, design: probes.Design) -> dict[str, Any]:
    """Probe two (tiles, d) sets of features of the same tiles, and return those fields of an `Audit`."""
    both = [probes.standardise(features) for features in (raw, normalized)]
    accuracies = [probes.centre_accuracy(features, design) for features in both]
    robustness = [probes.robustness_index(features, design) for features in both]
    aucs = [probes.mean_auc(probes.label_probabilities(features, design), design) for features in both]
    # If the features do not reveal the centre, there is nothing to hide, and a change in the first two
    # measures is noise.
    shows_centre = any(accuracy.score().low > 1 / design.centres for accuracy in accuracies)
    classes = int(design.label.max()) + 1
    return {
        "tiles": len(raw),
        "patients": int(design.patient.max()) + 1,
        "centres": design.centres,
        "classes": classes if classes > 1 else 0,
        "shows_centre": shows_centre,
        "centre_guessed": Measure.of(accuracies[0], accuracies[1], better=-1 if shows_centre else 0),
        "robustness": Measure.of(robustness[0], robustness[1], better=1 if shows_centre else 0),
        "label_auc": Measure.of(aucs[0], aucs[1], better=1),
    }


def _runs(selection: Selection, current: CurrentSlides) -> tuple[pd.DataFrame, probes.Indices]:
    """Sort the tiles into runs of one slide and one label. Return a table of the runs, and the sort order.

    A run's tiles are the index's rows `order[start : start + count]`.
    """
    slides = selection.slides.to_pylist()
    for cells in slides:
        row = current.slide(cells | {"stamp": None})
        cells["patient"] = cells["patient"] or (row and row.same_glass_as) or cells["slide_id"]
    slide, label = selection.tiles["slide"], selection.tiles["label"]
    order = np.lexsort((label, slide))
    starts = np.flatnonzero(np.diff(slide[order], prepend=-1) | np.diff(label[order], prepend=-1))
    runs = pd.DataFrame(slides)[["slide_id", "key", "patient", "centre", "size"]].iloc[slide[order[starts]]]
    counts = np.diff(starts, append=len(order))
    return runs.assign(label=label[order[starts]], start=starts, count=counts), order


def _drop_unlabelled(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the labelled runs. If the labels are too few to be probed, return all runs, without labels."""
    labelled = runs[runs["label"] != UNLABELLED]
    if labelled["label"].nunique() > 1 and labelled["centre"].nunique() > 1:
        return labelled
    notify("without two classes, and labels at two centres, only the guess of the centre is measured")
    return runs.assign(label=UNLABELLED)


def _drop_small_centres(runs: pd.DataFrame) -> pd.DataFrame:
    patients = runs.groupby("centre")["patient"].nunique()
    small = patients.index[patients < _MIN_CENTRE_PATIENTS].tolist()
    if len(patients) - len(small) < 2:
        raise SetupError(
            f"an audit needs two centres with {_MIN_CENTRE_PATIENTS} patients each, and the index has "
            f"{len(patients) - len(small)}; name the centres with --table or --centre-from in `stainops run`"
        )
    if small:
        notify(f"{counted(small, 'centres')} have a single patient, and are left out")
    return runs[~runs["centre"].isin(small)]


def _draw_by_patient(
    runs: pd.DataFrame, rows: probes.Indices, count: int, rng: np.random.Generator
) -> Iterator[pd.DataFrame]:
    """Draw `count` tiles from some runs, as evenly over patients as possible, and yield each patient's.

    The patients with the fewest tiles are drawn from first, so that the others make up for what they lack.
    """
    patients = [patient for _, patient in runs.groupby("patient")]
    order = sorted(rng.permutation(len(patients)), key=lambda n: min(patients[n]["count"].sum(), count))
    for patients_left, number in zip(range(len(order), 0, -1), order, strict=True):
        ends = patients[number]["count"].to_numpy().cumsum()
        drawn = rng.choice(ends[-1], min(count // patients_left, ends[-1]), replace=False)
        count -= len(drawn)
        run = np.searchsorted(ends, drawn, "right")
        tiles = patients[number].iloc[run]
        yield tiles.assign(row=rows[tiles["start"] + tiles["count"] + drawn - ends[run]])


def _encode_sample(
    dataset: Dataset, tiles: pd.DataFrame, encoders: EncoderPool, options: AuditOptions, progress: Counting
) -> dict[EncoderInput, Floats]:
    """Return the (tiles, d) features of the sample's raw pixels, and of its normalised pixels."""
    size, done = int(tiles["size"].iloc[0]), 0
    parts: dict[EncoderInput, list[Floats]] = {pixels: [] for pixels in ("normalized", "raw")}

    def batches() -> Iterator[Batch]:
        by_slide = tiles.groupby(["slide_id", "key", "span", "size"], sort=False)
        for (slide_id, key, span, side), slide in by_slide:
            slide_pass = SlidePass(dataset, slide_id, key)
            positions = TilePositions(slide[["x", "y"]].to_numpy(np.int32), int(span), int(side))
            for pixels in parts:
                yield from slide_pass.batches(positions, pixels, options.tiles_per_batch(size))

    for batch, features in encoders.encode(batches()):
        if isinstance(features, Failure):
            slide_id = batch.slide_pass.slide_id
            raise UnreadableError(f"the {batch.pixels} tiles of {slide_id} failed: {features.reason}")
        parts[batch.pixels].append(features)
        progress(done := done + len(features), len(parts) * len(tiles))
    return {pixels: np.concatenate(features) for pixels, features in parts.items()}
