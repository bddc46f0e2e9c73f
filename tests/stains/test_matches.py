"""What each match does to nuclei, to stroma, and to what is not H&E."""

import io
from dataclasses import replace

import numpy as np
import pytest
import zarr
from PIL import Image
from scipy import ndimage

import stainops
from benchmarks.scorecard import read
from stainops.errors import SetupError
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import optical_density
from stainops.stains.metrics import colour_distance, lab, speckle, spread
from stainops.stains.profile import built_in_reference
from stainops.stains.vectors import angle
from stainops.synthetic import CENTRES, render, tissue, write_slide
from tests.support.archives import field, put_slide
from tests.support.datasets import build_dataset

AMOUNTS = tissue(400, 300, seed=0, glass=False)
NUCLEI = AMOUNTS[..., 0] > 2 * AMOUNTS[..., 1]
FOREIGN = {
    "melanin": (130, 85, 45),
    "carbon": (35, 33, 33),
    "bile": (170, 165, 60),
    "saffron": (220, 165, 90),
    "blood": (185, 50, 40),
    "green ink": (20, 130, 70),
    "blue ink": (25, 50, 170),
}
COLOURS = np.array([list(FOREIGN.values())], np.uint8)
SPOTS = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=AMOUNTS.shape[:2]), 12) > 0.012


@pytest.fixture(scope="module")
def profiles():
    return {centre: stainops.fit(field(centre), mpp=0.5) for centre in CENTRES}


def disagreement(image, *profiles):
    return colour_distance(*(lab(stainops.normalize(image, profile)) for profile in profiles))


def test_nuclei_and_stroma_of_every_centre_come_out_alike(profiles):
    for part in (NUCLEI, ~NUCLEI):
        before = [lab(field(centre))[part].mean(axis=0) for centre in CENTRES]
        after = [lab(stainops.normalize(field(c), profiles[c]))[part].mean(axis=0) for c in CENTRES]
        assert spread(after) < spread(before) / 3


def test_a_slide_matched_to_itself_only_has_its_glass_whitened(profiles):
    image, profile = field(), profiles["centre-a"]
    balanced = np.rint(np.minimum(image / profile.white, 1) * 255).astype(np.uint8)
    assert colour_distance(lab(stainops.normalize(image, profile, profile)), lab(balanced)) < 2


def test_noise_between_two_close_stains_is_amplified_less_than_by_p99():
    close = replace(CENTRES["centre-a"], matrix=np.array([[0.42, 0.24], [0.8, 0.86], [0.43, 0.45]]), noise=4)
    image = render(AMOUNTS, close)
    profile, everywhere = stainops.fit(image, mpp=0.5), np.ones_like(NUCLEI)
    tones, structures, p99 = (
        speckle(stainops.normalize(image, profile, match=match), everywhere)
        for match in ("tones", "structures", "p99")
    )
    assert structures < 0.75 * p99
    assert tones < 0.85 * p99


@pytest.mark.parametrize("centre", CENTRES)
def test_what_is_not_he_keeps_its_colour_even_under_jitter(profiles, centre):
    colour_map = ColourMap(profiles[centre], built_in_reference("sg-l1"))
    kept = colour_map.normalize(COLOURS)
    jittered = colour_map.jitter_normalized(kept.T, np.array([[1.25, 0.1], [-0.1, 0.75]])).T
    before = optical_density(COLOURS[0], profiles[centre].white).T
    for after in (optical_density(rgb[0]).T for rgb in (kept, jittered)):
        assert angle(before, after).max() < 3
        ratios = dict(zip(FOREIGN, after.sum(axis=0) / before.sum(axis=0), strict=True))
        assert 0.5 < ratios.pop("blood") < 2  # Blood takes up eosin, so its strength follows the tissue's.
        np.testing.assert_allclose(list(ratios.values()), 1, rtol=0.25)


@pytest.mark.parametrize("centre", CENTRES)
def test_the_way_from_tissue_to_pigment_has_no_edge(profiles, centre):
    profile = profiles[centre]
    starts = profile.white * 10 ** -profile.structures.T[:, None]
    ramps = np.linspace(starts, COLOURS, 128, axis=2).reshape(-1, 128, 3).round().astype(np.uint8)
    steps = np.linalg.norm(np.diff(lab(stainops.normalize(ramps, profile)), axis=1), axis=-1)
    assert steps.max() < 8
    assert (steps.max(axis=1) < 0.1 * steps.sum(axis=1)).all()


@pytest.mark.parametrize("matter", ["melanin", "carbon", "saffron", "blood"])
def test_abundant_foreign_matter_does_not_steer_the_fit(profiles, matter):
    cover = ndimage.gaussian_filter(SPOTS * 1.0, 2)[..., None]
    assert cover.mean() > 0.25
    image = np.rint(field() + cover * (np.float64(FOREIGN[matter]) - field())).astype(np.uint8)
    found = stainops.fit(image, mpp=0.5, accept=True)
    assert angle(found.matrix, profiles["centre-a"].matrix).max() < 3
    assert disagreement(field(), found, profiles["centre-a"]) < 2.5


