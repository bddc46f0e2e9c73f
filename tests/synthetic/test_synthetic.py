import csv
from dataclasses import replace
from itertools import combinations

import numpy as np
import openslide
import pytest
import tiffslide
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from stainops.synthetic import CENTRES, render, tissue, write_cohort, write_slide


@pytest.fixture(scope="module")
def section():
    return tissue(901, 703, seed=1)


def nuclei(concentrations):
    return concentrations[..., 0] > 0.5


def test_a_seed_decides_the_tissue(section):
    assert np.array_equal(section, tissue(901, 703, seed=1))
    assert not np.array_equal(section, tissue(901, 703, seed=2))


@settings(max_examples=25)
@given(
    st.integers(1, 200), st.integers(1, 200), st.sampled_from([0.25, 0.5, 2]), st.booleans(), st.booleans()
)
def test_any_frame_gives_finite_concentrations(width, height, mpp, tumour, glass):
    concentrations = tissue(width, height, seed=width, mpp=mpp, tumour=tumour, glass=glass)
    assert concentrations.shape == (height, width, 2)
    assert concentrations.dtype == np.float32
    assert 0 <= concentrations.min() <= concentrations.max() < 4


def test_glass_surrounds_the_section_unless_it_fills_the_frame(section):
    def stained_border(concentrations):
        stained = concentrations.any(axis=-1)
        return np.concatenate([stained[0], stained[-1], stained[:, 0], stained[:, -1]]).mean()

    assert stained_border(section) < 0.02
    assert stained_border(tissue(901, 703, seed=1, glass=False)) > 0.7


def test_a_tumour_has_more_and_larger_nuclei():
    normal, tumour = (nuclei(tissue(800, 800, seed=3, tumour=t, glass=False)) for t in (False, True))
    assert tumour.mean() > 1.5 * normal.mean()
    assert ndimage.distance_transform_edt(tumour)[tumour].mean() > 1.2 * (
        ndimage.distance_transform_edt(normal)[normal].mean()
    )


def test_nuclei_keep_their_size_in_micrometres():
    def thickness(mpp):
        mask = nuclei(tissue(int(250 / mpp), int(250 / mpp), seed=3, mpp=mpp, tumour=True, glass=False))
        return mpp * np.percentile(ndimage.distance_transform_edt(mask)[mask], 95)

    assert thickness(0.25) == pytest.approx(thickness(0.5), rel=0.2)


@pytest.mark.parametrize("staining", CENTRES.values(), ids=CENTRES)
def test_rendering_follows_beer_lambert_with_the_stated_noise(section, staining):
    exact = staining.white * 10 ** -((section * staining.strength) @ staining.matrix.T)
    assert np.abs(render(section, replace(staining, noise=0)) - exact).max() < 0.51
    assert np.std(render(section, staining) - exact) == pytest.approx(staining.noise, rel=0.05)


def test_centres_differ_visibly(section):
    colours = [render(section, staining)[section.any(axis=-1)].mean(axis=0) for staining in CENTRES.values()]
    assert min(np.linalg.norm(one - other) for one, other in combinations(colours, 2)) > 15


@pytest.mark.parametrize("reader", [openslide.OpenSlide, tiffslide.TiffSlide])
@pytest.mark.parametrize(
    ("compression", "mpp", "error"), [("zlib", 0.25, 0), ("jpeg", 0.5, 4), ("jpeg", None, 4)]
)
def test_other_readers_open_the_slide(tmp_path, section, reader, compression, mpp, error):
    rgb = render(section, CENTRES["centre-a"])
    write_slide(tmp_path / "slide.tiff", rgb, mpp=mpp, compression=compression)
    with reader(tmp_path / "slide.tiff") as slide:
        assert slide.level_dimensions == ((901, 703), (451, 352), (226, 176))
        stated = slide.properties.get("openslide.mpp-x") or slide.properties.get("tiffslide.mpp-x")
        assert (stated and float(stated)) == mpp
        pixels = np.asarray(slide.read_region((0, 0), 0, (901, 703)).convert("RGB"))
    assert np.abs(pixels.astype(int) - rgb).mean() <= error


def test_a_cohort_has_both_labels_in_every_centre(tmp_path):
    with write_cohort(tmp_path, slides_per_centre=2, size=(300, 200)).open() as table:
        rows = list(csv.DictReader(table))
    assert {(row["centre"], row["label"]) for row in rows} == {
        (centre, label) for centre in CENTRES for label in ("normal", "tumour")
    }
    assert {tmp_path / row["slide"] for row in rows} == set(tmp_path.glob("*/*.tiff"))
    assert len({row["patient"] for row in rows}) == 8
