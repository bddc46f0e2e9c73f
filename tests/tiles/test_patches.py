"""The index of a dataset of patches."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.errors import SetupError
from tests.support.datasets import run_here
from tests.support.patches import cut_patches, put_patches, put_table


def build(folder, second_size=(48, 48)):
    cells = {"label": lambda n: "xy"[n % 2], "dose": lambda n: n / 2, "size": lambda n: "SML"[n % 3]}
    glass = np.full((48, 48, 3), 242, np.uint8)
    rows = put_patches(folder / "in", "a", [*cut_patches(count=5), glass], patient="p", **cells)
    rows += put_patches(folder / "in", "b", cut_patches("centre-b", 1, second_size, 4), patient="q", **cells)
    run_here(folder / "in", folder / "out", patches=put_table(folder / "t.csv", rows), keep_columns="*")
    return folder / "out"


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    return build(tmp_path_factory.mktemp("patches"))


def index(dest, *options):
    result = CliRunner().invoke(app, ["tiles", str(dest), "--reset", *options])
    assert result.exit_code == 0, result.output
    return pd.read_parquet(dest / "tiles.parquet")


def test_no_limit_applies_unless_it_is_typed(dest):
    assert index(dest)[["span", "size"]].values.tolist() == [[48, 48]] * 10
    assert set(index(dest).patch) - set(index(dest, "--min-tissue", "0.5").patch) == {"a/0005.png"}
    assert set(index(dest).patch) - set(index(dest, "--min-sharpness", "0.1").patch) == {"a/0005.png"}


def test_a_size_that_is_typed_resizes_each_patch(dest):
    assert len(index(dest, "--size", "256")) == 10
    assert stainops.TileDataset(dest)[9][0].shape == (3, 256, 256)


def test_any_column_of_the_patches_can_be_the_target(dest):
    assert "".join(index(dest, "--target", "Size").label) == "SMLSML" + "SMLS"
    tiles = index(dest, "--target", "dose")
    assert ("".join(tiles.label), "".join(tiles.table_size)) == ("xy" * 5, "SMLSML" + "SMLS")
    assert stainops.TileDataset(dest).labels.tolist() == [0, 0.5, 1, 1.5, 2, 2.5, 0, 0.5, 1, 1.5]


@pytest.mark.parametrize("options", [{"stride": 8}, {"mpp": 1}, {"max_folds": 0.1}])
def test_what_needs_a_whole_slide_is_refused(dest, options):
    with pytest.raises(SetupError, match="needs whole slides"):
        stainops.write_tiles(dest, **options)


def test_an_oblong_patch_gives_its_middle_square(tmp_path):
    dest = build(tmp_path, (60, 48))
    assert any("not square" in notice for notice in stainops.write_tiles(dest).notices)
    middle = cut_patches("centre-b", 1, (60, 48), 4)[3][:, 6:54]
    assert (stainops.TileDataset(dest, output="raw")[9][0].transpose(1, 2, 0) == middle).all()


def test_a_forgotten_patient_leaves_no_patch_behind_and_does_not_return(tmp_path):
    index(dest := build(tmp_path))
    assert CliRunner().invoke(app, ["forget", str(dest), "--patient", "p", "--yes"]).exit_code == 0
    run_here(tmp_path / "in", dest, patches=tmp_path / "t.csv")
    (remaining,) = dest.rglob("patches.parquet")
    tiles = pd.read_parquet(dest / "tiles.parquet")
    assert (
        tiles.patch.tolist()
        == pd.read_parquet(remaining).patch.tolist()
        == [f"b/000{n}.png" for n in range(4)]
    )
    assert "".join(tiles.table_size) == "SMLS"
