"""Slide IDs: which paths under SOURCE can serve as one, and which of them a user's glob means."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

OUTPUT_SUFFIX = ".zarr"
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


def fitting(slide_ids: Collection[str], glob: str, *, or_name: bool = False) -> set[str]:
    """The IDs that fit a glob or, if `or_name`, whose file names do.

    Text that spells out an ID or a name is no glob: "a[1].svs" must not also mean "a1.svs".
    """
    names = {i: (i, i.rpartition("/")[2]) if or_name else (i,) for i in slide_ids}
    spelt_out = {i for i in slide_ids if glob in names[i]}
    return spelt_out or {i for i in slide_ids if any(fnmatchcase(name, glob) for name in names[i])}
