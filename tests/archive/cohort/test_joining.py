import pytest

from stainops.archive.cohort.joining import join_tables
from stainops.archive.cohort.keys import KeyFinder
from stainops.archive.cohort.spreadsheet import Choices
from stainops.archive.cohort.table import CohortRow, CohortTable, read_tables
from stainops.errors import SetupError
from stainops.notices import collect_notices
from stainops.store.memory.facts import with_facts
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import SlideStatements, Statements
from tests.support.slide_rows import slide_row

TCGA = "TCGA-A7-A13E-01Z-00-DX1.891954FF-316A-4562-AA14-429631944F22.svs"


def read(*files):
    return read_tables(list(map(str, files)), Choices(), KeyFinder({}, {}))


def joined(tables, slides):
    """The cells that the tables give each slide, once they are stored and joined, and the notices."""
    statements = Statements(keep_columns=("*",))
    for row in (row for row in slides if row.patient):
        statements.slides[row.source_key] = SlideStatements(cells={"patient": row.patient})
    by_id = {row.slide_id: row for row in slides}
    with collect_notices() as notices:
        statements.tell(join_tables(tables, by_id, statements.keeps), by_id, Forgotten())
    rows = with_facts(slides, statements, Forgotten())
    return {row.slide_id: row.table_cells() for row in rows if row.table_cells()}, notices


def from_table(table, slide_ids):
    return joined([table], list(map(slide_row, slide_ids)))


def table(*rows):
    return CohortTable(tuple(CohortRow(line, *row) for line, row in enumerate(rows, 2)))


def centres(slide_ids, *rows):
    facts, notices = from_table(table(*rows), slide_ids)
    return [facts.get(slide_id, {}).get("centre") or "unknown" for slide_id in slide_ids], notices


def test_the_rows_of_one_slide_are_merged():
    rows = table((TCGA, None, None, "tumour", 0.25), ("b.svs", "York", "001"), ("b", None, "001", "normal"))
    assert from_table(rows, [f"a/{TCGA}", "a/b.svs"]) == (
        {
            f"a/{TCGA}": {"label": "tumour", "mpp": 0.25},
            "a/b.svs": {"centre": "York", "patient": "001", "label": "normal"},
        },
        [],
    )


@pytest.mark.parametrize(
    ("name", "slide_id"),
    [
        *[(name, "a/b/x.1.svs") for name in ("a/b/x.1.svs", "a/b/x.1", "b/x.1.svs", "x.1", "./a/b/x.1.svs")],
        *[(name, "a/x.svs") for name in ("X.SVS", "a\\x.svs", "D:\\scans\\a\\x.svs", "s3://bucket/in/a/x")],
        ("x", "x.ome.tif"),
        ("é", "e\u0301.svs"),
        ("7", "a/007.svs"),
        ("TCGA-A7-A13E-01Z-00-DX1", f"a/{TCGA}"),
        ("case 1", "a/case 1/level-0.dcm"),
    ],
)
def test_a_slide_may_be_named_in_many_ways(name, slide_id):
    assert centres([slide_id, "a/other.svs"], (name, "York")) == (["York", "unknown"], [])


@pytest.mark.parametrize(
    ("name", "slide_id"),
    [
        ("b/x.svs", "a/x.svs"),
        ("x.ndpi", "x.svs"),
        ("x", "x.1.svs"),
        ("007", "7.svs"),
        ("a", "a/x.svs"),
        ("1.2", "1.2.3"),
    ],
)
def test_a_near_miss_is_reported_and_not_applied(name, slide_id):
    assert centres([slide_id], (name, "York")) == (
        ["unknown"],
        [f"line 2 of the cohort table: {name!r} matches no slide"],
    )


def test_a_row_that_fits_several_slides_goes_to_none():
    found, [notice] = centres(["a/x.svs", "b/x.svs"], ("x.svs", "York"))
    assert found == ["unknown", "unknown"]
    assert "line 2" in notice
    assert "2 slides ('a/x.svs', 'b/x.svs')" in notice


def test_the_closest_fit_wins():
    ids = ["x.svs", "a/x.svs", "007.svs", "7.svs", "Y.svs", "y.svs"]
    rows = [("x.svs", "1"), ("/in/a/x.svs", "2"), ("007", "3"), ("7", "4"), ("Y", "5"), ("y", "6")]
    assert centres(ids, *rows) == (list("123456"), [])


def test_the_row_of_a_slide_yet_to_arrive_does_not_go_to_its_namesake():
    found, notices = centres(
        ["007.svs", "x.svs"], ("007", "A"), ("7", "B"), ("a/x.svs", "C"), ("b/x.svs", "D")
    )
    assert found == ["A", "unknown"]
    assert [notice[:6] for notice in notices] == ["line 3", "line 4", "line 5"]


