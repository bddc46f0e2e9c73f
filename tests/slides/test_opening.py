"""Real files against other readers, and damaged files of every format."""

import subprocess
import sys
import traceback

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stainops.errors import RejectedError, UnreadableError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box
from tests.support.slide_files import SECRET, difference, opened, openslide_pixels, picture, shrink, whole
from tests.support.slide_files.dicoms import write_instance
from tests.support.slide_files.ndpi import write_ndpi
from tests.support.slide_files.tiffs import (
    claim_jpeg_size,
    overwrite,
    set_tags,
    tile_table,
    write_philips,
    write_pyramid,
    write_scn,
    write_svs,
)

RGB = picture(384, 256)
WRITERS = {
    "svs": lambda path: write_svs(path, RGB),
    "ndpi": lambda path: write_ndpi(path, {0: RGB}),
    "philips": lambda path: write_philips(path, RGB),
    "scn": lambda path: write_scn(path, [(RGB, 8, 8)], canvas=(512, 512)),
    "ome.tif": lambda path: tifffile.imwrite(path, RGB, compression="zlib", metadata={"Name": SECRET}),
    "raw": lambda path: tifffile.imwrite(path, RGB),
    "dcm": lambda path: write_instance(path, RGB, OpticalPathSequence=[]),
    "raw.dcm": lambda path: write_instance(path, RGB, codec="raw", OpticalPathSequence=[]),
    "png": lambda path: Image.fromarray(RGB).save(path),
    "jpg": lambda path: Image.fromarray(RGB).save(path),
}


@pytest.fixture(scope="module", params=WRITERS)
def sound(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / f"slide.{request.param}"
    WRITERS[request.param](path)
    return path


@pytest.mark.parametrize(
    ("name", "format", "mpp"),
    [
        ("slides/CMU-1-Small-Region.svs", "Aperio SVS", 0.499),
        ("slides/TCGA-CR-7395-01A-01-TS1.svs", "Aperio SVS", None),
        ("not-he/ihc_luna_1065626.svs", "Aperio SVS", 0.5026),
        ("slides/CMU-1-Small-Region.jpeg.tiff", "TIFF", None),
        ("not-he/fluorescence_test3-DAPI.ndpi", "Hamamatsu NDPI", 0.2282),
        ("not-he/cytology_4scanners_NanoZoomerS210_N1_BB_563479_1.ndpi", "TIFF", None),
        ("slides/camelyon_jpeg.dcm", "DICOM WSI", 28.9685),
    ],
)
def test_real_slides_agree_with_openslide(data, name, format, mpp):
    slide = opened(data / name)
    assert (slide.format, slide.mpp) == (format, pytest.approx(mpp, abs=1e-4))
    with openslide.OpenSlide(data / name) as theirs:
        sizes = theirs.level_dimensions
    middle = Box(slide.width // 3, slide.height // 3, 900, 700)
    assert difference(slide.read(0, middle), openslide_pixels(data / name, 0, middle)) <= 1
    for number, level in enumerate(slide.levels):
        corner = Box(0, 0, 1100, 1100)
        expected = openslide_pixels(data / name, sizes.index((level.width, level.height)), corner)
        assert difference(slide.read(number, corner), expected) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.jp2.tiff", "CMU-1-Small-Region.webp.tiff", "OS-1-detail.ome.tif"]
)
def test_real_slides_that_openslide_cannot_open_agree_with_tifffile(data, name):
    assert np.array_equal(whole(opened(data / "slides" / name)), tifffile.imread(data / "slides" / name))


def test_a_real_dicom_series_equals_the_svs_whose_tiles_it_holds(data):
    """Its header calls the frames YCbCr, and the frames themselves rightly say RGB."""
    slide = opened(*(data / "slides/CMU-1-Small-Region_dicom").iterdir())
    assert (len(slide.levels), slide.mpp) == (1, pytest.approx(0.499))
    assert np.array_equal(whole(slide), openslide_pixels(data / "slides/CMU-1-Small-Region.svs"))


def test_a_real_pyramid_lines_up(data):
    slide = opened(data / "slides/TCGA-CR-7395-01A-01-TS1.svs")
    expected = shrink(slide.read(0, Box(2400, 1600, 1200, 1200)), 4).astype(int)
    shifts = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]
    parts = read_scaled(slide, 4, [Box(600 + x, 400 + y, 300, 300) for x, y in shifts])
    aligned, *shifted = (np.abs(part - expected).mean() for part in parts)
    assert aligned < min(shifted) / 2