def reduced(image, factor):
    """As a coarser scanner would save it."""
    Image.fromarray(image).reduce(factor).save(file := io.BytesIO(), "JPEG", quality=75)
    return read(file)


@pytest.mark.parametrize("factor", [2, 4])
def test_a_scan_at_one_or_two_microns_fits_like_one_at_20x(factor):
    image = field("centre-b", size=(800, 600))
    fine, coarse = stainops.fit(image, mpp=0.5), stainops.fit(reduced(image, factor), mpp=factor / 2)
    assert disagreement(image[::4, ::4], fine, coarse) < 4


def test_a_scan_too_coarse_for_nuclei_keeps_its_hue(caplog):
    image = reduced(np.tile(field(), (8, 6, 1)), 16)
    profile = stainops.fit(image, mpp=8, accept=True)
    assert "low resolution, fallback" in caplog.text
    before, after = optical_density(image, profile.white), optical_density(stainops.normalize(image, profile))
    assert angle(before.mean(axis=(0, 1)), after.mean(axis=(0, 1))) < 5


def test_reinhard_gives_tissue_the_references_lab(profiles):
    pair = profiles["centre-d"], profiles["centre-a"]
    normalized = stainops.normalize(field("centre-d"), *pair, match="reinhard")
    after, target = (lab(image)[AMOUNTS.sum(axis=-1) > 0.15] for image in (normalized, field("centre-a")))
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(after, axis=0), statistic(target, axis=0), atol=1.5)


def test_a_run_stores_black_padding_as_glass(tmp_path):
    image = np.pad(render(tissue(600, 512, seed=1), CENTRES["centre-a"]), ((0, 0), (256, 0), (0, 0)))
    (tmp_path / "source").mkdir()
    write_slide(tmp_path / "source/a.tiff", image)
    build_dataset(tmp_path / "source", tmp_path / "dest")
    slide = zarr.open_group(tmp_path / "dest/slides/a.tiff.zarr", mode="r")
    assert (slide["normalized/0"][:, :, :240] == 255).all()
    assert not slide["concentrations/0"][:, :, :240].any()
    assert slide["concentrations/0"][:, :, 256:512].any()


def test_a_run_to_a_reference_that_holds_only_p99_matches_by_it(tmp_path):
    put_slide(tmp_path / "source/a.tiff")
    typed = stainops.StainProfile(matrix=CENTRES["centre-b"].matrix, white=[255] * 3, p99=[1, 0.5])
    (reference := tmp_path / "typed.json").write_text(typed.model_dump_json())
    with pytest.raises(SetupError, match="only by p99"):
        build_dataset(tmp_path / "source", tmp_path / "dest", reference=str(reference), match="structures")
    for _ in range(2):
        dataset = build_dataset(tmp_path / "source", tmp_path / "dest", reference=str(reference))
        assert dataset.manifest.settings.match == "p99"


@pytest.mark.parametrize("residual", [False, True])
def test_a_dataset_of_concentrations_alone_keeps_pigment(tmp_path, residual):
    image = field().copy()
    image[100:132, 100:132] = FOREIGN["melanin"]
    write_slide(source := tmp_path / "source/a.tiff", image, compression="zlib")
    build_dataset(source.parent, tmp_path / "dest", outputs="concentrations", residual=residual)
    if residual:  # Three concentrations hold any colour, so they need no source.
        source.unlink()
    served = stainops.open_slide(tmp_path / "dest", "a.tiff").normalized[0][:, 116, 116]
    assert colour_distance(lab(served), lab(image[116, 116])) < 5


@pytest.mark.slow
def test_real_carbon_stays_black_and_blood_red(data):
    image = read(data / "pigment/he_carbon.jpg")
    pixels = image[::4, ::4]
    before, after = lab(pixels), lab(stainops.normalize(pixels, stainops.fit(image)))
    lightness, a, b = np.moveaxis(before, -1, 0)
    for matter in ((lightness < 30) & (np.hypot(a, b) < 10), (a > 35) & (b > 15)):
        assert colour_distance(before[matter].mean(axis=0), after[matter].mean(axis=0)) < 10


@pytest.mark.slow
def test_a_real_spleen_looks_the_same_from_a_2_micron_scan_and_from_20x(data):
    window = read(data / "whole/he_spleen_window.jpg")
    coarse = stainops.fit(data / "whole/he_spleen_2um.tif")
    fine = stainops.fit(window)
    assert disagreement(window[::8, ::8], fine, coarse) < 5
