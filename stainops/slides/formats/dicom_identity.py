"""Which slide a DICOM file belongs to, from the start of its header."""

import warnings

from pydicom import uid
from pydicom.filereader import read_partial
from pydicom.tag import Tag

from stainops.errors import UnreadableError
from stainops.slides.formats.header_file import HeaderFile
from stainops.slides.formats.recognition import DICOM, OTHER_DICOM, Identity

_LAST_NEEDED = Tag("TotalPixelMatrixColumns")  # ahead of the ICC profile and the list of frames


def identify(file: HeaderFile) -> Identity | None:
    try:
        with file.parsing(), warnings.catch_warnings(action="ignore"):
            file.seek(0)
            header = read_partial(file, lambda tag, *_: tag > _LAST_NEEDED, defer_size=1024)  # type: ignore[arg-type]
            kind = header.file_meta.MediaStorageSOPClassUID
            if kind == uid.MediaStorageDirectoryStorage:
                return None
            if kind != uid.VLWholeSlideMicroscopyImageStorage:
                return Identity(OTHER_DICOM, header.get("SeriesInstanceUID"), is_volume=False)
            is_volume = header.ImageType[2] == "VOLUME"
            return Identity(
                DICOM, str(header.SeriesInstanceUID), is_volume, int(header.TotalPixelMatrixColumns)
            )
    except UnreadableError:
        return Identity(DICOM)
