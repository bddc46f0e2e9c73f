import subprocess
import sys
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.report.probes import _cross_validate, predict


def noise(slides, seed=0):
    return np.random.default_rng(seed).normal(size=(slides, 6))


@pytest.mark.parametrize("distance", [0, 1, 2, 4])
def test_the_score_is_the_best_that_two_normal_distributions_allow(distance):
    groups = np.arange(4000) % 2
    colours = noise(4000)
    colours[:, 0] += distance * groups
    # Correlated features, whose SDs run tenfold from one direction to another, hold the same information.
    turn, back = (np.linalg.qr(noise(6, seed))[0] for seed in (1, 2))
    mixed = colours @ turn * np.geomspace(1, 10, 6) @ back + 50
    score = predict(mixed, groups.tolist(), range(4000)).score
    assert score.value == pytest.approx(NormalDist().cdf(distance / 2), abs=0.025)


@pytest.mark.parametrize("sizes", [(3, 3), (3, 3, 3, 3), (10, 10), (60, 6, 3)])
def test_colour_without_signal_scores_chance_and_is_seldom_said_to_beat_it(sizes):
    groups = np.repeat(range(len(sizes)), sizes).tolist()
    trials = [predict(noise(len(groups), seed), groups, range(len(groups))) for seed in range(150)]
    assert np.mean([trial.score.value for trial in trials]) == pytest.approx(1 / len(sizes), abs=0.04)
    assert np.mean([trial.beats_chance for trial in trials]) < 0.1


def test_nothing_leaks_through_slides_of_the_same_patient():
    patients = np.repeat(range(120), 10)
    groups = (patients % 40).tolist()
    colours = noise(120)[patients] + 0.01 * noise(1200, seed=1)
    by_patient = predict(colours, groups, patients.tolist())
    assert by_patient.patients == 120
    assert by_patient.score.value < 0.07
    assert not by_patient.beats_chance
    assert predict(colours, groups, range(1200)).score.value > 0.15  # Folds by slide do leak.


def test_a_patient_in_two_groups_is_held_out_of_both():
    """Had one of a patient's twin slides been seen, the other would be given its group, and be wrong."""
    colours = np.repeat(noise(6), 2, axis=0)
    prediction = predict(colours, ["normal", "tumour"] * 6, np.repeat(range(6), 2).tolist())
    assert (prediction.score.value, prediction.patients) == (0.5, 6)


@given(st.lists(st.integers(1, 5), min_size=12, max_size=12), st.integers(0, 99))
def test_more_copies_of_a_patients_slide_change_nothing(copies, seed):
    colours, groups = noise(12, seed), np.arange(12) % 3
    once = predict(colours, groups.tolist(), range(12))
    patients = np.repeat(range(12), copies)
    often = predict(colours[patients], groups[patients].tolist(), patients.tolist())
    assert vars(often.score) == pytest.approx(vars(once.score))


@pytest.mark.parametrize(("sizes", "low"), [((3, 3), 6 / 10), ((10, 10), 20 / 24), ((60, 3), 20 / 27)])
def test_a_perfect_score_allows_for_four_more_patients_who_are_guessed_wrongly(sizes, low):
    groups = np.repeat([0, 1], sizes)
    score = predict(noise(len(groups)) + 100 * groups[:, None], groups.tolist(), range(len(groups))).score
    assert (score.low, score.value, score.high) == pytest.approx((low, 1, 1))


def test_the_jackknife_is_the_balanced_accuracy_without_each_patient():
    rng = np.random.default_rng(0)
    (group, guess), patient, weight = rng.integers(3, size=(2, 60)), np.arange(60) % 12, rng.random(60)

    def accuracy(kept):
        return np.mean([np.average(guess == g, weights=weight * kept * (group == g)) for g in range(3)])

    estimate = _cross_validate(lambda held_out: guess[held_out], group, patient, weight)
    np.testing.assert_allclose(estimate.jackknife, [accuracy(patient != p) for p in range(-1, 12)])


def test_the_report_imports_nothing_that_only_the_audit_or_the_picture_needs():
    code = "import sys, stainops.report.page; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "scipy.stats", "scipy.optimize", "stainops.report.picture"} & set(modules)


def test_groups_of_few_patients_are_left_out_however_many_slides_they_have():
    groups, patients = [*"aaabbb", *"c" * 20], [*range(6), *[6, 7] * 10]
    prediction = predict(noise(26), groups, patients)
    assert (prediction.accuracy.groups, prediction.patients, prediction.chance) == (2, 6, 0.5)
    assert predict(noise(23), groups[3:], patients[3:]) is None
    assert predict(noise(0), [], []) is None


def test_identical_slides_score_chance():
    assert predict(np.full((12, 6), 50.0), list("abc" * 4), range(12)).score.value == pytest.approx(1 / 3)
