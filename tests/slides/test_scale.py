"""The width of nuclei is measured in pixels, whatever scale is stated."""

import numpy as np
import pytest
from PIL import Image
from skimage.draw import disk

from stainops.slides.scale import nucleus_width
from stainops.stains.density import Sample
from stainops.synthetic import CENTRES, render, tissue

STAINING = CENTRES["centre-a"]


def discs(width, count=16):
    """Return a sample of round nuclei, `width` pixels wide, on even eosin."""
    concentrations = np.full((16 * width, 16 * width, 2), [0, 0.3], np.float32)
    for number in range(count):
        concentrations[disk((4 * np.array(divmod(number, 4)) + 2) * width, width / 2)] = 0.9, 0
    return Sample.whole(render(concentrations, STAINING))


@pytest.mark.parametrize("width", [6, 11, 24])
def test_discs_are_measured_at_their_width(width):
    assert nucleus_width(discs(width)) == pytest.approx(width, rel=0.2)


@pytest.mark.parametrize(("centre", "mpp"), list(zip(CENTRES, [0.25, 0.5, 1, 0.5], strict=True)))
@pytest.mark.parametrize("tumour", [False, True])
def test_nuclei_of_tissue_have_their_width_in_any_staining_and_at_any_scale(centre, mpp, tumour):
    rgb = render(tissue(500, 500, seed=1, mpp=mpp, tumour=tumour, glass=False), CENTRES[centre])
    assert 4.4 <= nucleus_width(Sample.whole(rgb)) * mpp <= 7  # They are drawn 4.4 wide, or 7 in a tumour.


@pytest.mark.parametrize("count", [0, 3])
def test_too_few_nuclei_are_not_measured(count):
    assert nucleus_width(discs(12, count)) is None


def test_only_tissue_is_measured():
    sample = discs(12)
    assert nucleus_width(Sample(sample.rgb, ~sample.tissue, sample.white)) is None


def test_unresolved_nuclei_are_not_measured():
    rgb = render(tissue(800, 800, seed=1, glass=False), STAINING)
    for factor in (4, 100):
        assert nucleus_width(Sample.whole(np.array(Image.fromarray(rgb).reduce(factor)))) is None


def test_blobs_on_an_overview_are_not_taken_for_nuclei():
    assert nucleus_width(discs(12), mpp=2) == nucleus_width(discs(12))
    assert nucleus_width(discs(12), mpp=16) is None
