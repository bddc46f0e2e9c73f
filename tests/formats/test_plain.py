import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from stainops.errors import RejectedError, UnreadableError
from tests.support.slide_files import difference, opened, picture, whole
from tests.support.slide_files.tiffs import claim_jpeg_size, overwrite

RGB = picture(150, 100)


def saved(path, mode="RGB", **options):
    Image.fromarray(RGB).convert(mode).save(path, **options)
    return path


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", "RGB", {}),
        ("a.png", "RGBA", {}),
        ("a.png", "P", {}),
        ("a.png", "P", {"bits": 4}),
        ("a.jpg", "RGB", {}),
        ("a.jpg", "RGB", {"progressive": True}),
        ("a.jpg", "RGB", {"keep_rgb": True}),
        ("a.jpg", "RGB", {"exif": b"Exif\0\0 is broken"}),
        ("a.jpg", "CMYK", {}),
    ],
)
def test_pixels_agree_with_pillow(tmp_path, name, mode, options):
    path = saved(tmp_path / name, mode, **options)
    with Image.open(path) as image:
        assert difference(whole(opened(path)), np.array(image.convert("RGB"))) <= (mode == "CMYK")


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_set_upright(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = saved(tmp_path / name, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(whole(opened(path)), np.array(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("mode", ["RGB", "P", "RGBA"])
def test_what_is_transparent_is_white(tmp_path, mode):
    image = Image.fromarray(RGB).convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    else:
        image.info["transparency"] = image.getpixel((0, 0))
    image.save(tmp_path / "a.png")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    assert difference(whole(opened(tmp_path / "a.png")), np.array(on_white)[..., :3]) <= 1


@pytest.mark.parametrize("gain", [16, 257])
def test_sixteen_bit_png(tmp_path, gain):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB.astype(np.uint16) * gain))
    assert np.array_equal(whole(opened(tmp_path / "a.png")), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_profile_as_large_as_a_scanners_is_recorded_and_not_applied(tmp_path, name):
    plain, profiled = saved(tmp_path / name), saved(tmp_path / f"icc-{name}", icc_profile=bytes(2_000_000))
    assert (opened(plain).icc, opened(profiled).icc) == (None, "embedded, not applied")
    assert np.array_equal(whole(opened(plain)), whole(opened(profiled)))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(("dpi", "mpp"), [(72, None), (300, None), (50_800, 0.5)])
def test_scale(tmp_path, name, dpi, mpp):
    assert opened(saved(tmp_path / name, dpi=(dpi, dpi))).mpp == mpp


@pytest.mark.parametrize(("name", "mode"), [("a.png", "L"), ("a.png", "LA"), ("a.png", "1"), ("a.jpg", "L")])
def test_greyscale_is_rejected(tmp_path, name, mode):
    with pytest.raises(RejectedError, match="greyscale"):
        opened(saved(tmp_path / name, mode))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_bytes_after_the_image_do_no_harm(tmp_path, name):
    path = saved(tmp_path / name)
    expected = whole(opened(path))
    path.write_bytes(path.read_bytes() + b"trailer" * 100)
    assert np.array_equal(whole(opened(path)), expected)


def test_stray_bytes_in_a_jpeg_header_hide_no_damage(tmp_path):
    path = saved(tmp_path / "a.jpg")
    expected = whole(opened(path))
    content = path.read_bytes().replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    path.write_bytes(content + b"trailer")
    assert np.array_equal(whole(opened(path)), expected)
    path.write_bytes(content[:-600] + b"\xff\xd9")
    with pytest.raises(UnreadableError, match="damaged"):
        opened(path)


def test_an_image_too_large_to_decode_whole_is_refused_from_its_header(tmp_path):
    jpeg, png = saved(tmp_path / "a.jpg"), saved(tmp_path / "a.png")
    claim_jpeg_size(jpeg, 0, 30_000, 30_000)
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    overwrite(png, 12, header + struct.pack(">I", zlib.crc32(header)))
    for path in (jpeg, png):
        with pytest.raises(UnreadableError, match=r"30,000 x 30,000 .* tiled TIFF"):
            opened(path)
