"""Constructed files that OpenSlide reads, against their known pixels and against OpenSlide itself."""

import subprocess
import sys
import traceback

import numpy as np
import openslide
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stainops.errors import RejectedError, UnreadableError
from stainops.formats.slide import ArraySlide, Box
from tests.support.slide_files import (
    SECRET,
    difference,
    opened,
    openslide_origin,
    openslide_pixels,
    picture,
    shrink,
    whole,
)
from tests.support.slide_files.stitched import write_mirax, write_trestle, write_ventana, write_vms, write_vmu

RGB = picture(512, 512)
OVERLAPPING = RGB[:352, :464]
SLIDES = {
    "3DHISTECH MIRAX": ("a b.MRXS", write_mirax, RGB, 0.5),
    "Hamamatsu VMS": ("a.vms", write_vms, RGB, 0.5),
    "Hamamatsu VMU": ("a.vmu", write_vmu, RGB, 0.5),
    "Ventana BIF": ("a.bif", lambda path, rgb: write_ventana(path, rgb, 16), OVERLAPPING, 0.25),
    "Trestle TIFF": ("a.tif", lambda path, rgb: write_trestle(path, rgb, 16), OVERLAPPING, 0.5),
}


@pytest.mark.parametrize("format", SLIDES)
def test_tiles_are_stitched_into_the_scanned_picture(tmp_path, format):
    name, write, rgb, mpp = SLIDES[format]
    slide = opened(write(tmp_path / name, rgb))
    assert (slide.format, slide.mpp) == (format, mpp)
    assert difference(whole(slide), rgb) <= 6
    assert np.abs(whole(slide, 1).astype(int) - shrink(rgb, round(slide.levels[1].downsample))).mean() < 2


def test_a_sparse_mirax_slide_is_as_openslide_has_it(tmp_path):
    path = write_mirax(tmp_path / "a.mrxs", RGB, unscanned={0, 1, 2, 3, 4, 5, 8, 9, 12, 13, 15})
    slide = opened(path)
    assert slide.origin == openslide_origin(path) == (256, 128)
    assert (whole(slide)[384:, 384:] == 255).all()
    for level in range(3):
        assert np.array_equal(whole(slide, level), openslide_pixels(path, level))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its second level is at no whole factor, so OpenSlide interpolates."""
    slide = opened(write_trestle(tmp_path_factory.mktemp("uneven") / "a.tif", picture(1145, 241), 15))
    assert slide.levels[1].downsample % 1
    return slide, [ArraySlide(whole(slide, level)) for level in range(2)]


@settings(max_examples=20)
@given(
    st.integers(0, 1),
    st.builds(Box, st.integers(-90, 700), st.integers(-90, 300), *[st.integers(1, 300)] * 2),
)
def test_a_pixel_does_not_depend_on_its_box(uneven, level, box):
    slide, levels = uneven
    assert np.array_equal(slide.read(level, box), levels[level].read(0, box))


@pytest.mark.parametrize(
    ("name", "write", "label"),
    [("a.mrxs", write_mirax, "a/Data0003.dat"), ("a.vms", write_vms, "a_macro.jpg")],
)
def test_a_label_is_not_looked_into(tmp_path, name, write, label):
    path = write(tmp_path / name, RGB)
    (tmp_path / label).write_bytes(b"no picture")
    with pytest.raises(openslide.OpenSlideError):
        openslide.OpenSlide(path)
    assert difference(whole(opened(path)), RGB) <= 6


@pytest.mark.parametrize(
    ("name", "write", "part"),
    [
        ("a.mrxs", write_mirax, "a/Data0000.dat"),
        ("a.mrxs", write_mirax, "a/Slidedat.ini"),
        ("a.vms", write_vms, "a(1,0).jpg"),
    ],
)
def test_a_missing_part_is_named_by_its_kind(tmp_path, name, write, part):
    path = write(tmp_path / name, RGB)
    (tmp_path / part).unlink()
    with pytest.raises(UnreadableError, match=f"a {part[-4:]} file of the slide is missing"):
        opened(path)


def test_names_may_have_changed_case_on_their_way_from_windows(tmp_path):
    path = write_mirax(tmp_path / "a.mrxs", RGB)
    for part in list((tmp_path / "a").iterdir()):
        part.rename(part.with_name(part.name.upper()))
    assert difference(whole(opened(path)), RGB) <= 6


def test_an_index_leads_to_no_file_outside_its_slide(tmp_path):
    (tmp_path / "inner").mkdir()
    with pytest.raises(UnreadableError, match="missing"):
        opened(write_vms(tmp_path / "inner/a.vms", RGB, stem="../other"))


def test_a_damaged_tile_fails_alone_and_quotes_nothing(tmp_path):
    path = write_mirax(tmp_path / "a.mrxs", RGB)
    data = tmp_path / "a/Data0000.dat"
    data.write_bytes(data.read_bytes()[:20_000])
    slide = opened(path)
    with pytest.raises(UnreadableError, match="damaged") as failure:
        whole(slide)
    assert SECRET not in "".join(traceback.format_exception(failure.value))
    assert difference(slide.read(0, Box(0, 0, 64, 64)), RGB[:64, :64]) <= 6


@pytest.mark.parametrize(("key", "value"), [(b"IMAGENUMBER_X", b"4"), (b"DIGITIZER_WIDTH", b"128")])
def test_limits_hold(tmp_path, key, value):
    path, index = write_mirax(tmp_path / "a.mrxs", RGB), tmp_path / "a/Slidedat.ini"
    index.write_bytes(index.read_bytes().replace(key + b"=" + value, key + b"=2000000"))
    with pytest.raises(UnreadableError, match="the limit is"):
        opened(path)


def test_fluorescence_is_rejected(tmp_path):
    with pytest.raises(RejectedError, match="fluorescence"):
        opened(write_mirax(tmp_path / "a.mrxs", RGB, kind="FLUORESCENCE"))


@pytest.mark.parametrize(
    ("module", "libraries"),
    [
        ("stainops.slides.opening", {"openslide", "imagecodecs", "simplejpeg", "tifffile"}),
        ("stainops.formats.tiff.opening", {"openslide"}),
        ("stainops.formats.tiff.pyramid", {"tifffile"}),  # The DICOM reader uses this module too.
    ],
)
def test_a_library_is_not_imported_until_a_slide_needs_it(module, libraries):
    program = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert libraries.isdisjoint(imported)
