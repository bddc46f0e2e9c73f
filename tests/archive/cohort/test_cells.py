"""Cells whose meaning depends on the rest of their table."""

import openpyxl
import pytest

from tests.support.tables import tell

SLIDES = ["a/s1.svs", "a/s2.svs"]


@pytest.mark.parametrize("dash", ["-", "–", "\u2212"])
def test_a_dash_is_a_class_beside_a_plus(csv, dash):
    told = tell(SLIDES, csv("slide,label,ER", f"s1,+,{dash}", f"s2,{dash},2+"))
    assert (told.column("label"), told.column("ER")) == (["+", "-"], ["-", "2+"])


def test_elsewhere_a_dash_is_empty_and_is_counted(csv):
    told = tell(SLIDES, csv("slide,label", "s1,tumour", "s2,-"))
    assert told.column("label") == ["tumour", None]
    assert any("1 label of" in notice for notice in told.notices)


@pytest.mark.parametrize(
    ("lines", "days"),
    [
        (["slide;days;size", "s1;1.315;2,5", "s2;212;3"], ["1315", "212"]),
        (["slide;days;size", "s1;1.315;2,5", "s2;1250;3"], ["1315", "1250"]),
        (["slide;days;size", "s1;1.315;2,5", "s2;unknown;3"], ["1315", "unknown"]),
        (["slide;days;size", "s1;1.315;2,5", "s2;212;3", "Median;offen;"], ["1315", "212"]),
        (["slide;days;size", "s1;1.315;2,5", "s2;B.212;3"], ["1.315", "B.212"]),
        (["slide;days", "s1;1.315", "s2;212"], ["1315", "212"]),
        (["slide;days", "s1;1.315", "s2;2.5"], ["1.315", "2.5"]),
        (["slide,days", "s1,1.315", "s2,212"], ["1.315", "212"]),
    ],
)
def test_a_point_marks_thousands_where_commas_are_decimal(csv, lines, days):
    assert tell(SLIDES, csv(*lines)).column("days") == days


def test_a_folder_is_spelt_as_the_table_spells_its_centre(csv):
    assert (
        tell(["lyon/s1.svs", "lyon/stray.svs"], csv("slide,centre", "s1,Lyon")).column("centre")
        == ["Lyon"] * 2
    )


def test_a_workbooks_text_may_have_thousands_but_its_numbers_do_not(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["slide", "days", "ratio", "size"], ["s1", "1.315", 1.315, "2,5"], ["s2", 212, 2, 3]):
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    told = tell(SLIDES, tmp_path / "t.xlsx")
    assert (told.column("days"), told.column("ratio")) == (["1315", "212"], ["1.315", "2"])


def test_points_that_nothing_explains_are_reported(csv):
    told = tell(SLIDES, csv("slide;days", "s1;1.315", "s2;2.100"))
    assert any("1.315 in 'days' is taken as a fraction" in notice for notice in told.notices)
