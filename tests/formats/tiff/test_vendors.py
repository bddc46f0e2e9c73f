"""Constructed files of each vendor. Where OpenSlide opens one, that also checks the construction."""

import numpy as np
import openslide
import pytest
import tifffile
from tiffslide import TiffSlide

from stainops.errors import RejectedError, UnreadableError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Level
from tests.support.slide_files import (
    difference,
    label,
    opened,
    openslide_origin,
    openslide_pixels,
    picture,
    shrink,
    whole,
)
from tests.support.slide_files.ndpi import write_ndpi
from tests.support.slide_files.stitched import write_ventana
from tests.support.slide_files.tiffs import (
    JPEG,
    drop_tile,
    write_argos,
    write_philips,
    write_pyramid,
    write_scn,
    write_svs,
)

RGB = picture(640, 384)


def assert_as_openslide(slide, path, vendor):
    with openslide.OpenSlide(path) as theirs:
        assert theirs.properties["openslide.vendor"] == vendor
        assert slide.mpp == pytest.approx(float(theirs.properties["openslide.mpp-x"]))
    assert difference(whole(slide), openslide_pixels(path)) <= 1


@pytest.mark.parametrize("compression", [7, 33003, 33005])
def test_aperio(tmp_path, compression):
    path = write_svs(tmp_path / "misnamed.png", RGB, compression)
    slide = opened(path)
    assert slide.format == "Aperio SVS"
    assert slide.levels == (Level(640, 384, 1), Level(160, 96, 4))
    assert_as_openslide(slide, path, "aperio")
    assert np.abs(whole(slide).astype(int) - RGB).mean() < 1


@pytest.mark.parametrize(("stated", "mpp"), [("0,4990", 0.499), ("0", None), ("1000", None), (None, None)])
def test_aperio_scale(tmp_path, stated, mpp):
    assert opened(write_svs(tmp_path / "a.svs", RGB, mpp=stated)).mpp == mpp


def test_an_icc_profile_is_recorded_and_changes_no_pixel(tmp_path):
    plain = opened(write_svs(tmp_path / "a.svs", RGB))
    profiled = opened(write_svs(tmp_path / "b.svs", RGB, iccprofile=bytes(range(256)) * 8))
    assert (plain.icc, profiled.icc) == (None, "embedded, not applied")
    assert np.array_equal(whole(plain), whole(profiled))


def test_hamamatsu(tmp_path):
    path = write_ndpi(tmp_path / "a.ndpi", {0: RGB})
    slide = opened(path)
    assert slide.format == "Hamamatsu NDPI"
    assert [level.downsample for level in slide.levels] == [1, 2, 8]
    assert_as_openslide(slide, path, "hamamatsu")
    assert difference(whole(slide, 2), shrink(RGB, 8)) <= 12


@pytest.mark.parametrize("start", [16, 2**32 - 20_000, 2**32 + 16])
def test_hamamatsu_at_any_size_gives_the_plane_in_focus(tmp_path, start):
    path = write_ndpi(tmp_path / "renamed.tif", {-1200: RGB[::-1], 0: RGB, 1200: RGB[:, ::-1]}, start)
    slide = opened(path)
    assert len(slide.levels) == 3
    assert difference(whole(slide), RGB) <= 6


