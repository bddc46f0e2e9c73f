"""A dataset's method, as one paragraph for a paper, with its references.

`read_method` gathers the facts, and the pure function `state_method` words them. The paragraph holds counts,
settings and the names of published models. It never holds text that a user gave, such as a path, a centre or
a column, because that could identify someone.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from stainops.archive.cohort.naming_rules import UNKNOWN_CENTRE
from stainops.errors import SetupError, StorageError, counted
from stainops.settings import REFERENCES, Recipe, settings_ignored_by
from stainops.store.dataset import Dataset, Manifest
from stainops.store.index import current_rows
from stainops.store.tables import SlideRow
from stainops.tiles.bags.folders import feature_folders
from stainops.tiles.bags.recipe import FeatureRecipe
from stainops.tiles.index import IndexReader, index_file, index_files, limit_conditions
from stainops.tiles.options import WHOLE_SLIDE_OPTIONS, TileOptions

_RECORDS_SAMPLED = 8
_CMPB = "Computer Methods and Programs in Biomedicine"
_SG = f"Pérez-Bueno et al., {_CMPB} 211 (2021) 106453."
_SCAN = f"Salvi, Michielli and Molinari, {_CMPB} 193 (2020) 105506."
_RUIFROK = "Ruifrok and Johnston, Analytical and Quantitative Cytology and Histology 23 (2001) 291."
_REINHARD = "Reinhard et al., IEEE Computer Graphics and Applications 21 (2001) 34."

# The words for each method that estimates stain vectors, and its publication.
_METHODS = {
    "sg-l1": ("Bayesian colour deconvolution with a super-Gaussian prior (lp norm, p = {p:g})", _SG),
    "sg-log": ("Bayesian colour deconvolution with a super-Gaussian prior (logarithmic penalty)", _SG),
    "sar": (
        "Bayesian colour deconvolution with a simultaneous autoregressive prior",
        "Hidalgo-Gavira et al., IEEE Transactions on Image Processing 29 (2020) 2026.",
    ),
    "tv": (
        "Bayesian colour deconvolution with a total variation prior",
        "Pérez-Bueno et al., Digital Signal Processing 101 (2020) 102727.",
    ),
    "scan": ("the SCAN algorithm", _SCAN),
    "macenko": (
        "Macenko's method",
        "Macenko et al., IEEE International Symposium on Biomedical Imaging (2009) 1107.",
    ),
    "vahadane": (
        "sparse non-negative matrix factorisation",
        "Vahadane et al., IEEE Transactions on Medical Imaging 35 (2016) 1962.",
    ),
    "nmf": (
        "non-negative matrix factorisation",
        "Rabinovich et al., Advances in Neural Information Processing Systems 16 (2004).",
    ),
    "ica": (
        "independent component analysis in the wavelet domain",
        "Alsubaie et al., PLoS ONE 12 (2017) e0169875.",
    ),
    "acd": ("adaptive colour deconvolution", f"Zheng et al., {_CMPB} 170 (2019) 107."),
}
_MATCHES = {
    "tones": "matching the hue and strength of nuclei and of stroma, and in part those of their paler and "
    "darker tones, while colours that are not H&E were kept",
    "structures": "matching the hue and strength of nuclei and of stroma, while colours that are not H&E "
    "were kept",
    "p99": "scaling each stain's concentration to the reference's 99th percentile, and recombining the "
    "stains with the reference's vectors",
    "reinhard": "matching the mean and standard deviation of each CIELAB channel over tissue",
}
_LIMITS = {
    "min_tissue": "at least {percent:g}% tissue",
    "max_pen": "at most {percent:g}% pen ink",
    "max_folds": "at most {percent:g}% folds",
    "max_artefacts": "at most {percent:g}% artefacts",
    "max_fat": "at most {percent:g}% fat",
    "max_faint": "at most {percent:g}% faint tissue",
    "min_sharpness": "a sharpness score of at least {value:g}",
}
_PIXELS = {"normalized": "normalised", "raw": "unnormalised", "tiff": "normalised, JPEG-compressed"}
_POOLINGS = {
    "class token": "the class token",
    "class token and mean": "the class token and the mean of the patch tokens",
    "mean": "the mean over positions",
    "attention": "the output of its attention pooling",
    "projection": "the output of its projection",
    "pooler": "the output of its pooler",
    "model's output": "its output",
}
_SPLITS = {"train": "for training", "val": "for validation", "test": "for testing", None: "in no split"}

_Cite = Callable[[str], str]
"""A function that adds a publication to the references, and returns its mark, such as "[1]"."""


@dataclass(frozen=True)
class MethodStatement:
    """How a dataset was made. `str` gives the paragraph, followed by its numbered references."""

    paragraph: str
    references: tuple[str, ...]
    """The publications that the paragraph cites as [1], [2] and so on."""

    def __str__(self) -> str:
        references = (f"[{number}] {text}" for number, text in enumerate(self.references, 1))
        return "\n".join([self.paragraph, "", *references]).strip()


class IndexedTiles(NamedTuple):
    """The number of tiles that one slide has in an index, with what they have in common."""

    slide_id: str
    patient: str | None
    split: str | None
    size: int
    mpp: float | None
    tiles: int


class IndexFacts(NamedTuple):
    """What a tile index holds, and the options that it was made with, if it records them."""

    slides: Sequence[IndexedTiles]
    options: TileOptions | None
    is_frozen: bool


def describe_method(dest: str | os.PathLike[str]) -> MethodStatement:
    """Return how a dataset was made, as a paragraph for a paper. This is `stainops method`.

    Args:
        dest: The dataset's path or URL.

    Returns:
        The `paragraph`, and the `references` that it cites. `print` shows both. They cover the slides, the
        normalisation, the tile index and the encoders, and name no slide, patient, centre or path.

    Raises:
        SetupError: There is no dataset at `dest`.

    Example:
        >>> method = stainops.describe_method("demo")
        >>> method.references[0]
        'Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453.'
    """
    dataset = Dataset.open(dest)
    return read_method(dataset, current_rows(dataset))


def read_method(dataset: Dataset, rows: Sequence[SlideRow]) -> MethodStatement:
    """Return the method of a dataset with these slides. An unreadable index or feature set is left out."""
    root, features, indexes = dataset.root, [], []
    for folder, entries in sorted(feature_folders(root).items(), key=lambda item: item[0].name):
        with suppress(SetupError, StorageError):
            if any(e.location.name.endswith(".h5") for e in entries) and (made := FeatureRecipe.read(folder)):
                features.append(made)
    files, default = index_files(root), index_file(root)
    in_use = [default, *(root / made.index for made in features)]
    for file in [file for file in files if file in in_use] or files:
        with suppress(SetupError, StorageError):
            indexes.append(_read_index(IndexReader(file), is_frozen=file != default))
    return state_method(dataset.manifest, rows, _releases(dataset, rows), indexes, features)


def state_method(
    manifest: Manifest,
    rows: Sequence[SlideRow],
    releases: Sequence[str] = (),
    indexes: Sequence[IndexFacts] = (),
    features: Sequence[FeatureRecipe] = (),
) -> MethodStatement:
    """Return the method that follows from these facts. `releases` made the slides, and are in order."""
    references: list[str] = []

    def cite(publication: str) -> str:
        if publication not in references:
            references.append(publication)
        return f"[{references.index(publication) + 1}]"

    recipe, usable = manifest.settings, [row for row in rows if row.usable]
    is_patches = any(row.patch_facts for row in rows)
    is_random = manifest.group_patches == "random"
    sentences = _about_slides(rows, releases, is_random=is_random)
    if usable:
        sentences.append(_about_stains(recipe, cite, is_patches=is_patches))
        if fallbacks := sum("fallback" in row.flags for row in usable):
            sentences.append(f"A simpler fallback estimate was used for {counted(fallbacks, 'slides')}.")
        sentences.append(_about_colours(recipe, cite))
        if recipe.mpp:
            sentences.append(f"The images were resampled to {recipe.mpp:g} µm per pixel.")
    for index in (index for index in indexes if index.slides):
        sentences += [_about_tiles(index, is_patches=is_patches), *_about_splits(index, is_random=is_random)]
    sentences += dict.fromkeys(map(_about_features, features))
    return MethodStatement(" ".join(sentences), tuple(references))


def _read_index(index: IndexReader, *, is_frozen: bool) -> IndexFacts:
    columns, tiles = IndexedTiles._fields[:-1], Counter[tuple[object, ...]]()
    for batch in index.batches(columns):
        for cells in batch.group_by(columns).aggregate([([], "count_all")]).to_pylist():
            tiles[tuple(cells[name] for name in columns)] += cells["count_all"]
    slides = [IndexedTiles._make((*cells, count)) for cells, count in tiles.items()]
    return IndexFacts(slides, index.provenance.options if index.provenance else None, is_frozen)


def _releases(dataset: Dataset, rows: Sequence[SlideRow]) -> list[str]:
    """Return the releases that made a few slides, from the first to arrive to the last, in order."""
    done = sorted((row for row in rows if row.has_output), key=lambda row: row.arrival)
    sample = {row.slide_id for row in (*done[:: len(done) // _RECORDS_SAMPLED + 1], *done[-1:])}
    releases = set()
    with suppress(StorageError):
        records = filter(None, dataset.root.each(dataset.record, sample))
        releases = {record.software.removeprefix("stainops ") for record in records}
    return sorted(releases, key=lambda release: [int(part) for part in re.findall(r"\d+", release)])


def _about_slides(rows: Sequence[SlideRow], releases: Sequence[str], *, is_random: bool) -> list[str]:
    """Return the sentences that count the slides, and say what became of those that are not used."""
    usable = [row for row in rows if row.usable]
    software = f"stainops {' to '.join(dict.fromkeys([*releases[:1], *releases[-1:]]))}".strip()
    sentences = [f"{counted(len(rows), 'slides', '[was|were]')} processed with {software}."]
    if patches := sum(row.patch_count or 0 for row in rows):
        given = counted(patches, "pre-cut patches")
        sentences.append(
            f"The input was {given} whose slides were unknown, so random groups of them stood in for slides."
            if is_random
            else f"The input was {given}, grouped by slide."
        )
    if left_out := Counter(_why_left_out(row) for row in rows if not row.usable):
        reasons = [f"{count:,} {reason}" for reason, count in sorted(left_out.items())]
        sentences.append(
            f"{counted(left_out.total(), 'slides', '[was|were]')} left out ({', '.join(reasons)})."
        )
    if not usable:
        return [*sentences, "No slide is usable."]
    cohort = f"The dataset has {counted(len(usable), 'H&E slides')}"
    if not is_random and all(row.patient and not row.patient_in_doubt for row in usable):
        cohort += f" of {counted(len({row.patient for row in usable}), 'patients')}"
    if UNKNOWN_CENTRE not in (centres := {row.centre for row in usable}):
        cohort += f" from {counted(len(centres), 'centres')}"
    return [*sentences, f"{cohort}."]


def _why_left_out(row: SlideRow) -> str:
    if not row.has_output:
        return "that could not be processed" if row.status == "failed" else "rejected by quality control"
    if row.decision == "exclude":
        return "excluded on review"
    return "duplicated" if row.duplicate_of else "held back by other checks"


def _about_stains(recipe: Recipe, cite: _Cite, *, is_patches: bool) -> str:
    if recipe.method == "ruifrok":
        return f"Haematoxylin and eosin were separated with fixed stain vectors {cite(_RUIFROK)}."
    if is_patches:
        sample = "a sample of its patches"
    else:
        sample = f"crops from {'across its' if recipe.region == 'joint' else 'its largest piece of'} tissue"
    words, publication = _METHODS[recipe.method]
    method = f"{words.format(p=recipe.p)} {cite(publication)}"
    if "prior" in settings_ignored_by(recipe.method):
        prior = ""
    elif recipe.prior == "scan":
        prior = f", with the SCAN estimate {cite(_SCAN)} as the prior on the vectors"
    elif recipe.prior == "ruifrok":
        prior = f", with standard vectors {cite(_RUIFROK)} as the prior on the vectors"
    else:
        prior = ", with a supplied profile as the prior on the vectors"
    return f"Each slide's haematoxylin and eosin vectors were estimated on {sample} by {method}{prior}."


def _about_colours(recipe: Recipe, cite: _Cite) -> str:
    if recipe.reference in REFERENCES:
        reference = f'the built-in reference "{recipe.reference}"'
    elif recipe.reference == "cohort":
        reference = "a reference slide, chosen automatically as the most typical in colour,"
    else:
        reference = "one fixed reference"
    mark = f" {cite(_REINHARD)}" if recipe.match == "reinhard" else ""
    return f"Colours were normalised to {reference} by {_MATCHES[recipe.match]}{mark}."


def _about_tiles(index: IndexFacts, *, is_patches: bool) -> str:
    slides, options = index.slides, index.options
    scales = [slide.mpp for slide in slides if slide.mpp]
    details = f"of {slides[0].size} × {slides[0].size} pixels"
    if scales:
        details += (
            f" at {' to '.join(dict.fromkeys(f'{m:.3g}' for m in (min(scales), max(scales))))} µm per pixel"
        )
        details += "" if len(scales) == len(slides) else ", where the scale was known,"
    tiles = counted(sum(slide.tiles for slide in slides), "tiles", f"{details} [was|were] taken")
    sentence = f"{tiles} from {counted(len({slide.slide_id for slide in slides}), 'slides')}"
    if options:
        if not is_patches and options.stride not in (None, options.size):
            sentence += f" with a stride of {options.stride} pixels"
        if options.annotated_only:
            sentence += ", within annotated regions"
        names = [n for n in limit_conditions(options) if not (is_patches and n in WHOLE_SLIDE_OPTIONS)]
        values = {name: getattr(options, name) for name in names}
        if limits := [_LIMITS[name].format(value=v, percent=100 * v) for name, v in values.items()]:
            sentence += f", keeping those with {_listed(limits).replace('at most 0%', 'no')}"
    return f"{'For a frozen index' if index.is_frozen else 'In all'}, {sentence}."


def _about_splits(index: IndexFacts, *, is_random: bool) -> list[str]:
    """Return the sentences on splits and folds. They claim a split by patient only if the rows show one."""
    options, placed = index.options, [slide for slide in index.slides if slide.split]
    if not placed:
        return []
    patients = {slide.patient for slide in placed}
    is_by_patient = (
        all(patients)
        and len({(slide.patient, slide.split) for slide in placed}) == len(patients)
        and not any(slide.patient == slide.slide_id for slide in placed)
        and not (is_random or (options and options.patient_from == "slide"))
    )
    counts = Counter(split for split, _ in {(slide.split, slide.slide_id) for slide in index.slides})
    parts = [counted(counts[split], "slides", words) for split, words in _SPLITS.items() if counts[split]]
    sentences = [f"The cohort was split{' by patient' * is_by_patient}, with {_listed(parts)}."]
    if options and options.hold_out:
        sentences.append(f"{counted(len(options.hold_out), 'centres', '[was|were]')} held out for testing.")
    if options and options.folds:
        unit = " by centre" if options.whole_centres else " by patient" * is_by_patient
        sentences.append(f"For cross-validation, {options.folds} folds were drawn{unit}.")
    return sentences


def _about_features(made: FeatureRecipe) -> str:
    """Return the sentence on one feature set. A local model's name is part of a path, so it is left out."""
    used = made.used
    is_from_hub = used.source == "hub" if used else re.fullmatch(r"[0-9a-f]{40}", made.revision)
    if is_from_hub:
        name, revision = (used.name, used.revision) if used else (made.encoder, made.revision)
        encoder = f"the encoder {name} (revision {revision[:12]})"
    else:
        encoder = f"the encoder {used.preset} (local weights)" if used and used.preset else "a local encoder"
    tiles = f"{_PIXELS[made.pixels]} tiles"
    if size := made.tiling.get("size"):
        tiles += f" of {size} pixels"
    details = f", at an input size of {used.side} pixels, taking {_POOLINGS[used.pooling]}" if used else ""
    return f"Features were extracted from {tiles} with {encoder}{details}."


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
