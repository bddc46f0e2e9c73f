"""The default's figures on real images."""

import pytest

from benchmarks import scorecard

pytestmark = pytest.mark.slow


def test_the_measures_give_the_known_figures_for_untouched_images(data):
    score = scorecard.score(lambda image: lambda pixels: pixels, data)
    assert score == pytest.approx((25.3, 0.133, 0.44, 0.485, 0.722, 0, 0.152, 1, 0.765, 0), rel=0.015)


@pytest.mark.parametrize("reference", ["reference/macenko_example1.tif", None], ids=["image", "built-in"])
def test_the_default_is_consistent_and_faithful_on_all_measures_at_once(data, reference):
    score = scorecard.score(scorecard.ours(reference and scorecard.read(data / reference)), data)
    assert score.contrast >= 19
    assert score.nmi_cv <= 0.036
    assert score.nuclei <= 0.135
    assert score.scanner <= 0.095
    assert score.drift <= 0.2
    assert score.speckle <= 0.14
    assert score.structure >= 0.97
    assert score.transfer >= 0.828
    assert score.pigment <= 6


@pytest.mark.parametrize("method", ["scan", "sg-l1"])
def test_the_vectors_are_near_the_pathologists(data, method):
    assert scorecard.wssb_angle(data, method=method) < 3
