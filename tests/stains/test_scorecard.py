"""The default's figures on real images."""

import pytest

from benchmarks import scorecard

pytestmark = pytest.mark.slow


def test_the_measures_give_the_known_figures_for_untouched_images(data):
    score = scorecard.score(lambda image: lambda pixels: pixels, data)
    assert score[:10] == pytest.approx((25.3, 0.133, 0.44, 0.485, 0.722, 0, 0.152, 1, 0.765, 0), rel=0.015)
    assert score.specks == 0


def test_the_default_is_well_stained_consistent_and_faithful_at_once(data):
    score = scorecard.score(scorecard.ours("built-in"), data)
    assert score.lightness <= 45
    assert score.contrast >= 25
    assert score.nuclei <= 0.14
    assert score.scanner <= 0.089
    assert score.drift <= 0.206
    assert score.speckle <= 0.137
    assert score.structure >= 0.98
    assert score.transfer >= 0.82
    assert score.pigment <= 6
    assert score.specks <= 5


def test_the_pale_reference_and_structures_keep_their_figures(data):
    score = scorecard.score(scorecard.ours("pale", "structures"), data)
    figures = score.contrast, score.nuclei, score.drift, score.speckle, score.lightness
    assert figures == pytest.approx((20.3, 0.128, 0.188, 0.125, 59), rel=0.03)
    assert score.specks > 10


@pytest.mark.parametrize("method", ["scan", "sg-l1"])
def test_the_vectors_are_near_the_pathologists(data, method):
    assert scorecard.wssb_angle(data, method=method) < 3
