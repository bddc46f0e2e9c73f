"""Every kind of image gives the pixels that a plain array does, and comes back as the kind it was."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stainops
from stainops.errors import SetupError
from stainops.images import Images
from tests.support.archives import field

IMAGE = field("centre-b")[:120, :160]


@pytest.fixture(scope="module")
def profile():
    return stainops.fit(IMAGE)


@given(
    size=st.tuples(st.integers(5, 9), st.integers(1, 9).filter(lambda width: width not in (3, 4))),
    count=st.sampled_from([None, 0, 1, 3]),
    first=st.booleans(),
    alpha=st.booleans(),
    kind=st.sampled_from([("u1", 255), ("i4", 255), ("f2", 1), ("f4", 1), ("f8", 1), ("f4", 255)]),
)
def test_an_array_comes_back_in_its_own_form(size, count, first, alpha, kind):
    def dressed(rgb):
        values = np.concatenate([rgb, np.full_like(rgb[..., :1], 200)], -1) if alpha else rgb
        values = (values if kind[1] == 255 else values / 255).astype(kind[0])
        return np.moveaxis(values, -1, -3) if first else values

    rgb = np.random.default_rng(0).integers(0, 256, (*([] if count is None else [count]), *size, 3), np.uint8)
    images = Images.of(dressed(rgb))
    assert np.array_equal(np.reshape(images.pixels, rgb.shape), rgb)
    found, expected = images.map(lambda pixels: 255 - pixels), dressed(255 - rgb)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "bfloat16"])
def test_a_tensor_gives_a_tensor(profile, dtype):
    torch = pytest.importorskip("torch")
    scale = 1 if dtype == "uint8" else 255
    tensor = (torch.tensor(IMAGE).permute(2, 0, 1)[None] / scale).to(getattr(torch, dtype))
    found = stainops.normalize(tensor.requires_grad_(scale > 1), profile)
    assert (found.shape, found.dtype, found.device) == (tensor.shape, tensor.dtype, tensor.device)
    expected = stainops.normalize(IMAGE, profile)
    np.testing.assert_allclose(found[0].permute(1, 2, 0).float() * scale, expected, atol=0.51)
    amounts = stainops.separate(tensor, profile)
    assert amounts.dtype == torch.float32
    np.testing.assert_array_equal(amounts[0].permute(1, 2, 0), stainops.separate(IMAGE, profile))


def test_the_transparent_black_of_an_openslide_region_is_glass(profile):
    region = Image.new("RGBA", (200, 120))
    region.paste(Image.fromarray(IMAGE))
    found = stainops.normalize(region, profile)
    assert found.mode == "RGBA"
    assert found.getchannel("A") == region.getchannel("A")
    assert np.array_equal(np.array(found)[:, :160, :3], stainops.normalize(IMAGE, profile))
    for normalized in (found, stainops.normalize(region)):
        assert (np.array(normalized.convert("RGB"))[:, 160:] == 255).all()


def test_a_list_may_mix_kinds_and_sizes_and_a_label_passes_through(profile):
    expected = stainops.normalize(IMAGE, profile)
    pil, (planes, label) = stainops.normalize([Image.fromarray(IMAGE), (IMAGE[:50].T, 7)], profile)
    assert pil == Image.fromarray(expected)
    assert np.array_equal(planes.T, expected[:50])
    assert label == 7
    assert stainops.normalize([], profile) == []


def test_all_functions_take_the_same_kinds(profile):
    planes = np.moveaxis(IMAGE, -1, 0) / 255
    assert stainops.fit(planes) == profile
    assert stainops.posterior(planes, profile).shape == (2, 120, 160)
    pairs = zip(stainops.single_stains(planes, profile), stainops.single_stains(IMAGE, profile), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(np.moveaxis(found, 0, -1) * 255, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (IMAGE[..., 0], "RGB or RGBA"),
        (IMAGE[..., :2], "RGB or RGBA"),
        (None, "RGB or RGBA"),
        (IMAGE[:0], "has none"),
        (np.zeros((3, 50, 4), np.uint8), "ambiguous"),
        (IMAGE.astype(np.uint16), "8 bits"),
        (Image.new("I;16", (9, 9)), "8-bit"),
        ((IMAGE / 255 - 0.6) / 0.22, "before subtracting a mean"),
        (IMAGE * np.nan, "from nan"),
        (IMAGE * 257.0, "from 0 to 255"),
        (["tile.png"], "not a path"),
    ],
)
def test_what_cannot_be_read_with_certainty_is_refused(image, message):
    for call in (stainops.fit, stainops.normalize, stainops.StainJitter()):
        with pytest.raises(SetupError, match=message):
            call(image)
