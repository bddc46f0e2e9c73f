"""Whether normalising helps a model, on real patches of two classes: the tables of docs/evidence.md.

    python -m benchmarks.evidence PATCHES WORK [frozen] [cnn] [looks] [shuffles]

PATCHES is a folder with a patches.csv of patch, slide, patient, centre and label, and perhaps a split. WORK
keeps the dataset, whose profiles serve every match, and the costly results, so a second call resumes.
Nothing here is tuned: each learner has one setting.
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
from stainops.digests import digest
from stainops.features.audit import design_of, draw_sample
from stainops.features.comparisons import compare, estimate_measures
from stainops.report import probes
from stainops.report.shortcut import share_regained, shortcut_test
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import built_in_reference
from stainops.store.dataset import Dataset
from stainops.tiles.index import IndexReader

Input = str | tuple[str, str | None]
"""A TileDataset's `output`, or else a match with the name of a reference, which is None for the default."""

INPUTS = {
    "Raw": "raw",
    "Reinhard": ("reinhard", None),
    "P99": ("p99", None),
    "Normalised": "normalized",
    "Concentrations": "scaled",
}
LOOKS = {
    "Raw": "raw",
    "`structures`, pale": ("structures", "pale"),
    "`structures`, classic": ("structures", None),
    "`tones`, classic": "normalized",
}
PARTS = ("frozen", "cnn", "looks", "shuffles")
AUCS = ("AUC at a centre left out", "Confounded AUC", "Fair AUC")
PROBE_DRAWS, CNN_DRAWS, SHUFFLES = 5, 2, 10
CNN_SHORTCUT_PATCHES = 2000  # With fewer, the shortcut test leaves the CNN too few to learn from.


class Patches:
    """The audit's balanced sample of a folder of patches, under any preprocessing."""

    def __init__(self, folder: Path, work: Path) -> None:
        self.work, self.dest = work, work / f"{folder.name}-dataset"
        if not (self.dest / "tiles.parquet").exists():
            stainops.run(
                folder, self.dest, patches=str(folder / "patches.csv"), outputs="none", engine="inline"
            )
            stainops.write_tiles(self.dest)
        self.dataset, index = Dataset.open(self.dest), pd.read_parquet(self.dest / "tiles.parquet")
        self.sample = draw_sample(self.dataset, IndexReader(index), 20_000, seed=0)
        self.design = design = design_of(self.sample)
        # A model is trained on one fold and tested on the other. A split that comes with the patches is kept.
        self.folds = probes.patient_folds(design.centre, design.patient, 2)
        if "split" in pd.read_csv(folder / "patches.csv"):
            self.folds = pd.factorize(index["split"].iloc[self.sample["row"]])[0]

    def images(self, kind: Input) -> np.ndarray:
        """Return the (n, channels, y, x) images of one of `INPUTS` or `LOOKS`."""
        if isinstance(kind, str):
            tiles = stainops.TileDataset(self.dest, output=kind)
            return np.stack([tiles[row][0] for row in self.sample["row"]])
        (match, name), manifest, images = kind, self.dataset.manifest, self.images("raw")
        reference = built_in_reference(manifest.settings.method, name) if name else manifest.reference
        for slide_id, rows in self.sample.groupby("slide_id").indices.items():
            colours = ColourMap(self.dataset.record(slide_id).profile, reference, match)
            for row in rows:
                images[row] = colours.normalize(np.dstack(list(images[row]))).transpose(2, 0, 1)
        return images

    def cached(self, name: str, kind: Input, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `compute` of an input's images. It is saved under their digest, so a change is noticed."""
        images = self.images(kind)
        file = self.work / f"{name}-{digest(images.tobytes(), 'sha256')[:16]}.npy"
        if not file.exists():
            np.save(file, compute(images))
        return np.load(file)

    def features(self, kind: Input) -> np.ndarray:
        return self.cached("features", kind, learners.frozen_features)

    def aucs(self, learn: probes.Learner, draws: int) -> list[probes.Estimate]:
        """Return a learner's `AUCS`, or only the first of them if the shortcut test gets no `draws`."""
        left_out = probes.mean_auc(probes.label_probabilities(learn, self.design), self.design)
        return [left_out, *(shortcut_test(learn, self.design, self.folds, draws) if draws else ())]


def frozen(patches: Patches, kind: Input) -> dict[str, probes.Estimate]:
    features, design = probes.standardise(patches.features(kind)), patches.design
    aucs = patches.aucs(partial(probes.logistic_regression, features, design.label), PROBE_DRAWS)
    return dict(zip(AUCS, aucs, strict=True)) | {
        "Robustness index": probes.robustness_index(features, design)
    }


def cnn(patches: Patches, kind: Input) -> dict[str, probes.Estimate]:
    def jackknives(images: np.ndarray) -> np.ndarray:
        draws = CNN_DRAWS if len(images) >= CNN_SHORTCUT_PATCHES else 0
        aucs = patches.aucs(learners.small_cnn(images, patches.design.label), draws)
        return np.array([auc.jackknife for auc in aucs])

    rows = zip(AUCS, patches.cached("cnn", kind, jackknives), strict=False)
    return {name: probes.Estimate(jackknife, patches.design.centres) for name, jackknife in rows}


def print_table(title: str, results: dict[str, dict[str, probes.Estimate]]) -> None:
    """Print a Markdown table of each input's scores, with the intervals of their changes from raw."""
    raw = results["Raw"]
    print("", f"| {title} | {' | '.join(raw)} | Regained |", "|---" * (len(raw) + 2) + "|", sep="\n")
    for name, result in results.items():
        cells = [f"{estimate.value:.3f}" for estimate in result.values()]
        share = None
        if result is not raw:
            changes = (result[measure].change_from(raw[measure]) for measure in raw)
            cells = [
                f"{cell} ({c.low:+.2f} to {c.high:+.2f})" for cell, c in zip(cells, changes, strict=True)
            ]
        if "Confounded AUC" in raw and result["Confounded AUC"].change_from(raw["Confounded AUC"]).low > 0:
            share = share_regained(raw["Confounded AUC"], result["Confounded AUC"], result["Fair AUC"])
        print(f"| {name} | {' | '.join(cells)} | {f'{share:.0%}' if share else ''} |", flush=True)


def print_shuffles(patches: Patches) -> None:
    """Print what an audit finds, and how often it finds anything once the centres are shuffled."""
    both, design = [patches.features(kind) for kind in ("raw", "normalized")], patches.design
    found = compare("normalized", *(estimate_measures(features, design) for features in both))
    print("", found.headline, *found.findings, sep="\n")
    centre_of = design.centre[np.unique(design.patient, return_index=True)[1]]
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(SHUFFLES):
        shuffled = replace(design, centre=rng.permutation(centre_of)[design.patient])
        verdicts.append(compare("normalized", *(estimate_measures(each, shuffled) for each in both)).verdict)
    print("With the centres shuffled among the patients:", pd.Series(verdicts).value_counts().to_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patches", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    options = parser.parse_args()
    patches = Patches(options.patches, options.work)
    print(f"{len(patches.sample):,} patches of {patches.sample['patient'].nunique()} patients")

    tables = {
        "frozen": ("Frozen features", frozen, INPUTS),
        "cnn": ("Small CNN", cnn, INPUTS),
        "looks": ("Match and reference", frozen, LOOKS),
    }
    for title, measure, inputs in (tables[part] for part in options.parts if part in tables):
        print_table(title, {name: measure(patches, kind) for name, kind in inputs.items()})
    if "shuffles" in options.parts:
        print_shuffles(patches)


if __name__ == "__main__":
    main()
