import csv
import datetime
import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.archive.cohort.keys import KeyFinder
from stainops.archive.cohort.spreadsheet import Choices
from stainops.archive.cohort.table import read_tables
from stainops.errors import SetupError
from stainops.storage import Location

HEADER = ["slide", "centre", "patient", "label", "mpp"]
ROWS = [("001.svs", "Zürich", "007", "1", 0.2527), ("b 2.svs", "Leeds, UK", "12", None, None)]
CLEAN = 'slide,centre,patient,label,mpp\n001.svs,Zürich,007,1,0.2527\nb 2.svs,"Leeds, UK",12,,\n'
SEMICOLONS = "slide;centre;patient;label;mpp\n001.svs;Zürich;007;1;0,2527\nb 2.svs;Leeds, UK;12;;\n"


def read_table(location):
    [table] = read_tables([location.url], Choices(), KeyFinder({}, {}))
    return table


def workbook(*rows, edit=lambda book: None):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    edit(book)
    book.save(file)
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def second_table(book, state="visible"):
    sheet = book.create_sheet("old", 0)
    sheet.append(HEADER)
    sheet.sheet_state = state
    book.active = 1


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    location = Location.parse(tmp_path_factory.mktemp("tables") / "cohort")

    def table(content):
        location.write(content.encode() if isinstance(content, str) else content)
        return read_table(location)

    return table


