"""What to say about a file that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager

from stainops.errors import RejectedError, StainopsError, UnreadableError


def truncated() -> UnreadableError:
    return UnreadableError("the file is truncated: it ends before its data does; copy it again")


def damaged(cause: str) -> UnreadableError:
    return UnreadableError(f"the file is damaged: {cause}; copy or scan the slide again")


def not_read(format: str) -> UnreadableError:
    return UnreadableError(f"stainops does not read {format}; convert it to OME-TIFF or DICOM WSI")


def greyscale() -> RejectedError:
    return RejectedError("the image is greyscale, as fluorescence is, and H&E needs colour")


def fluorescence() -> RejectedError:
    return RejectedError("the image has fluorescence or other channels, not the RGB of brightfield H&E")


@contextmanager
def as_damage(cause: str) -> Iterator[None]:
    """Put `cause` in the place of a library's exception, whose text may quote patient data from the file."""
    try:
        yield
    except (StainopsError, MemoryError, ImportError):
        raise
    except Exception:  # noqa: BLE001 - a parser that is fed damaged bytes can raise anything
        raise damaged(cause) from None
