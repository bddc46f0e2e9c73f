import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from stainops.errors import SetupError
from stainops.slides.annotations.coverage import Squares
from stainops.slides.annotations.label_masks import LabelMask
from stainops.storage import Location

VALUES = np.zeros((128, 192), np.uint8)
VALUES[:64, :48], VALUES[64:, 128:] = 1, 2
FIRST, SECOND = [0.75, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 128, 255)], np.uint8)


def shares(path, size=(192, 128), side=64, stride=None, centre="", rename=None):
    ys, xs = np.mgrid[: size[1] - side + 1 : stride or side, : size[0] - side + 1 : stride or side]
    mask = LabelMask(Location.parse(path).entry(), centre)
    return dict(mask.coverage(Squares(xs.ravel(), ys.ravel(), side), size, 1, rename or {}).shares)


def save(path, pixels):
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path)
    else:
        tifffile.imwrite(path, pixels, tile=(32, 32), compression="zlib")
    return path


def assert_shares(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        assert found[name] == pytest.approx(expected[name])


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (VALUES, {"1": FIRST, "2": SECOND}),
        (VALUES.astype(np.uint16) * 300, {"300": FIRST, "600": SECOND}),
        (VALUES == 1, {"1": FIRST}),
        (np.dstack([VALUES, 0 * VALUES, 0 * VALUES]), {"1": FIRST, "2": SECOND}),
        (np.dstack([VALUES * 127] * 3), {"127": FIRST, "254": SECOND}),
        (COLOURS[VALUES], {"#ff0000": FIRST, "#0080ff": SECOND}),
        (np.dstack([COLOURS[VALUES], np.uint8(255) * (VALUES == 1)]), {"#ff0000": FIRST}),
    ],
    ids=["grey", "16 bits", "1 bit", "red", "grey as RGB", "colours", "transparent"],
)
def test_values_are_named_however_they_are_stored(tmp_path, suffix, pixels, expected):
    assert_shares(shares(save(tmp_path / f"a{suffix}", pixels)), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_palette_gives_its_indices(tmp_path, suffix):
    image = Image.fromarray(VALUES)
    image.putpalette([255, 255, 255, 9, 9, 9, 0, 0, 0])
    image.save(path := tmp_path / f"a{suffix}")
    assert_shares(shares(path), {"1": FIRST, "2": SECOND})


def test_absent_tiles_are_nothing_and_numpys_integers_are_read(tmp_path):
    tiles = iter([VALUES[:64, :64].astype(np.int64), *[None] * 5])
    tifffile.imwrite(path := tmp_path / "a.tif", tiles, shape=VALUES.shape, dtype=np.int64, tile=(64, 64))
    assert_shares(shares(path), {"1": FIRST})


def test_overlapping_tiles_across_blocks_of_a_smaller_mask_match_an_enlargement(tmp_path):
    mask = np.random.default_rng(0).integers(0, 3, (110, 120), np.uint8).repeat(10, 0).repeat(10, 1)
    found = shares(save(tmp_path / "a.png", mask), (2400, 2200), 301, 211, rename={"1": "a", "2": "a"})
    large = (mask > 0).repeat(2, 0).repeat(2, 1)
    truth = np.lib.stride_tricks.sliding_window_view(large, (301, 301))[::211, ::211].mean(axis=(2, 3))
    assert_shares(found, {"a": truth.ravel()})


@pytest.mark.parametrize(("side", "value"), [(64, "1"), (256, "4"), (512, "4"), (1024, "16")])
def test_the_coarsest_level_that_is_fine_enough_is_read(tmp_path, side, value):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for factor in (1, 4, 16):
            level = np.full((1024 // factor,) * 2, factor, np.uint8)
            file.write(level, tile=(64, 64), subfiletype=int(factor > 1))
    assert list(shares(path, (1024, 1024), side)) == [value]


def test_one_huge_tile_is_measured_in_little_memory(tmp_path):
    tiles = (np.ones((512, 512), np.uint8) for _ in range(144))
    options = {"shape": (6144, 6144), "dtype": np.uint8, "tile": (512, 512), "compression": "zlib"}
    tifffile.imwrite(path := tmp_path / "a.tif", tiles, **options)
    shares(save(tmp_path / "imports.tif", VALUES))
    tracemalloc.start()
    found = shares(path, (6144, 6144), 6144)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_shares(found, {"1": [1]})
    assert peak < 6144**2


def test_pandas_values_are_named_by_the_centre(tmp_path):
    path = save(tmp_path / f"{'0a' * 16}_mask.tiff", np.dstack([VALUES, 0 * VALUES, 0 * VALUES]))
    assert_shares(shares(path, centre="radboud"), {"stroma": FIRST, "benign epithelium": SECOND})
    assert_shares(shares(path, centre="Karolinska"), {"benign": FIRST, "cancer": SECOND})
    with pytest.raises(SetupError, match=r"train\.csv as --table"):
        shares(path, centre="train_images")


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.random.default_rng(0).integers(0, 99, VALUES.shape, np.uint8), "JPEG"),
        (VALUES.T, "not the shape of the slide"),
        (VALUES / 2, "whole numbers"),
        (VALUES.astype(np.int8) - 1, "negative"),
    ],
    ids=range(4),
)
def test_what_is_no_mask_of_the_slide_is_refused(tmp_path, pixels, cause):
    with pytest.raises(SetupError, match=f"a.tif.*{cause}"):
        shares(save(tmp_path / "a.tif", pixels))
