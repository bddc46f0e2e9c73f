"""The contract that every method keeps."""

from typing import get_args

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import stainops
from stainops.settings import Fitting, Method
from stainops.slides.fitting import fit_crops
from stainops.slides.sampling import Crops
from stainops.stains.density import Sample
from stainops.stains.methods import acd, estimators
from stainops.stains.metrics import lab
from stainops.stains.profile import built_in_reference
from stainops.stains.vectors import RUIFROK, angle
from stainops.synthetic import CENTRES
from tests.support.archives import field, put_slide
from tests.support.datasets import build_dataset

METHODS = get_args(Method)
# These stay near Ruifrok's vectors, or spread to the widest pair that fits.
ROUGH = ("nmf", "ica", "acd", "ruifrok")


def test_the_settings_name_every_method_of_the_table():
    assert tuple(estimators()) == METHODS


@pytest.mark.parametrize("method", METHODS)
class TestContract:
    def test_it_finds_the_true_vectors_and_the_same_ones_each_time(self, method):
        image = field("centre-c")
        profile = stainops.fit(image, method, mpp=0.5)
        assert profile == stainops.fit(image.copy(), method, mpp=0.5)
        assert (profile.method, profile.converged) == (method, True)
        np.testing.assert_allclose(np.linalg.norm(profile.matrix, axis=0), 1)
        assert angle(profile.matrix, CENTRES["centre-c"].matrix).mean() < (13 if method in ROUGH else 3)

    def test_its_built_in_reference_brings_centres_together(self, method):
        assert built_in_reference(method).method == method
        before = [field(centre) for centre in CENTRES]
        after = [stainops.normalize(image, stainops.fit(image, method)) for image in before]

        def disagreement(images):
            colours = np.array([lab(image[::4, ::4]) for image in images])
            return np.linalg.norm(colours - colours.mean(axis=0), axis=-1).mean()

        assert disagreement(after) < disagreement(before) / 2
        red, green, blue = np.moveaxis(np.array(after, float), -1, 0)
        cyan_or_yellow = green > np.minimum(red, blue) + 20
        assert cyan_or_yellow.mean() < (0.05 if method in ROUGH else 0.001)

    def test_a_run_stores_what_the_python_functions_give(self, method, tmp_path):
        put_slide(tmp_path / "source" / "a.tiff", "centre-d", compression="zlib")
        build_dataset(tmp_path / "source", tmp_path / "dest", method=method)
        stored = zarr.open_array(tmp_path / "dest/slides/a.tiff.zarr/normalized/0", mode="r")[:]
        image = field("centre-d")
        expected = stainops.normalize(image, stainops.fit(image, method, mpp=0.5))
        assert (np.moveaxis(stored, 0, -1) == expected).all()

    @settings(max_examples=10)
    @given(
        seed=st.integers(0),
        shape=st.tuples(st.integers(1, 2), st.integers(1, 24), st.integers(1, 24)),
        levels=st.sampled_from([(0, 0), (255, 255), (90, 90), (0, 255), (250, 255), (0, 3)]),
        grey=st.booleans(),
    )
    @pytest.mark.filterwarnings("error")
    def test_any_pixels_give_a_valid_profile(self, method, seed, shape, levels, grey):
        rng = np.random.default_rng(seed)
        rgb = rng.integers(*levels, (*shape, 3), np.uint8, endpoint=True)[..., [0] * 3 if grey else [0, 1, 2]]
        sample = Sample(rgb, rng.random(shape) < 0.8, np.full(3, 255.0))
        profile, _ = fit_crops(Crops(sample, sample), Fitting(method=method))
        assert angle(*profile.matrix.T) >= 5
        assert np.linalg.norm(profile.matrix[:, 0] - RUIFROK[:, 0]) < 0.7


def test_acd_descends_along_the_gradient_of_its_cost():
    rng = np.random.default_rng(0)
    densities = RUIFROK @ rng.random((2, 200)) + rng.normal(0, 0.05, (3, 200))
    parameters = np.array([[0.3, 0.2, 0.9], [0.7, 0.1, 0.4], [0.8, 0.5, 1]])

    def cost(values):
        h, e, d = values[2][:, None] * np.linalg.solve(acd._matrix(values), densities)
        purity = np.mean(2 * h * e / (h**2 + e**2 + 1e-6))
        balance, energy = (0.4 * h.mean() - 0.6 * e.mean()) ** 2, (0.3 - h.mean() - e.mean()) ** 2
        return np.mean(d**2) + 0.002 * purity + 10 * balance + energy

    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)[:8]  # the third vector's weight is fixed
    slopes = [(cost(parameters + step) - cost(parameters - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(acd._gradient(parameters, densities).ravel(), [*slopes, 0], atol=1e-5)
