"""Slide IDs, and the one way to match a name or a glob to slides.

A slide's ID is its path under SOURCE. `path_fault` says whether a path can serve as one.

Globs from the command line go through `match_glob`, and names from tables and annotation files through
`match_names`, which accepts the usual variations in spelling. The other matching functions apply these two to
a dataset's slides. Where former IDs count, a name means the slide that has it now or, if there is none, the
slides that once had it.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol, TypeVar

from stainops.errors import SetupError
from stainops.storage import Entry, Location

MASK_ENDING = "_mask"
MASK_SUFFIXES = (".tif", ".tiff", ".png")
_DRAWING_SUFFIXES = (".geojson", ".json", ".xml", ".ndpa")
_MASK_TAIL = re.compile(rf"({MASK_ENDING})?(\.ome)?\.\w+$", re.I)
_MAX_NAME_BYTES = 255  # Common file systems allow this much for the name of one file or folder.
_MAX_ID_BYTES = 768  # S3 allows 1,024, which must also hold DEST's prefix and a shard's path.

_CONTROL = "\x00-\x1f\x7f-\x9f\u2028\u2029"
_UNDECODED = "\udc80-\udcff"  # Python maps the bytes of a file name that are not UTF-8 to these.
_UNPRINTABLE = re.compile(f"[\\\\{_CONTROL}{_UNDECODED}]")
_FAULTS = [
    (re.compile(f"[{_UNDECODED}]"), "its path is not valid UTF-8"),
    (re.compile(f"[{_CONTROL}]"), "its path holds a control character"),
    (re.compile(r"\\"), "its path holds a backslash"),
    (re.compile(r"(^|/)\.{0,2}(/|$)"), 'its path has a part that is empty, "." or ".."'),
    (re.compile(r"\.zarr/", re.I), "it is in a .zarr folder, which could clash with another slide's output"),
]

_EXTENSION = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{0,7}$", re.I)
# Other tools list a slide by the name of its features, and pandas writes the number 1001 as 1001.0.
_ADDED_BY_TOOLS = re.compile(r"\.(h5|pt|npy|npz)$|(?<=\d)\.0$")
_TCGA_DOWNLOAD = re.compile(r"(tcga-[\w-]+)\.")  # The portal appends a UUID to the barcode.


class Closeness(IntEnum):
    """How closely a name matches a slide's ID, best first. Only a name's best matches count."""

    EXACT = 0
    SHORTENED = 1
    """The name lacks the extension, or some of the folders."""
    RESPELLED = 2
    """The name differs in case or zeros, or is a bare TCGA barcode, a file of features or a DICOM folder."""
    LENGTHENED = 3
    """The name includes folders above SOURCE."""


class NameMatch(NamedTuple):
    """The slides that match one name best, and how closely they do."""

    closeness: Closeness
    slide_ids: list[str]


class _Row(Protocol):
    """The fields of a row of the slide table that matching needs."""

    @property
    def slide_id(self) -> str: ...
    @property
    def former_ids(self) -> tuple[str, ...]: ...
    @property
    def has_output(self) -> bool: ...


_RowT = TypeVar("_RowT", bound=_Row)


def path_fault(path: str) -> str | None:
    """Return the reason why no output can safely be named after this path, or None if one can."""
    for pattern, fault in _FAULTS:
        if pattern.search(path):
            return f"{fault}; rename it"
    encoded = path.encode()
    if len(encoded) > _MAX_ID_BYTES:
        return f"its path is longer than {_MAX_ID_BYTES} bytes; shorten it"
    if max(map(len, (encoded + b".zarr").split(b"/"))) > _MAX_NAME_BYTES:
        return f"a name in its path is too long (over {_MAX_NAME_BYTES} bytes with .zarr); shorten it"
    return None


def escape_path(path: str) -> str:
    """Return a path with backslashes and unprintable bytes escaped. Different paths stay different."""
    return _UNPRINTABLE.sub(
        lambda match: "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape")), path
    )


def escape_undecodable(text: str) -> str:
    """Return the text with any bytes that are not UTF-8 written as escapes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def match_glob(slide_ids: Collection[str], glob: str, *, or_file_name: bool = False) -> set[str]:
    """Return the IDs that match a glob. If `or_file_name`, a match of the file name is enough.

    Text that equals an ID or a name is taken literally: "a[1].svs" must not also mean "a1.svs".
    """
    names = {i: (i, i.rpartition("/")[2]) if or_file_name else (i,) for i in slide_ids}
    literal = {i for i in slide_ids if glob in names[i]}
    return literal or {i for i in slide_ids if any(fnmatchcase(name, glob) for name in names[i])}


def match_finished(rows: Iterable[_Row], glob: str, *, or_file_name: bool = False) -> list[str]:
    """Return the sorted IDs of the slides that have output and match a glob, as in `match_glob`."""
    return sorted(
        match_glob([row.slide_id for row in rows if row.has_output], glob, or_file_name=or_file_name)
    )


def match_with_former_ids(rows: Sequence[_RowT], glob: str) -> list[_RowT]:
    """Return the rows whose present or former ID, or the file name in it, matches a glob."""
    by_name = _rows_by_name(rows)
    return [row for name in sorted(match_glob(by_name, glob, or_file_name=True)) for row in by_name[name]]