def test_real_multiplex_fluorescence_is_rejected(data):
    with pytest.raises(RejectedError, match="fluorescence"):
        opened(data / "not-he/fluorescence_small_vectra.qptiff")


def test_an_empty_file(tmp_path):
    (tmp_path / "a.svs").touch()
    with pytest.raises(UnreadableError, match="empty"):
        opened(tmp_path / "a.svs")


@pytest.mark.parametrize("share", [0.001, 0.02, 0.5, 0.99, 0.998])
def test_a_truncated_file_fails_at_open(sound, tmp_path, share):
    content = sound.read_bytes()
    (tmp_path / "a").write_bytes(content[: int(len(content) * share)])
    with pytest.raises(UnreadableError, match="truncated" if share > 0.1 else r"truncated|damaged"):
        opened(tmp_path / "a")


@given(changes=st.lists(st.tuples(st.integers(-900, 2500), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_gives_pixels_or_a_reason_that_quotes_nothing(sound, changes):
    content = bytearray(sound.read_bytes())
    for offset, value in changes:
        content[offset] = value
    path = sound.with_name("damaged")
    path.write_bytes(content)
    try:
        outcome = str(opened(path).read(0, Box(0, 0, 400, 300)).shape)
    except (UnreadableError, RejectedError) as error:
        outcome = "".join(traceback.format_exception(error))
    assert SECRET not in outcome


def test_text_that_cannot_be_parsed_reaches_no_log(tmp_path, caplog):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, RGB, extratags=[(42113, "s", 0, SECRET, True)])
    tifffile.TiffFile(path).close()
    assert SECRET in caplog.text
    caplog.clear()
    opened(path)
    assert not caplog.text


def test_no_level_is_a_label(sound):
    slide = opened(sound)
    for level in range(len(slide.levels)):
        assert whole(slide, level)[..., 0].min() > 100  # the label has no red


@pytest.mark.parametrize("compression", [7, 33005])
@pytest.mark.parametrize("fault", ["zeroed", "second half zeroed", "cut short", "noise"])
def test_a_corrupt_tile_fails_and_says_where(tmp_path, compression, fault):
    path = write_svs(tmp_path / "a.svs", RGB, compression)
    offsets, sizes = tile_table(path)
    start, size = offsets[4], sizes[4]
    if fault == "cut short":
        set_tags(path, TileByteCounts=[*sizes[:4], size * 2 // 3, *sizes[5:]])
    elif fault == "noise":
        overwrite(path, start, np.random.default_rng(0).bytes(size))
    else:
        kept = 0 if fault == "zeroed" else size // 2
        overwrite(path, start + kept, bytes(size - kept))
    slide = opened(path)
    slide.read(0, Box(0, 0, 384, 128))
    with pytest.raises(UnreadableError, match="x=128, y=128 cannot be decoded"):
        whole(slide)


def test_a_jpeg_tile_with_a_hole_in_it_fails(tmp_path):
    path = write_svs(tmp_path / "a.svs", RGB)
    offsets, sizes = tile_table(path)
    overwrite(path, offsets[0] + sizes[0] // 2, bytes(512))
    with pytest.raises(UnreadableError, match="cannot be decoded"):
        whole(opened(path))


def test_absurd_headers_fail_in_little_memory(tmp_path):
    claims = [
        {"ImageWidth": 2**31, "ImageLength": 2**31},
        {"ImageWidth": 400_000, "ImageLength": 400_000},
        {"ImageWidth": 60_000, "ImageLength": 60_000},
        {"ImageWidth": 0},
        {"TileWidth": 0},
        {"ImageWidth": 90_000, "ImageLength": 60_000, "TileWidth": 30_000, "TileLength": 30_000},
    ]
    for number, claim in enumerate(claims):
        set_tags(write_pyramid(tmp_path / f"{number}.tif", RGB, factors=()), **claim)
    tifffile.imwrite(tmp_path / "raw.tif", RGB)
    set_tags(tmp_path / "raw.tif", ImageWidth=200_000, ImageLength=200_000, RowsPerStrip=200_000)
    claim_jpeg_size(write_pyramid(tmp_path / "tile.tif", RGB), 0, 60_000, 60_000)
    script = """
import pathlib, pytest, resource, psutil, sys
from stainops.errors import UnreadableError
from tests.support.slide_files import Box, opened
cap = psutil.Process().memory_info().vms + 200_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in pathlib.Path(sys.argv[1]).iterdir():
    with pytest.raises(UnreadableError):
        opened(path).read(0, Box(0, 0, 64, 64))
assert not {"wsidicom", "pydicom"} & set(sys.modules)
"""
    root = __file__.rpartition("tests")[0]
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=root)
