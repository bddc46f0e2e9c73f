"""Open a slide, whatever its format."""

from collections.abc import Sequence

from stainops.errors import UnreadableError
from stainops.formats import faults, recognition
from stainops.formats.header_file import HeaderFile
from stainops.formats.plain import open_jpeg, open_png
from stainops.formats.slide import Slide
from stainops.formats.tiff import open_tiff
from stainops.storage import Entry

_READERS = {recognition.TIFF: open_tiff, recognition.PNG: open_png, recognition.JPEG: open_jpeg}


def open_slide(files: Sequence[Entry], mpp: float | None = None) -> Slide:
    """Open the slide held by `files`: one file, or the instances of a DICOM series.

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
    format = recognition.format_of(file)
    if format is None:
        raise UnreadableError("the file is in no image format that stainops knows; it may be damaged")
    if format == recognition.DICOM:
        from stainops.formats.dicom import open_dicom  # wsidicom takes long to import

        return open_dicom([file, *map(HeaderFile, files[1:])])
    if format not in _READERS:
        raise faults.not_read(format)
    with file.parsing():
        file.seek(0)
        return _READERS[format](file)
