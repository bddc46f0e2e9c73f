"""TIFF however it is laid out."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from stainops.errors import RejectedError, UnreadableError
from stainops.formats.slide import Level
from tests.support.slide_files import difference, label, opened, openslide_pixels, picture, shrink, whole
from tests.support.slide_files.tiffs import JPEG, LOSSLESS, drop_tile, pad, to_ycbcr, write_pyramid

RGB = picture()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slide.tif"


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    "pieces", [{"tile": (64, 96)}, {"rowsperstrip": 7}, {"rowsperstrip": 100}, {"rowsperstrip": 440}]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bigtiff": True, "byteorder": ">"},
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib"},
        {"compression": "zstd", "predictor": True},
        {"compression": "packbits"},
        {"compression": "png"},
    ],
    ids=str,
)
def test_lossless_layouts_give_the_pixels_back(path, options, pieces, planar):
    stored, config = (RGB.transpose(2, 0, 1), "separate") if planar else (RGB, "contig")
    tifffile.imwrite(path, stored, photometric="rgb", planarconfig=config, **options, **pieces)
    assert np.array_equal(whole(opened(path)), RGB)


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", "webp", "jpegxl", "jpegxr"])
@pytest.mark.parametrize("pieces", [{"tile": (128, 128)}, {"rowsperstrip": 48}])
def test_picture_codecs_agree_with_tifffile(path, compression, pieces):
    tifffile.imwrite(path, RGB[:200, :300], compression=compression, **pieces)
    assert np.array_equal(whole(opened(path)), tifffile.imread(path))


@pytest.mark.parametrize("mode", ["RGB", "YCbCr", "CMYK", "RGBA"])
def test_jpeg_strips_with_shared_tables_as_libtiff_writes_them(path, mode):
    Image.fromarray(RGB).convert(mode).save(path, compression="jpeg", quality=98)
    assert difference(whole(opened(path)), RGB) <= 6


@pytest.mark.parametrize("bigtiff", [False, True])
def test_a_pyramid_agrees_with_openslide(path, bigtiff):
    slide = opened(write_pyramid(path, picture(603, 441), bigtiff=bigtiff, subsampling=(2, 2)))
    assert slide.levels == (Level(603, 441, 1), Level(301, 220, 2), Level(150, 110, 4))
    for level in range(3):
        assert np.array_equal(whole(slide, level), openslide_pixels(path, level))


def test_a_level_at_no_whole_factor_keeps_its_ratio(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(RGB, **JPEG)
        tiff.write(np.array(Image.fromarray(RGB).resize((240, 176))), subfiletype=1, **JPEG)
    assert opened(path).levels[1] == Level(240, 176, 2.5)


def test_padded_levels_line_up_without_philips_metadata(path):
    rgb = picture(640, 640)
    with tifffile.TiffWriter(path) as tiff:
        for factor in (1, 2, 4):
            tiff.write(pad(shrink(rgb, factor)), subfiletype=int(factor > 1), **LOSSLESS)
    slide = opened(path)
    assert [level.downsample for level in slide.levels] == [1, 2, 4]
    assert np.array_equal(whole(slide, 2), shrink(rgb, 4))


def test_a_label_is_no_level_even_if_it_has_the_shape_of_one(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(label(300, 220), description="label", **LOSSLESS)
        tiff.write(RGB, **LOSSLESS)
        tiff.write(label(100, 200), **LOSSLESS)
    slide = opened(path)
    assert len(slide.levels) == 1
    assert np.array_equal(whole(slide), RGB)


def test_a_second_scan_is_not_dropped_in_silence(path):
    tifffile.imwrite(path, np.stack([RGB, RGB[::-1]]), **LOSSLESS)
    with pytest.raises(UnreadableError, match="2 separate images"):
        opened(path)


def test_a_missing_tile_is_glass(path):
    tifffile.imwrite(path, RGB, **LOSSLESS)
    drop_tile(path, 6)
    expected = RGB.copy()
    expected[128:256, 128:256] = 255
    assert np.array_equal(whole(opened(path)), expected)


def test_a_level_is_left_out_if_it_lacks_a_tile_over_tissue(path):
    write_pyramid(path, RGB)
    drop_tile(path, 0, page=1)
    assert [level.downsample for level in opened(path).levels] == [1, 4]
    for index in (0, 1, 5, 6):
        drop_tile(path, index)
    assert [level.downsample for level in opened(path).levels] == [1, 2, 4]


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("full_scale", [255, 1023, 4095, 16383, 65280, 65535])
def test_sixteen_bits_are_scaled_by_the_depth_in_use(path, full_scale, byteorder):
    deep = np.rint(RGB * (full_scale / 255)).astype(np.uint16)
    tifffile.imwrite(path, deep, byteorder=byteorder, predictor=True, **LOSSLESS)
    assert difference(whole(opened(path)), RGB) <= 1


def test_twelve_bits_packed(path):
    packed = imagecodecs.packints_encode(RGB.astype(np.uint16).ravel() << 4, 12)
    tifffile.imwrite(path, np.frombuffer(packed, np.uint8).reshape(440, 900, 3), metadata=None)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite((12, 12, 12))
        tiff.pages[0].tags["ImageWidth"].overwrite(600)
    assert np.array_equal(whole(opened(path)), RGB)


def test_a_depth_that_the_sample_missed_is_an_error(path):
    deep = RGB.astype(np.uint16) << 4
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(np.where(RGB.max() == RGB, 60_000, deep).astype(np.uint16), **LOSSLESS)
        tiff.write(deep[::2, ::2], subfiletype=1, **LOSSLESS)
    with pytest.raises(UnreadableError, match="12 of its 16 bits"):
        whole(opened(path))


@pytest.mark.parametrize("kind", ["assocalpha", "unassalpha"])
def test_alpha_is_laid_on_white(path, kind):
    alpha = np.broadcast_to(np.linspace(0, 255, 600).astype(np.uint8)[:, None], (440, 600, 1))
    stored = np.rint(RGB * (alpha / 255)).astype(np.uint8) if kind == "assocalpha" else RGB
    tifffile.imwrite(path, np.dstack([stored, alpha]), extrasamples=[kind], photometric="rgb", **LOSSLESS)
    assert difference(whole(opened(path)), np.rint(RGB * (alpha / 255) + 255 - alpha)) <= 1


@pytest.mark.parametrize("mode", ["P", "CMYK"])
def test_other_colour_models_agree_with_pillow(path, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(path)
    assert np.array_equal(whole(opened(path)), np.array(image.convert("RGB")))


def test_raw_ycbcr(path):
    tifffile.imwrite(path, to_ycbcr(RGB), photometric="ycbcr", subsampling=(1, 1))
    assert difference(whole(opened(path)), RGB) <= 2


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        (RGB[..., 0], "greyscale"),
        (RGB[..., 0].astype(np.float32), "greyscale"),
        (np.zeros((5, 64, 64), np.uint16), "fluorescence"),
    ],
)
def test_images_without_colour_are_rejected(path, stored, reason):
    tifffile.imwrite(path, stored, photometric="minisblack")
    with pytest.raises(RejectedError, match=reason):
        opened(path)


@pytest.mark.parametrize(
    ("stored", "options", "reason"),
    [
        (RGB.astype(np.float32), {"photometric": "rgb"}, "whole numbers"),
        (RGB, {"photometric": "cielab"}, "not RGB"),
    ],
)
def test_samples_of_unknown_meaning_are_refused(path, stored, options, reason):
    tifffile.imwrite(path, stored, **options)
    with pytest.raises(UnreadableError, match=reason):
        opened(path)


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({}, None),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (1200, 1200), "resolutionunit": "inch"}, None),
        ({"resolution": (4800, 4800), "resolutionunit": "inch"}, None),
        ({"resolution": (10, 10), "resolutionunit": "centimeter"}, None),
        ({"resolution": (2e6, 2e6), "resolutionunit": "centimeter"}, None),
        ({"resolution": (40_000, 20_000), "resolutionunit": "centimeter"}, None),
        ({"resolution": (40_000, 40_000), "resolutionunit": "none"}, None),
        ({"description": "Färbung 20×".encode("latin-1")}, None),
        ({"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (50_800, 50_800), "resolutionunit": "inch"}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "um"}}, 0.5),
    ],
)
def test_a_scale_is_known_only_if_it_is_plausible(path, options, mpp):
    tifffile.imwrite(path, RGB[:32, :32], **options)
    assert opened(path).mpp == mpp
    assert opened(path, mpp=0.4).mpp == 0.4
