"""Fit the classifier that tells H&E from other stains, and cross-validate it by case.

Usage: python scripts/fit_stain_classifier.py DATA, the folder that STAINOPS_TEST_DATA names.
It rewrites stainops/slides/stain_classifier.json, and prints the figures of docs/quality.md.
"""

import csv
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.optimize import minimize

from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide, Slide
from stainops.slides import stain_check
from stainops.slides.opening import open_slide
from stainops.slides.sampling import sample_crops
from stainops.slides.stain_check import (
    FAMILIES,
    WEIGHTS_FILE,
    Evidence,
    Weights,
    colour_doubts,
    stain_evidence,
)
from stainops.slides.survey import survey
from stainops.slides.verdict import judge_sample, judge_survey
from stainops.storage import Location
from stainops.synthetic import CENTRES, render, tissue
from stainops.synthetic.slides import restain

HE = "H&E"
PENALTY = 1  # This is the L2 penalty on the weights of the standardised features.
# A family's examples together weigh this share of all the H&E, since holding a good slide has a cost too.
OTHER_STAIN_WEIGHT = 0.25

# Overviews do not state their scale. They are measured with it and without, as users may run them.
SCALES = {"overviews/he": 16, "overviews/pen": 32, "overviews/other": 16}
FAMILY_BY_NAME = {
    "magenta": "PAS|pas_",
    "dull": "CK7|EBER|mucicarmine|GFAP|MGG-1",
    "blue": "GMS",
    "no eosin": "",
}
MORE_HE = ("slides/*.svs", "slides/*.ome.tif", "slides/*.dcm", "scanners/*", "wssb/*.png", "pigment/*")
# The whole slides are also among the overviews, under these names.
SAME_CASE = {
    "colon": "melanosiscoli",
    "spleen": "congestion",
    "he_fat": "fat",
    "core": "pancreas",
    "chromogranin": "BS25",
}


class Example(NamedTuple):
    """A measured slide, with its true family of stain and the case by which it is cross-validated."""

    group: str
    name: str
    case: str
    family: str
    rejected: bool
    evidence: dict[str, float]


def main(data: Path) -> None:
    examples = [measure(*labelled) for labelled in labelled_slides(data)]
    report(examples)
    target = Path(stain_check.__file__).with_name(WEIGHTS_FILE)
    target.write_text(json.dumps(fit(examples), indent=2) + "\n")


def labelled_slides(data: Path) -> Iterator[tuple[str, str, str, Slide]]:
    """Yield the group, name, family of stain and opened slide of every training example."""
    for folder in (*SCALES, "whole", "centres"):
        for path in sorted((data / folder).rglob("*.*")):
            other = folder == "overviews/other" or (folder == "whole" and not path.name.startswith("he_"))
            family = (
                next(f for f, names in FAMILY_BY_NAME.items() if re.search(names, path.name)) if other else HE
            )
            file = [Location.parse(path).entry()]
            yield folder, path.stem, family, open_slide(file, SCALES.get(folder))
            if folder in SCALES:
                yield f"{folder}, scale unknown", path.stem, family, open_slide(file)

    for pattern in MORE_HE:
        for path in sorted(data.glob(pattern)):
            yield "more", path.stem, HE, open_slide([Location.parse(path).entry()])

    for path in sorted(data.glob("not-he/[ic]*")):
        yield "more", path.stem, "no eosin", open_slide([Location.parse(path).entry()])

    patches = defaultdict(list)
    with (data / "patches/patches.csv").open() as table:
        for row in csv.DictReader(table):
            patches[row["slide"]].append(
                Image.open(data / "patches" / row["patch"]).convert("RGB").resize((128, 128))
            )
    for name, images in patches.items():
        yield "patches", name.replace("_", ""), HE, ArraySlide(np.hstack(images[:8]), 0.25)
    # The real slides have few whose eosin is darker than their nuclei.
    for (name, staining), balance in product(CENTRES.items(), [(1, 1), (1.4, 0.5), (0.6, 1.6), (0.4, 2)]):
        rgb = render(tissue(400, 300, seed=0, mpp=1, tumour=name < "centre-c") * balance, staining)
        yield "synthetic", name, HE, ArraySlide(rgb, 1)

    # Real examples of these two stains are few, so real tissue is painted in their dyes.
    for number, path in enumerate(
        [*sorted(data.glob("overviews/he/*"))[::6], *sorted(data.glob("centres/*/*"))[::4]]
    ):
        rgb = np.asarray(Image.open(path).convert("RGB").reduce(2))
        for stain in ("trichrome", "red chromogen"):
            yield f"painted as {stain}", path.stem, "blue", ArraySlide(restain(rgb, stain, seed=number))


