"""Digests of values. Datasets store them, so the digest of a value must never change."""

import hashlib
import re
from collections.abc import Sequence
from typing import Literal, TypeAlias

Value: TypeAlias = "str | int | float | Sequence[Value] | None"

# These are Unicode 14's control, format, separator, surrogate and private-use characters. They are listed
# here because Python's own idea of what is printable changes with its version.
_UNPRINTABLE = (
    "\x00-\x1f\x7f-\xa0\xad\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u1680\u180e\u2000-\u200f"
    "\u2028-\u202f\u205f-\u206f\u3000\ud800-\uf8ff\ufeff\ufff9-\ufffb\U000110bd\U000110cd"
    "\U00013430-\U00013438\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0001-\U000e007f"
    "\U000f0000-\U0010ffff"
)
_ESCAPED = re.compile(f"[\\\\{_UNPRINTABLE}]")


def digest(value: "Value | bytes", algorithm: Literal["blake2b", "sha256"] = "blake2b") -> str:
    """Return the hex digest of bytes, of a text, or of nested tuples and lists of texts and numbers.

    Use the default algorithm, which gives 24 digits, unless datasets already hold the digest as SHA-256.
    """
    if not isinstance(value, bytes):
        value = (value if isinstance(value, str) else _literal(value)).encode(errors="surrogateescape")
    hashed = hashlib.sha256(value) if algorithm == "sha256" else hashlib.blake2b(value, digest_size=12)
    return hashed.hexdigest()


def _literal(value: Value) -> str:
    """Write a value as a Python literal, by fixed rules that no upgrade of Python or NumPy can alter."""
    match value:
        case str():
            text = _ESCAPED.sub(lambda match: match[0].encode("unicode_escape").decode(), value)
            return f'"{text}"' if "'" in text and '"' not in text else "'" + text.replace("'", "\\'") + "'"
        case None | int() | float():
            return format(value)
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case tuple():
            return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    raise TypeError(f"a {type(value).__name__} has no digest")
