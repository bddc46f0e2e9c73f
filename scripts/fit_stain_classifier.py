"""Fit the classifier that tells H&E from other stains, and cross-validate it by case.

Usage: python scripts/fit_stain_classifier.py DATA, the folder that STAINOPS_TEST_DATA names.
It rewrites stainops/slides/stain_classifier.json, and prints the figures of docs/quality.md.
"""

import csv
import io
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide, Slide
from stainops.slides import stain_check
from stainops.slides.opening import open_slide
from stainops.slides.sampling import join_patches, sample_crops
from stainops.slides.stain_check import WEIGHTS_FILE, Weights, colour_doubt, stain_evidence
from stainops.slides.survey import Survey, survey
from stainops.slides.verdict import judge_staining, require_stained_tissue
from stainops.stains.density import RGB, Sample
from stainops.storage import Location
from stainops.synthetic import CENTRES, render, tissue
from stainops.synthetic.slides import restain

HE = "H&E"
PENALTY = 3  # This is the L2 penalty on the weights of the standardised measures.
# A family's examples together weigh one of these shares of all the H&E. Each fit takes the first, and so the
# kindest to H&E, at which it holds MIN_HELD of those examples, the altered ones included.
OTHER_STAIN_WEIGHTS = (0.05, 0.07, 0.1, 0.15)
MIN_HELD = 0.75

Measures = dict[str, tuple[str, ...]]
"""The fields of `Evidence` that each family's regression uses."""
MEASURES: Measures = {
    "no eosin": ("median_green", "warm_green"),
    "magenta": ("warmest", "dull_tilt", "nuclear_shift"),
    "dull": ("median_tilt", "blue_green"),
    "blue": ("bluest", "pink_tilt", "nuclear_shift"),
}
FORMAT_2_MEASURES: Measures = {
    "no eosin": ("pinkest", "dense_green", "nuclear_shift"),
    "magenta": ("warmest", "nuclear_shift"),
    "dull": ("pinkest", "median_tilt", "dense_green", "nuclear_shift"),
    "blue": ("pinkest", "bluest", "dense_tilt"),
}

# These images do not state their scale in µm a pixel.
SCALES = {"overviews/pen": 32, "overviews": 16, "unusual/frozen": 0.69, "unusual/visium": 14, "centres": 0.25}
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
AS_SCANNED, PIGMENT = "as scanned", "brown pigment"
LARGE_GROUPS = ("overviews/he", "patches", "camelyon")  # Only every third slide of these is also altered.


class Example(NamedTuple):
    """A measured slide, with its true family of stain and the case by which it is cross-validated."""

    group: str
    name: str
    case: str
    family: str
    condition: str
    rejected: bool
    evidence: dict[str, float]

    @property
    def source(self) -> str:
        """The archive that the slide is from. Painted slides go with the slides that they were made of."""
        if self.group.startswith("painted"):
            return "centres" if self.name.startswith("TCGA") else "atlas"
        if self.group in ("overviews/he", "overviews/other", "whole"):
            return "atlas"
        return self.case if self.group == "unusual" else self.group


def main(data: Path) -> None:
    examples = list(measured_examples(data))
    for measures in (MEASURES, FORMAT_2_MEASURES):
        report(examples, measures)
    classifiers = [fit(examples, measures) for measures in (MEASURES, FORMAT_2_MEASURES)]
    Path(stain_check.__file__).with_name(WEIGHTS_FILE).write_text(json.dumps(classifiers, indent=2) + "\n")


def labelled_slides(data: Path) -> Iterator[tuple[str, str, str, Slide]]:
    """Yield the group, name, family of stain and opened slide of every training example."""
    for folder in ("overviews/he", "overviews/pen", "overviews/other", "whole", "centres", "unusual"):
        for path in sorted(set((data / folder).rglob("*.*")) - set(data.glob("unusual/*_nuclei.png"))):
            other = folder == "overviews/other" or (folder == "whole" and not path.name.startswith("he_"))
            family = (
                next(f for f, names in FAMILY_BY_NAME.items() if re.search(names, path.name)) if other else HE
            )
            mpp = next(
                (mpp for start, mpp in SCALES.items() if f"{folder}/{path.name}".startswith(start)), None
            )
            yield folder, path.stem, family, open_slide([Location.parse(path).entry()], mpp)

    for pattern in MORE_HE:
        for path in sorted(data.glob(pattern)):
            yield "more", path.stem, HE, open_slide([Location.parse(path).entry()])

    for path in sorted(data.glob("not-he/[ic]*")):
        yield "not-he", path.stem, "no eosin", open_slide([Location.parse(path).entry()])

    for folder, mpp, count in (("patches", 0.25, 12), ("camelyon", 0.97, 25)):
        patches = defaultdict(list)
        with (data / folder / "patches.csv").open() as table:
            for row in csv.DictReader(table):
                patches[row["slide"]].append(data / folder / row["patch"])
        for name, paths in patches.items():
            images = [np.asarray(Image.open(path).convert("RGB")) for path in paths[:count]]
            yield folder, name, HE, join_patches(images, mpp, seed=0)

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


def measured_examples(data: Path) -> Iterator[Example]:
    """Yield every slide as it was scanned, and most also as they might have been."""
    for number, (group, name, family, slide) in enumerate(labelled_slides(data)):
        labels = group, name, case_of(group, name), family
        surveyed, native, *result = measure(slide)
        yield Example(*labels, AS_SCANNED, *result)
        if group.startswith("painted") or (group in LARGE_GROUPS and number % 3):
            continue
        for condition, altered in alterations(surveyed, native, slide.mpp):
            if family == HE or condition != PIGMENT:
                yield Example(*labels, condition, *measure(altered)[2:])


