"""Whether normalising helps a model at a centre that it has never seen, on real patches.

    python -m benchmarks.evidence PATCHES WORK [frozen] [handmade] [cnn] [audits]

PATCHES is a folder with a patches.csv of patch, slide, patient, centre and label. WORK keeps the datasets and
each result, so a second call resumes where the first stopped. Nothing here is tuned: each learner has measure
setting, which was fixed before any result was seen.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import stainops
from benchmarks import learners
from stainops.features.audit import compare_features, design_of, draw_sample
from stainops.report import probes
from stainops.report.audit import Measure
from stainops.store.dataset import Dataset
from stainops.tiles.index import IndexReader

# Each input is a dataset's --match, and the `output` of its tiles.
INPUTS = {
    "Raw": ("structures", "raw"),
    "Raw, augmented": ("structures", "raw"),
    "Reinhard": ("reinhard", "normalized"),
    "Normalised": ("structures", "normalized"),
    "Concentrations": ("structures", "scaled"),
}
# Each learner is a feature extractor, a classifier, and the number of jittered copies that augmentation adds.
LEARNERS = {
    "frozen": (learners.frozen_features, learners.linear_probe, 2),
    "handmade": (learners.handmade_features, learners.forest, 2),
    "cnn": (learners.shrunk, learners.cnn, 8),
}
SHUFFLES = 20


def cached(file: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array in a file, computing and saving it first if the file is missing."""
    if not file.exists():
        np.save(file, compute())
    return np.load(file)


def build(patches: Path, dest: Path, match: str) -> None:
    """Normalise and index the patches with one match, unless that has been done."""
    if not (dest / "tiles.parquet").exists():
        stainops.run(patches, dest, patches=str(patches / "patches.csv"), match=match, engine="inline")
        stainops.write_tiles(dest)


def images(work: Path, name: str, draw: int | None = None) -> np.ndarray:
    """Return all patches of an input as (n, channels, y, x). If `draw` is given, it seeds a stain jitter."""
    match, output = INPUTS[name]
    tiles = stainops.TileDataset(work / match, output=output, augment=draw is not None, seed=draw or 0)
    return np.stack([tiles[number][0] for number in range(len(tiles))])


def describe(work: Path, learner: str, name: str, rows: np.ndarray, draw: int | None = None) -> np.ndarray:
    """Return a learner's features of some rows of an input's patches."""
    file = work / f"{learner}-{'-'.join(INPUTS[name])}-{draw}.npy"
    return cached(file, lambda: LEARNERS[learner][0](images(work, name, draw)[rows]))


def left_out_scores(
    work: Path, learner: str, name: str, design: probes.Design, judged: np.ndarray
) -> np.ndarray:
    """Return (judged patches, labels) scores, each from a model that was trained at the other centres."""
    label, centre, (_, predict, jittered) = design.label, design.centre, LEARNERS[learner]
    # The CNN is trained from scratch, so it needs all patches.
    rows = np.arange(len(label)) if learner == "cnn" else judged
    draws = [None, *range(jittered if "augmented" in name else 0)]
    copies = np.stack([describe(work, learner, name, rows, draw) for draw in draws])
    scores = np.zeros((len(label), 2))
    for test_centre in np.unique(centre):
        held = centre[rows] == test_centre
        scores[rows[held]] = predict(copies[:, ~held], label[rows[~held]], copies[0, held])
    return scores[judged]


def print_audits(work: Path, design: probes.Design, judged: np.ndarray) -> None:
    """Print what `stainops audit` says of each input, and of the default when the centres are shuffled."""
    features = {name: describe(work, "frozen", name, judged) for name in INPUTS}
    for name in ("Reinhard", "Normalised", "Concentrations"):
        found = compare_features(features["Raw"], features[name], design)
        for field in ("centre_guessed", "robustness"):
            print(f"{name:<15} {field:<15}", *found[field].formatted_scores(), flush=True)
    centre_of = design.centre[np.unique(design.patient, return_index=True)[1]]
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(SHUFFLES):
        shuffled = replace(design, centre=rng.permutation(centre_of)[design.patient])
        found = compare_features(features["Raw"], features["Normalised"], shuffled).values()
        alarms += any(isinstance(measure, Measure) and measure.effect != "no difference" for measure in found)
    print(f"With the centres shuffled among patients, {alarms} of {SHUFFLES} audits find a difference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patches", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=[*LEARNERS, "audits"])
    options = parser.parse_args()
    work = options.work

    for match in ("structures", "reinhard"):
        build(options.patches, work / match, match)
    index, other = (pd.read_parquet(work / match / "tiles.parquet") for match in ("structures", "reinhard"))
    assert index["patch"].equals(other["patch"])
    sample = draw_sample(Dataset.open(work / "structures"), IndexReader(index), 2000, seed=0)
    design, judged = design_of(sample), sample["row"].to_numpy()
    print(f"{len(judged)} of {len(index)} patches are judged, of {sample['patient'].nunique()} patients")

    if "audits" in options.parts:
        print_audits(work, design, judged)
    for learner in filter(options.parts.__contains__, LEARNERS):
        aucs = {}
        for name in INPUTS:
            compute = partial(left_out_scores, work, learner, name, design_of(index), judged)
            aucs[name] = probes.mean_auc(cached(work / f"scores-{learner}-{name}.npy", compute), design)
            auc, change = aucs[name].score(), aucs[name].change_from(aucs["Raw"])
            print(
                f"{learner:<9} {name:<15} AUC {auc.value:.3f} ({auc.low:.2f} to {auc.high:.2f}), "
                f"against raw {change.value:+.3f} ({change.low:+.3f} to {change.high:+.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
