import numpy as np
import pytest
from pydicom import uid

from stainops.errors import RejectedError, UnreadableError
from stainops.formats.slide import Level
from tests.support.slide_files import difference, opened, openslide_pixels, picture, shrink, whole
from tests.support.slide_files.dicoms import item, write_instance, write_series
from tests.support.slide_files.tiffs import pad, tiles_of

RGB = picture(500, 300)
TILES = list(tiles_of(RGB))
PLACES = [(x, y) for y in range(0, 300, 128) for x in range(0, 500, 128)]


@pytest.mark.parametrize("codec", ["jpeg", "jpeg2000", "raw"])
def test_a_series_agrees_with_openslide(tmp_path, codec):
    paths = write_series(tmp_path, RGB, codec=codec)
    slide = opened(*paths)
    assert (slide.format, slide.mpp, slide.icc) == ("DICOM WSI", 0.25, "embedded, not applied")
    assert slide.levels == (Level(500, 300, 1), Level(125, 75, 4))
    for level in range(2):
        assert difference(whole(slide, level), openslide_pixels(paths[-1], level)) <= 1


@pytest.mark.parametrize("table", ["basic", "extended", "none"])
@pytest.mark.parametrize("codec", ["jpeg2000", "jpegls"])
def test_frames_are_found_with_any_table(tmp_path, table, codec):
    slide = opened(*write_series(tmp_path, RGB, codec=codec, table=table))
    assert np.array_equal(whole(slide), RGB)
    assert np.array_equal(whole(slide, 1), shrink(RGB, 4))


def test_sparse_tiles_in_any_order_and_at_any_focus(tmp_path):
    order = np.random.default_rng(0).permutation(range(1, len(TILES)))
    places = [(*PLACES[index], index / 10) for index in order]
    path = write_instance(
        tmp_path / "a.dcm", RGB, codec="raw", tiles=[TILES[i] for i in order], places=places
    )
    expected = RGB.copy()
    expected[:128, :128] = 255
    assert np.array_equal(whole(opened(path)), expected)


def test_tiles_off_the_grid_are_refused(tmp_path):
    path = write_instance(tmp_path / "a.dcm", RGB, tiles=TILES[:2], places=[(0, 0, 0), (120, 0, 0)])
    with pytest.raises(UnreadableError, match="overlap"):
        opened(path)


def test_a_z_stack_gives_its_middle_plane(tmp_path):
    planes = [RGB[::-1], RGB, RGB[:, ::-1]]
    tiles = [tile for plane in planes for tile in tiles_of(plane)]
    full = write_instance(tmp_path / "full.dcm", RGB, codec="raw", tiles=tiles, TotalPixelMatrixFocalPlanes=3)
    places = [(*place, z) for z in range(3) for place in PLACES]
    sparse = write_instance(tmp_path / "sparse.dcm", RGB, codec="raw", tiles=tiles, places=places)
    apart = [
        write_instance(
            tmp_path / f"{z}.dcm",
            planes[z],
            codec="raw",
            TotalPixelMatrixOriginSequence=[item(ZOffsetInSlideCoordinateSystem=z)],
        )
        for z in (1, 2, 0)
    ]
    for paths in ([full], [sparse], apart):
        assert np.array_equal(whole(opened(*paths)), RGB)


def test_a_concatenation_needs_all_its_parts(tmp_path):
    parts = [
        write_instance(
            tmp_path / f"{first}.dcm",
            RGB,
            codec="raw",
            tiles=TILES[first : first + 5],
            ConcatenationUID="1.2.4",
            SOPInstanceUIDOfConcatenationSource="1.2.5",
            ConcatenationFrameOffsetNumber=first,
        )
        for first in (5, 0, 10)
    ]
    assert np.array_equal(whole(opened(*parts)), RGB)
    for missing in parts:
        with pytest.raises(UnreadableError, match="missing"):
            opened(*(part for part in parts if part != missing))


def test_a_second_region_is_not_dropped_in_silence(tmp_path):
    paths = write_instance(tmp_path / "a.dcm", RGB), write_instance(tmp_path / "b.dcm", RGB[:150, :250])
    with pytest.raises(UnreadableError, match="several scanned regions"):
        opened(*paths)


def test_a_label_never_passes_for_the_slide(tmp_path):
    with pytest.raises(UnreadableError, match="no scan"):
        opened(write_series(tmp_path, RGB)[0])


def test_other_dicom_fails_by_name(tmp_path):
    with pytest.raises(UnreadableError, match="not a whole-slide image"):
        opened(write_instance(tmp_path / "a.dcm", RGB, SOPClassUID=uid.CTImageStorage))


def test_monochrome_is_rejected(tmp_path):
    grey = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}
    path = write_instance(tmp_path / "a.dcm", RGB, codec="raw", tiles=[t[..., 0] for t in TILES], **grey)
    with pytest.raises(RejectedError, match="greyscale"):
        opened(path)


@pytest.mark.parametrize("side", [700, 900_000, 2**31])
def test_a_size_that_the_frames_do_not_fill_is_refused(tmp_path, side):
    path = write_instance(tmp_path / "a.dcm", RGB, TotalPixelMatrixColumns=side, TotalPixelMatrixRows=side)
    with pytest.raises(UnreadableError, match="claims"):
        opened(path)


@pytest.mark.parametrize("codec", ["ict", "aperio"])
def test_ybr_ict_is_converted_once_whether_or_not_the_stream_asks_for_it(tmp_path, codec):
    assert difference(whole(opened(write_instance(tmp_path / "a.dcm", RGB, codec=codec))), RGB) <= 6


def write_channels(path, planes, names, codec="raw", **options):
    return write_instance(
        path,
        planes[0],
        codec=codec,
        tiles=[tile[..., 0].copy() for plane in planes for tile in tiles_of(plane)],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        OpticalPathSequence=[item(OpticalPathIdentifier=name) for name in names],
        **options,
    )


@pytest.mark.parametrize(("names", "codec"), [("123", "raw"), (["R", "G", "B"], "jpeg2000")])
def test_brightfield_stored_as_three_grey_instances(tmp_path, names, codec):
    paths = [
        write_channels(
            tmp_path / f"{c}-{factor}.dcm", [shrink(RGB, factor)[..., c:]], [names[c]], codec, mpp=factor
        )
        for c in (2, 0, 1)
        for factor in (1, 2)
    ]
    slide = opened(*paths)
    assert np.array_equal(whole(slide), RGB)
    assert np.array_equal(whole(slide, 1), shrink(RGB, 2))


def test_three_optical_paths_are_brightfield_only_if_they_are_bright(tmp_path):
    planes = [RGB[..., c:] for c in range(3)]
    assert np.array_equal(whole(opened(write_channels(tmp_path / "a.dcm", planes, "123"))), RGB)
    with pytest.raises(RejectedError, match="fluorescence"):
        opened(write_channels(tmp_path / "b.dcm", [plane // 4 for plane in planes], "123"))


def test_padded_levels_take_their_scale_from_the_pixel_spacing(tmp_path):
    rgb, factors = picture(896, 384), (1, 2, 4, 8, 16, 32)
    paths = [
        write_instance(tmp_path / f"{factor}.dcm", pad(shrink(rgb, factor)), codec="raw", mpp=4 * factor)
        for factor in factors[::-1]
    ]
    slide = opened(*paths)
    assert slide.levels == tuple(Level(896 // factor, 384 // factor, factor) for factor in factors)
    for level, factor in enumerate(factors):
        assert np.array_equal(whole(slide, level), shrink(rgb, factor))
