"""Recognise and open a slide, whatever its format."""

from collections.abc import Sequence

from stainops.errors import UnreadableError
from stainops.formats import faults
from stainops.formats.header_file import HeaderFile
from stainops.formats.library import LibrarySlide
from stainops.formats.recognition import CZI, DICOM, JPEG, MIRAX, PNG, TIFF, VMS, VMU, FormatInfo, format_of
from stainops.formats.slide import Box, Slide
from stainops.formats.staging import StagedFiles, mirax_files, vms_files
from stainops.storage import Entry


def recognise(entry: Entry) -> FormatInfo | None:
    """Identify a file's format from its header, or return None if it is not an image or a slide.

    Only `StorageError` is raised. Damage to the file is reported when the slide is opened.
    """
    file = HeaderFile(entry)
    format = format_of(file)
    if format == DICOM:
        from stainops.formats.dicom.recognition import identify

        return identify(file)
    return FormatInfo(format) if format else None


def open_slide(files: Sequence[Entry], mpp: float | None = None, *, header_only: bool = False) -> Slide:
    """Open a slide in any supported format.

    Args:
        files: The slide's source: a single file, a DICOM series, or a main file followed by its parts.
        mpp: The micrometres per pixel, usually from the cohort table, to use instead of the file's own.
        header_only: Whether to leave a PNG or JPEG undecoded, so that damage shows only when it is read.

    Raises:
        UnreadableError: If the source is empty, damaged or in an unsupported format.
        RejectedError: If the image has no RGB colours.
        StorageError: If a file cannot be read from storage.
    """
    file = HeaderFile(files[0])
    if file.size == 0:
        raise UnreadableError("the file is empty; copy it again")
    format = format_of(file)
    if format is None:
        raise UnreadableError("the file is in no image format that stainops knows; it may be damaged")
    with file.translate_errors():
        slide = _open_as(format, file, files)
        if format in (PNG, JPEG) and not header_only:
            # Only decoding shows that the file is complete. The pixels stay cached for the next read.
            slide.read(0, Box(0, 0, 1, 1))
    slide.mpp = mpp or slide.mpp
    return slide


def _open_as(format: str, file: HeaderFile, files: Sequence[Entry]) -> Slide:
    """Open a slide with the reader for `format`, which is imported only now because several load slowly."""
    if format == TIFF:
        from stainops.formats.tiff.opening import open_tiff

        return open_tiff(file)
    if format in (PNG, JPEG):
        from stainops.formats.plain import open_jpeg, open_png

        return open_png(file) if format == PNG else open_jpeg(file)
    if format == DICOM:
        from stainops.formats.dicom.series import open_dicom

        return open_dicom([file, *map(HeaderFile, files[1:])])
    if format in (MIRAX, VMS, VMU):
        from stainops.formats.library import OpenSlideReader

        staged = mirax_files(files) if format == MIRAX else vms_files(files)
        return LibrarySlide(format, staged, OpenSlideReader)
    if format == CZI:
        try:
            from stainops.formats.czi import CziReader
        except ModuleNotFoundError:
            raise UnreadableError("reading Zeiss CZI needs an extra; install `stainops[czi]`") from None
        return LibrarySlide(format, StagedFiles({"slide.czi": file.entry}), CziReader)
    raise faults.unsupported_format(format)
