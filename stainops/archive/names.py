"""Slide IDs: which paths under SOURCE can serve as one, and which of them a user's glob means.

Which slide a row of the cohort table means, in time linear in the slides and rows.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

from stainops.errors import SetupError
from stainops.storage import Entry, Location

OUTPUT_SUFFIX = ".zarr"
_ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml")
MAX_NAME_BYTES = 255  # of one file or folder, on common file systems
MAX_ID_BYTES = 768  # S3 allows 1,024, which must also hold DEST's prefix and a shard's path

_CONTROL = "\x00-\x1f\x7f-\x9f\u2028\u2029"
_UNDECODED = "\udc80-\udcff"  # how Python holds the bytes of a file name that are not UTF-8
_UNPRINTABLE = re.compile(f"[\\\\{_CONTROL}{_UNDECODED}]")
_FAULTS = [
    (re.compile(f"[{_UNDECODED}]"), "its path is not valid UTF-8"),
    (re.compile(f"[{_CONTROL}]"), "its path holds a control character"),
    (re.compile(r"\\"), "its path holds a backslash"),
    (re.compile(r"(^|/)\.{0,2}(/|$)"), 'its path has a part that is empty, "." or ".."'),
    (
        re.compile(r"\.zarr/", re.I),
        "it lies in a folder ending in .zarr, which another slide's output could take",
    ),
]


def printable(path: str) -> str:
    """A path with what cannot be shown or stored written as escapes. Different paths stay different."""
    return _UNPRINTABLE.sub(
        lambda match: "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape")), path
    )


def fault_of(path: str) -> str | None:
    """Why no output can safely be named after this path, if so."""
    for pattern, fault in _FAULTS:
        if pattern.search(path):
            return f"{fault}; rename it"
    encoded = path.encode()
    if len(encoded) > MAX_ID_BYTES:
        return f"its path is longer than {MAX_ID_BYTES} bytes; shorten it"
    if max(map(len, (encoded + OUTPUT_SUFFIX.encode()).split(b"/"))) > MAX_NAME_BYTES:
        return (
            f"a name in its path is too long (over {MAX_NAME_BYTES} bytes with {OUTPUT_SUFFIX}); shorten it"
        )
    return None


def match_glob(slide_ids: Collection[str], glob: str, *, or_name: bool = False) -> set[str]:
    """The IDs that fit a glob or, if `or_name`, whose file names do.

    Text that spells out an ID or a name is no glob: "a[1].svs" must not also mean "a1.svs".
    """
    names = {i: (i, i.rpartition("/")[2]) if or_name else (i,) for i in slide_ids}
    spelt_out = {i for i in slide_ids if glob in names[i]}
    return spelt_out or {i for i in slide_ids if any(fnmatchcase(name, glob) for name in names[i])}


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


def find_annotation_files(folder: Location, slide_ids: Sequence[str]) -> tuple[dict[str, Entry], list[str]]:
    """The annotation file of each slide that has one, and the files that name no slide."""
    single = folder.entry()
    entries = [single] if single else folder.entries()
    files = {
        unicodedata.normalize("NFC", entry.location.key_under(folder) or entry.location.name): entry
        for entry in entries
        if entry.location.name.lower().endswith(_ANNOTATION_SUFFIXES)
        and not entry.location.name.startswith(".")
    }
    matches = match_names({key.rpartition(".")[0] for key in files}, slide_ids)
    claims, strays = defaultdict(list), []
    for key in sorted(files):
        if not (match := matches.get(key.rpartition(".")[0])):
            strays.append(key)
        elif len(match.slide_ids) > 1:
            first, second = match.slide_ids[:2]
            raise SetupError(f"{key} fits both {first} and {second}; name it by its slide's whole ID")
        else:
            claims[match.slide_ids[0]].append(key)
    if not claims:
        raise SetupError(f"{folder} has no .geojson, .json or .xml file that is named after a slide")
    for slide_id, keys in claims.items():
        if len(keys) > 1:
            raise SetupError(f"{keys[0]} and {keys[1]} both annotate {slide_id}; keep one in {folder}")
    return {slide_id: files[key] for slide_id, (key,) in claims.items()}, strays


def storable(text: str) -> str:
    """Return the text with any bytes that are not UTF-8 written as escapes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
