"""`stainops audit`: encode a sample of tiles raw and normalised, and compare what the features show."""

import os
from datetime import UTC, datetime
from typing import Any, get_args

import numpy as np
import pandas as pd

from stainops.engine import Failure
from stainops.errors import UnreadableError
from stainops.pipeline.encoding import started
from stainops.pipeline.progress import Counting
from stainops.report import probes
from stainops.report.audit import Audit, Measure
from stainops.report.page import write_report
from stainops.stains.density import Floats
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.training.features.batches import Visit
from stainops.training.features.encoders import Encoder, find_encoder, require_extra
from stainops.training.features.options import AuditOptions, EncoderInput
from stainops.training.features.tile_sample import TileSample
from stainops.training.table import IndexReader, index_file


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
    sample = TileSample.draw(dataset, IndexReader(file), options.sample, options.seed)
    pinned = find_encoder(options.encoder).pinned(None)
    features = _encoded(dataset, sample, pinned, options, progress or (lambda *_: None))
    result = Audit(
        encoder=pinned.name,
        revision=str(pinned.revision),
        index=str(file.key_under(dataset.root)),
        seed=options.seed,
        made=datetime.now(UTC).isoformat(),
        notices=sample.notices,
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
    visits = ((Visit(dataset, slide_id, key), positions) for slide_id, key, positions in sample.slides())
    batches = (
        batch
        for visit, positions in visits
        for pixels in parts
        for batch in visit.batches(positions, pixels, options.batch(size))
    )
    with started(dataset, encoder, size, options) as encoders:
        for batch, features in encoders.encode(batches):
            if isinstance(features, Failure):
                raise UnreadableError(
                    f"the {batch.pixels} tiles of {batch.visit.slide_id} failed: {features.reason}"
                )
            parts[batch.pixels].append(features)
            progress(done := done + len(features), len(parts) * len(sample.tiles))
    return {pixels: np.concatenate(features) for pixels, features in parts.items()}