def test_rows_that_disagree_are_refused():
    with pytest.raises(SetupError, match=r"lines 2 and 3 .* 'a/x.svs' the centre 'York' and 'Leeds'"):
        centres(["a/x.svs"], ("x", "York"), ("a/x.svs", "Leeds"))


def test_a_column_that_may_be_misnamed_is_reported(tmp_path):
    (tmp_path / "t.csv").write_text("slide,centre,case_id,label\n,York,c1,x\n")
    _, (nameless, columns) = from_table(*read(tmp_path / "t.csv"), ["x.svs"])
    assert nameless == "line 2 of the cohort table names no slide"
    assert "no patient column" in columns
    assert "'case_id'" in columns


def test_notices_stay_few_and_short_when_every_row_fits_every_slide():
    _, notices = centres([f"{n}/x.svs" for n in range(20_000)], *[("x.svs", "York")] * 20_000)
    assert len(notices) == 21
    assert "19,980 more" in notices[-1]
    assert max(map(len, notices)) < 200


def test_a_row_follows_a_renamed_slide_and_never_goes_to_a_namesake():
    known = [slide_row("leeds2/001.tif", former_ids=("leeds/001.tif",))]
    for name in ("001.tif", "leeds/001.tif"):
        assert joined([table((name, "Leeds"))], known) == (
            {"leeds2/001.tif": {"centre": "Leeds"}},
            [],
        )
    facts, [notice] = joined([table(("001.tif", "Leeds"))], [*known, slide_row("york/001.tif")])
    assert facts == {}
    assert "applied to none" in notice


@pytest.fixture
def join(tmp_path):
    def join(patients, *contents):
        for number, content in enumerate(contents):
            (tmp_path / f"{number}.csv").write_text(content)
        tables = read(*(tmp_path / f"{number}.csv" for number in range(len(contents))))
        facts, notices = joined(tables, [slide_row(i, patient=patient) for i, patient in patients.items()])
        return facts, " | ".join(notices)

    return join


def test_a_clinical_row_holds_for_its_patients_slides_however_they_are_known(join):
    clinical, slides = "patient,label,os\nP1,x,12\nP2,y,\nP9,z,1\n", "slide,patient\nb,P1\nc,P2\n"
    facts, notices = join({"a": "P1", "b": None, "c": "P1", "d": None}, clinical, slides)
    assert facts == {
        "a": {"patient": "P1", "label": "x", "table:os": "12"},
        "b": {"patient": "P1", "label": "x", "table:os": "12"},
        "c": {"patient": "P2", "label": "y"},
    }
    assert "1 patient of 0.csv has no slide: 'P9'" in notices
    assert "1 slide whose patient is unknown ('d')" in notices


def test_a_corrected_patient_loses_the_wrong_ones_label(join):
    facts, _ = join({"a": "P1"}, "patient,label\nP1,x\n", "slide,patient\na,P2\n")
    assert facts == {"a": {"patient": "P2"}}


@pytest.mark.parametrize(
    ("patients", "rows", "labels"),
    [
        (["007"], "7,x", ["x"]),
        (["007", "7"], "7,x", [None, "x"]),
        (["007"], "7,x\n007,y", ["y"]),
        (["007"], "7,x\n07,y", [None]),
    ],
)
def test_lost_zeros_are_forgiven_only_where_no_other_patient_could_be_meant(join, patients, rows, labels):
    facts, _ = join({patient: patient for patient in patients}, f"patient,label\n{rows}\n")
    assert [facts.get(patient, {}).get("label") for patient in patients] == labels


def test_tables_may_disagree_only_on_other_columns(join):
    facts, notices = join({"a": "P1"}, "patient,age,therapy\nP1,60,drug\nP1,60,radiation\n")
    assert facts == {"a": {"patient": "P1", "table:age": "60"}}
    assert "left empty: 'therapy'" in notices
    with pytest.raises(
        SetupError, match=r"line 2 of 0.csv and line 2 of 1.csv give 'a' the label 'x' and 'y'"
    ):
        join({"a": "P1"}, "slide,label\na,x\n", "patient,label\nP1,y\n")


def test_a_name_that_two_slides_once_had_means_neither():
    slides = [slide_row(name, former_ids=("old.tif",)) for name in ("a.tif", "b.tif")]
    facts, [notice] = joined([table(("old.tif", "Leeds"))], slides)
    assert facts == {}
    assert "matches no slide" in notice


def test_a_clinical_table_with_no_column_to_keep_says_nothing(tmp_path):
    (tmp_path / "t.csv").write_text("patient,name\nP1,Ada\n")
    statements, slides = Statements(), {"a": slide_row("a", patient="P1")}
    statements.tell(join_tables(read(tmp_path / "t.csv"), slides, statements.keeps), slides, Forgotten())
    assert statements == Statements()
