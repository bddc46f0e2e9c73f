"""The names and cells that `share` writes, chosen so that pandas and spreadsheets read them as they are."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from stainops.digests import digest

_FORMULA = re.compile(r"[=+\-@'\s]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
# pandas takes these for an empty cell, even in a column that it is told to read as text.
_MISSING = re.compile(r"#N/A( N/A)?|#NA|-?1\.#(IND|QNAN)|-?(NaN|nan)|<NA>|N/A|n/a|NA|NULL|null|None")
_NOT_TEXT = re.compile(rf"\s*({_NUMBER.pattern}|{_MISSING.pattern}|inf|infinity|true|false)\s*", re.I)
_AWKWARD = re.compile(r"[\\\x00-\x1f\ud800-\udfff]")
_MAX_NAME_BYTES = 200  # A file's name may have 255, and the tools add to it.


def flat_names(paths: Mapping[str, str], *, has_extension: bool) -> dict[str, str]:
    """Return a name for each slide that differs from all others, even where case is ignored.

    The name is the stem of the slide's path. Slides whose stems collide get their folders in front of it,
    then their extensions behind it, and at last a digest of their ID.

    Args:
        paths: The path of each slide, by slide ID.
        has_extension: Whether the tool's tables write an extension after the name. If they do not, a name
            that pandas would not read as text gets a prefix.
    """
    choices = {
        slide_id: [_as_name(text, has_extension) for text in _candidates(slide_id, path)]
        for slide_id, path in paths.items()
    }
    while True:
        counts = Counter(_folded(names[0]) for names in choices.values())
        colliding = [names for names in choices.values() if counts[_folded(names[0])] > 1 and len(names) > 1]
        if not colliding:
            return {slide_id: names[0] for slide_id, names in choices.items()}
        for names in colliding:
            del names[0]


def as_cell(text: str) -> str:
    """Return a user's text, after an apostrophe if it would be run as a formula or read as empty."""
    is_misread = (_FORMULA.match(text) and not _NUMBER.fullmatch(text)) or _MISSING.fullmatch(text)
    return f"'{text}" if is_misread else text


def csv_bytes(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return a table as UTF-8 CSV, in which None is an empty cell."""
    text = io.StringIO()
    csv.writer(text).writerows([headings, *rows])
    return text.getvalue().encode(errors="backslashreplace")


def _candidates(slide_id: str, path: str) -> list[str]:
    file = PurePosixPath(path)
    # TRIDENT takes .ome.tif for one extension, and STAMP does not, so each gets a link with a plain one.
    stem = re.sub(r"(?<=.)\.ome$", "", file.stem, flags=re.I)
    with_folders = "_".join([*file.parent.parts, stem])
    with_extension = "_".join([with_folders, *file.name.removeprefix(stem).split(".")[1:]])
    return [stem, with_folders, with_extension, f"{stem[:40]}_{digest(slide_id)[:12]}"]


def _as_name(text: str, has_extension: bool) -> str:
    name = _AWKWARD.sub("_", text).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    needs_prefix = _FORMULA.match(name) or name[0] == "." or (not has_extension and _NOT_TEXT.fullmatch(name))
    return f"slide_{name}" if needs_prefix else name


def _folded(name: str) -> str:
    """Return a name as the file systems of macOS and Windows compare it."""
    return unicodedata.normalize("NFC", name).casefold()
