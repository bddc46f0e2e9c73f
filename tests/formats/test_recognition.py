import pytest
from PIL import Image
from pydicom import uid

from stainops.errors import UnreadableError
from stainops.formats.recognition import SLIDE_SUFFIXES, FormatInfo
from stainops.slides.opening import recognise
from stainops.storage import Location
from tests.support.slide_files import opened, picture
from tests.support.slide_files.dicoms import SERIES, write_instance, write_series

RGB = picture(200, 160)


def recognised(path):
    return recognise(Location.parse(path).entry())


@pytest.mark.parametrize("format", ["TIFF", "PNG", "JPEG"])
def test_content_decides(tmp_path, format):
    Image.fromarray(RGB).save(tmp_path / "a.svs", format)
    assert recognised(tmp_path / "a.svs") == FormatInfo(format)
    assert opened(tmp_path / "a.svs").format == format


@pytest.mark.parametrize("content", [b"", b"II", b"slide,centre\n" * 50, b"BMI,age\n"])
def test_other_files_are_nothing(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert recognised(tmp_path / "a") is None


def test_dicom_instances_name_their_series(tmp_path):
    assert [recognised(path) for path in write_series(tmp_path, RGB)] == [
        FormatInfo("DICOM WSI", SERIES, is_volume=False, width=96),
        FormatInfo("DICOM WSI", SERIES, is_volume=True, width=50),
        FormatInfo("DICOM WSI", SERIES, is_volume=True, width=200),
    ]


def test_dicom_that_is_no_slide(tmp_path):
    assert (
        recognised(write_instance(tmp_path / "DICOMDIR", RGB, SOPClassUID=uid.MediaStorageDirectoryStorage))
        is None
    )
    assert (
        "not a whole-slide"
        in recognised(write_instance(tmp_path / "a", RGB, SOPClassUID=uid.CTImageStorage)).format
    )


def test_damaged_dicom_stands_alone(tmp_path):
    path = write_instance(tmp_path / "a.dcm", RGB)
    path.write_bytes(path.read_bytes()[:300])
    assert recognised(path) == FormatInfo("DICOM WSI")


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.vsi", b"II*\0", "VSI"),
        ("a.tif", b"II*\0\0\1\0\0\x18\0IS", "VSI"),
        ("a.tif", b'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">', "iSyntax"),
        ("a.isyntax", b"?", "iSyntax"),
        ("a.bif", b"?", "BIF"),
    ],
)
def test_formats_that_are_not_read_fail_by_name(tmp_path, name, content, format):
    path = tmp_path / name
    path.write_bytes(content + bytes(200))
    assert path.suffix.lower() in SLIDE_SUFFIXES
    assert format in recognised(path).format
    with pytest.raises(UnreadableError, match=f"does not read .*{format}"):
        opened(path)
