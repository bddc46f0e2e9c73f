"""The statistics of groups, the choice of slides, and the places of marks."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.report import charts
from stainops.report.statistics import Grouping, oddest_first, ranked_centres, typical_slides, usable_slides
from stainops.stains.vectors import RUIFROK
from tests.support.slide_rows import USUAL_LAB, made_up_rows, slide_row


def shade(lightness):
    return [lightness, *USUAL_LAB[1:]]


def test_spread_and_gap_are_distances_in_lab():
    rows = [
        slide_row(f"{centre}{i}", centre, lab_before=shade(before), lab_after=shade(after))
        for centre, before, after in [("a", 40, 59), ("b", 70, 61)]
        for i in range(3)
    ]
    assert usable_slides(rows).spread == pytest.approx((15, 1))
    outlier = slide_row("c", "too small to count", lab_before=shade(5))
    assert Grouping.of(usable_slides([*rows, outlier]), "centre").gap == pytest.approx((30, 2))


def test_slides_without_a_label_are_in_no_group_and_no_prediction():
    rows = [row.replace(label=None) if i % 4 == 0 else row for i, row in enumerate(made_up_rows(40, 2))]
    labels = Grouping.of(usable_slides(rows), "label")
    assert [group.name for group in labels.groups] == ["normal", "tumour"]
    assert labels.slide_count == labels.prediction.after.patients == 30


def test_centres_are_ranked_by_their_distance_from_all_other_usable_slides():
    sizes_and_shades = {"near": (6, 20, 60), "far": (2, 50, 70), "between": (2, 50, 56)}
    rows = [
        slide_row(f"{centre}/{i}", centre, lab_before=shade(before), lab_after=shade(after))
        for centre, (size, before, after) in sizes_and_shades.items()
        for i in range(size)
    ]
    rows += [
        slide_row("pas", "near", held="PAS", lab_after=shade(5)),
        slide_row("x", "zero", status="failed"),
    ]
    lost, *ranked = ranked_centres(rows)
    assert (lost.name, lost.distance, lost.all_failed) == ("zero", None, True)
    assert [centre.name for centre in ranked] == ["far", "between", "near"]
    assert np.array([c.distance for c in ranked]) == pytest.approx(
        np.array([(22.5, 11), (22.5, 6.5), (30, 3)])
    )
    assert ranked[-1].counts == {"usable": 6, "held": 1}


def test_typical_slides_span_the_centres_and_ignore_the_result():
    rows = [
        slide_row(f"{centre}/{step}", f"{centre:02}", lab_before=shade(30 + centre + step))
        for centre in range(31)
        for step in (-3, 0, 3)
    ]
    rows = [row.replace(lab_after=shade(5)) if row.slide_id.endswith("/0") else row for row in rows]
    chosen = typical_slides(usable_slides(rows).split("centre"), 4)
    assert [row.slide_id for row in chosen] == ["0/0", "10/0", "20/0", "30/0"]


@pytest.mark.parametrize("patients", [(None, None), ("p", None), ("p", "q")])
def test_two_scans_of_one_physical_slide_are_shown_once_and_are_one_patient(patients):
    rows = [
        slide_row(f"{c}/scan", c, patient=p, same_glass_as="a/scan")
        for c, p in zip("ab", patients, strict=True)
    ]
    slides = usable_slides([*rows, slide_row("b/other", "b", flags=["pen"])])
    shown = typical_slides(slides.split("centre"), 6, skip_rescans=True)
    assert [row.slide_id for row in shown] == ["a/scan", "b/other"]
    first, second, other = slides.patients
    assert first == second != other


def test_an_odd_centre_comes_first_unless_it_is_too_small_to_judge():
    centres = {"a": (0.70, 3), "b": (0.71, 3), "c": (0.69, 3), "odd": (0.6, 3), "lone": (0.9, 1)}
    rows = [slide_row(f"{c}{i}", c, nmi_after=nmi) for c, (nmi, size) in centres.items() for i in range(size)]
    names = [group.name for group in oddest_first(usable_slides(rows).split("centre"))]
    assert (names[0], names[-1]) == ("odd", "lone")


@given(st.lists(st.floats(-128, 128), min_size=1, max_size=5), st.sampled_from([0.1, 10]))
def test_an_axis_holds_its_values_and_has_a_few_ticks(values, least_span):
    axis = charts.Axis.around(np.array(values), least_span)
    assert all(0 < axis.at(value) < 100 for value in values)
    assert 2 <= len(axis.ticks) <= 8
    assert [at for at, _ in axis.ticks] == pytest.approx([axis.at(float(text)) for _, text in axis.ticks])


def test_alternating_labels_are_both_drawn_in_a_sample():
    count = 2 * charts.MAX_DOTS - 1
    slides = usable_slides(slide_row(str(i), label="nt"[i % 2]) for i in range(count))
    dots = charts.colour_scatter(slides, {"n": "blue", "t": "red"}).after.dots
    assert np.mean([dot.colour == "red" for dot in dots]) == pytest.approx(0.5, abs=0.1)


def test_an_outlying_centre_is_named_among_hundreds_and_names_keep_apart():
    rows = [*made_up_rows(200, 200), slide_row("x", "stray", haematoxylin=[0.3, 0.6, 0.74])]
    haematoxylin, eosin = charts.stain_maps(usable_slides(rows).split("centre"), RUIFROK)
    assert "stray" in [name for *_, name in haematoxylin.names]
    assert len(eosin.names) > 3
    for (x, y, _), (u, v, _) in combinations(eosin.names, 2):
        assert abs(x - u) > 10 or abs(y - v) > 5
