"""Deriving a slide's facts, such as its centre, from its path, and checking a cohort for likely mistakes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from stainops.archive.cohort import cells
from stainops.archive.cohort.cells import canonical_spelling
from stainops.archive.cohort.table import Cells
from stainops.errors import SetupError, quote_first
from stainops.notices import notify, notify_each

UNKNOWN_CENTRE = "unknown"
AUTOMATIC = "auto"
"""The default --centre-from, which infers the archive's layout."""

_FOLDER = re.compile(r"^(?P<centre>[^/]+)/")
# The last barcode in a path counts, so that a file's name wins over its folders'.
_TCGA = re.compile(r"^.*(?<![a-z0-9])(?P<patient>TCGA-(?P<centre>[a-z0-9]{2})-[a-z0-9]{4})(?![a-z0-9])", re.I)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_CAMELYON17 = re.compile(r"(?:^|/)(?P<patient>patient_(?P<number>\d{3}))_node_\d[^/]*$", re.I)
_CAMELYON17_FOLDER = re.compile(r"(?:^|/)(?P<word>centre|center)_(?P<number>[0-4])/")
_CAMELYON16 = re.compile(
    r"(?P<folders>(?:(?:camelyon_?16|training|testing|images|normal|tumor)/)*)"
    r"(?P<patient>(?P<kind>normal|tumor|test)_\d{3})\.tif",
    re.I,
)
_TCGA_SAMPLE = re.compile(r"TCGA-[a-z0-9]{2}-[a-z0-9]{4}-(?P<type>\d\d)[a-z]?(?![a-z0-9])[^/]*$", re.I)
_SAMPLE_TYPES = {1: "primary tumour", 2: "recurrent tumour", 6: "metastasis"}
_NORMAL_TISSUE = "normal tissue"


class _CohortSlide(Protocol):
    """A slide with a centre, and perhaps a patient and a label."""

    @property
    def centre(self) -> str: ...
    @property
    def patient(self) -> str | None: ...
    @property
    def label(self) -> str | None: ...


def facts_from_paths(slide_ids: Sequence[str], centre_from: str) -> dict[str, Cells]:
    """Return the facts that each slide's ID gives, by slide ID: its centre, its patient and perhaps more.

    `centre_from` is "folder", "tcga", a regex with a `centre` group, or "auto" to infer the layout.
    """
    if is_automatic := centre_from.lower() == AUTOMATIC:
        folders = filter(None, map(_CAMELYON17_FOLDER.search, slide_ids))
        centre_word = min((folder["word"] for folder in folders), default="centre")
        splits = _splits_of_folders(slide_ids)
        facts = {slide_id: _facts_by_layout(slide_id, centre_word, splits) for slide_id in slide_ids}
    else:
        rules = {"folder": _FOLDER, "tcga": _TCGA}
        rule = rules.get(centre_from.lower()) or _compile_rule(centre_from, "centre")
        facts = {slide_id: _facts_by_rule(slide_id, rule) for slide_id in slide_ids}
    for slide_id, published in _camelyon16_facts(slide_ids).items():
        facts[slide_id] |= published | ({"centre": UNKNOWN_CENTRE} if is_automatic else {})
    return facts


def sample_type(slide_id: str) -> str | None:
    """Return the kind of tissue that a TCGA barcode in a slide's name stands for, or None if it has none."""
    if not (match := _TCGA_SAMPLE.search(slide_id)):
        return None
    code = int(match["type"])
    return _NORMAL_TISSUE if 10 <= code < 20 else _SAMPLE_TYPES.get(code, f"type {code:02}")


def is_normal_tissue(slide_id: str) -> bool:
    """Return whether a slide's TCGA barcode says that it is not of its patient's tumour."""
    return sample_type(slide_id) == _NORMAL_TISSUE


def patient_in_path(pattern: str, slide_id: str) -> str | None:
    """Return the text that the `patient` group of a regex matches in a slide's ID, or None.

    The pattern "slide" makes each slide a patient of its own.
    """
    if pattern == "slide":
        return slide_id
    match = _compile_rule(pattern, "patient").search(slide_id)
    return (match["patient"] or None) if match else None


def is_public_patient(patient: str, slide_id: str) -> bool:
    """Return whether this is the slide's TCGA or Camelyon17 patient, whose ID no other centre can use."""
    return patient.casefold() == (_public_patient(slide_id) or "").casefold()


def check_cohort(slides: Collection[_CohortSlide]) -> None:
    """Give notices for values that look like misspellings of each other, and for implausible centres.

    `slides` should be all of a dataset's, whichever run or table each came from.
    """
    notify_each(list(_look_alike_notices(slides)), "pairs of values look alike")
    alone = [centre for centre, count in Counter(slide.centre for slide in slides).items() if count == 1]
    if len(alone) >= max(0.8 * len(slides), 5):
        notify(
            f"{len(alone):,} of {len(slides):,} slides are each alone in their centre "
            f"({quote_first(alone)}), so these are probably not centres; "
            "give --centre-from, or a table with a centre column"
        )


