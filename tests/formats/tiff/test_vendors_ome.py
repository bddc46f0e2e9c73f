import numpy as np
import pytest
import tifffile

from stainops.errors import RejectedError, UnreadableError
from tests.support.slide_files import label, opened, picture, shrink, whole

RGB = picture()
PLANES = RGB.transpose(2, 0, 1)
TILED = {"tile": (128, 128), "compression": "zlib"}
SCALE = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slide.ome.tif"


def test_a_pyramid_between_its_label_and_macro(path):
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(label(700, 700), metadata={"Name": "label image"}, **TILED)
        tiff.write(RGB, subifds=2, metadata={"Name": "macrophages"} | SCALE, **TILED)
        for factor in (2, 4):
            tiff.write(shrink(RGB, factor), subfiletype=1, **TILED)
        tiff.write(label(300, 220), metadata={"Name": "macro image"}, **TILED)
    slide = opened(path)
    assert (slide.format, slide.mpp) == ("OME-TIFF", 0.25)
    assert [level.downsample for level in slide.levels] == [1, 2, 4]
    assert np.array_equal(whole(slide), RGB)
    assert np.array_equal(whole(slide, 1), shrink(RGB, 2))


@pytest.mark.parametrize("names", [None, ["Red", "Green", "Blue"], ["B", "G", "R"]])
def test_brightfield_stored_as_three_channels(path, names):
    planes = PLANES[::-1] if names and names[0] == "B" else PLANES
    metadata = {"axes": "CYX"} | ({"Channel": {"Name": names}} if names else {})
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(planes, photometric="minisblack", subifds=1, metadata=metadata, **TILED)
        tiff.write(planes[:, ::2, ::2], photometric="minisblack", subfiletype=1, **TILED)
    slide = opened(path)
    assert np.array_equal(whole(slide), RGB)
    assert np.array_equal(whole(slide, 1), RGB[::2, ::2])


@pytest.mark.parametrize(
    ("planes", "channel"),
    [
        (PLANES, {"Name": ["DAPI", "FITC", "Cy5"]}),
        (np.where(PLANES > 195, PLANES, 5) // np.uint8([1, 9, 1])[:, None, None], {}),
        (PLANES[:2], {}),
        (np.concatenate([PLANES, PLANES]), {}),
    ],
    ids=["named dyes", "dark", "two", "six"],
)
def test_fluorescence_is_rejected(path, planes, channel):
    tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": "CYX", "Channel": channel})
    with pytest.raises(RejectedError, match="fluorescence"):
        opened(path)


@pytest.mark.parametrize("axes", ["ZYXS", "ZCYX", "CZYX"])
def test_a_z_stack_gives_its_middle_plane(path, axes):
    stack = np.stack([RGB[::-1], RGB, RGB[:, ::-1]])
    stored = stack.transpose(["ZYXC".index(axis) for axis in axes.replace("S", "C")])
    tifffile.imwrite(
        path, stored, photometric="rgb" if "S" in axes else "minisblack", metadata={"axes": axes}
    )
    assert np.array_equal(whole(opened(path)), RGB)


def test_a_second_scene_is_not_dropped_in_silence(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(RGB, metadata=dict(SCALE), **TILED)
        tiff.write(RGB[:110, :150], metadata=dict(SCALE), **TILED)
    with pytest.raises(UnreadableError, match="2 separate images"):
        opened(path)


def test_planes_in_another_file_are_refused_by_name(path):
    xml = (
        '<?xml version="1.0"?>'
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:1">'
        '<Image><Pixels DimensionOrder="XYCZT" SizeC="3" SizeZ="1" SizeT="1">'
        + "".join(
            f'<TiffData FirstC="{c}" IFD="0"><UUID>urn:uuid:{c + 1}</UUID></TiffData>' for c in range(3)
        )
        + "</Pixels></Image></OME>"
    )
    tifffile.imwrite(path, PLANES[0], description=xml, metadata=None)
    with pytest.raises(UnreadableError, match="several files"):
        opened(path)
