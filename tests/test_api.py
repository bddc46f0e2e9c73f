"""The Python functions, as a user calls them."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import stainops
from stainops.errors import RejectedError, SetupError
from stainops.stains.metrics import colour_distance, lab, psnr
from stainops.stains.vectors import angle
from stainops.synthetic import CENTRES, render, tissue
from tests.support.archives import field

STAINING = CENTRES["centre-b"]
AMOUNTS = tissue(240, 200, seed=0) * STAINING.strength
IMAGE = field("centre-b")
TRUTH = stainops.StainProfile(matrix=STAINING.matrix, white=STAINING.white, p99=[1, 1])


@pytest.fixture(scope="module")
def profile():
    return stainops.fit(IMAGE)


@pytest.fixture(scope="module")
def reference():
    return stainops.fit(field("centre-c"))


def test_the_functions_load_no_engine():
    code = (
        "import sys, numpy, stainops; "
        "stainops.StainJitter()(stainops.Normalizer()(numpy.zeros((9, 9, 3), 'u1'))); "
        "print({'ray', 'dask', 'prefect', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_separate_and_p99_follow_the_formula_from_the_profiles_alone(profile, reference):
    image = IMAGE.copy()
    image[0, :3] = (255, 255, 255), (0, 255, 0), (0, 0, 0)
    amounts = (
        np.maximum(-np.log10(np.maximum(image, 1) / profile.white), 0) @ np.linalg.pinv(profile.matrix).T
    )
    expected = 255 * 10 ** -(amounts * reference.p99 / profile.p99 @ reference.matrix.T)
    found = stainops.separate(image, profile)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, amounts, atol=1e-4)
    normalized = stainops.normalize(image, profile, reference, match="p99")
    np.testing.assert_allclose(normalized, expected.clip(0, 255), atol=0.6)


def test_only_scan_floors_concentrations(profile):
    assert stainops.separate(IMAGE, profile).min() < 0
    assert stainops.separate(IMAGE, stainops.fit(IMAGE, "scan")).min() == 0


def test_a_residual_channel_completes_the_pixel_and_changes_nothing_else(profile, reference):
    full = stainops.fit(IMAGE, residual=True)
    densities = stainops.separate(IMAGE, full) @ full.matrix.T
    np.testing.assert_allclose(full.white * 10**-densities, np.minimum(IMAGE, full.white), atol=0.01)
    assert (stainops.normalize(IMAGE, full, reference) == stainops.normalize(IMAGE, profile, reference)).all()


def test_a_profile_that_holds_only_p99_is_matched_by_it(profile):
    for pair in ((profile, TRUTH), (TRUTH, profile)):
        assert (stainops.normalize(IMAGE, *pair) == stainops.normalize(IMAGE, *pair, match="p99")).all()
        for match in ("tones", "structures", "reinhard"):
            with pytest.raises(SetupError, match="only by p99"):
                stainops.normalize(IMAGE, *pair, match=match)
    with pytest.raises(SetupError, match="one of tones, structures, p99, reinhard"):
        stainops.normalize(IMAGE, profile, match="macenko")


def test_patches_of_any_order_and_size_give_the_profile_of_their_slide(profile):
    patches = [IMAGE[y : y + 100, x : x + 100] for y in (0, 100, 200) for x in (0, 100, 200, 300)]
    joint = stainops.fit(patches)
    assert joint == stainops.fit(patches[::-1]) == stainops.fit(np.array(patches))
    for found in (joint, stainops.fit([IMAGE[:200], *patches[8:], IMAGE[:9, :70]])):
        assert colour_distance(*(lab(stainops.normalize(IMAGE, one)) for one in (found, profile))) < 1.5
    with pytest.raises(SetupError, match="empty"):
        stainops.fit([])


def test_a_file_a_url_and_any_view_of_an_array_give_one_profile(tmp_path, profile):
    path = tmp_path / "field.png"
    Image.fromarray(IMAGE).save(path)
    with Image.open(path) as opened:
        for source in (path, f"file://{path}", opened, np.asfortranarray(IMAGE)):
            assert stainops.fit(source) == stainops.load_profile(path) == profile


def test_the_prior_decides_where_the_vectors_lie_in_the_plane(tmp_path):
    (tmp_path / "prior.json").write_text(TRUTH.model_dump_json())
    given = stainops.fit(IMAGE, prior=TRUTH)
    assert given == stainops.fit(IMAGE, prior=tmp_path / "prior.json")
    assert angle(given.matrix, TRUTH.matrix).max() < 0.5
    assert angle(stainops.fit(IMAGE, prior="ruifrok").matrix, TRUTH.matrix).max() > 4


def test_the_exponent_reaches_the_solver(profile):
    assert 0 < angle(stainops.fit(IMAGE, p=0.5).matrix, profile.matrix).max() < 1


@pytest.mark.parametrize("p", [1, 0.5, 0])
def test_the_posterior_is_nearer_the_truth_than_the_pseudo_inverse(p):
    noisy = render(AMOUNTS, replace(STAINING, strength=(1, 1), noise=8))
    plain, denoised = stainops.separate(noisy, TRUTH), stainops.posterior(noisy, TRUTH, p=p)
    assert (denoised.shape, denoised.dtype) == (plain.shape, np.float32)
    assert np.std(denoised - AMOUNTS) < 0.85 * np.std(plain - AMOUNTS)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (9, 9)])
@pytest.mark.parametrize("p", [1, 0])
def test_the_posterior_of_one_flat_colour_is_its_pseudo_inverse(shape, p):
    for colour in ((255, 255, 255), (150, 80, 140)):
        image = np.full((*shape, 3), colour, np.uint8)
        np.testing.assert_allclose(
            stainops.posterior(image, TRUTH, p=p), stainops.separate(image, TRUTH), atol=1e-3
        )


def test_single_stain_images_are_those_of_the_true_amounts():
    image = render(AMOUNTS, replace(STAINING, strength=(1, 1), noise=0))
    for stain, found in enumerate(stainops.single_stains(image, TRUTH)):
        assert psnr(found, np.rint(255 * 10 ** -(AMOUNTS[..., stain, None] * TRUTH.matrix[:, stain]))) > 40


def test_a_rejection_can_be_overruled_and_flags_are_logged(caplog):
    grey = IMAGE[..., [1, 1, 1]]
    with pytest.raises(RejectedError):
        stainops.fit(grey)
    stainops.fit(grey, accept=True)
    assert "flagged: overruled" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("method", "reinhard"), ("p", 0), ("mpp", -1), ("prior", "macenko"), ("region", "all"), ("seeed", 1)],
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(SetupError, match=name):
        stainops.fit(IMAGE, **{name: value})


def test_a_missing_file_and_a_folder_of_slides_are_refused(tmp_path):
    for name in ("a.png", "b.png"):
        Image.fromarray(IMAGE).save(tmp_path / name)
    with pytest.raises(SetupError, match="is a folder"):
        stainops.fit(tmp_path)
    with pytest.raises(SetupError, match="no slide or image"):
        stainops.fit(tmp_path / "c.png")
    with pytest.raises(SetupError, match="no profile"):
        stainops.load_profile(tmp_path / "c.json")
