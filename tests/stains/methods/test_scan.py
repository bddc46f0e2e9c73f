"""SCAN's masks and vectors, against known anatomy."""

import numpy as np
import pytest

from stainops.slides.masks.tissue import tissue_mask
from stainops.stains.density import Sample
from stainops.stains.methods import scan
from stainops.stains.vectors import angle
from stainops.synthetic import CENTRES, render, tissue

AMOUNTS = tissue(300, 300, seed=2, mpp=1)
HAEMATOXYLIN, EOSIN = np.moveaxis(AMOUNTS[None], -1, 0)


def sample_of(amounts, staining):
    rgb = render(amounts, staining)[None]
    return Sample(rgb, tissue_mask(rgb, staining.white), staining.white)


def test_the_gabor_filters_find_glass_without_a_tissue_mask():
    staining = CENTRES["centre-a"]
    stained = scan.stained_mask(Sample.whole(render(AMOUNTS, staining), staining.white))
    assert stained[HAEMATOXYLIN + EOSIN == 0].mean() < 0.05
    assert stained[HAEMATOXYLIN + EOSIN > 0.3].mean() > 0.98


@pytest.mark.parametrize("staining", CENTRES.values(), ids=CENTRES)
def test_nuclei_are_where_haematoxylin_is_and_stroma_where_eosin_is(staining):
    sample = sample_of(AMOUNTS, staining)
    stained = scan.stained_mask(sample)
    estimate = scan.median_colours(sample, stained)
    nuclei, stroma = scan.segment(sample, stained, estimate.matrix)
    assert estimate.converged
    assert nuclei[np.quantile(HAEMATOXYLIN[stained], 0.97) < HAEMATOXYLIN].mean() > 0.95
    assert (HAEMATOXYLIN > EOSIN)[nuclei].mean() > 0.9
    assert (HAEMATOXYLIN < EOSIN)[stroma].mean() > 0.99


@pytest.mark.parametrize("staining", CENTRES.values(), ids=CENTRES)
def test_the_stains_lie_nearer_the_truth_than_the_median_colours(staining):
    sample = sample_of(AMOUNTS, staining)
    medians = scan.median_colours(sample, scan.stained_mask(sample)).matrix
    error = angle(scan.estimate(sample).matrix, staining.matrix)
    assert error.max() < 2.5
    assert error.mean() < angle(medians, staining.matrix).mean()


def test_a_few_outliers_do_not_pass_for_the_stroma():
    staining = CENTRES["centre-a"]
    amounts = AMOUNTS * [1, 0.2]
    amounts[150:152, 150:152] = 0, 2
    sample = sample_of(amounts, staining)
    stained = scan.stained_mask(sample)
    _, stroma = scan.segment(sample, stained, staining.matrix)
    assert stroma.sum() >= 0.0099 * stained.sum() > 100
