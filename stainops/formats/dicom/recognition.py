"""Recognition of the slide that a DICOM file belongs to, from the start of its header."""

from pydicom import Dataset, config, uid
from pydicom.filereader import read_partial
from pydicom.tag import Tag

from stainops.errors import UnreadableError
from stainops.formats.header_file import HeaderFile
from stainops.formats.recognition import DICOM, OTHER_DICOM, FormatInfo

_OPTICAL_PATHS = Tag("OpticalPathSequence")

# Otherwise pydicom quotes each nonstandard value in a warning, and the value may be a patient's name.
config.settings.reading_validation_mode = config.IGNORE


def read_header(file: HeaderFile) -> Dataset:
    """Return a DICOM header up to the optical paths, which precede the large ICC profile and the frames."""
    file.seek(0)
    return read_partial(file, lambda tag, *_: tag >= _OPTICAL_PATHS, defer_size=1024)  # type: ignore[arg-type]


def identify(file: HeaderFile) -> FormatInfo | None:
    """Return the format and series of a DICOM file, or None for a DICOMDIR.

    A damaged file is returned as a slide with no series, so that it is reported when it is opened.
    """
    try:
        with file.translate_errors():
            return identity_of(read_header(file))
    except UnreadableError:
        return FormatInfo(DICOM)


def identity_of(header: Dataset) -> FormatInfo | None:
    """Return the format and series of a DICOM file from its header, or None for a DICOMDIR."""
    kind = header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID
    if kind == uid.MediaStorageDirectoryStorage:
        return None
    if kind != uid.VLWholeSlideMicroscopyImageStorage:
        return FormatInfo(OTHER_DICOM)
    return FormatInfo(
        DICOM,
        str(header.SeriesInstanceUID),
        is_volume=header.ImageType[2] == "VOLUME",
        width=int(header.TotalPixelMatrixColumns),
        is_resampled="RESAMPLED" in header.ImageType,
    )
