"""Fetching and assembling tiles."""

import multiprocessing
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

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


@pytest.fixture
def decodings(monkeypatch):
    """Return a counter of how often each tile is decoded, with room for 12 tiles ahead and 2 behind."""
    counts, samples = Counter(), TileGrid.samples

    def counting(grid, row, column, planes):
        counts[row, column] += 1
        return samples(grid, row, column, planes)

    monkeypatch.setattr(TileGrid, "samples", counting)
    monkeypatch.setattr(tiles, "_AHEAD_BYTES", 12 * tiles._MIN_ENTRY_BYTES)
    monkeypatch.setattr(tiles, "_BEHIND_BYTES", 2 * tiles._MIN_ENTRY_BYTES)
    monkeypatch.setattr(tiles, "_cache", tiles._TileCache())
    return counts


@pytest.mark.parametrize("at_once", [False, True])
def test_boxes_in_order_decode_each_tile_once_with_room_for_one_row(path, decodings, at_once):
    slide = opened(path)
    grid = [Box(x, y, 150, 110) for y in range(0, 440, 110) for x in range(0, 600, 150)]
    for some in [grid] if at_once else [[box] for box in grid]:
        list(slide.read_boxes(0, some))
    assert decodings == Counter((row, column) for row in range(10) for column in range(8))


def test_threads_and_slides_share_one_bounded_cache(path, decodings):
    slides, expected = [opened(path) for _ in range(5)], ArraySlide(RGB)

    def is_right(seed):
        box = Box(*np.random.default_rng(seed).integers(1, 300, 4).tolist())
        return np.array_equal(slides[seed % 5].read(0, box), expected.read(0, box))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(200)))
    assert len(tiles._cache._ahead.tiles) + len(tiles._cache._behind.tiles) <= 14


def test_a_fork_does_not_inherit_a_held_lock(path):
    slide = opened(path)
    child = multiprocessing.get_context("fork").Process(target=whole, args=[slide], daemon=True)
    with tiles._cache._lock:
        child.start()
    child.join(30)
    assert child.exitcode == 0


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
