"""Fetching and assembling tiles."""

import multiprocessing
from collections import Counter

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from stainops.errors import StorageError
from stainops.formats import tiles
from stainops.formats.slide import ArraySlide, Box
from stainops.formats.tiles import TileGrid
from stainops.storage import Location
from tests.support.slide_files import opened, picture, whole
from tests.support.slide_files.dicoms import write_instance, write_series
from tests.support.slide_files.tiffs import LOSSLESS, tile_table, write_philips, write_svs

RGB = picture()
NOISE = np.random.default_rng(0).integers(0, 256, (1024, 2048, 3), np.uint8)
boxes = st.builds(
    Box, st.integers(-200, 700), st.integers(-200, 500), st.integers(1, 400), st.integers(1, 400)
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiles") / "slide.tif"
    tifffile.imwrite(path, RGB, **LOSSLESS | {"tile": (48, 80)})
    return path


@pytest.fixture
def requests(monkeypatch):
    """Return a list that collects the size of each range read."""
    sizes, read_range = [], Location.read_range

    def recording(location, start, stop):
        sizes.append(stop - start)
        return read_range(location, start, stop)

    monkeypatch.setattr(Location, "read_range", recording)
    return sizes


@given(boxes=st.lists(boxes, max_size=6), is_short_of_memory=st.booleans())
def test_any_boxes_in_any_order(path, boxes, is_short_of_memory):
    with pytest.MonkeyPatch.context() as patch:
        if is_short_of_memory:
            patch.setattr(tiles, "_FETCH_BYTES", 20_000)
            patch.setattr(tiles, "_AHEAD_BYTES", 30_000)
            patch.setattr(tiles, "_BEHIND_BYTES", 0)
            patch.setattr(tiles, "_cache", tiles._TileCache())
        ours = list(opened(path).read_boxes(0, boxes))
    for pixels, expected in zip(ours, ArraySlide(RGB).read_boxes(0, boxes), strict=True):
        assert np.array_equal(pixels, expected)
        assert pixels.flags.c_contiguous


def test_a_tile_that_straddles_boxes_is_decoded_once(path, monkeypatch):
    decodings, samples = Counter(), TileGrid.samples

    def counting(grid, row, column, planes):
        decodings[row, column] += 1
        return samples(grid, row, column, planes)

    monkeypatch.setattr(TileGrid, "samples", counting)
    list(opened(path).read_boxes(0, [Box(x, y, 300, 64) for y in range(0, 440, 64) for x in (0, 300)]))
    assert decodings == Counter((row, column) for row in range(10) for column in range(8))


def test_changing_a_result_changes_no_later_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, compression="zlib", rowsperstrip=440)
    slide = opened(tmp_path / "a.tif")
    whole(slide).fill(0)
    assert np.array_equal(whole(slide), RGB)


def test_s3_gives_little_more_than_the_tiles_in_few_requests(tmp_path, s3, bucket, requests):
    path = write_svs(tmp_path / "a.svs", NOISE, iccprofile=bytes(2_000_000))
    s3.upload(tmp_path, bucket)
    slide = opened(f"{bucket}/a.svs")
    assert len(requests) <= 6
    to_open = len(requests)
    pixels = list(slide.read_boxes(0, [Box(256, y, 1024, 100) for y in range(0, 500, 100)]))
    assert len(requests) - to_open == 4  # one for each row of tiles
    assert sum(requests) <= 1.3 * np.reshape(tile_table(path)[1], (8, 16))[:4, 2:10].sum()
    assert np.array_equal(np.vstack(pixels), opened(path).read(0, Box(256, 0, 1024, 500)))


def test_dicom_without_a_table_of_frames_is_not_fetched_frame_by_frame(tmp_path, requests):
    slide = opened(write_instance(tmp_path / "a.dcm", NOISE, table="none"))
    assert slide.width == 2048
    assert len(requests) < 16  # of 128 frames


def test_an_open_slide_stays_right_in_forked_readers(tmp_path, s3, bucket):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **LOSSLESS)
    s3.upload(tmp_path, bucket)
    slide = opened(f"{bucket}/a.tif")
    whole(slide)

    def read():
        assert all(np.array_equal(whole(slide), RGB) for _ in range(3))

    children = [multiprocessing.get_context("fork").Process(target=read, daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    read()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: [write_svs(folder / "a.svs", NOISE[:512, :512])],
        lambda folder: [write_philips(folder / "a.tiff", NOISE[:512, :512])],
        lambda folder: write_series(folder, NOISE[:512, :512], table="none"),
    ],
    ids=["svs", "philips", "dicom"],
)
def test_no_failed_request_is_swallowed(tmp_path, monkeypatch, requests, write):
    paths = write(tmp_path)
    whole(opened(*paths))
    read_range = Location.read_range
    for failing in range(len(requests)):
        turns = iter(range(1000))

        def fail_once(location, start, stop, failing=failing, turns=turns):
            if next(turns) == failing:
                raise StorageError("the store is down")
            return read_range(location, start, stop)

        monkeypatch.setattr(Location, "read_range", fail_once)
        with pytest.raises(StorageError, match="the store is down"):
            whole(opened(*paths))


def test_a_file_that_shrinks_while_open_is_not_read_as_glass(tmp_path):
    path = write_svs(tmp_path / "a.svs", RGB)
    slide = opened(path)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(StorageError, match="shorter"):
        whole(slide)


def test_the_tile_digest_follows_the_pixels_or_is_none(tmp_path):
    def digest(rgb, **options):
        tifffile.imwrite(tmp_path / "a.tif", rgb, **options)
        return opened(tmp_path / "a.tif").tile_digest()

    edited = RGB.copy()
    edited[200:220, 300:320] = 0
    assert digest(RGB, **LOSSLESS) == digest(RGB.copy(), **LOSSLESS) != digest(edited, **LOSSLESS)
    assert digest(RGB, tile=(128, 128)) is None
    assert digest(RGB, rowsperstrip=48) is None
    assert digest(RGB, compression="zlib", rowsperstrip=440) is None
