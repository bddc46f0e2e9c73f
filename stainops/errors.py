"""Every error that stainops raises on purpose. A message names the cause and what to do about it."""

from collections.abc import Sequence


def some(names: Sequence[str], count: int = 3) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:count])) + (", ..." if len(names) > count else "")


class StainopsError(Exception):
    """Base of all errors below."""


class SetupError(StainopsError):
    """A command cannot start: a setting, a cohort table or a dataset is not what it must be."""


class StorageError(StainopsError):
    """Storage refused a request, or kept failing it."""


class MissingError(StorageError):
    """The file or object does not exist."""


class UnreadableError(StainopsError):
    """A slide's pixels cannot be read as asked. The slide has `failed`, and the next run tries again."""


class RejectedError(StainopsError):
    """A slide is readable but unsuitable, such as blank or not H&E. It is left alone until it changes."""


class DamagedError(StainopsError):
    """Something that a run wrote is no longer as it was written."""


def outdated_index(slide_id: str, what: str) -> SetupError:
    """Return the error for a tile index that no longer fits a slide. `what` says what became of the slide."""
    return SetupError(f"the tile index is out of date: {slide_id} {what}; run `stainops tiles` again")
