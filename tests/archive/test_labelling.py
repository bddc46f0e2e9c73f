import pytest

from stainops.archive.cohort import CohortTable, Row, read_table
from stainops.archive.labelling import from_names, from_table, patient_from
from stainops.errors import SetupError
from stainops.storage import Location

TCGA = "TCGA-A7-A13E-01Z-00-DX1.891954FF-316A-4562-AA14-429631944F22.svs"


def table(*rows):
    return CohortTable(tuple(Row(line, *row) for line, row in enumerate(rows, 2)))


def centres(slide_ids, *rows):
    facts, notices = from_table(table(*rows), slide_ids)
    return [facts.get(slide_id, {}).get("centre") or "unknown" for slide_id in slide_ids], notices


@pytest.mark.parametrize(
    ("rule", "slide_id", "centre", "patient"),
    [
        ("folder", "Leeds/2024/a.svs", "Leeds", None),
        ("folder", "a.svs", "unknown", None),
        ("folder", f"brca/{TCGA}", "brca", "TCGA-A7-A13E"),
        ("folder", "centre_2/patient_041_node_0.tif", "centre_2", "patient_041"),
        ("folder", "a/outpatient_041_node_0.tif", "a", None),
        ("tcga", f"TCGA-ZZ-0000/{TCGA.lower()}", "A7", "TCGA-A7-A13E"),
        ("tcga", "TCGA-05-4244/level-0.dcm", "05", "TCGA-05-4244"),
        ("tcga", "TCGA-BRCA/a.svs", "unknown", None),
        (r"(?P<centre>[A-Z]+)_(?P<patient>\d+)", "2024/LDS_007_1.svs", "LDS", "007"),
        (r"(?P<center>[A-Z]+)_(?P<patient>\d+)?", "LDS_x.svs", "LDS", None),
        (r"^(?P<centre>\d+)/", TCGA, "unknown", "TCGA-A7-A13E"),
    ],
)
def test_names_give_centres_and_patients(rule, slide_id, centre, patient):
    assert from_names([slide_id], rule) == {slide_id: {"centre": centre, "patient": patient}}


@pytest.mark.parametrize(
    ("rule", "message"), [("folders", "no group named centre"), ("(?P<centre>", "not a valid")]
)
def test_a_bad_rule_is_refused_even_without_slides(rule, message):
    with pytest.raises(SetupError, match=message):
        from_names([], rule)


def test_patient_from_a_pattern():
    assert patient_from(r"p(?P<patient>\d+)", "a/p007_1.svs") == "007"
    assert patient_from(r"p(?P<patient>\d+)", "a/x.svs") is None
    with pytest.raises(SetupError, match="no group named patient"):
        patient_from(r"p(\d+)", "a/p007_1.svs")


def test_the_rows_of_one_slide_are_merged():
    rows = table((TCGA, None, None, "tumour", 0.25), ("b.svs", "York", "001"), ("b", None, "001", "normal"))
    assert from_table(rows, [f"a/{TCGA}", "a/b.svs"]) == (
        {
            f"a/{TCGA}": {"centre": None, "patient": None, "label": "tumour", "mpp": 0.25},
            "a/b.svs": {"centre": "York", "patient": "001", "label": "normal", "mpp": None},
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


def test_values_that_look_alike_are_kept_and_reported():
    facts, notices = from_table(table(("a", "York", "007"), ("b", "york", "7")), ["a", "b"])
    assert list(facts.values()) == [{"centre": "York", "patient": "007"}, {"centre": "york", "patient": "7"}]
    assert "'York' and 'york' count as two centres" in notices[0]
    assert "'007' and '7' count as two patients" in notices[1]


def test_a_column_that_may_be_misnamed_is_reported(tmp_path):
    (tmp_path / "t.csv").write_text("slide,centre,case_id,label\n,York\n")
    _, (nameless, columns) = from_table(read_table(Location.parse(tmp_path / "t.csv")), [])
    assert nameless == "line 2 of the cohort table names no slide"
    assert "no patient column" in columns
    assert "'case_id'" in columns


def test_notices_stay_few_and_short_when_every_row_fits_every_slide():
    _, notices = centres([f"{n}/x.svs" for n in range(20_000)], *[("x.svs", "York")] * 20_000)
    assert len(notices) == 21
    assert "19,980 more" in notices[-1]
    assert max(map(len, notices)) < 200
