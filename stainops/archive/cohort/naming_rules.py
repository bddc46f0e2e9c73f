"""The centre and patient that a slide's name gives, and what looks wrong in a cohort's as a whole."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from stainops.errors import SetupError, some
from stainops.notices import notify, notify_each

UNKNOWN_CENTRE = "unknown"

_FOLDER = re.compile(r"^(?P<centre>[^/]+)/")
# The last barcode in a path counts, so that a file's name wins over its folders'.
_TCGA = re.compile(r"^.*(?<![a-z0-9])(?P<patient>TCGA-(?P<centre>[a-z0-9]{2})-[a-z0-9]{4})(?![a-z0-9])", re.I)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_CAMELYON17 = re.compile(r"(?:^|/)(?P<patient>patient_(?P<number>\d{3}))_node_\d[^/]*$", re.I)
_CAMELYON17_FOLDER = re.compile(r"(?:^|/)(?P<word>centre|center)_(?P<number>[0-4])/")

Facts = dict[str, Any]
"""Some of a slide's centre, patient, label, mpp, stain, split and other columns."""


class Labelled(Protocol):
    @property
    def centre(self) -> str: ...
    @property
    def patient(self) -> str | None: ...
    @property
    def label(self) -> str | None: ...


def from_names(slide_ids: Iterable[str], centre_from: str | None) -> dict[str, Facts]:
    """Each slide's centre and patient: by "folder", "tcga", a regex with a `centre` group, or the layout."""
    if centre_from is None:
        slide_ids = list(slide_ids)
        folders = filter(None, map(_CAMELYON17_FOLDER.search, slide_ids))
        facts = partial(_by_layout, word=min((folder["word"] for folder in folders), default="centre"))
    else:
        rule = {"folder": _FOLDER, "tcga": _TCGA}.get(centre_from.lower()) or _compiled(centre_from, "centre")
        facts = partial(_by_rule, rule=rule)
    return {slide_id: facts(slide_id) for slide_id in slide_ids}


def patient_from(pattern: str, slide_id: str) -> str | None:
    """What the `patient` group of a regex finds in a slide's ID."""
    match = _compiled(pattern, "patient").search(slide_id)
    return (match["patient"] or None) if match else None


def check_cohort(slides: Collection[Labelled]) -> None:
    """What looks like a mistake among all of a dataset's slides, whichever run or table each came from."""
    notify_each(list(_look_alikes(slides)), "pairs of values look alike")
    alone = [centre for centre, count in Counter(slide.centre for slide in slides).items() if count == 1]
    if len(alone) >= max(0.8 * len(slides), 5):
        notify(
            f"{len(alone):,} of {len(slides):,} slides are each alone in their centre ({some(alone)}), so "
            "these are hardly centres; give --centre-from, or a table with a centre column"
        )


def canonical(value: str) -> str:
    """What values have in common that differ only as typing and spreadsheets make them differ."""
    plain = re.sub(r"[\s'\u2019]", "", unicodedata.normalize("NFKC", value).casefold())
    return re.sub(r"^0+(?=\w)|\.$", "", re.sub(r"^(\d+)\.0$", r"\1", plain))


def _compiled(pattern: str, group: str) -> re.Pattern[str]:
    keywords = "folder, tcga, or " if group == "centre" else ""
    advice = f"give {keywords}a regex such as '^(?P<{group}>[^_]+)_'"
    try:
        rule = re.compile(pattern.replace("(?P<center>", "(?P<centre>"))
    except re.error as error:
        raise SetupError(f"the {group} rule {pattern!r} is not a valid regex ({error}); {advice}") from None
    if group not in rule.groupindex:
        raise SetupError(f"the {group} rule {pattern!r} has no group named {group}; {advice}")
    return rule


def _by_rule(slide_id: str, rule: re.Pattern[str]) -> Facts:
    groups = match.groupdict() if (match := rule.search(slide_id)) else {}
    if rule is _TCGA:
        groups = {name: value.upper() for name, value in groups.items()}
    return {
        "centre": groups.get("centre") or UNKNOWN_CENTRE,
        "patient": groups.get("patient") or _public_patient(slide_id),
    }


def _by_layout(slide_id: str, word: str) -> Facts:
    """The first folder, except in the public archives, whose folders are no centres.

    `word` is how this copy of Camelyon17 spells "centre".
    """
    if _TCGA.search(slide_id) and (_UUID.search(slide_id) or "/" not in slide_id):
        return _by_rule(slide_id, _TCGA)
    facts = _by_rule(slide_id, _FOLDER)
    if (name := _CAMELYON17.search(slide_id)) and int(name["number"]) < 200:
        # Both its training and its test set number 20 patients from each centre in turn.
        folder = _CAMELYON17_FOLDER.search(slide_id)
        facts["centre"] = f"{word}_{folder['number'] if folder else int(name['number']) % 100 // 20}"
    elif _UUID.fullmatch(facts["centre"]):  # gdc-client's, for a project other than TCGA
        facts["centre"] = UNKNOWN_CENTRE
    return facts


def _public_patient(slide_id: str) -> str | None:
    if match := _TCGA.search(slide_id):
        return match["patient"].upper()
    return match["patient"].lower() if (match := _CAMELYON17.search(slide_id)) else None


def _look_alikes(slides: Collection[Labelled]) -> Iterator[str]:
    for fact in ("centre", "patient", "label"):
        first_like: dict[str, str] = {}
        for value in dict.fromkeys(filter(None, (getattr(slide, fact) for slide in slides))):
            first = first_like.setdefault(canonical(value), value)
            if first != value:
                kept = ", though they share a split" if fact == "patient" else ""
                yield f"{first!r} and {value!r} count as two {fact}s{kept}; if they are one, spell them alike"
