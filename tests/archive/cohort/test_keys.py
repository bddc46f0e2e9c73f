"""A table's key is found by its values, and --column and --sheet settle the rest."""

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.errors import SetupError
from tests.support.scene import Scene
from tests.support.tables import barcode, tell

SLIDES = ["a/H24-01.svs", "a/H24-02.svs", "b/H24-03.svs"]
PATIENTS = ["TCGA-AA-0001", "TCGA-AA-0002"]
TCGA = list(map(barcode, PATIENTS))


@given(order=st.permutations(range(4)), delimiter=st.sampled_from(",;\t"))
def test_the_key_is_found_under_any_heading_and_in_any_place(tmp_path_factory, order, delimiter):
    lines = [("Nr", "Scan", "label", "Age"), ("1", "H24-03", "x", "61"), ("2", "H24-01.svs", "y", "3")]
    file = tmp_path_factory.mktemp("table") / "t.csv"
    file.write_text("\n".join(delimiter.join(line[n] for n in order) for line in lines))
    told = tell(SLIDES, file)
    assert told.column("label") == ["y", None, "x"]
    assert "slide = 'Scan'" in told.understood[0]
    assert "2 of 3 slides" in told.understood[0]


def test_the_patients_barcodes_win_over_a_usual_heading_that_matches_nobody(csv):
    table = csv(
        "case_id,submitter_id,patient_id,label", *(f"u{p[-1]},{p},{p[-4:]},{p[-1]}" for p in PATIENTS)
    )
    told = tell(TCGA, table)
    assert (told.column("label"), told.column("patient")) == (["1", "2"], PATIENTS)
    assert "2 of 2 patients" in told.understood[0]


def test_one_table_may_give_the_patients_that_another_names(csv):
    clinical, slides = csv("Hospital no.,label", "MRN0042,x"), csv("Scan,patient", "H24-02,MRN0042")
    assert tell(SLIDES, clinical, slides).column("label") == [None, "x", None]


def test_an_age_is_not_taken_for_a_short_name(csv):
    with pytest.raises(SetupError, match="--column slide=HEADING"):
        tell(["61.svs", "62.svs"], table := csv("Nr,Age,label", "62,61,x", "61,62,y"))
    assert tell(["61.svs", "62.svs"], table, columns=("slide=Nr",)).column("label") == ["y", "x"]


def test_two_columns_that_name_different_slides_are_asked_about(csv):
    table = csv("Primary,Recurrence,label", "H24-01,H24-02,x")
    with pytest.raises(SetupError, match=r"'Primary' and 'Recurrence'.*--column"):
        tell(SLIDES, table)
    assert tell(SLIDES, table, columns=("slide=recurrence",)).column("label") == [None, "x", None]


def test_a_missing_header_does_not_cost_the_first_row(csv):
    with pytest.raises(SetupError, match="no header"):
        tell(SLIDES, csv("H24-01,x", "H24-02,y"))


@pytest.mark.parametrize("name", ["1001.h5", "1001.0"])
def test_names_as_stamp_and_clam_write_them(csv, name):
    assert tell(["1001.svs"], csv("FILENAME,label", f"{name},x")).column("label") == ["x"]


def test_a_column_can_lose_its_role(csv):
    told = tell(SLIDES[:1], csv("slide,label,Dx", "H24-01,printed,x"), columns=("other=label", "label=Dx"))
    assert (told.rows[0].label, told.rows[0].columns) == ("x", {"label": "printed"})


def test_columns_and_sheets_are_remembered_by_run_and_by_tiles(tmp_path):
    scene, file = Scene(tmp_path), tmp_path / "cohort.xlsx"

    def save(*labels):
        book = openpyxl.Workbook()
        for sheet, label in zip(("old", "new"), labels, strict=True):
            book.create_sheet(sheet).append(["Scan", "MRN", "Dx"])
            book[sheet].append(["H24-01", "007", label])
        book.save(file)

    scene.put(SLIDES[0], 0)
    save("a", "b")
    with pytest.raises(SetupError, match=r"'old', 'new'.*--sheet"):
        scene.run(table=file, outputs="none")
    with pytest.raises(SetupError, match=r"no table has that heading.*'MRN'"):
        scene.run(table=file, outputs="none", sheet="new", column="patient=MNR")
    scene.run(table=file, outputs="none", sheet="new", column={"patient": "MRN", "label": "Dx"})
    assert (*scene.column("patient").values(), *scene.column("label").values()) == ("007", "b")
    save("a", "c")
    scene.run(table=file)
    assert list(scene.column("label").values()) == ["c"]
    assert list(scene.tiles(table=file, sheet="old", size=64).label) == ["a"]
    save("d", "c")
    assert list(scene.tiles(table=file).label) == ["d"]
