"""The SG solver, against its authors' results and against known truth."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.scorecard import read
from stainops.stains.density import Sample
from stainops.stains.methods import sg
from stainops.stains.methods.sg import denoise
from stainops.stains.methods.stencils import BLOCK, STEPS, Pairs
from stainops.stains.metrics import residual_share
from stainops.stains.vectors import RUIFROK, angle, principal_plane
from stainops.synthetic import CENTRES, render, tissue

STAINING = CENTRES["centre-b"]
AMOUNTS = tissue(192, 128, seed=0, mpp=1, glass=False)
IMAGE = render(AMOUNTS, STAINING)
CROPS = np.stack(np.split(IMAGE, 3, axis=1))
PENALTIES = [1, 0.6, 0.2, sg.LOG]


def jointly(crops, tissue=None):
    return Sample(crops, np.ones(crops.shape[:3], bool) if tissue is None else tissue, STAINING.white)


@pytest.mark.parametrize(("penalty", "p", "degrees"), [("l1", 1, 0.05), ("log", sg.LOG, 0.1)])
def test_the_authors_results_are_reproduced(data, penalty, p, degrees):
    results = json.loads((data / "sg_reference_results.json").read_text())
    cases = [case for case in results["cases"] if case["penalty"] == penalty]
    assert cases
    for case in cases:
        sample = Sample.whole(read(data / case["image"])[: case["size"], : case["size"]])
        posterior = sg.Posterior(sample, np.array(results["prior"]), p, variance=0, solve_steps=1000)
        for _ in range(case["iterations"]):
            posterior.iterate()
        assert angle(posterior.matrix, np.array(case["matrix"])).max() < degrees, case


@pytest.mark.parametrize("p", PENALTIES)
def test_a_unit_prior_moves_to_the_plane_of_the_data(p):
    sample = Sample.whole(IMAGE, STAINING.white)
    estimate, densities = sg.estimate(sample, RUIFROK, p), sample.densities()
    best = residual_share(densities, principal_plane(densities))
    assert estimate.converged
    assert residual_share(densities, estimate.matrix) < 1.05 * best < residual_share(densities, RUIFROK) / 5


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(sg, "MAX_ITERATIONS", 2)
    estimate = sg.estimate(Sample.whole(IMAGE, STAINING.white), RUIFROK)
    assert (estimate.iterations, estimate.converged) == (2, False)


@pytest.mark.parametrize("p", [1, sg.LOG])
def test_joint_estimation_on_one_crop_or_its_copies_is_single_estimation(p):
    single = sg.estimate(Sample.whole(CROPS[0], STAINING.white), RUIFROK, p).matrix
    assert (sg.estimate(jointly(CROPS[:1]), RUIFROK, p).matrix == single).all()
    assert angle(sg.estimate(jointly(CROPS[[0, 0]]), RUIFROK, p).matrix, single).max() < 0.1


@pytest.mark.parametrize("p", [1, sg.LOG])
def test_the_order_of_crops_changes_nothing(p):
    first, second = (sg.estimate(jointly(CROPS[order]), RUIFROK, p) for order in ([0, 1, 2], [2, 0, 1]))
    assert first.iterations == second.iterations
    assert angle(first.matrix, second.matrix).max() < 1e-3


def test_pixels_outside_the_mask_change_nothing():
    mask, inked = np.ones(CROPS.shape[:3], bool), CROPS.copy()
    mask[:, 20:50], inked[:, 20:50] = False, (0, 200, 0)
    clean, marked = (sg.estimate(jointly(crops, mask), RUIFROK).matrix for crops in (CROPS, inked))
    assert (clean == marked).all()


@given(st.integers(0), st.integers(1, 3), st.integers(1, 70), st.integers(1, 70))
def test_the_solver_solves_the_system_that_plain_differences_define(seed, crops, height, width):
    rng = np.random.default_rng(seed)
    mask, truth = rng.random((crops, height, width)) < 0.9, rng.random((crops, height, width))
    pairs = Pairs.within(mask)
    weights = rng.random((len(STEPS), *mask.shape))
    target = truth.copy()
    for weight, (down, right) in zip(weights, STEPS, strict=True):
        here = np.s_[:, : height - down, max(-right, 0) : width - max(right, 0)]
        there = np.s_[:, down:, max(right, 0) : width - max(-right, 0)]
        flow = mask[here] * mask[there] * weight[here] * (truth[there] - truth[here]) / 2
        target[here] -= flow
        target[there] += flow
    found = np.zeros(truth.size)
    pairs.solve(found, target.ravel(), weights.reshape(len(STEPS), -1) * pairs.valid, 1e-10, 200)
    np.testing.assert_allclose(found, truth.ravel(), atol=1e-7)


def test_rows_longer_than_a_block_are_solved_as_short_ones():
    wide = np.tile(IMAGE[:4], (1, BLOCK // IMAGE.shape[1] + 2, 1))
    across, down = (
        denoise(Sample.whole(image, STAINING.white), STAINING.matrix)[0]
        for image in (wide, wide.transpose(1, 0, 2))
    )
    np.testing.assert_allclose(across, down.transpose(1, 0, 2), atol=1e-3)
