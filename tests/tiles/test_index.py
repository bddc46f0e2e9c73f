"""What becomes of an index when its dataset changes."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from stainops import TileDataset, write_tiles
from stainops.curation.forget import forget, plan_deletion
from stainops.errors import SetupError
from stainops.pipeline.updates import edit_dataset
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from tests.support.archives import put_slide
from tests.support.cohort import read_index
from tests.support.datasets import run_here

FIRST, SECOND = "centre-a/case1_a.tiff", "centre-a/case1_b.tiff"


@pytest.fixture
def run(source, tmp_path):
    """Runs with a table of two slides, after a first run and two indexes. Returns the dataset."""

    def run(label="tumour", grade="1"):
        lines = f"slide,patient,label,grade\ncase1_a,p1,{label},{grade}\ncase1_b,p2,normal,2\n"
        (tmp_path / "cohort.csv").write_text(lines)
        run_here(
            source, tmp_path / "dest", method="macenko", table=tmp_path / "cohort.csv", keep_columns="grade"
        )
        return tmp_path / "dest"

    for name in (None, "v1"):
        write_tiles(run(), size=128, splits="1,0,1", name=name)
    return run


@pytest.fixture
def format_1(tmp_path, monkeypatch, deaf):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{deaf}")  # its records name a bucket as their source
    with zipfile.ZipFile(Path(__file__).parents[1] / "released/format-1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "out"


def served(dest, **options):
    tiles = TileDataset(dest, **options)
    return [(tiles.tile(n).slide_id, tiles.tile(n).label, tiles[n][0].tobytes()) for n in range(len(tiles))]


def tell(dest, slide_id, decision=None, **cells):
    with edit_dataset(dest) as index:
        statements, row = index.statements.draft(), index.rows[slide_id]
        statements.slides[row.source_key] = statements.about(row).with_cells(cells).replace(decision=decision)
        index.remember(statements)


def forget_now(dest, patients=(), globs=()):
    with edit_dataset(dest) as index:
        forget(index, plan_deletion(index, patients, globs))


def test_a_touched_or_renamed_slide_keeps_its_tiles_and_its_split(run, source):
    before, splits = served(dest := run()), read_index(dest).split.tolist()
    os.utime(source / FIRST, (1, 1))
    assert served(run()) == before
    (source / "centre-a").rename(source / "leeds")
    renamed = [(slide_id.replace("centre-a", "leeds"), *rest) for slide_id, *rest in before]
    assert served(run()) == served(dest, name="v1") == renamed
    write_tiles(dest, size=128, splits="1,0,0")
    assert read_index(dest).split.tolist() == splits


def test_a_frozen_index_outlasts_new_labels_and_slides_but_not_new_pixels(run, source):
    before = served(dest := run())
    put_slide(source / "centre-b/new.tiff", "centre-b", seed=5)
    run(label="normal")
    with pytest.raises(SetupError, match="relabelled"):
        TileDataset(dest)
    assert served(dest, name="v1") == served(dest, tiles=pd.read_parquet(dest / "tiles/v1.parquet")) == before
    with pytest.raises(SetupError, match="frozen"):
        write_tiles(dest, name="v1")
    options = json.loads(pq.read_schema(dest / "tiles/v1.parquet").metadata[b"stainops"])["options"]
    assert (options["size"], options["mpp"], options["splits"]) == (128, pytest.approx(0.5), [0.5, 0, 0.5])
    put_slide(source / FIRST, "centre-c")  # a rescan
    with pytest.raises(SetupError, match=r"case1_a\.tiff has been replaced"):
        TileDataset(run(), name="v1")


def test_a_corrected_column_outdates_only_an_index_whose_target_it_is(run):
    TileDataset(dest := run(grade="3"))
    write_tiles(dest, target="grade")
    with pytest.raises(SetupError, match="relabelled"):
        TileDataset(run(grade="2"))


def test_an_excluded_slide_is_served_by_no_index_and_no_saved_dataset(run):
    saved = pickle.dumps(TileDataset(dest := run()))
    rest = [tile for tile in served(dest) if tile[0] != FIRST]
    tell(dest, FIRST, decision="exclude")
    assert served(dest) == served(dest, name="v1") == served(dest, tiles=read_index(dest)) == rest
    with pytest.raises(SetupError, match="excluded"):
        pickle.loads(saved)[0]
    assert "held" in write_tiles(dest).notices[0]
    assert set(read_index(dest).slide_id) == {SECOND}


def test_a_copy_is_not_indexed(run, source):
    shutil.copy(source / FIRST, source / "centre-a/copy.tiff")
    write_tiles(dest := run(), patient_from="slide")
    assert set(read_index(dest).slide_id) == {FIRST, SECOND}


def test_format_1_keeps_its_index_when_moved_and_its_splits_when_indexed_again(format_1):
    before, splits = served(format_1), read_index(format_1).groupby("patient").split.first()
    tell(format_1, "a/small.tiff", split="train")
    (source := format_1.with_name("in")).joinpath("b/empty.svs").unlink()
    (source / "a").rename(source / "leeds")
    run_here(source, format_1, moved_from="s3://format-1/in")
    before = [(slide_id.replace("a/", "leeds/"), *rest) for slide_id, *rest in before]
    assert served(format_1) == before
    for _ in ("from splits.json", "from the index"):
        frozen = (format_1 / "tiles.parquet").read_bytes()
        write_tiles(format_1, size=64, splits="0.001,0,1")
        assert read_index(format_1).groupby("patient").split.first().equals(splits)
        (format_1 / "ledger/tiles/splits.json").unlink()
        (format_1 / "tiles.parquet").write_bytes(frozen)


def test_format_1_does_not_take_a_held_out_centre_for_its_lost_splits(format_1):
    tiles = read_index(format_1)
    tiles.assign(split=np.where(tiles.centre == "a", "test", "train")).to_parquet(format_1 / "tiles.parquet")
    (format_1 / "ledger/tiles/splits.json").unlink()
    with pytest.raises(SetupError, match="holds out a centre"):
        write_tiles(format_1)


def traces(dest):
    indexes = [dest / "tiles.parquet", *dest.glob("tiles/*")]
    texts = [f"{pq.read_table(file).to_pylist()} {pq.read_schema(file).metadata}" for file in indexes]
    return " ".join([*texts, (dest / "ledger/tiles/splits.json").read_text()])


@pytest.mark.parametrize("patients", [[], ["Smith"]], ids=["by slide", "by patient"])
def test_forgetting_leaves_no_trace_and_moves_nobody_else(run, source, tmp_path, patients):
    (tmp_path / "smith.csv").write_text("slide,patient\ncase1_a,Smith\n")
    write_tiles(dest := run(), size=128, name="v2", table=tmp_path / "smith.csv")
    put_slide(source / FIRST, "centre-c")  # a rescan
    write_tiles(run(), size=128)
    rest, rows = (
        read_index(dest).query("slide_id == @SECOND").reset_index(drop=True),
        Index(Dataset.open(dest)).sorted_rows(),
    )
    forget_now(dest, patients, [] if patients else ["case1_a*"])
    assert not [name for name in ("case1_a", "smith", '"p1"', rows[0].key) if name in traces(dest).lower()]
    assert len(list(dest.glob("ledger/tiles/focus/*"))) == 1
    assert read_index(dest).equals(rest)
    assert {tile[0] for tile in served(dest, name="v1")} == {SECOND}
    write_tiles(dest, size=128, splits="1,0,0")
    assert read_index(dest).query("slide_id == @SECOND").split.tolist() == rest.split.tolist()


def test_a_corrected_patient_replaces_the_former_one_in_a_frozen_index(run):
    tell(dest := run(), FIRST, patient="p3")
    assert "p1" not in traces(dest)
    assert set(pd.read_parquet(dest / "tiles/v1.parquet").patient) == {"p2", "p3"}


def test_a_format_1_index_is_forgotten_from_too(format_1):
    rest = [tile for tile in served(format_1) if tile[0] == "b/long.tiff"]
    forget_now(format_1, ["007"])
    assert "small" not in traces(format_1)
    assert "'007'" not in traces(format_1).replace('"', "'")
    assert served(format_1) == rest
