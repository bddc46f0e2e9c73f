import sys

import numpy as np
import pytest

from stainops.errors import RejectedError, UnreadableError
from stainops.formats.slide import Box, Level
from tests.support.slide_files import opened, picture, shrink, whole

pytest.importorskip("pylibCZIrw")
from tests.support.slide_files.czis import as_reduction, with_valid_pixels, write_czi

RGB = picture(300, 200)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.czi"


def test_scenes_lie_at_their_places_on_white(path):
    slide = opened(write_czi(path, [(RGB, -5000, 70, {"scene": 0}), (RGB[::-1], -4600, 170, {"scene": 1})]))
    assert (slide.format, slide.mpp, slide.levels) == ("Zeiss CZI", pytest.approx(0.5), (Level(700, 300, 1),))
    expected = np.full((300, 700, 3), 255, np.uint8)
    expected[:200, :300], expected[100:, 400:] = RGB, RGB[::-1]
    assert np.array_equal(whole(slide), expected)
    assert np.array_equal(slide.read(0, Box(650, 250, 90, 90))[:50, :50], expected[250:, 650:])


@pytest.mark.parametrize(("factor", "over"), [(2, 0), (3, 0), (4, 0), (2, 1), (4, 3)])
def test_a_pyramid_is_read_from_its_own_blocks(path, factor, over):
    """The reduction is inverted, to tell it from level 0, which may end in part of its pixels."""
    rgb = picture(600 * factor + over, 60 * factor + over)
    small = 255 - shrink(rgb, factor)
    as_reduction(write_czi(path, [(rgb, 0, 0, {}), (small, 0, 0, {})]), (600, 60), rgb.shape[1::-1])
    slide = opened(path)
    assert slide.levels[1] == Level(600, 60, factor)
    assert np.array_equal(whole(slide), rgb)
    assert np.abs(whole(slide, 1).astype(int) - small).mean() <= over


def test_the_blank_part_of_a_scene_does_not_hide_another_in_the_pyramid(path):
    """One scene is an L, and the other lies in the corner that the L leaves of its bounding box."""
    rgb = picture(800, 600)
    small = shrink(rgb, 2)
    scanned = np.ones((300, 400), bool)
    scanned[140:, 240:] = False
    blocks = [
        (rgb[280:, 480:], 480, 280, {"scene": 0}),
        (small[140:, 240:], 480, 280, {"scene": 0}),
        (rgb[:280], 0, 0, {"scene": 1}),
        (rgb[280:, :480], 0, 280, {"scene": 1}),
        (np.where(scanned[..., None], small, np.uint8(255)), 0, 0, {"scene": 1}),
    ]
    write_czi(path, blocks)
    as_reduction(path, (160, 160), (320, 320))
    as_reduction(path, (400, 300), (800, 600))
    slide = opened(with_valid_pixels(path, [None, None, None, None, scanned]))
    assert np.array_equal(whole(slide), rgb)
    assert np.array_equal(whole(slide, 1), small)


@pytest.mark.parametrize("bits", [12, 16])
def test_sixteen_bits_are_scaled_by_the_depth_in_use(path, bits):
    deep = RGB.astype(np.uint16) << (bits - 8)
    pixels = whole(opened(write_czi(path, [(deep, 0, 0, {}), (deep, 400, 0, {})])))
    assert np.array_equal(pixels[:, :300], RGB)
    assert (pixels[:, 300:400] == 255).all()


def test_a_z_stack_gives_its_middle_plane(path):
    planes = [(rgb, 0, 0, {"plane": {"Z": z}}) for z, rgb in enumerate([RGB[::-1], RGB, RGB[:, ::-1]])]
    assert np.array_equal(whole(opened(write_czi(path, planes))), RGB)


@pytest.mark.parametrize(("channels", "reason"), [(1, "greyscale"), (3, "fluorescence")])
def test_grey_channels_are_rejected(path, channels, reason):
    write_czi(path, [(RGB[..., :1], 0, 0, {"plane": {"C": c}}) for c in range(channels)])
    with pytest.raises(RejectedError, match=reason):
        opened(path)


def test_limits_hold(path):
    with pytest.raises(UnreadableError, match="the limit is"):
        opened(write_czi(path, [(RGB, 0, 0, {}), (RGB, 2_000_000, 0, {})]))


@pytest.mark.parametrize("share", [0.001, 0.5, 0.97])
def test_a_truncated_file_fails_at_open(path, share):
    content = write_czi(path, [(RGB, 0, 0, {})]).read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    with pytest.raises(UnreadableError, match="damaged"):
        opened(path)


def test_without_the_extra_the_error_names_it(path, monkeypatch):
    write_czi(path, [(RGB, 0, 0, {})])
    monkeypatch.setitem(sys.modules, "pylibCZIrw", None)
    monkeypatch.delitem(sys.modules, "stainops.formats.czi", raising=False)
    with pytest.raises(UnreadableError, match=r"stainops\[czi\]"):
        opened(path)
