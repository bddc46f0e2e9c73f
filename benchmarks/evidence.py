"""Whether normalising helps a model, on real patches of two classes: the tables of docs/evidence.md.

    python -m benchmarks.evidence PATCHES WORK [frozen] [cnn] [looks] [shuffles]

PATCHES is a folder with a patches.csv of patch, slide, patient, centre and label, and perhaps a split. WORK
keeps the dataset, whose profiles serve every match, and the features, so a second call does not encode again.
Nothing here is tuned: each learner has one setting.
"""

import argparse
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

# An input is a TileDataset's `output`, or else a match with the default reference or with a named one.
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
    "`structures`, default": ("structures", None),
    "`tones`, pale": ("tones", "pale"),
    "`tones`, default": "normalized",
}
PARTS = ("frozen", "cnn", "looks", "shuffles")
CNN_DRAWS, SHUFFLES = 2, 20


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

    def images(self, kind: str | tuple[str, str | None]) -> np.ndarray:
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

    def features(self, kind: str | tuple[str, str | None]) -> np.ndarray:
        """Return DINOv2's features. They are saved under a digest of the pixels, so they cannot go stale."""
        images = self.images(kind)
        file = self.work / f"features-{digest(images.tobytes(), 'sha256')[:16]}.npy"
        if not file.exists():
            np.save(file, learners.frozen_features(images))
        return np.load(file)


def frozen(patches: Patches, kind: str | tuple[str, str | None]) -> dict[str, probes.Estimate]:
    features, design = probes.standardise(patches.features(kind)), patches.design
    learn = partial(probes.logistic_regression, features, design.label)
    confounded, fair = shortcut_test(learn, design, patches.folds)
    return {
        "Fair AUC": fair,
        "Confounded AUC": confounded,
        "AUC at a centre left out": probes.mean_auc(probes.label_probabilities(learn, design), design),
        "Robustness index": probes.robustness_index(features, design),
    }


def cnn(patches: Patches, kind: str | tuple[str, str | None]) -> dict[str, probes.Estimate]:
    design = patches.design
    learn = learners.small_cnn(patches.images(kind), design.label)
    confounded, fair = shortcut_test(learn, design, patches.folds, CNN_DRAWS)
    left_out = np.mean([probes.label_probabilities(learn, design) for _ in range(CNN_DRAWS)], axis=0)
    return {
        "Fair AUC": fair,
        "Confounded AUC": confounded,
        "AUC at a centre left out": probes.mean_auc(left_out, design),
    }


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
