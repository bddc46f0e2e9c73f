"""`stainops review` and `masks`: what a person decides or draws lasts, and the next index obeys."""

import csv
import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from PIL import Image
from typer.testing import CliRunner

from stainops.cli import app
from stainops.errors import SetupError
from stainops.store.dataset import Dataset
from stainops.synthetic import write_slide
from tests.support.archives import field, islands, put_slide, stamps, table
from tests.support.datasets import run_here
from tests.support.slide_files import openslide_origin
from tests.support.slide_files.tiffs import drop_tile, write_pyramid

ODD = '=b/ "x", é\u00a0;<i>.tiff'


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Three usable slides, one of two islands; one held, two rejected, one failed. Not to be changed."""
    source = tmp_path_factory.mktemp("review") / "in"
    for seed, name in enumerate(["a/1.tiff", "a/2_PAS.tiff", ODD]):
        put_slide(source / name, seed=seed)
    (source / "b").mkdir()
    write_slide(source / "b/1.tiff", islands(1280, 512, [(60, 100), (800, 100)]))
    brown = 255 * (field(seed=4)[..., 1:2] / 255) ** np.array([0.4, 0.7, 1])
    Image.fromarray(brown.astype(np.uint8)).save(source / "b/brown.png")
    tifffile.imwrite(source / "b/dapi.tif", field()[..., 0].astype(np.uint16))
    (source / "b/empty.svs").touch()
    run_here(source, source.parent / "out", outputs="none")
    return source


@pytest.fixture
def dest(archive, tmp_path):
    return shutil.copytree(archive.parent / "out", tmp_path / "out")


def stainops(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def decide(dest, *rows, header=("slide", "decision", "note")):
    with (file := dest.parent / "decisions.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    return stainops("review", dest, file)


def draw(dest, slide_id, **areas):
    features = [
        {
            "type": "Feature",
            "geometry": area.__geo_interface__,
            "properties": {"classification": {"name": name}},
        }
        for name, area in areas.items()
    ]
    file = dest.parent / f"masks/{slide_id}.geojson"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return stainops("review", dest, "--masks", dest.parent / "masks")


def tiles(dest):
    stainops("tiles", dest, "--size", 64)
    return pd.read_parquet(dest / "tiles.parquet")


def islands_tiled(dest):
    """Whether the left and the right island have tiles."""
    x = tiles(dest).query("slide_id == 'b/1.tiff'").x
    return bool((x < 640).any()), bool((x >= 640).any())


@pytest.mark.slow
def test_a_review_in_the_browser_is_saved_and_applied_and_the_next_index_obeys(show, archive, dest):
    assert set(tiles(dest).slide_id) == {"a/1.tiff", "b/1.tiff", ODD}
    note = '=HYPERLINK("x"), keep; Zürich'
    page = show(Dataset.open(dest))
    page.click(".card")
    marks = {"a/2_PAS.tiff": "k", "b/brown.png": "k", ODD: "x", "a/1.tiff": "xu"}
    for _ in table(dest):
        for key in marks.get(shown := page.text_content("#viewed"), ""):
            page.keyboard.press(key)
        if shown == ODD:
            page.keyboard.type(f"n{note}\n")
        page.keyboard.press("ArrowRight")
    page.reload()
    assert page.inner_text("#pending b") == "3 changes, not yet saved."
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(saved := dest.parent / "decisions.csv")
    assert not any(
        cell.startswith(("=", "+", "-", "@")) for cell in pd.read_csv(saved).fillna("").to_numpy().flat
    )

    stainops("review", dest, saved)
    run_here(archive, dest)
    assert set(tiles(dest).slide_id) == {"a/1.tiff", "b/1.tiff", "a/2_PAS.tiff", "b/brown.png"}
    assert table(dest)[ODD]["note"] == note

    decide(dest, ("a/2_PAS.tiff", "exclude", "a second opinion"))
    page.reload()
    assert page.is_hidden("#pending")  # or saving again would undo the second opinion
    assert page.locator(".card[data-mark=exclude]").count() == 2


def test_decisions_last_across_runs_with_note_and_date_until_they_are_withdrawn(archive, dest):
    rows = [
        ("a/1.tiff", " Exclude", "folded,\nnone"),
        ("2_PAS", "keep", ""),
        ("b/1.tiff", "", "ask"),
        ("x", "", ""),
    ]
    assert "3 changed" in decide(dest, *rows)
    run_here(archive, dest)
    (dest / "slides.parquet").unlink()
    run_here(archive, dest)
    today = datetime.now(UTC).date().isoformat()
    kept = {i: [row[k] for k in ("usable", "decision", "note", "decided")] for i, row in table(dest).items()}
    assert kept["a/1.tiff"] == [False, "exclude", "folded,\nnone", today]
    assert kept["a/2_PAS.tiff"] == [True, "keep", None, today]
    assert kept["b/1.tiff"] == [True, None, "ask", None]
    assert "0 changed, 3 unchanged" in decide(dest, *rows)

    decide(dest, ("a/1.tiff", "undecided"), ("a/2_PAS.tiff", "undecided"), header=("File name", "Decision"))
    assert set(tiles(dest).slide_id) == {"a/1.tiff", "b/1.tiff", ODD}
    assert table(dest)["a/1.tiff"]["note"] is None


def test_an_empty_note_is_deleted_unless_the_column_changed_says_that_it_was_not_touched(dest):
    def said():
        return [table(dest)["a/1.tiff"][name] for name in ("decision", "note")]

    header = ("slide", "decision", "note", "changed")
    for row, expected in [
        (("", "pale", "note"), [None, "pale"]),
        (("exclude", "", "decision"), ["exclude", "pale"]),
        (("keep", "typed in later", "decision"), ["keep", "typed in later"]),
        (("", "", "note"), ["keep", None]),
        (("exclude", "torn", "decision and note"), ["exclude", "torn"]),
        (("exclude", "", "decision and note"), ["exclude", None]),
    ]:
        decide(dest, ("a/1.tiff", *row), header=header)
        assert said() == expected
    # Without that column, as version 0.2 saved them, a row states both.
    decide(dest, ("a/1.tiff", "undecided", "ask"))
    assert said() == [None, "ask"]
    decide(dest, ("a/1.tiff", "undecided", ""))
    assert said() == [None, None]


def test_keeping_overrules_a_rejection_or_says_why_not(archive, dest):
    names = ["b/dapi.tif", "b/empty.svs", "b/brown.png"]
    brown, dapi, empty = [
        line for line in decide(dest, *((name, "keep", "") for name in names)).splitlines() if "kept" in line
    ]
    assert "cannot be overruled" in dapi
    assert "no review can overrule: the file is empty" in empty
    assert "the next run processes it" in brown
    run_here(archive, dest)
    assert [table(dest)[name]["usable"] for name in names] == [False, False, True]
    assert {table(dest)[name]["decision"] for name in names} == {"keep"}

    decide(dest, ("b/brown.png", "undecided", ""))
    assert not table(dest)["b/brown.png"]["usable"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("c/9.tiff", "keep", ""), "line 3: no slide is named 'c/9.tiff'"),
        (("", "keep", ""), "line 3: no slide is named ''"),
        (("1.tiff", "keep", ""), "'1.tiff' fits 'a/1.tiff', 'b/1.tiff'"),
        (("b/1.tiff", "maybe", ""), "line 3: the decision 'maybe' is not"),
        (("2_PAS", "exclude", ""), "lines 2 and 3 disagree"),
    ],
)
def test_one_bad_row_changes_nothing(dest, row, words):
    before = table(dest), stamps(dest / "slides")
    with pytest.raises(SetupError, match=words):
        decide(dest, ("a/2_PAS.tiff", "keep", ""), row)
    assert (table(dest), stamps(dest / "slides")) == before


def test_a_decision_finds_a_slide_that_was_renamed_since(tmp_path):
    slide = put_slide(tmp_path / "in/a/old.tiff")
    run_here(tmp_path / "in", tmp_path / "out", outputs="none")
    slide.rename(slide.with_name("new.tiff"))
    run_here(tmp_path / "in", tmp_path / "out")
    decide(tmp_path / "out", ("a/old.tiff", "exclude", ""))
    assert table(tmp_path / "out")["a/new.tiff"]["decision"] == "exclude"


def test_our_masks_lie_on_the_tissue_and_come_back_as_no_change(dest, tmp_path):
    stainops("masks", dest, tmp_path / "masks")
    file = tmp_path / "masks/b/1.tiff.geojson"
    truth = shapely.box(60, 100, 460, 400) | shapely.box(800, 100, 1200, 400)
    assert shapely.from_geojson(file.read_text()).geoms[0].symmetric_difference(truth).area < 0.2 * truth.area
    assert "0 changed, 4 unchanged" in stainops("review", dest, "--masks", tmp_path / "masks")

    file.write_text("an hour's work")
    assert "may hold your edits" in stainops("masks", dest, tmp_path / "masks", status=1)
    assert file.read_text() == "an hour's work"
    with pytest.raises(SetupError, match="is inside the dataset"):
        stainops("masks", dest, dest / "masks")


def test_polygons_exclude_or_replace_tissue_until_they_are_withdrawn(archive, dest, tmp_path):
    stainops("masks", dest, tmp_path / "ours", "--slide", "b/1*")
    found = shapely.from_geojson((tmp_path / "ours/b/1.tiff.geojson").read_text()).geoms[0]
    left = shapely.box(0, 0, 640, 512)
    for areas, expected in [
        ({"Tissue": found, "Ignore*": left}, (False, True)),
        ({"Tissue": left}, (True, False)),
        ({}, (True, True)),
    ]:
        assert "the next run fits it again" in draw(dest, "b/1.tiff", **areas)
        run_here(archive, dest)
        assert "0 changed" in draw(dest, "b/1.tiff", **areas)
        assert [row.slide_id for row in run_here(archive, dest).ended] == ["b/empty.svs"]
        assert islands_tiled(dest) == expected
    assert not any((dest / "ledger/outlines").iterdir())


def test_polygons_count_from_the_corner_of_the_bounds_as_qupath_does(tmp_path):
    (source := tmp_path / "in").mkdir()
    path = write_pyramid(source / "sparse.tif", islands(1280, 512, [(300, 150), (800, 150)]))
    for index in [*range(10), 10, 11, 20, 21, 30, 31]:
        drop_tile(path, index)
    assert openslide_origin(path) == (256, 128)
    run_here(source, dest := tmp_path / "out", outputs="none")
    stainops("masks", dest, tmp_path / "ours")
    tissue = shapely.from_geojson((tmp_path / "ours/sparse.tif.geojson").read_text()).geoms[0]
    assert tissue.bounds == pytest.approx((44, 22, 944, 322), abs=24)

    draw(dest, "sparse.tif", Tissue=shapely.box(544, 22, 944, 322))
    run_here(source, dest)
    assert tiles(dest).x.between(800 - 64, 1200).all()


@pytest.mark.parametrize(
    ("slide_id", "areas", "words"),
    [
        ("b/1.tiff", {"Tumor": shapely.box(0, 0, 9, 9)}, "the class 'Tumor'"),
        ("b/1.tiff", {"Tissue": shapely.box(5000, 0, 6000, 9)}, "outside the slide"),
        ("b/empty.svs", {"Tissue": shapely.box(0, 0, 9, 9)}, "not been read"),
        ("c/9.tiff", {}, "named after a slide"),
    ],
)
def test_polygons_that_cannot_be_meant_are_refused(dest, slide_id, areas, words):
    with pytest.raises(SetupError, match=words):
        draw(dest, slide_id, **areas)
    assert not any(row["outlines"] for row in table(dest).values())
