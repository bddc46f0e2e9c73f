"""The levels that JPEG and JPEG 2000 give by decoding at half size."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from stainops.formats import codecs
from stainops.formats.slide import Box
from stainops.stains.metrics import psnr
from tests.support.slide_files import opened, picture, whole
from tests.support.slide_files.dicoms import write_instance
from tests.support.slide_files.tiffs import LOSSLESS, write_svs

RGB = picture(601, 441)


def means(rgb):
    height, width = len(rgb) // 2, rgb.shape[1] // 2
    return rgb[: 2 * height, : 2 * width].reshape(height, 2, width, 2, 3).mean(axis=(1, 3))


def jpeg2000(rgb, **options):
    Image.fromarray(rgb).save(stream := io.BytesIO(), "JPEG2000", **{"no_jp2": True} | options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_svs(path, RGB, 7),
        lambda path: write_svs(path, RGB, 33003),
        lambda path: write_svs(path, RGB, 33005),
        lambda path: write_instance(path, RGB),
    ],
    ids=["jpeg", "33003", "33005", "dicom"],
)
def test_the_half_level_shows_level_0_in_its_place(tmp_path, write):
    slide = opened(write(tmp_path / "a"))
    halved = slide.with_half_levels
    assert [level.downsample for level in halved.levels[:2]] == [1, 2]
    assert set(slide.levels) < set(halved.levels)
    half, full = halved.read(1, Box(0, 0, 300, 220)), whole(slide)
    assert psnr(half, means(full)) > max(psnr(half, means(np.roll(full, 2, axis))) for axis in (0, 1))
    assert psnr(half, means(full)) > 30


def test_other_codecs_have_no_half_level(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **LOSSLESS)
    assert len(opened(tmp_path / "a.tif").with_half_levels.levels) == 1


@pytest.mark.parametrize("shape", [(240, 240), (8, 64), (9, 11), (2, 4), (1, 1)])
def test_jpeg_at_half_size_is_the_mean_of_four(shape):
    stream = imagecodecs.jpeg8_encode(RGB[: shape[0], : shape[1]].copy(), 90, subsampling="444")
    half = codecs.decode_jpeg(stream, shape, half=True)
    expected = np.asarray(Image.open(io.BytesIO(stream)).reduce(2))
    assert half.shape == expected.shape
    assert np.abs(half.astype(int) - expected).mean() < 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"no_jp2": False},
        {"irreversible": True, "mct": 1, "quality_layers": [14]},
        {"progression": "RPCL", "quality_layers": [40, 10]},
        {"progression": "RLCP", "num_resolutions": 2},
    ],
)
def test_jpeg2000_at_half_size_is_what_openjpeg_reduces_it_to(options):
    stream = jpeg2000(RGB[:119, :120], **options)
    reduced = Image.open(io.BytesIO(stream))
    reduced.reduce = 1
    reduced.load()
    assert np.array_equal(codecs.decode_jpeg2000(stream, (120, 120), half=True), reduced)


@pytest.mark.parametrize(
    "options",
    [
        {"quality_layers": [40, 10]},
        {"progression": "CPRL"},
        {"num_resolutions": 1},
        {"tile_size": (64, 64)},
        {"precinct_size": (64, 64)},
    ],
)
def test_jpeg2000_of_another_layout_is_averaged(options):
    stream = jpeg2000(RGB[:120, :120], **options)
    half = codecs.decode_jpeg2000(stream, (120, 120), half=True)
    assert np.abs(half - means(np.asarray(Image.open(io.BytesIO(stream))))).max() <= 0.5


@pytest.mark.parametrize(
    ("encode", "decode"), [(imagecodecs.jpeg8_encode, codecs.decode_jpeg), (jpeg2000, codecs.decode_jpeg2000)]
)
def test_a_cut_stream_is_an_error_at_half_size_too(encode, decode):
    stream = encode(RGB[:120, :120].copy())
    with pytest.raises((ValueError, RuntimeError)):
        decode(stream[: len(stream) // 2] + codecs.END_OF_IMAGE, (120, 120), half=True)