def _compile_rule(pattern: str, group: str) -> re.Pattern[str]:
    """Compile the user's regex, or raise `SetupError` if it is invalid or lacks the named group."""
    keywords = "folder, tcga, or " if group == "centre" else ""
    advice = f"give {keywords}a regex such as '^(?P<{group}>[^_]+)_'"
    try:
        rule = re.compile(pattern.replace("(?P<center>", "(?P<centre>"))
    except re.error as error:
        raise SetupError(f"the {group} rule {pattern!r} is not a valid regex ({error}); {advice}") from None
    if group not in rule.groupindex:
        raise SetupError(f"the {group} rule {pattern!r} has no group named {group}; {advice}")
    return rule


def _facts_by_rule(slide_id: str, rule: re.Pattern[str]) -> Cells:
    """Return the centre and patient that a regex finds in a slide's ID."""
    groups = match.groupdict() if (match := rule.search(slide_id)) else {}
    if rule is _TCGA:
        groups = {name: value.upper() for name, value in groups.items()}
    return {
        "centre": groups.get("centre") or UNKNOWN_CENTRE,
        "patient": groups.get("patient") or _public_patient(slide_id),
    }


def _facts_by_layout(slide_id: str, centre_word: str, splits: Mapping[str, str | None]) -> Cells:
    """Return a slide's centre and patient when the user gave no rule.

    The centre is the first folder, except in TCGA and Camelyon17, whose folders are not centres.
    `centre_word` is how this copy of Camelyon17 spells "centre". `splits` are those of the first folders.
    """
    if _TCGA.search(slide_id) and (_UUID.search(slide_id) or "/" not in slide_id):
        return _facts_by_rule(slide_id, _TCGA)
    facts = _facts_by_rule(slide_id, _FOLDER)
    if (first_folder := facts["centre"]) in splits:
        facts = _facts_by_rule(slide_id, _TCGA) | (
            {"split": splits[first_folder]} if splits[first_folder] else {}
        )
    if (name := _CAMELYON17.search(slide_id)) and int(name["number"]) < 200:
        # Both its training and its test set number 20 patients from each centre in turn.
        folder = _CAMELYON17_FOLDER.search(slide_id)
        facts["centre"] = f"{centre_word}_{folder['number'] if folder else int(name['number']) % 100 // 20}"
    elif _UUID.fullmatch(facts["centre"]):  # gdc-client names folders by UUID, also outside TCGA.
        facts["centre"] = UNKNOWN_CENTRE
    return facts


def _splits_of_folders(slide_ids: Iterable[str]) -> dict[str, str | None]:
    """Return the split that each first folder is named after, if one of them is the training set.

    If no folder is for validation, the validation set is to be drawn from the training set. A training set
    that stands alone has no split, so that a test set can be drawn from it too.
    """
    folders = {slide_id.partition("/")[0] for slide_id in slide_ids if "/" in slide_id}
    splits = {folder: str(cells.split(folder)) for folder in folders if cells.names_a_split(folder)}
    if "train" not in splits.values():
        return {}
    train = "train" if "val" in splits.values() else cells.NOT_TEST if "test" in splits.values() else None
    return {folder: train if split == "train" else split for folder, split in splits.items()}


def _camelyon16_facts(slide_ids: Iterable[str]) -> dict[str, Cells]:
    """Return the patient, the split and any label of each slide of Camelyon16.

    Other archives may have such names too, so they count only in Camelyon16's own folders, or if both its
    training set and its test set are there.
    """
    names = {slide_id: name for slide_id in slide_ids if (name := _CAMELYON16.fullmatch(slide_id))}
    has_both_sets = len({name["kind"].lower() == "test" for name in names.values()}) == 2
    facts = {}
    for slide_id, name in names.items():
        if has_both_sets or re.search("camelyon|training|testing", name["folders"], re.I):
            kind = name["kind"].lower()
            of_set = {"split": "test"} if kind == "test" else {"split": cells.NOT_TEST, "label": kind}
            facts[slide_id] = {"patient": name["patient"].lower(), **of_set}
    return facts


def _public_patient(slide_id: str) -> str | None:
    """Return the patient in a TCGA barcode or a Camelyon17 file name, or None."""
    if match := _TCGA.search(slide_id):
        return match["patient"].upper()
    return match["patient"].lower() if (match := _CAMELYON17.search(slide_id)) else None


def _look_alike_notices(slides: Collection[_CohortSlide]) -> Iterator[str]:
    """Yield a notice for each pair of centres, patients or labels that differ only in spelling."""
    for fact in ("centre", "patient", "label"):
        first_spelling: dict[str, str] = {}
        for value in dict.fromkeys(filter(None, (getattr(slide, fact) for slide in slides))):
            first = first_spelling.setdefault(canonical_spelling(value), value)
            if first != value:
                note = ", though they share a split" if fact == "patient" else ""
                yield f"{first!r} and {value!r} count as two {fact}s{note}; if they are one, spell them alike"
