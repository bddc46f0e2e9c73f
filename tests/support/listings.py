"""Archives of files that are only headers, which is all that a listing reads."""

import io
import json

from pydicom import Dataset, FileMetaDataset, uid

from stainops.archive.listing import list_slides
from stainops.storage import Location, concurrently

TIFF = b"II*\0" + bytes(60)
JPEG = b"\xff\xd8\xff\xe0" + bytes(60)


def dicom(series, width, kind="VOLUME", sop_class=uid.VLWholeSlideMicroscopyImageStorage, resampled=False):
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    header.SOPClassUID, header.SOPInstanceUID = sop_class, f"1.2.{series}.{width}"
    header.SeriesInstanceUID = f"1.2.826.{series}"
    header.ImageType = ["ORIGINAL", "PRIMARY", kind, "RESAMPLED" if resampled else "NONE"]
    header.TotalPixelMatrixColumns = width
    file = io.BytesIO()
    header.save_as(file, enforce_file_format=True)
    return file.getvalue()


class Archive:
    """A SOURCE, and the header_cache that runs on it pass on as JSON."""

    def __init__(self, url):
        self.root, self.header_cache = Location.parse(url), {}

    def put(self, files):
        files = files if isinstance(files, dict) else dict.fromkeys(files, TIFF)
        concurrently(lambda key: (self.root / key).write(files[key]), files)

    def slides(self, source=None, exclude=None):
        self.header_cache = json.loads(json.dumps(self.header_cache))
        return list_slides(
            self.root / source if source else self.root, exclude=exclude, header_cache=self.header_cache
        )

    def ids(self, **options):
        return [slide.id for slide in self.slides(**options)]

    def members(self, **options):
        return {slide.id: [file.location.name for file in slide.files] for slide in self.slides(**options)}