def alterations(surveyed: Survey, native: Sample, mpp: float | None) -> Iterator[tuple[str, Slide]]:
    """Yield a slide's overview under each of several conditions, and single fields of a detailed scan."""
    factor = max(surveyed.overview.shape) // 700 + 1
    rgb = np.asarray(Image.fromarray(surveyed.overview).reduce(factor))
    jpeg = io.BytesIO()
    Image.fromarray(rgb).save(jpeg, "JPEG", quality=40)
    images = {
        "warm lamp": rgb * [1, 0.95, 0.85],
        "cool lamp": rgb * [0.88, 0.95, 1],
        "dimmed": rgb * 0.7,
        "less saturated": 0.75 * rgb + 0.25 * rgb.mean(axis=2, keepdims=True),
        "JPEG of quality 40": np.asarray(Image.open(jpeg)),
        PIGMENT: with_pigment(rgb, surveyed.tissue[::factor, ::factor]),
    }
    for condition, image in images.items():
        yield condition, ArraySlide(image.astype(np.uint8), surveyed.mpp and surveyed.mpp * factor)
    if mpp and mpp < 3 and native.rgb.shape[1] > 200:
        full = native.rgb[native.tissue.mean(axis=(1, 2)) > 0.4]
        for crop in full[:: len(full) // 4 + 1]:
            yield "one small field", ArraySlide(crop, mpp)


def with_pigment(rgb: RGB, tissue: np.ndarray) -> np.ndarray:
    """Return an image with grains of brown, like melanin or haemosiderin, on a sixth of its tissue."""
    grains = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(tissue.shape), 2)
    amount = (grains / grains.std() - 1).clip(0, 1) * tissue
    return rgb * 10 ** -np.multiply.outer(amount, [0.3, 0.45, 0.6])


def measure(slide: Slide) -> tuple[Survey, Sample, bool, dict[str, float]]:
    """Return a slide's survey, its crops, whether it is rejected, and its evidence."""
    surveyed = survey(slide)
    native = sample_crops(slide, surveyed, surveyed.tissue, 0).native
    try:
        require_stained_tissue(surveyed)
        judge_staining(native, slide.mpp)
        rejected = False
    except RejectedError:
        rejected = True
    return surveyed, native, rejected, stain_evidence(surveyed, native)


def case_of(group: str, name: str) -> str:
    """Return the case that a slide belongs to, which for an atlas slide is the first word of its name.

    This merges some distinct cases, but never splits one across folds.
    """
    if group == "whole":
        return next(case for word, case in SAME_CASE.items() if word in name)
    if group == "unusual":
        return name.split("_")[0]
    return (
        name if group in ("patches", "camelyon") or name.startswith(("TCGA", "msk")) else name.split("-")[0]
    )


def fit(examples: list[Example], measures: Measures) -> Weights:
    """Fit a logistic regression against H&E for each family of stains that has examples."""
    weights = {}
    for family, names in measures.items():
        chosen = [e for e in examples if e.family in (HE, family) and e.evidence]
        other = np.array([e.family == family for e in chosen])
        if other.any():
            values = np.array([[e.evidence[name] for name in names] for e in chosen])
            weights[family] = dict(zip((*names, "bias"), logistic_regression(values, other), strict=True))
    return weights


def logistic_regression(values: np.ndarray, other: np.ndarray) -> list[float]:
    """Return the slopes, then the bias, of the log-odds that a row of (n, features) `values` is `other`."""
    mean, sd = values.mean(axis=0), values.std(axis=0)
    standard = (values - mean) / sd
    for weight in OTHER_STAIN_WEIGHTS:
        importance = np.where(other, weight * (~other).sum() / other.sum(), 1)
        model = LogisticRegression(C=1 / PENALTY, solver="newton-cholesky").fit(standard, other, importance)
        if model.predict(standard[other]).mean() >= MIN_HELD:
            break
    slopes, bias = model.coef_[0], model.intercept_[0]
    return np.round([*slopes / sd, bias - mean @ (slopes / sd)], 2).tolist()


def cross_validate(examples: list[Example], measures: Measures, unit: Callable[[Example], str]) -> list[bool]:
    """Return whether each example is usable, by a classifier that was fitted without any of its `unit`."""
    units = [unit(e) for e in examples]
    fitted = {
        left_out: fit([e for e, own in zip(examples, units, strict=True) if own != left_out], measures)
        for left_out in set(units)
    }
    return [
        not (e.rejected or colour_doubt(e.evidence, [fitted[own]]))
        for e, own in zip(examples, units, strict=True)
    ]


def report(examples: list[Example], measures: Measures) -> None:
    """Print how many examples are usable when each case, and when each source, is left out of the fit."""
    by_case = cross_validate(examples, measures, lambda e: e.case)
    by_source = cross_validate(examples, measures, lambda e: e.source)
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    print(f"With the measures {measures}:")
    for e, case, source in zip(examples, by_case, by_source, strict=True):
        key = HE if e.family == HE else "other stains", e.group if e.condition == AS_SCANNED else e.condition
        counts[key].update(total=1, case=int(case), source=int(source))
        if e.condition == AS_SCANNED and case != (e.family == HE):
            print(f"  wrong: {e.group}: {e.name}")
    for (stain, group), count in counts.items():
        print(
            f"  {stain}, {group}: of {count['total']}, {count['case']} by case, {count['source']} by source"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
