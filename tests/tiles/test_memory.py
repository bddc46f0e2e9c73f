"""The options of `stainops tiles` hold until they are changed, and test data is never trained on."""

import shutil
from itertools import product

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stainops
from stainops.errors import SetupError
from tests.support.commands import stainops as command
from tests.support.scene import Scene

SLIDES = [f"{centre}/{centre}{number}.tiff" for centre in "abc" for number in range(3)]
RESERVED = "a/a0.tiff"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("made"))
    for seed, name in enumerate(SLIDES):
        scene.put(name, seed)
    lines = (f"{name},p{n},{'xy'[n % 2]},{'test' * (name == RESERVED)}" for n, name in enumerate(SLIDES))
    scene.run(table=scene.csv("slide,patient,label,split", *lines), outputs="normalized", method="ruifrok")
    return scene


@pytest.fixture
def scene(made, tmp_path):
    shutil.copytree(made.dest, tmp_path / "out")
    scene = Scene(tmp_path)
    scene.source = made.source
    return scene


def served(scene, split, **arguments):
    try:
        tiles = stainops.TileDataset(scene.dest, split, **arguments)
    except SetupError:
        return set()
    return {tiles.tile(number).slide_id for number in range(len(tiles))}


def test_options_and_tables_hold_and_are_printed_until_they_are_reset(scene):
    grades = scene.csv("slide,grade,name", *(f"{name},{'GH'[n % 2]},Smith" for n, name in enumerate(SLIDES)))
    first = scene.tiles(size=56, mpp=1, folds=3, hold_out="c", table=grades, target="grade", focus_samples=0)
    (scene.folder / "cohort.csv").unlink()
    said = command("tiles", scene.dest).stderr
    assert all(
        text in said for text in ("--size 56", "--mpp 1", "--folds 3", "--hold-out c", "--target grade")
    )
    pd.testing.assert_frame_equal(scene.tiles(), first)
    assert set(first.slide_label) == {"G", "H"}
    assert scene.mentions("Smith") == []

    assert set(scene.tiles(name="other", size=32, target="label")["size"]) == {32}
    pd.testing.assert_frame_equal(scene.tiles(), first)
    assert scene.tiles(hold_out="", folds=0).split.to_dict() == first.usual_split.to_dict()

    reset = scene.tiles(reset=True)
    assert (set(reset["size"]), set(reset.slide_label)) == ({256}, {"x", "y"})
    assert reset.split.to_dict() == first.usual_split.to_dict()


def test_a_failed_command_changes_no_option(scene):
    scene.tiles(size=64, focus_samples=0)
    with pytest.raises(SetupError, match="--keep-columns"):
        scene.tiles(size=32, target="grade")
    assert set(scene.tiles()["size"]) == {64}


def test_the_options_come_back_from_the_index_if_the_ledger_is_lost(scene):
    first = scene.tiles(size=64, folds=2, hold_out="c", focus_samples=0)
    shutil.rmtree(scene.dest / "ledger/tiles")
    pd.testing.assert_frame_equal(scene.tiles(), first)


def test_a_runs_later_correction_beats_an_earlier_table_of_tiles(scene):
    assert (
        scene.tiles(size=64, table=scene.csv("slide,label", "b/b0.tiff,first-guess")).label["b/b0.tiff"]
        == "first-guess"
    )
    scene.run(table=scene.csv("slide,label", "b/b0.tiff,late"))
    assert scene.mentions("first-guess") == []
    assert scene.tiles().label["b/b0.tiff"] == "late"


@pytest.mark.parametrize(("hold_out", "whole_centres"), [*product([(), "c"], [False, True])])
@pytest.mark.parametrize("is_old", [False, True])
def test_no_arguments_put_test_data_into_training(scene, hold_out, whole_centres, is_old):
    index = scene.tiles(size=128, folds=2, hold_out=hold_out, whole_centres=whole_centres, focus_samples=0)
    protected = {RESERVED, *(name for name in SLIDES if name[0] == hold_out)}
    assert index.fold[list(protected)].isna().all()
    if is_old:  # Format 2 had no column `reserved`, gave these slides folds, and could train on the table's.
        tiles = pq.read_table(scene.summary.file.path)
        cells = tiles.to_pandas().drop(columns=["reserved", "source_key"])
        cells = cells.assign(fold=cells.fold.fillna(1).astype("int32"), split=cells.split.fillna("train"))
        old = pa.Table.from_pandas(cells).replace_schema_metadata(tiles.schema.metadata)
        pq.write_table(old, scene.summary.file.path)
    for arguments in [
        {},
        {"fold": 0},
        {"fold": 1},
        {"hold_out": "a"},
        {"hold_out": "b"},
        {"hold_out": ["a", "c"]},
    ]:
        trained = served(scene, "train", **arguments) | served(scene, "val", **arguments)
        assert trained
        assert trained.isdisjoint(protected | served(scene, "test", **arguments)), arguments
