"""The errors that stainops raises on purpose. Each message names the cause and what to do about it."""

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


def counted(names: Sequence[str], plural: str) -> str:
    """Return the number of names and the first few, for a message: "5 slides ('a', 'b', 'c', ...)"."""
    return f"{len(names):,} {plural} ({quote_first(names)})"
