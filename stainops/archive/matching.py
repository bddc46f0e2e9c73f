"""Which slide a row of the cohort table means, in time linear in the slides and rows."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

_EXTENSION = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{0,7}$", re.I)
_TCGA_DOWNLOAD = re.compile(r"(tcga-[\w-]+)\.")  # a barcode, then the portal's UUID


class Fit(IntEnum):
    """How a name fits a slide's ID. Only the best fit that any slide gives counts."""

    EXACT = 0
    SHORTENED = 1
    """Without the extension, or some of the folders."""
    RESPELLED = 2
    """In another case, without leading zeros, as a bare TCGA barcode, or as a DICOM series' folder."""
    LENGTHENED = 3
    """With folders that lie above SOURCE."""


class NameMatch(NamedTuple):
    fit: Fit
    slide_ids: list[str]


def match_names(names: Iterable[str], slide_ids: Iterable[str]) -> dict[str, NameMatch]:
    """The slides that fit each name best. A name that fits none is left out."""
    keys = {name: list(_keys_of_name(name)) for name in names}
    found: dict[Fit, dict[str, list[str]]] = defaultdict(dict)
    for wanted in keys.values():
        for fit, key in wanted:
            found[fit][key] = []
    for slide_id in slide_ids:
        for fit, spellings in _spellings(slide_id).items():
            for key in found[fit].keys() & spellings:
                found[fit][key].append(slide_id)
    fitting = {
        name: next((NameMatch(fit, found[fit][key]) for fit, key in wanted if found[fit][key]), None)
        for name, wanted in keys.items()
    }
    return {name: match for name, match in fitting.items() if match}


def _tails(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    tails = [path]
    while "/" in tails[-1]:
        tails.append(tails[-1].partition("/")[2])
    return tails


def _keys_of_name(name: str) -> Iterator[tuple[Fit, str]]:
    path = name.replace("\\", "/").removeprefix("./").strip("/")
    yield Fit.EXACT, path
    yield Fit.SHORTENED, path
    folded, *inner = _tails(path.casefold())
    yield Fit.RESPELLED, folded
    yield from ((Fit.LENGTHENED, tail) for tail in inner)


def _spellings(slide_id: str) -> dict[Fit, set[str]]:
    path = unicodedata.normalize("NFC", slide_id)  # macOS stores accents apart from their letters
    stem = _EXTENSION.sub("", path)
    shortened = {*_tails(path), *_tails(stem)}
    respelled = {spelling.casefold() for spelling in shortened}
    folder, _, name = stem.casefold().rpartition("/")
    if name.isdecimal():
        respelled.add(name.lstrip("0") or "0")
    if barcode := _TCGA_DOWNLOAD.match(name):
        respelled.add(barcode[1])
    if folder and path[len(stem) :].lower() in ("", ".dcm", ".dicom"):
        respelled.update(_tails(folder))
    return {
        Fit.EXACT: {path},
        Fit.SHORTENED: shortened,
        Fit.RESPELLED: respelled,
        Fit.LENGTHENED: {path.casefold(), stem.casefold()},
    }
