"""`stainops audit`: encode a sample of tiles under several preprocessings, and say which of them to use.

`draw_sample` chooses tiles that are balanced over centres and labels. Each is read once, raw, and mapped with
every match from its slide's stored profile. `features.comparisons` then probes the features.
"""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from stainops.engine import Failure
from stainops.errors import SetupError, UnreadableError
from stainops.features.batches import Batch, EncoderPool, SlidePass, start_encoders
from stainops.features.comparisons import compare, estimate_measures, explain_missing, recommend
from stainops.features.encoders.finding import find_encoder, require_extra
from stainops.features.encoders.tiling import require_suitable_index
from stainops.features.options import AuditOptions
from stainops.notices import Counting, collect_notices, notify
from stainops.report import probes
from stainops.report.audit import NORMALIZED, RAW, Audit, store_audit
from stainops.report.page import write_report
from stainops.settings import Match
from stainops.stains.colour_map import MATCHERS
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
    """Find which preprocessing suits an encoder on a dataset's own tiles, as `stainops audit` does.

    The result is also written to DEST/audit.json, and shown in the report with the earlier audits. See
    docs/audit.md for the method.

    Args:
        dest: The path or URL of a dataset that has a tile index. Its source slides must be readable.
        encoder: A preset, a Hugging Face or timm name, a local folder, or "module:function".
        progress: A function that is called with the number of tiles encoded so far, and their total.
        **values: The command's options: `compare` (any of "raw", "normalized" and the names of the matches),
            `sample` (the most tiles to use), `seed`, `index`, `batch_size`, `weights`, `precision`,
            `any_tiles`, `trust_remote_code`, `engine`, `address`, `workers` and `task_timeout`.

    Returns:
        The audit. Its `recommendation` has a `choice`, the `advice`, the `reasons` and a `command()`.
        `comparisons` holds each preprocessing's result against raw tiles, by name, and the audit itself has
        the fields of the first. A result's `verdict` is "helped", "hurt", "mixed" or "no difference", and its
        `findings` are sentences. Its measures are `shortcut_auc`, `fair_auc`, `label_auc`, `robustness` and
        `centre_guessed`. One that could not be taken is None, and `not_measured` says why. Each measure has
        the scores `raw`, `normalized` and `change`, and each score has the floats `value`, `low` and `high`,
        the last two being its 95% interval.

    Raises:
        SetupError: An option is invalid, the extra `embed` or the index is missing, the encoder does not
            work or is a preset for other tiles, fewer than two centres have two patients, or the stored
            profiles allow none of the matches.
        UnreadableError: The tiles of a slide cannot be read or encoded.

    Example:
        >>> _ = stainops.write_tiles("demo", size=56, stride=512)  # Small tiles keep this quick.
        >>> options = {"compare": ["normalized", "p99"], "sample": 16, "engine": "inline"}
        >>> result = stainops.audit("demo", "facebook/dinov2-small", **options)
        >>> result.tiles, result.centres, list(result.comparisons)
        (16, 4, ['normalized', 'p99'])
        >>> score = result.comparisons["p99"].centre_guessed.normalized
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
    matches, not_compared = _possible_matches(dataset, tiles, options.compare)
    with start_encoders(dataset, found.pin(None), int(tiles["size"].iloc[0]), options) as encoders:
        distinct = tuple(dict.fromkeys(matches.values()))
        features = _encode_sample(dataset, tiles, distinct, encoders, options, progress or (lambda *_: None))

    design = design_of(tiles)
    raw, *by_match = (estimate_measures(part, design) for part in features)
    estimates = {name: by_match[distinct.index(match)] for name, match in matches.items()}
    comparisons = {name: compare(name, raw, each) for name, each in estimates.items()}
    first, *others = comparisons.values()
    rows = current_rows(dataset)
    confounding = dataset_confounding(dataset.root, rows)
    result = Audit(
        **dict(first),
        others=others,
        encoder=encoders.record.preset or encoders.record.name,
        revision=encoders.record.revision,
        encoder_record=encoders.record,
        index=str(file.path_under(dataset.root)),
        seed=options.seed,
        made=datetime.now(UTC).isoformat(),
        tiles=len(tiles),
        patients=tiles["patient"].nunique(),
        classes=tiles["label"].nunique() if design.label.any() else 0,
        not_measured=not_compared + _explain_target(index) + explain_missing(first, design),
        confounding=confounding.finding if confounding and confounding.is_confounded else None,
        recommendation=recommend(comparisons, estimates, dataset.manifest.settings.match),
        notices=notices,
    )
    store_audit(dataset.root, result)
    write_report(dataset, rows)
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


def _possible_matches(
    dataset: Dataset, tiles: pd.DataFrame, names: Sequence[str]
) -> tuple[dict[str, Match], list[str]]:
    """Return the match of each preprocessing that the stored profiles allow, and why they allow no other."""
    manifest, slides = dataset.manifest, tiles[["slide_id", "key"]].drop_duplicates().to_numpy().tolist()
    records = dataset.root.each(lambda slide: SlidePass(dataset, *slide).record(), slides)
    profiles = [manifest.reference, *(record.profile for record in records if record.profile)]
    possible = [match for match in MATCHERS if all(match in profile.matches for profile in profiles)]
    known = {NORMALIZED: manifest.settings.match} | {str(match): match for match in possible}
    matches = {name: known[name] for name in names if name in known}
    refusals = [
        f"--match {name} was not compared, because the stored profiles lack the statistics that it needs. "
        f"Fit them again with `stainops run SOURCE NEW --like DEST --match {name} --outputs none`, and then "
        "run `stainops tiles` and the audit on NEW."
        for name in names
        if name not in (RAW, *known)
    ]
    if not matches:
        raise SetupError(" ".join(refusals))
    return matches, refusals


def _explain_target(index: IndexReader) -> list[str]:
    """Return a sentence if the index's target is a number or a time, which the probes cannot learn."""
    if all(batch["value"].null_count == len(batch) for batch in index.batches(["value"])):
        return []
    return [
        "The index's target is a number or a time, and the audit does not measure how well it is predicted. "
        "Any label here is the index's column `label`."
    ]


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
        # An audit is kept for good, and the name of such a centre could identify its patient.
        notify(f"centres with a single patient are left out: {len(small):,} of {len(patients):,}")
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
    dataset: Dataset,
    tiles: pd.DataFrame,
    matches: tuple[Match, ...],
    encoders: EncoderPool,
    options: AuditOptions,
    progress: Counting,
) -> Floats:
    """Return the (1 + matches, tiles, d) features of the sample's raw pixels, and then of each match's."""
    length, versions = options.tiles_per_batch(int(tiles["size"].iloc[0])), 1 + len(matches)

    def batches() -> Iterator[Batch]:
        by_slide = tiles.groupby(["slide_id", "key", "span", "size"], sort=False)
        for (slide_id, key, span, side), slide in by_slide:
            positions = TilePositions(slide[["x", "y"]].to_numpy(np.int32), int(span), int(side))
            yield from SlidePass(dataset, slide_id, key).batches(positions, "raw", length, matches)

    parts, done = [], 0
    for batch, features in encoders.encode(batches()):
        if isinstance(features, Failure):
            raise UnreadableError(f"the tiles of {batch.slide_pass.slide_id} failed: {features.reason}")
        parts.append(features.reshape(versions, -1, encoders.width))
        progress(done := done + len(features), versions * len(tiles))
    return np.concatenate(parts, axis=1)
