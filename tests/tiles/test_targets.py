import numpy as np
import pytest

from stainops import TileDataset, write_tiles
from stainops.errors import SetupError
from stainops.notices import collect_notices
from stainops.tiles.options import TileOptions
from stainops.tiles.targets import Target
from tests.support.cohort import read_index
from tests.support.slide_rows import slide_row


def by_patient(tiles):
    return {tiles.tile(number).patient: tiles[number][1] for number in range(len(tiles))}


def target(text, slides, **options):
    return Target.of(TileOptions(target=text, **options), slides)


def rows(*cells):
    return [
        slide_row(f"s{n}", columns=dict(zip("te", own.split("|"), strict=False)))
        for n, own in enumerate(cells)
    ]


def test_a_class(dest):
    write_tiles(dest, target="grade")
    tiles = TileDataset(dest)
    assert tiles.classes == ["1", "2"]
    assert by_patient(tiles) == {"p0": 1, "p1": 1, "p2": 0, "p3": 1, "p4": 0, "p5": 1}


def test_a_number_serves_only_the_slides_that_have_one(dest):
    write_tiles(dest, target="age")
    tiles = TileDataset(dest)
    assert by_patient(tiles) == {"p0": 70.5, "p1": 51, "p2": 52, "p3": 53, "p4": 54}
    assert tiles[0][1].dtype == tiles.labels.dtype == np.float32
    assert read_index(dest).query("patient == 'p5'").value.isna().all()


def test_a_time_and_an_event(dest):
    write_tiles(dest, target="months, died")
    served = {patient: label.tolist() for patient, label in by_patient(TileDataset(dest)).items()}
    assert served == {"p0": [3, 1]} | {f"p{n}": [10 * n, n % 2] for n in range(1, 6)}


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "2", "3.0"], "class"),
        (["low", "high", "2.5"], "class"),
        (["0,5", "1", "[Not Available]"], "number"),
        ([*map(str, range(11)), ">89"], "number"),
    ],
)
def test_a_columns_kind_follows_its_values(cells, kind):
    assert target("t", rows(*cells)).kind == kind


def test_survival_as_registries_write_it():
    slides = rows("12,5|1:DECEASED", "3e1|Alive", "7|TRUE", "7|0.0", "'--|Dead", "9|")
    cells = map(target("T,E", slides).cells, slides)
    expected = [(12.5, True), (30, False), (7, True), (7, False), (None, None), (None, None)]
    assert [(own.get("value"), own.get("event")) for own in cells] == expected


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("1,234|1", "thousands"), (">89|1", "not a number"), ("3|2", "neither 1")],
)
def test_a_doubtful_cell_is_refused_with_its_slide(cell, cause):
    with pytest.raises(SetupError, match=f"s0.*{cause}"):
        target("t,e", slides := rows(cell)).strata(slides)


def survival(headings, *cells, **options):
    """The (time, event) of each row, and what the user is told."""
    names = headings.split(",")
    slides = [
        slide_row(f"s{n}", columns=dict(zip(names, c.split("|"), strict=True))) for n, c in enumerate(cells)
    ]
    found = target(options.pop("text", headings), slides, **options)
    with collect_notices() as notices:
        line = found.explain(slides, names)
    return [(own.get("value"), own.get("event")) for own in map(found.cells, slides)], " ".join(
        [line, *notices]
    )


@pytest.mark.parametrize(
    ("heading", "one_is_event"),
    [("censorship", False), ("is_censored", False), ("CNSR", False), ("status", True)],
)
def test_a_censoring_column_is_the_opposite_of_an_event(heading, one_is_event):
    found, told = survival(f"t,{heading}", "5|1", "6|1", "7|0")
    assert [event for _, event in found] == [one_is_event, one_is_event, not one_is_event]
    assert f"{1 + one_is_event} patients had the event" in told


@pytest.mark.parametrize("heading", ["cens", "censor", "uncensored", "alive", "relapse_free"])
def test_a_heading_that_may_mean_either_is_asked_about(heading):
    with pytest.raises(SetupError, match="--event"):
        survival(f"t,{heading}", "5|1", "7|0")
    assert survival(f"t,{heading}", "5|1.0", "7|0.0", event="0")[0] == [(5, False), (7, True)]


def test_words_of_ones_own_for_the_event():
    cells = "5|Died of disease", "6|Lost to follow-up", "7|Alive", "8|unknown"
    with pytest.raises(SetupError, match="--event"):
        survival("t,e", *cells)
    with pytest.raises(SetupError, match="fits no value"):
        survival("t,e", *cells, event="Dead")
    assert survival("t,e", *cells, event="died of disease")[0] == [
        (5, True),
        (6, False),
        (7, False),
        (None, None),
    ]


def test_one_outcomes_patients_are_not_lost_for_want_of_their_time():
    headings, cells = (
        "days_to_death,days_to_last_follow_up,status",
        ("300|90|Dead", "|900|Alive", "|70|Alive"),
    )
    with pytest.raises(SetupError, match=f"2 of the 2 patients.*--target {headings}"):
        survival(headings, *cells, text="days_to_death,status")
    with pytest.raises(SetupError, match="time of the event first"):
        survival(headings, *cells, text="days_to_last_follow_up,days_to_death,status")
    found, told = survival(headings, *cells, "|-1|Alive")
    assert found == [(300, True), (900, False), (70, False), (None, None)]
    assert "1 slide ('s3') is among those of patients who are censored" in told


@pytest.mark.parametrize(("event", "none"), [("+", "-"), ("local", "None"), ("Dead, of disease", "Dead")])
def test_every_other_value_is_censored(event, none):
    assert survival("t,e", f"5|{event}", f"7|{none}", event=event)[0] == [(5, True), (7, False)]


def test_a_list_of_events_and_one_that_is_misspelt():
    found, told = survival("t,e", "5|DOD", "6|DOC", "7|Died", event=["DOD,DOC", "dide"])
    assert [event for _, event in found] == [True, True, False]
    assert "--event 'dide' fits no value" in told


def test_a_word_wins_over_its_number():
    found, _ = survival("t,e", "5|0:Dead", "6|1: censored", "7|1:Recurred", "8|0:DiseaseFree")
    assert [event for _, event in found] == [True, False, True, False]


@pytest.mark.parametrize(
    "heading", ["status (0=censored)", "Status [dead=0]", "Died (0=yes, 1=no)", "no_event"]
)
def test_a_heading_with_a_code_of_its_own_is_asked_about(heading):
    slides = [slide_row("s0", columns={"t": "5", heading: "1"})]
    with pytest.raises(SetupError, match="may mean an event or none"):
        target(f"t,{heading}", slides).cells(slides[0])
    assert target(f"t,{heading}", slides, event="1").cells(slides[0])["event"] is True


def test_a_heading_with_the_usual_code_and_a_comma(dest, tmp_path):
    heading = "Died (1=yes, 0=no)"
    (file := tmp_path / "t.csv").write_text(f"patient;t;{heading}\np0;5;1\np1;7;0\n")
    write_tiles(dest, table=str(file), target=f"t,{heading}")
    assert {p: label.tolist() for p, label in by_patient(TileDataset(dest)).items()} == {
        "p0": [5, 1],
        "p1": [7, 0],
    }


def test_the_user_is_told_if_only_events_are_marked():
    assert "no patient is censored" in survival("t,e", "5|yes", "7|")[1]


def test_the_user_is_told_of_a_heading_in_another_case():
    with collect_notices() as notices:
        target("t,e", [slide_row("s0", columns={"t": "5", "e": "1", "E": "0"})])
    assert "uses 'e', and not 'E'" in notices[0]
