"""The default method's figures on real images."""

import pytest

from benchmarks import scorecard


def test_the_measures_give_the_known_figures_for_untouched_images(data):
    score = scorecard.score(lambda image: lambda pixels: pixels, data)
    assert score.nmi_cv == pytest.approx(0.133, abs=0.001)
    assert (score.spread, score.scanner) == pytest.approx((11.1, 18.2), abs=0.06)
    assert (score.drift, score.structure) == pytest.approx((0, 1))


def test_the_default_is_no_worse_than_tiatoolboxs_macenko_on_all_measures_at_once(data):
    score = scorecard.score(scorecard.ours(scorecard.read(data / "reference/macenko_example1.tif")), data)
    assert score.nmi_cv <= 0.049
    assert score.spread <= 4.3
    assert score.scanner <= 3.9
    assert score.drift <= 5.2
    assert score.structure >= 0.95


@pytest.mark.parametrize("method", ["scan", "sg-l1"])
def test_the_vectors_are_near_the_pathologists(data, method):
    assert scorecard.wssb_angle(data, method=method) < 3