def measure(group: str, name: str, family: str, slide: Slide) -> Example:
    surveyed = survey(slide)
    native = sample_crops(slide, surveyed, surveyed.tissue, 0).native
    try:
        judge_survey(surveyed)
        judge_sample(native, slide.mpp)
        rejected = False
    except RejectedError:
        rejected = True
    return Example(group, name, case_of(group, name), family, rejected, stain_evidence(surveyed, native))


def case_of(group: str, name: str) -> str:
    """Return the case that a slide belongs to, which for an atlas slide is the first word of its name.

    This merges some distinct cases, but never splits one across folds.
    """
    if group == "whole":
        return next(case for word, case in SAME_CASE.items() if word in name)
    return name if name.startswith(("TCGA", "msk")) else name.split("-")[0]


def fit(examples: list[Example]) -> Weights:
    """Fit a logistic regression for each family of stains against H&E."""
    weights = {}
    for name, family in FAMILIES.items():
        chosen = [e for e in examples if e.family in (HE, name) and e.evidence]
        chosen = [e for e in chosen if family.possible(Evidence(**e.evidence))]
        values = np.array([[e.evidence[feature] for feature in family.features] for e in chosen])
        *slopes, bias = logistic_regression(values, np.array([e.family == name for e in chosen]))
        weights[name] = dict(zip(family.features, slopes, strict=True)) | {"bias": bias}
    return weights


def logistic_regression(values: np.ndarray, other: np.ndarray) -> list[float]:
    """Return the slopes, then the bias, of the log-odds that a row of (n, features) `values` is `other`."""
    mean, sd = values.mean(axis=0), values.std(axis=0)
    standard, sign = (values - mean) / sd, np.where(other, -1, 1)
    importance = np.where(other, OTHER_STAIN_WEIGHT * (~other).sum() / other.sum(), 1)

    def loss(w: np.ndarray) -> float:
        slopes, bias = w[:-1], w[-1]
        return importance @ np.logaddexp(0, sign * (standard @ slopes + bias)) + PENALTY / 2 * slopes @ slopes

    *slopes, bias = minimize(loss, np.zeros(values.shape[1] + 1)).x
    return np.round([*slopes / sd, bias - mean @ (slopes / sd)], 2).tolist()


def report(examples: list[Example]) -> None:
    """Print the results of leave-one-case-out cross-validation.

    Each slide is judged twice: by itself, and with its group of examples as its centre.
    """
    evidence = [None if e.rejected else e.evidence for e in examples]
    centres = {
        "alone": [str(number) for number in range(len(examples))],
        "in its centre": [e.group.replace("other", "he") for e in examples],
    }
    usable = {way: Counter[tuple[str, bool]]() for way in centres}
    for case in sorted({e.case for e in examples}):
        weights = fit([e for e in examples if e.case != case])
        for way, labels in centres.items():
            for example, doubt in zip(examples, colour_doubts(labels, evidence, weights), strict=True):
                if example.case == case:
                    passed = not (doubt or example.rejected)
                    usable[way][example.group, example.family == HE] += passed
                    if passed != (example.family == HE):
                        print(f"wrong {way}: {example.group}: {example.name}: {doubt or passed}")
    for key, count in Counter((e.group, e.family == HE) for e in examples).items():
        counts = ", ".join(f"{usable[way][key]} {way}" for way in centres)
        print(f"{key[0]} ({HE if key[1] else 'other stains'}): of {count}, usable are {counts}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