@pytest.fixture(scope="module")
def read(table):
    return lambda content: [(r.slide, r.centre, r.patient, r.label, r.mpp) for r in table(content).rows]


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "other headings": CLEAN.replace(",".join(HEADER), "File Name,CENTER,Patient_ID, Label ,MPP (µm/px)"),
    "titles": 'sep=;\n"Slides; by centre, 2024";;\nSlide\n\n' + SEMICOLONS,
    "a title that names a column": "File:,cohort.csv\nPatient,see below\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "padding": SEMICOLONS.replace(";", "\xa0; ").replace("007", "\u200b007\0").replace("\0\xa0", "\0"),
    "an index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "short and long rows": CLEAN.replace("12,,", "12").replace("0.2527", "0.2527,,"),
    "R's missing values": CLEAN.replace("12,,", "12,NA,NA"),
    "guarded zeros": CLEAN.replace("007", '="007"'),
    "units": CLEAN.replace("0.2527", "0.2527 µm/px"),
    "full-width digits": CLEAN.replace("0.2527", "\uff10\uff0e\uff12\uff15\uff12\uff17"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "a repeated header": CLEAN.replace("b 2", ",".join(HEADER) + "\nb 2"),
    "xlsx": workbook(
        ["Cohort"], [], HEADER, ["001.svs", "Zürich", "007", 1, 0.2527], [], ["b 2.svs", "Leeds, UK", 12]
    ),
    "xlsx after notes": workbook(
        HEADER, *ROWS, edit=lambda book: book.create_sheet("notes", 0).append(["Read me"])
    ),
    "xlsx with a hidden sheet": workbook(HEADER, *ROWS, edit=lambda book: second_table(book, "hidden")),
    "parquet": parquet(
        Slide=["001.svs", "b 2.svs"],
        centre=pa.array(["Zürich", "Leeds, UK"]).dictionary_encode(),
        patient=[b"007", b"12"],
        label=[1.0, float("nan")],
        mpp=pa.array([0.2527, None], pa.float32()),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(read, form):
    assert read(FORMS[form]) == ROWS


FAULTS = {
    "no column is clearly the slide or the patient, among '001.svs'": "001.svs,Zürich\n",
    "line 2 is not UTF-8.*Windows-1252.*CSV UTF-8": CLEAN.encode("cp1252"),
    "line 1 is not UTF-8.*UTF-16": CLEAN.encode("utf-16"),
    "line 2: '2527' is beyond the last column": CLEAN.replace("0.2527", "0,2527"),
    "line 2: the mpp '40' looks like a magnification": CLEAN.replace("0.2527", "40"),
    "line 2: the mpp '65' is not a number from 0.05 to 64": CLEAN.replace("0.2527", "65"),
    "line 3: the split 'tset' is not train, val or test": "slide,split\na,train\nb,tset\n",
    "line 2: the mpp 'fine'": CLEAN.replace("0.2527", "fine"),
    "line 3 has a stray quotation mark": CLEAN.replace('UK"', "UK"),
    "line 2: the label .* line break": CLEAN.replace(",1,", ',"1\n2",'),
    "line 2: the patient is '#REF!'": CLEAN.replace("007", "#REF!"),
    "line 2: the patient '1,23E.11' has become a rounded number": SEMICOLONS.replace("007", "1,23E+11"),
    "line 2: the slide .* has become a rounded number": workbook(HEADER, [12345678901234567890]),
    "line 3: the patient .* has become a date": workbook([], HEADER, ["a", "b", datetime.date(2024, 3, 1)]),
    "'Label' and 'label .old.' could each be the label": "slide,Label,label (old)\n",
    "the sheets 'old', 'Sheet' each hold a table; choose with --sheet": workbook(
        HEADER, *ROWS, edit=second_table
    ),
    "reaches to cell XFD1048576": workbook(HEADER, edit=lambda book: book.active.cell(1048576, 16384, "x")),
    "cannot be opened": workbook(HEADER, *ROWS)[:900],
    "damaged Parquet": parquet(slide=["a"], centre=["b"])[:-20],
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_is_ambiguous_or_damaged_is_refused_by_name(read, message):
    with pytest.raises(SetupError, match=f"^cohort table .*{message}"):
        read(FAULTS[message])


def test_a_merged_cell_holds_for_each_of_its_rows(read):
    content = workbook([], [None, "slide", "patient"], [None, "a", "p1"], [None, "b"], [None, "c"],
                       edit=lambda book: book.active.merge_cells("C3:C4"))  # fmt: skip
    assert [row[2] for row in read(content)] == ["p1", "p1", None]


def test_unknown_is_no_patient_but_may_be_a_label(read):
    assert read("slide,patient,label\na,Unknown,none\n") == [("a", None, None, "none", None)]


def test_the_better_heading_names_the_slide(read):
    assert read("path,slide_id,label\n/scans/1,a,x\n") == [("a", None, None, "x", None)]


def test_a_list_for_trident_gives_any_scale_that_a_file_could(read):
    rows = read("wsi,mpp\nsub/a.svs,0.25\nb.png,32\nc.png,20 µm\n")
    assert [(row[0], row[4]) for row in rows] == [("sub/a.svs", 0.25), ("b.png", 32), ("c.png", 20)]


def test_other_columns_are_kept_as_text_and_never_refused(table):
    header = ["Unnamed: 0", "slide", "Age\n(years)", "date", "date", "note", "grade", "code"]
    [row] = table(
        workbook(header, [0, "a", 61.5, datetime.datetime(2024, 3, 1), "soon", "a\nb", "NA", "007"])
    ).rows
    assert row.columns == {
        "Age (years)": "61.5",
        "date": "2024-03-01",
        "date_2": "soon",
        "note": "a\nb",
        "code": "007",
    }


def test_splits_have_many_spellings(table):
    rows = table("slide,Split,Stain\na,Training,H&E\nb,validation,PAS\nc,TEST,\nd,NA,HE\n").rows
    assert [(row.split, row.stain) for row in rows] == [
        ("train", "H&E"),
        ("val", "PAS"),
        ("test", None),
        (None, "HE"),
    ]


def test_a_split_column_of_another_kind_is_only_kept(table, caplog):
    found = table("slide,split\na,0\nb,1\n")
    assert [(row.split, row.columns) for row in found.rows] == [
        (None, {"split": "0"}),
        (None, {"split": "1"}),
    ]
    assert "does not set the splits" in caplog.messages[0]


@pytest.mark.parametrize(
    "content",
    [
        "PATIENT,os\nP1,12\nP2,\n",
        "#Patient Identifier\tSurvival\n#STRING\tNUMBER\nPATIENT_ID\tos\nP1\t12\nP2\t[Not Available]\n",
        "case_submitter_id\tos\nP1\t12\nP2\t'--\n",
    ],
)
def test_a_clinical_table_is_keyed_by_patient(table, content):
    found = table(content)
    assert found.by_patient
    assert [(row.patient, row.columns) for row in found.rows] == [("P1", {"os": "12"}), ("P2", {})]


def test_a_workbooks_clinical_sheet_is_not_dropped_in_silence(table, caplog):
    found = table(
        workbook(HEADER, *ROWS, edit=lambda book: book.create_sheet("clinic").append(["patient", "os"]))
    )
    assert len(found.rows) == 2
    assert "'clinic' of the cohort table is not read" in caplog.messages[0]


def test_a_table_in_a_bucket(bucket):
    location = Location.parse(f"{bucket}/cohort [1].xlsx")
    with pytest.raises(SetupError, match="no such file"):
        read_table(location)
    location.write(FORMS["xlsx"])
    assert [(row.line, row.patient) for row in read_table(location).rows] == [(4, "007"), (6, "12")]


values = st.text("ab01 ,;|'\"é", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(values, values), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_text_survives_any_delimiter(read, pairs, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("slide", "patient"), *pairs])
    assert [(row[0], row[2]) for row in read(file.getvalue())] == pairs