def match_names(names: Iterable[str], slide_ids: Iterable[str]) -> dict[str, NameMatch]:
    """Return the slides that match each name best, leaving out the names that match none.

    The time taken is linear in the number of names and slides.
    """
    forms = {name: list(_forms_of_name(name)) for name in names}
    found: dict[Closeness, dict[str, list[str]]] = defaultdict(dict)
    for wanted in forms.values():
        for closeness, form in wanted:
            found[closeness][form] = []
    for slide_id in slide_ids:
        for closeness, spellings in _spellings(slide_id).items():
            for form in found[closeness].keys() & spellings:
                found[closeness][form].append(slide_id)
    matches = {}
    for name, wanted in forms.items():
        for closeness, form in wanted:
            if found[closeness][form]:
                matches[name] = NameMatch(closeness, found[closeness][form])
                break
    return matches


def resolve_names(
    names: Collection[str], rows: Sequence[_Row], clean: Callable[[str], str]
) -> dict[str, list[str]]:
    """Return the IDs of the slides that each name may mean, which can be none or several.

    A name is first looked up exactly, as a present and then as a former ID. Failing that, `clean(name)` is
    matched to the present IDs by `match_names`.
    """
    by_name = _rows_by_name(rows)
    slide_ids = {name: [row.slide_id for row in by_name.get(name, ())] for name in names}
    cleaned = {name: clean(name) for name in names if name not in by_name}
    matches = match_names(cleaned.values(), [row.slide_id for row in rows])
    return slide_ids | {name: matches[text].slide_ids for name, text in cleaned.items() if text in matches}


def find_annotation_files(
    folder: Location, slide_ids: Sequence[str], is_mask: Callable[[Entry], bool] | None = None
) -> tuple[dict[str, Entry], list[str]]:
    """Return the annotation file of each slide that has one, and the paths of files that match no slide.

    `folder` may also be a single file. An image counts only if `is_mask` accepts it, and a file of polygons
    wins over it. Raises `SetupError` if a file matches several slides, if a slide has several files of one
    kind, or if no file matches any slide.
    """
    single = folder.entry()
    files = {
        unicodedata.normalize("NFC", entry.location.path_under(folder) or entry.location.name): entry
        for entry in ([single] if single else folder.entries())
        if not entry.location.name.startswith(".")
    }
    drawings = {path: path.rpartition(".")[0] for path in files if path.lower().endswith(_DRAWING_SUFFIXES)}
    masks = {
        path: _MASK_TAIL.sub("", path)
        for path, entry in files.items()
        if is_mask and path.lower().endswith(MASK_SUFFIXES) and is_mask(entry)
    }
    names = drawings | masks
    matches = match_names(set(names.values()), slide_ids)
    paths_of_slide, unmatched = defaultdict(list), []
    for path in sorted(names):
        if not (match := matches.get(names[path])):
            unmatched.append(path)
        elif len(match.slide_ids) > 1:
            first, second = match.slide_ids[:2]
            raise SetupError(f"{path} fits both {first} and {second}; name it by its slide's whole ID")
        else:
            paths_of_slide[match.slide_ids[0]].append(path)
    if not paths_of_slide:
        *suffixes, last = _DRAWING_SUFFIXES + (MASK_SUFFIXES if is_mask else ())
        raise SetupError(f"{folder} has no {', '.join(suffixes)} or {last} file that is named after a slide")
    chosen = {}
    for slide_id, paths in paths_of_slide.items():
        first, *others = [path for path in paths if path in drawings] or paths
        if others:
            raise SetupError(f"{first} and {others[0]} both annotate {slide_id}; keep one in {folder}")
        chosen[slide_id] = files[first]
    return chosen, unmatched


def _rows_by_name(rows: Sequence[_RowT]) -> dict[str, list[_RowT]]:
    """Map each ID to the rows that have it now or, if there are none, to the rows that once had it."""
    present, former = defaultdict(list), defaultdict(list)
    for row in rows:
        present[row.slide_id].append(row)
        for name in row.former_ids:
            former[name].append(row)
    return {**former, **present}


def _tails(path: str) -> list[str]:
    """Return a path and each shorter ending of it, such as a/b/c, b/c and c."""
    tails = [path]
    while "/" in tails[-1]:
        tails.append(tails[-1].partition("/")[2])
    return tails


def _forms_of_name(name: str) -> Iterator[tuple[Closeness, str]]:
    """Yield the forms of a name to look for among the spellings of slide IDs, best first."""
    path = name.replace("\\", "/").removeprefix("./").strip("/")
    yield Closeness.EXACT, path
    yield Closeness.SHORTENED, path
    folded, *inner = _tails(path.casefold())
    yield Closeness.RESPELLED, folded
    yield Closeness.RESPELLED, _ADDED_BY_TOOLS.sub("", folded)
    yield from ((Closeness.LENGTHENED, tail) for tail in inner)


def _spellings(slide_id: str) -> dict[Closeness, set[str]]:
    """Return the spellings of a slide's ID that each level of match accepts."""
    path = unicodedata.normalize("NFC", slide_id)  # macOS stores accents apart from their letters.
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
        Closeness.EXACT: {path},
        Closeness.SHORTENED: shortened,
        Closeness.RESPELLED: respelled,
        Closeness.LENGTHENED: {path.casefold(), stem.casefold()},
    }
