"""The errors that stainops raises on purpose. Each message names the cause and what to do about it."""

import re
from collections.abc import Sequence


class StainopsError(Exception):
    """The base class of every error that stainops raises on purpose."""


class SetupError(StainopsError):
    """A command cannot start, because a setting, a cohort table or a dataset is invalid."""


class StorageError(StainopsError):
    """The storage refused a request, or the request still failed after retries."""


class MissingError(StorageError):
    """The file or object does not exist."""


class UnreadableError(StainopsError):
    """A slide's pixels cannot be read. The slide is marked `failed`, and the next run tries it again."""


class RejectedError(StainopsError):
    """A slide is readable but unsuitable, such as blank or not H&E. Runs skip it until it changes."""


class DamagedError(StainopsError):
    """A file that a run wrote is missing, corrupt or altered."""


def quote_first(names: Sequence[str], count: int = 3) -> str:
    """Quote the first `count` names for use in a message, adding "..." if there are more."""
    return ", ".join(map(repr, names[:count])) + (", ..." if len(names) > count else "")


def outdated_index_error(slide_id: str, what: str) -> SetupError:
    """Return the error for a tile index that is out of date. `what` says what happened to the slide."""
    return SetupError(f"the tile index is out of date: {slide_id} {what}; run `stainops tiles` again")


def counted(things: int | Sequence[str], plural: str, rest: str = "") -> str:
    """Return a count with its noun, and with the words that follow, in the singular if the count is 1.

    `things` is a number, or names of which the first few are quoted. `plural` must be regular. In `rest`,
    "[is|are]" gives the singular and the plural of a word.

    >>> counted(1, "patches"), counted(["a", "b"], "slides", "[is|are] held")
    ('1 patch', "2 slides ('a', 'b') are held")
    """
    count, names = (things, "") if isinstance(things, int) else (len(things), f"({quote_first(things)})")
    noun = re.sub(r"((?<=ch)|(?<=ss))es$|s$", "", plural) if count == 1 else plural
    rest = re.sub(r"\[([a-z ]*)\|([a-z ]*)\]", r"\1" if count == 1 else r"\2", rest)
    return " ".join(filter(None, [f"{count:,}", noun, names, rest]))
