"""Whether normalising helps a model at a centre that it has never seen, on real patches.

    python -m benchmarks.evidence PATCHES WORK [frozen] [handmade] [cnn] [audits]

PATCHES is a folder with a patches.csv of patch, slide, patient, centre and label. WORK keeps the datasets and
each result, so a second call goes on where the first stopped. Nothing here is tuned: each learner has one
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
from stainops.features.audit import TileSample, compared, design_of
from stainops.report import probes
from stainops.report.audit import Measure
from stainops.store.dataset import Dataset
from stainops.tiles.index import IndexReader

INPUTS = {  # the dataset's --match, and the tiles' output
    "Raw": ("structures", "raw"),
    "Raw, augmented": ("structures", "raw"),
    "Reinhard": ("reinhard", "normalized"),
    "Normalised": ("structures", "normalized"),
    "Concentrations": ("structures", "scaled"),
}
LEARNERS = {  # what describes a patch, what learns from that, and the jittered copies that it gets
    "frozen": (learners.frozen_features, learners.linear_probe, 2),
    "handmade": (learners.handmade_features, learners.forest, 2),
    "cnn": (learners.shrunk, learners.cnn, 8),
}
SHUFFLES = 20


def kept(file: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if not file.exists():
        np.save(file, compute())
    return np.load(file)


def build(patches: Path, dest: Path, match: str) -> None:
    if not (dest / "tiles.parquet").exists():
        stainops.run(patches, dest, patches=str(patches / "patches.csv"), match=match, engine="inline")
        stainops.write_tiles(dest)


def images(work: Path, name: str, draw: int | None = None) -> np.ndarray:
    """Every patch. `draw` numbers a jittered copy."""
    match, output = INPUTS[name]
    tiles = stainops.TileDataset(work / match, output=output, augment=draw is not None, seed=draw or 0)
    return np.stack([tiles[number][0] for number in range(len(tiles))])


def described(work: Path, learner: str, name: str, rows: np.ndarray, draw: int | None = None) -> np.ndarray:
    file = work / f"{learner}-{'-'.join(INPUTS[name])}-{draw}.npy"
    return kept(file, lambda: LEARNERS[learner][0](images(work, name, draw)[rows]))


def left_out_scores(
    work: Path, learner: str, name: str, everyone: probes.Design, judged: np.ndarray
) -> np.ndarray:
    """(judged patches, labels), each from a model that was trained at the other centres."""
    label, centre, (_, predict, jittered) = everyone.label, everyone.centre, LEARNERS[learner]
    rows = np.arange(len(label)) if learner == "cnn" else judged  # it starts from nothing, and needs them all
    draws = [None, *range(jittered if "augmented" in name else 0)]
    copies = np.stack([described(work, learner, name, rows, draw) for draw in draws])
    scores = np.zeros((len(label), 2))
    for own in np.unique(centre):
        held = centre[rows] == own
        scores[rows[held]] = predict(copies[:, ~held], label[rows[~held]], copies[0, held])
    return scores[judged]


def audits(work: Path, design: probes.Design, judged: np.ndarray) -> None:
    """What `stainops audit` would say of each input, and of the default when the centres are shuffled."""
    features = {name: described(work, "frozen", name, judged) for name in INPUTS}
    for name in ("Reinhard", "Normalised", "Concentrations"):
        found = compared(features["Raw"], features[name], design)
        for measure in ("centre_guessed", "robustness"):
            print(f"{name:<15} {measure:<15}", *found[measure].in_words(), flush=True)
    centre_of = design.centre[np.unique(design.patient, return_index=True)[1]]
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(SHUFFLES):
        shuffled = replace(design, centre=rng.permutation(centre_of)[design.patient])
        found = compared(features["Raw"], features["Normalised"], shuffled).values()
        alarms += any(isinstance(one, Measure) and one.effect != "no difference" for one in found)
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
    sample = TileSample.draw(Dataset.open(work / "structures"), IndexReader(index), 2000, seed=0).tiles
    design, judged = design_of(sample), sample["row"].to_numpy()
    print(f"{len(judged)} of {len(index)} patches are judged, of {sample['patient'].nunique()} patients")

    if "audits" in options.parts:
        audits(work, design, judged)
    for learner in filter(options.parts.__contains__, LEARNERS):
        aucs = {}
        for name in INPUTS:
            compute = partial(left_out_scores, work, learner, name, design_of(index), judged)
            aucs[name] = probes.mean_auc(kept(work / f"scores-{learner}-{name}.npy", compute), design)
            auc, change = design.interval(aucs[name]), design.interval(aucs[name] - aucs["Raw"], -1)
            print(
                f"{learner:<9} {name:<15} AUC {auc.value:.3f} ({auc.low:.2f} to {auc.high:.2f}), "
                f"against raw {change.value:+.3f} ({change.low:+.3f} to {change.high:+.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
