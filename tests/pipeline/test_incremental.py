"""What a second run does, and what it leaves alone."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import zarr
from PIL import Image

import stainops
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from tests.support.archives import contents, put_long_slide, put_slide, stamps, table
from tests.support.datasets import run_here


@pytest.fixture
def source(tmp_path):
    put_slide(tmp_path / "in/north/1.tiff")
    put_slide(tmp_path / "in/south/1.tiff", "centre-b", seed=1)
    return tmp_path / "in"


@pytest.fixture
def dest(source, tmp_path):
    assert outcomes(run_here(source, tmp_path / "out")) == {"north/1.tiff": "done", "south/1.tiff": "done"}
    return tmp_path / "out"


def outcomes(summary):
    return {row.slide_id: row.status for row in summary.ended}


def shard_stamps(dest):
    return {key: stamp for key, stamp in stamps(dest / "slides").items() if "/c/" in key}


def spoil_a_tile(path, number):
    with tifffile.TiffFile(path) as tiff:
        offset, length = tiff.pages[0].dataoffsets[number], tiff.pages[0].databytecounts[number]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))


def test_only_a_new_slide_is_processed_and_sources_are_untouched(source, dest):
    put_slide(source / "north/2.tiff", seed=2)
    written, given = stamps(dest / "slides"), stamps(source)
    assert outcomes(run_here(source, dest)) == {"north/2.tiff": "done"}
    assert written.items() < stamps(dest / "slides").items()
    assert stamps(source) == given

    north, south = pq.read_table(dest / "centres.parquet").to_pylist()
    nmi = [row["nmi_before"] for row in table(dest).values() if row["centre"] == "north"]
    assert (north["slides"], south["slides"], south["nmi_before_sd"]) == (2, 1, None)
    assert north["nmi_before_cv"] == pytest.approx(np.std(nmi, ddof=1) / np.mean(nmi))


@pytest.mark.parametrize("lost", ["slides/north/1.tiff.zarr/zarr.json", "slides/north/1.tiff.zarr"])
def test_a_slide_deleted_from_the_dataset_is_made_again(source, dest, lost):
    before = contents(dest)
    shutil.rmtree(dest / lost) if (dest / lost).is_dir() else (dest / lost).unlink()
    assert outcomes(run_here(source, dest)) == {"north/1.tiff": "done"}
    assert contents(dest) == before


def test_the_tables_are_rebuilt_from_the_records(source, dest):
    before = table(dest)
    (dest / "slides.parquet").write_bytes(b"not a table")
    assert outcomes(run_here(source, dest)) == {}
    assert table(dest) == before


def test_a_replaced_slide_leaves_no_stale_shard(source, tmp_path):
    put_long_slide(source / "north/1.tiff", 3)
    run_here(source, tmp_path / "out")
    put_slide(source / "north/1.tiff", seed=2)
    assert outcomes(run_here(source, tmp_path / "out")) == {"north/1.tiff": "done"}
    run_here(source, tmp_path / "fresh")
    in_place = {key: digest for key, digest in contents(tmp_path / "out").items() if "~" not in key}
    assert in_place == contents(tmp_path / "fresh")


@pytest.mark.parametrize("fault", ["truncated", "corrupt tile"])
def test_an_unreadable_replacement_keeps_the_earlier_output(source, dest, fault):
    before, path = stamps(dest / "slides"), put_long_slide(source / "north/1.tiff", 2)
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:20_000])
    else:
        spoil_a_tile(path, 19)
    for _ in range(2):
        assert outcomes(run_here(source, dest)) == {"north/1.tiff": "failed"}
    row = table(dest)["north/1.tiff"]
    assert row["has_output"]
    assert row["reason"].count("the earlier output is kept") == 1
    assert stamps(dest / "slides") == before

    path.unlink()
    run_here(source, dest)
    assert table(dest)["north/1.tiff"]["status"] == "done"


def test_bad_slides_fail_alone_and_are_retried_while_rejected_ones_are_not(source, tmp_path):
    dest = tmp_path / "out"
    (source / "empty.svs").touch()
    (source / "text.ndpi").write_text("not a slide")
    spoil_a_tile(put_long_slide(source / "corrupt.tiff", 2), 19)
    Image.new("RGB", (600, 600), (240, 240, 240)).save(source / "blank.png")
    failed = dict.fromkeys(["corrupt.tiff", "empty.svs", "text.ndpi"], "failed")
    good = dict.fromkeys(["north/1.tiff", "south/1.tiff"], "done")

    assert outcomes(run_here(source, dest)) == failed | good | {"blank.png": "rejected"}
    assert all(table(dest)[slide_id]["reason"] for slide_id in [*failed, "blank.png"])
    assert not [path for slide_id in failed for path in (dest / f"slides/{slide_id}.zarr").rglob("zarr.json")]
    assert outcomes(run_here(source, dest)) == failed

    put_slide(source / "empty.svs")
    (source / "text.ndpi").unlink()
    assert outcomes(run_here(source, dest, accept=["blank*"]))["blank.png"] == "done"
    assert table(dest)["empty.svs"]["status"] == "done"
    assert "overruled" in table(dest)["blank.png"]["flags"]
    assert "text.ndpi" not in table(dest)


def test_a_slide_that_vanishes_keeps_its_output_and_its_row(source, dest):
    before = table(dest), stamps(dest / "slides")
    (source / "south/1.tiff").unlink()
    run_here(source, dest)
    assert (table(dest), stamps(dest / "slides")) == before


def test_an_id_that_belongs_to_another_source_fails_naming_both(source, dest, tmp_path):
    before = stamps(dest / "slides")
    put_slide(tmp_path / "other/north/1.tiff", seed=2)
    [failure] = run_here(tmp_path / "other", dest).failures
    assert str(source / "north/1.tiff") in failure.reason
    assert str(tmp_path / "other/north/1.tiff") in failure.reason
    assert stamps(dest / "slides") == before
    statuses = {slide_id: row["status"] for slide_id, row in table(dest).items()}
    assert statuses == {failure.source: "failed", "north/1.tiff": "done", "south/1.tiff": "done"}
    assert run_here(source, dest).succeeded
    assert list(table(dest)) == ["north/1.tiff", "south/1.tiff"]


def test_a_move_is_explicit_and_redoes_only_what_changed_on_the_way(source, dest, tmp_path):
    moved = shutil.copytree(source, tmp_path / "moved", copy_function=shutil.copy)
    put_slide(moved / "south/1.tiff", seed=2)
    assert outcomes(run_here(moved, dest, moved_from=str(source))) == {"south/1.tiff": "done"}
    assert {row["source"] for row in table(dest).values()} == set(map(str, moved.glob("*/*")))
    assert outcomes(run_here(moved, dest)) == {}


def test_a_corrected_table_changes_records_and_scale_but_no_pixels(source, dest, tmp_path):
    before = shard_stamps(dest)
    (tmp_path / "cohort.csv").write_text(
        "slide,centre,patient,label,mpp\nnorth/1.tiff,west,007,tumour,0.25\n"
    )
    assert outcomes(run_here(source, dest, table=str(tmp_path / "cohort.csv"))) == {}
    run_here(source, dest)  # leaving the table out erases nothing
    row = table(dest)["north/1.tiff"]
    assert (row["centre"], row["patient"], row["label"], row["mpp"]) == ("west", "007", "tumour", 0.25)
    group = zarr.open_group(dest / "slides/north/1.tiff.zarr", mode="r")
    assert "west" not in str(group.attrs["stainops"])
    finest = group["normalized"].attrs["ome"]["multiscales"][0]["datasets"][0]
    assert finest["coordinateTransformations"][0]["scale"] == [1, 0.25, 0.25]
    assert shard_stamps(dest) == before


def test_a_later_table_changes_only_what_it_has_even_for_a_slide_that_has_left(source, dest, tmp_path):
    def after(text, **settings):
        (tmp_path / "cohort.csv").write_text(text)
        run_here(source, dest, table=str(tmp_path / "cohort.csv") if text else None, **settings)
        return [(row["centre"], row["patient"], row["label"]) for row in table(dest).values()]

    after("slide,centre,patient,label\nnorth/1,west,007,tumour\nsouth/1,east,008,normal\n")
    assert after("slide,label\nnorth/1,normal\n") == [("west", "007", "normal"), ("east", "008", "normal")]
    assert after("", centre_from="folder") == [("west", "007", "normal"), ("east", "008", "normal")]
    (source / "south/1.tiff").unlink()
    merged = after("slide,centre,patient\nnorth/1,,007\nsouth/1,east,007\n")
    assert merged == [("north", "007", "normal"), ("east", "007", "normal")]
    assert stainops.open_slide(dest, "south/1.tiff").record.patient == "007"


def test_a_corrected_rule_corrects_the_patients(source, dest):
    for rule, patients in [(r"(?P<patient>(?P<centre>\w+)/\d)", 2), (r"(?P<centre>\w+)/(?P<patient>\d)", 1)]:
        run_here(source, dest, centre_from=rule)
        assert len({row["patient"] for row in table(dest).values()}) == patients


def test_resampling_needs_a_scale_and_follows_its_correction(tmp_path):
    source, dest, cohort = tmp_path / "in", tmp_path / "out", tmp_path / "cohort.csv"
    put_slide(source / "a.tiff", mpp=None)
    assert "resolution is unknown" in run_here(source, dest, mpp=1).failures[0].reason
    for mpp, width in [(0.5, 200), (0.25, 100)]:
        cohort.write_text(f"slide,mpp\na,{mpp}\n")
        run_here(source, dest, mpp=1, table=str(cohort))
        assert zarr.open_array(dest / "slides/a.tiff.zarr/normalized/0", mode="r").shape[2] == width


def test_a_dataset_inside_its_archive_is_not_taken_for_slides(source):
    run_here(source, source / "out")
    assert outcomes(run_here(source, source / "out")) == {}
    assert len(Index(Dataset.open(source / "out")).rows) == 2
