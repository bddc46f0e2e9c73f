"""Recognise and open a slide, whatever its format."""

from collections.abc import Sequence

from stainops.errors import UnreadableError
from stainops.formats import faults
from stainops.formats.header_file import HeaderFile
from stainops.formats.library import LibrarySlide
from stainops.formats.recognition import CZI, DICOM, JPEG, MIRAX, PNG, TIFF, VMS, VMU, Recognised, format_of
from stainops.formats.slide import Slide
from stainops.formats.staging import StagedFiles, staged_mirax, staged_vms
from stainops.storage import Entry


def recognise(entry: Entry) -> Recognised | None:
    """None if the file is no image or slide at all. Raises only `StorageError`: damage shows at open."""
    file = HeaderFile(entry)
    format = format_of(file)
    if format == DICOM:
        from stainops.formats.dicom.recognition import identify

        return identify(file)
    return Recognised(format) if format else None


def open_slide(files: Sequence[Entry], mpp: float | None = None) -> Slide:
    """Open the slide held by `files`: one file, a DICOM series, or a main file and its parts.

    `mpp`, from the cohort table, takes the place of the file's own. Raises `UnreadableError`,
    `RejectedError` for an image without RGB colours, or `StorageError`.
    """
    slide = _open(files)
    slide.mpp = mpp or slide.mpp
    return slide


def _open(files: Sequence[Entry]) -> Slide:
    file = HeaderFile(files[0])
    if file.size == 0:
        raise UnreadableError("the file is empty; copy it again")
    format = format_of(file)
    if format is None:
        raise UnreadableError("the file is in no image format that stainops knows; it may be damaged")
    with file.parsing():
        return _read(format, file, files)


def _read(format: str, file: HeaderFile, files: Sequence[Entry]) -> Slide:
    """Each reader is imported when it is needed, as several take a good part of a second."""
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

        staged = staged_mirax(files) if format == MIRAX else staged_vms(files)
        return LibrarySlide(format, staged, OpenSlideReader)
    if format == CZI:
        try:
            from stainops.formats.czi import CziReader
        except ModuleNotFoundError:
            raise UnreadableError("reading Zeiss CZI needs an extra; install `stainops[czi]`") from None
        return LibrarySlide(format, StagedFiles({"slide.czi": file.entry}), CziReader)
    raise faults.not_read(format)