@pytest.mark.parametrize("factors", [(1, 2, 4, 8), (1, 4)])
def test_philips_levels_line_up_despite_their_padding(tmp_path, factors):
    path = write_philips(tmp_path / "a.tiff", RGB, factors)
    slide = opened(path)
    assert (slide.format, slide.mpp) == ("Philips TIFF", pytest.approx(0.243))
    assert slide.levels == tuple(Level(640 // factor, 384 // factor, factor) for factor in factors)
    assert np.array_equal(whole(slide), openslide_pixels(path))
    for factor in (2, 4, 8, 16):
        (scaled,) = read_scaled(slide, factor, [Box(0, 0, 640 // factor, 384 // factor)])
        assert np.abs(scaled.astype(int) - shrink(RGB, factor)).mean() < 5
    assert (slide.read(1, Box(slide.levels[1].width, 0, 8, 8)) == 255).all()


def test_philips_leaves_out_tiles_of_glass(tmp_path):
    path = write_philips(tmp_path / "a.tiff", RGB)
    drop_tile(path, 0)
    pixels = whole(opened(path))
    assert (pixels[:128, :128] == 255).all()
    assert np.array_equal(pixels, openslide_pixels(path))


def test_leica_regions_lie_where_openslide_puts_them(tmp_path):
    other = picture(400, 512, seed=1)
    path = write_scn(tmp_path / "a.scn", [(RGB, 100, 60), (other, 1200, 900)])
    slide = opened(path)
    assert (slide.format, slide.mpp) == ("Leica SCN", 0.5)
    assert slide.levels == (Level(2048, 1536, 1), Level(512, 384, 4))
    assert np.array_equal(whole(slide), openslide_pixels(path))
    assert difference(slide.read(0, Box(1200, 900, 400, 512)), other) <= 12
    assert np.abs(whole(slide, 1).astype(int) - shrink(whole(slide), 4)).mean() < 1


def test_a_leica_overview_of_part_of_the_glass_is_no_region(tmp_path):
    path = write_scn(tmp_path / "a.scn", [(label(), 1, 1, 8000), (RGB, 100, 60)])
    with pytest.raises(ValueError, match="vary too much"):
        _ = TiffSlide(path).properties
    assert np.array_equal(whole(opened(path)), whole(opened(write_scn(tmp_path / "b.scn", [(RGB, 100, 60)]))))


def test_leica_fluorescence_is_rejected(tmp_path):
    with pytest.raises(RejectedError, match="fluorescence"):
        opened(write_scn(tmp_path / "a.scn", [(RGB, 8, 8)], illumination="fluorescence"))


def test_a_leica_macro_never_passes_for_the_slide(tmp_path):
    with pytest.raises(UnreadableError, match="no scan"):
        opened(write_scn(tmp_path / "a.scn", []))


def test_ventana_whose_tiles_do_not_overlap(tmp_path):
    path = write_ventana(tmp_path / "a.bif", RGB, overlap=0)
    slide = opened(path)
    assert (slide.format, slide.mpp, len(slide.levels)) == ("Ventana TIFF", 0.25, 2)
    assert_as_openslide(slide, path, "ventana")


@pytest.mark.parametrize("count", [1, 3, 4])
def test_an_argos_z_stack_gives_the_plane_that_openslide_does(tmp_path, count):
    path = write_argos(tmp_path / "a.avs", [np.roll(RGB, 50 * z, axis=1) for z in range(count)])
    slide = opened(path)
    assert (slide.format, len(slide.levels)) == ("ARGOS AVS", 2)
    assert_as_openslide(slide, path, "argos")
    assert np.array_equal(whole(slide, 1), openslide_pixels(path, 1))


def test_an_ndpi_level_whose_jpeg_is_a_pixel_smaller_than_its_tags_say(tmp_path):
    slide = opened(write_ndpi(tmp_path / "a.ndpi", {0: RGB}, overstated=1))
    sound = opened(write_ndpi(tmp_path / "b.ndpi", {0: RGB}))
    assert [level.downsample for level in slide.levels] == [1, 2, 8]
    for level, size in enumerate(sound.levels):
        assert np.array_equal(slide.read(level, Box(0, 0, size.width, size.height)), whole(sound, level))


def test_levels_that_tiffslide_misses_in_a_converted_svs_are_found(tmp_path):
    path = tmp_path / "a.svs"
    with tifffile.TiffWriter(path) as tiff:
        for factor in (1, 2, 4, 8, 16):
            tiff.write(
                shrink(RGB, factor), description="Aperio |MPP = 0.5", subfiletype=int(factor > 1), **JPEG
            )
    assert TiffSlide(path).level_count == 1
    assert [level.downsample for level in opened(path).levels] == [1, 2, 4, 8, 16]


def test_scales_that_tiffslide_gets_wrong(tmp_path):
    philips, stack = write_philips(tmp_path / "a.tiff", RGB), write_argos(tmp_path / "a.avs", [RGB, RGB])
    assert TiffSlide(philips).properties["tiffslide.mpp-x"] == 30  # the macro's
    with pytest.raises(NotImplementedError):
        _ = TiffSlide(stack).properties
    assert (opened(philips).mpp, opened(stack).mpp) == pytest.approx((0.243, 0.5))


@pytest.mark.parametrize(
    ("write", "origin"), [(write_pyramid, (256, 128)), (write_philips, (0, 0)), (write_svs, (0, 0))]
)
def test_the_origin_of_a_sparse_slide_is_that_of_openslides_bounds(tmp_path, write, origin):
    path = write(tmp_path / "a.tif", RGB)
    for index in (0, 1, 2, 3, 4, 5, 6, 10, 11):
        drop_tile(path, index)
    assert opened(path).origin == openslide_origin(path) == origin


def test_the_origin_of_leica_regions_is_that_of_openslides_bounds(tmp_path):
    path = write_scn(tmp_path / "a.scn", [(RGB, 100, 60), (RGB, 1200, 30)])
    assert opened(path).origin == openslide_origin(path) == (100, 30)
