import numpy as np
import pytest

from stainops.report import findings
from stainops.report.probes import Estimate, Prediction
from stainops.report.statistics import BeforeAfter, Grouping, ranked_centres, usable_slides
from tests.support.slide_rows import made_up_rows, slide_row


def cohort(**effects):
    return usable_slides(made_up_rows(400, 8, **effects))


@pytest.mark.parametrize(
    ("centre_effect", "tone", "words"),
    [
        ((12, 0), "good", "much more alike"),
        ((12, 9), "good", "look more alike"),
        ((6, 6), "doubt", "no more alike"),
        ((0, 6), "doubt", "no more alike"),
    ],
)
def test_the_headline_follows_the_true_effect(centre_effect, tone, words):
    finding = findings.overall(cohort(centre_effect=centre_effect), 400)
    assert finding.tone == tone
    assert words in finding.text


def test_a_good_result_on_a_minority_is_no_good_headline():
    assert findings.overall(cohort(centre_effect=(12, 0)), 1000) == (
        "doubt",
        "Most slides are not usable.",
    )


@pytest.mark.parametrize(
    ("centres", "fields", "headline"),
    [
        (["leeds"], {"status": "failed"}, "Every slide from leeds failed."),
        (["{a}", "b", "c"], {"status": "failed"}, "Every slide from b, c and {a} failed."),
        (list("abcde"), {"status": "rejected"}, "No slide from a, b and 3 other centres is usable."),
        (["leeds"], {"held": "PAS"}, "No slide from leeds is usable."),
    ],
)
def test_a_lost_centre_is_the_headline_however_well_the_rest_came_out(centres, fields, headline):
    rows = made_up_rows(40, 4, centre_effect=(12, 0)) + [slide_row(c, c, **fields) for c in centres]
    lost, rest = findings.verdicts(usable_slides(rows), ranked_centres(rows))
    assert (lost, rest.tone) == (("doubt", headline), "good")


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [(10, 4, "60% less"), (10, 11, "10% more"), (0, 0, "as before"), (0, 1, "over twice as much")],
)
def test_a_change_is_put_in_words(before, after, words):
    assert findings.change_in_words(before, after) == words


def test_identical_slides_are_neither_better_nor_worse():
    assert "alike in colour already" in findings.overall(usable_slides(map(slide_row, "xyz")), 3).text


@pytest.mark.parametrize(
    ("effect", "tone", "words"),
    [
        ((6, 0), "good", "no longer"),
        ((6, 1.5), "neutral", "less than it did"),
        ((6, 6), "doubt", "even after"),
        ((0, 6), "doubt", "even after"),
        ((0, 0), "neutral", "before or after"),
    ],
)
def test_what_is_said_of_centres_follows_the_true_effect(effect, tone, words):
    finding = findings.about_centres(Grouping.of(cohort(centre_effect=effect), "centre"))
    assert finding.tone == tone
    assert words in finding.text


@pytest.mark.parametrize(
    ("effect", "tone", "words"),
    [
        ((5, 5), "good", "differ in colour after"),
        ((5, 1), "doubt", "much less"),
        ((5, 0), "doubt", "no longer"),
        ((0, 0), "neutral", "before or after"),
    ],
)
def test_what_is_said_of_labels_follows_the_true_effect(effect, tone, words):
    finding = findings.about_labels(Grouping.of(cohort(centre_effect=(0, 0), label_effect=effect), "label"))
    assert finding.tone == tone
    assert words in finding.text


def scored(before, after, error, groups):
    """Return a grouping with two independent accuracies, each with the given standard error."""
    patients = 4 * groups
    offsets = error / np.sqrt(patients - 1) * np.tile([[1, 1, -1, -1], [1, -1, 1, -1]], groups)
    jackknives = np.c_[[before, after]] + np.c_[[0, 0], offsets]
    predictions = (Prediction(Estimate(jackknife, groups), patients) for jackknife in jackknives)
    return Grouping("centre", [], BeforeAfter(*predictions))


@pytest.mark.parametrize("about", [findings.about_centres, findings.about_labels])
def test_slipping_under_significance_is_not_taken_for_a_fall(about):
    finding = about(scored(0.53, 0.42, error=0.1, groups=4))
    assert finding.tone == "neutral"
    assert "Too few patients" in finding.text


def test_a_trace_that_only_a_huge_cohort_shows_is_a_good_result():
    assert findings.about_centres(scored(0.54, 0.007, error=0.0005, groups=400)).tone == "good"
