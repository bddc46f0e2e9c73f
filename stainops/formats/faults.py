"""The errors that several readers raise. Each function returns an exception for its caller to raise."""

from stainops.errors import RejectedError, UnreadableError


def truncated() -> UnreadableError:
    return UnreadableError("the file is truncated: it ends before its data does; copy it again")


def damaged(cause: str) -> UnreadableError:
    return UnreadableError(f"the file is damaged: {cause}; copy or scan the slide again")


def unsupported_format(format: str) -> UnreadableError:
    """Return the error for a format, or a variant of one, that stainops does not support."""
    return UnreadableError(f"stainops does not read {format}; convert it to OME-TIFF or DICOM WSI")


def missing_scan() -> UnreadableError:
    """Return the error for a slide that has only associated images, such as a label."""
    return UnreadableError("the slide has a label or an overview, but no scan; copy or export all of it")


def several_images(count: int) -> UnreadableError:
    return UnreadableError(f"the slide holds {count} separate images; save each as a file of its own")


def greyscale() -> RejectedError:
    return RejectedError("the image is greyscale, as fluorescence is, and H&E needs colour")


def fluorescence() -> RejectedError:
    return RejectedError("the image has fluorescence or other channels, not the RGB of brightfield H&E")
