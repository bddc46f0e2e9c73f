import pytest
from pydicom import uid

from tests.support.listings import TIFF, dicom


def test_a_dicom_series_is_one_slide_whatever_its_folder_holds(archive):
    archive.put(
        {
            "d/1.dcm": dicom(1, 250),
            "d/2.DCM": dicom(1, 1000),
            "d/3.dcm": dicom(1, 4000, "OVERVIEW"),
            "d/1.2.840.4": dicom(2, 500),
            "d/IM5": dicom(2, 125),
            "d/label.dcm": dicom(3, 300, "LABEL"),
            "d/ct.dcm": dicom(4, 512, sop_class=uid.CTImageStorage),
            "d/DICOMDIR": dicom(5, 1, sop_class=uid.MediaStorageDirectoryStorage),
            "d/cut.dcm": dicom(1, 60)[:150],
            "d/empty.dcm": b"",
            "d/other.svs": TIFF,
        }
    )
    assert archive.members() == {
        "d/2.DCM": ["2.DCM", "1.dcm"],
        "d/1.2.840.4": ["1.2.840.4", "IM5"],
        "d/cut.dcm": ["cut.dcm"],
        "d/empty.dcm": ["empty.dcm"],
        "d/other.svs": ["other.svs"],
    }
    assert archive.members(source="d/1.dcm") == {"2.DCM": ["2.DCM", "1.dcm"]}


def test_a_series_keeps_its_id_as_instances_arrive(local):
    versions = set()
    for name, width in [("b.dcm", 500), ("a.dcm", 1000), ("c.dcm", 250)]:
        local.put({name: dicom(1, width)})
        [slide] = local.slides()
        assert (slide.id, slide.url) == ("b.dcm", (local.root / "b.dcm").url)
        versions.add(slide.version)
    assert len(versions) == len(slide.files) == 3


def test_a_level_that_goes_bad_does_not_leave_a_coarser_slide_behind(local):
    local.put({"0.dcm": dicom(1, 1000), "1.dcm": dicom(1, 250)})
    [before] = local.slides()
    local.put({"0.dcm": b""})
    for _ in range(2):
        assert local.members() == {"0.dcm": ["0.dcm", "1.dcm"]}
    assert local.slides()[0].version != before.version


def test_a_series_may_span_folders_but_a_copy_is_another_slide(local):
    local.put({"s/0/i.dcm": dicom(1, 1000), "s/1/i.dcm": dicom(1, 250)})
    local.put({f"{folder}/{width}.dcm": dicom(2, width) for folder in ("t", "copy") for width in (800, 200)})
    assert local.members() == {
        "s/0/i.dcm": ["i.dcm", "i.dcm"],
        "t/800.dcm": ["800.dcm", "200.dcm"],
        "copy/800.dcm": ["800.dcm", "200.dcm"],
    }


def test_a_series_without_levels_is_named(local):
    local.put({"d/1.dcm": dicom(1, 300, "LABEL"), "d/2.dcm": dicom(1, 900, "OVERVIEW")})
    [slide] = local.slides()
    assert "only a label" in slide.fault


@pytest.mark.parametrize("marked", [True, False], ids=["levels marked as resampled", "unmarked"])
@pytest.mark.parametrize(
    "base", [b"", dicom(1, 1000)[:200], bytes(5000)], ids=["empty", "cut short", "zeroed"]
)
def test_a_series_whose_full_resolution_is_unreadable_fails_by_name(local, base, marked):
    coarser = {f"s/{width}.dcm": dicom(1, width, resampled=marked) for width in (500, 250)}
    local.put({"s/base.dcm": base, **coarser, "t/other.dcm": dicom(2, 800)})
    faults = {slide.id: slide.fault for slide in local.slides()}
    assert "s/base.dcm, which cannot be read" in faults["s/500.dcm"]
    assert faults["t/other.dcm"] is None
    assert "base.dcm" in local.slides("s/250.dcm")[0].fault

    local.put({"s/base.dcm": dicom(1, 1000)})
    assert [(len(slide.files), slide.fault) for slide in local.slides()] == [(3, None), (1, None)]


def test_a_damaged_file_spares_a_series_that_has_its_full_resolution(local):
    local.put({"s/0.dcm": dicom(1, 1000), "s/1.dcm": dicom(1, 250, resampled=True), "s/x.dcm": bytes(5000)})
    local.put({"t/0.dcm": dicom(2, 1000), "t/label.dcm": dicom(2, 300, "LABEL")[:200]})
    faults = {slide.id: slide.fault for slide in local.slides()}
    assert faults == dict.fromkeys(["s/0.dcm", "s/x.dcm", "t/0.dcm", "t/label.dcm"])
