"""A bag is never lost as a side effect, and a folder's table is right about it after every command."""

import json
import resource
import shutil
import sys
import zipfile
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from stainops import BagDataset, TileDataset, load_encoder, write_tiles
from stainops.cli import app
from stainops.errors import SetupError
from tests.support.archives import stamps
from tests.support.bags import (
    assert_same_features,
    bag_table,
    counts,
    embed,
    means_by_slide,
    served,
    stored_bags,
)
from tests.support.commands import stainops as command
from tests.support.datasets import run_here
from tests.support.scene import Scene, killed_after

A, B, C = SLIDES = "site/a.tiff", "site/b.tiff", "site/c.tiff"
FOLDER = "out/features/means"


@pytest.fixture
def scene(tmp_path, encoders):
    """Three slides with no stored pixels, which are indexed twice and embedded. `bags` has their features."""
    scene = Scene(tmp_path)
    for seed, name in enumerate(SLIDES):
        scene.put(name, seed)
    rows = (f"{name},MRN-{name[5]},label-{name[5]}" for name in SLIDES)
    scene.run(outputs="none", method="ruifrok", table=scene.csv("slide,patient,label", *rows))
    scene.tiles(size=96, focus_samples=0)
    scene.tiles(name="paper")
    assert counts(embed("out")) == (3, 0, 0, 0)
    scene.bags = means_by_slide(TileDataset("out"))
    return scene


def status(*options):
    return CliRunner().invoke(app, ["status", "out", *options], catch_exceptions=False).stdout


def reasons():
    return bag_table(FOLDER).reason.dropna().to_dict()


def assert_table_is_right(scene):
    """The table lists each bag that the scene began with under the patient whose tissue it was made from."""
    table, stored = bag_table(FOLDER), stored_bags(FOLDER)
    by_patient = {table.patient[file]: stored[file] for file in table.index if file in stored}
    assert_same_features(by_patient, {p: scene.bags[f"site/{p[-1]}.tiff"] for p in by_patient})
    return len(by_patient)


def test_another_tiling_is_refused_and_all_say_how_to_go_back(scene):
    before = stamps(Path(FOLDER, "site"))
    scene.tiles(size=64, min_tissue=0.25)
    advice = (
        f"`stainops tiles {scene.dest} --size 96 --min-tissue 0.5` restores it, and the frozen index 'paper'"
    )
    assert any(advice in notice for notice in scene.summary.notices)
    assert advice in status()
    with pytest.raises(SetupError, match=r"another tiling.*another --name"):
        embed("out", prune=True)
    with pytest.raises(SetupError, match=advice):
        BagDataset("out", "means")
    assert set(reasons().values()) == {"the index is cut with another tiling"}
    assert_same_features(served(BagDataset("out", "means", name="paper")), scene.bags)
    assert counts(embed("out", name="means", index="paper")) == (0, 3, 0, 0)

    scene.tiles(size=96, min_tissue=0.5, stride=96, focus_samples=1)
    assert counts(embed("out", name="means", index="")) == (0, 3, 0, 0)
    assert reasons() == {}
    assert stamps(Path(FOLDER, "site")) == before


def test_a_chosen_scale_may_move_as_long_as_the_tiles_stay(scene):
    for name, seed in (("d", 3), ("e", 4), ("f", 5)):
        scene.put(f"site/{name}.tiff", seed)
    scene.run(table=scene.csv("slide,mpp", "d.tiff,0.504", "e.tiff,0.504", "f.tiff,0.504"))
    scene.tiles()
    assert "--mpp 0.504" in scene.summary.options
    assert counts(embed("out")) == (3, 3, 0, 0)
    scene.run(table=scene.csv("slide,mpp", "d.tiff,0.9"))
    scene.tiles()
    with pytest.raises(SetupError, match=r"--mpp 0\.5` restores it"):
        embed("out")


def test_the_table_follows_slides_that_swap_names(scene):
    opened = BagDataset("out", "means")
    scene.swap(A, B)
    scene.run()
    assert bag_table(FOLDER).slide_id.to_dict() == {f"{A}.h5": B, f"{B}.h5": A, f"{C}.h5": C}
    assert assert_table_is_right(scene) == 3
    swapped = {A: scene.bags[B], B: scene.bags[A], C: scene.bags[C]}
    assert_same_features(served(BagDataset("out", "means", name="paper")), swapped)

    assert counts(embed("out", name="means", index="paper")) == (0, 3, 0, 0)
    assert_same_features(stored_bags(FOLDER), {f"{name}.h5": bag for name, bag in swapped.items()})
    assert assert_table_is_right(scene) == 3
    with pytest.raises(SetupError, match="moved, replaced or deleted"):
        opened[0]


@pytest.mark.slow
def test_a_kill_during_a_swap_loses_no_bag_and_leaves_no_wrong_row(scene, tmp_path):
    scene.swap(A, B)
    scene.run()
    whole = shutil.copytree(scene.dest, tmp_path / "whole")
    for changes in count():
        with killed_after(changes) as was_killed:
            embed("out")
        if not was_killed:
            break
        assert_table_is_right(scene)
        assert len(BagDataset("out", "means")) == 3
        assert embed("out", prune=True).written == 0
        assert assert_table_is_right(scene) == len(stored_bags(FOLDER)) == 3
        shutil.rmtree(scene.dest)
        shutil.copytree(whole, scene.dest)
    assert changes > 4


def test_a_held_slides_bag_waits_and_is_served_again(scene):
    before = stamps(Path(FOLDER, "site"))
    scene.review({A: "exclude"})
    assert reasons()[f"{A}.h5"].startswith("its slide is held")
    scene.tiles()
    assert (embed("out").out_of_date, list(served(BagDataset("out", "means")))) == (1, [B, C])
    assert bag_table(FOLDER).loc[f"{A}.h5", ["patient", "label", "split"]].tolist() == ["MRN-a", None, None]
    scene.review({A: "keep"})
    scene.tiles()
    assert_same_features(served(BagDataset("out", "means")), scene.bags)
    assert (reasons(), stamps(Path(FOLDER, "site"))) == ({}, before)


def test_a_rescanned_slides_bag_stays_until_it_is_pruned(scene, caplog):
    scene.put(B, 1, rescan=True)
    scene.run()
    assert reasons() == {f"{B}.h5": "its slide has been scanned again"}
    assert "has been replaced" in embed("out", name="means", index="paper").failures[B]
    assert list(served(BagDataset("out", "means"))) == [A, C]
    assert f"1 slide ('{B}')" in caplog.text
    state = json.loads(status("--json"))["features"]["means"]
    assert (state["up_to_date"], state["without_bag"], len(state["out_of_date"])) == (2, [B], 1)

    scene.tiles()
    assert counts(embed("out", name="means", index="")) == (1, 2, 0, 0)
    [aside] = reasons()
    assert_same_features({B: stored_bags(FOLDER)[aside]}, {B: scene.bags[B]})
    assert counts(embed("out", prune=True)) == (0, 3, 1, 0)
    assert not Path(FOLDER, "set-aside").exists()
    assert_same_features(served(BagDataset("out", "means")), means_by_slide(TileDataset("out")))


def test_a_bag_stays_when_its_source_is_archived(scene):
    scene.rename((A, "../archived.tiff"))
    scene.tiles()
    assert counts(embed("out")) == (0, 2, 0, 0)
    assert reasons() == {f"{A}.h5": "its slide is not in the index"}
    assert_same_features(served(BagDataset("out", "means", name="paper")), scene.bags)


def test_a_slide_whose_scale_is_corrected_fails_until_it_is_cut_again(scene):
    scene.run(table=scene.csv("slide,mpp", "a.tiff,0.25"))
    for options in ({}, {"name": "new", "index": "paper"}):
        assert "has been given another scale; run `stainops tiles`" in embed("out", **options).failures[A]
    scene.tiles()
    assert counts(embed("out")) == (1, 2, 0, 0)
    scene.run(table=scene.csv("slide,mpp", "a.tiff,0.5"))
    scene.tiles()
    assert counts(embed("out")) == (0, 3, 0, 0)
    assert_same_features(served(BagDataset("out", "means")), scene.bags)


def test_forget_finds_the_bags_that_are_set_aside_and_only_the_patients(scene):
    scene.put(A, 0, rescan=True)
    scene.run(), scene.tiles(), embed("out")
    scene.put(A, 7)
    scene.run(table=scene.csv("slide,patient", f"{A},MRN-new"))
    scene.tiles(), embed("out")
    assert sorted(bag_table(FOLDER).patient) == ["MRN-a", "MRN-a", "MRN-b", "MRN-c", "MRN-new"]
    scene.forget(["MRN-a"])
    assert bag_table(FOLDER).patient.to_dict() == {
        f"{A}.h5": "MRN-new",
        f"{B}.h5": "MRN-b",
        f"{C}.h5": "MRN-c",
    }
    assert len(stored_bags(FOLDER)) == 3
    assert scene.mentions("MRN-a") == scene.mentions("label-a") == scene.mentions("set-aside") == []


@pytest.mark.parametrize("is_cycle", [False, True])
def test_a_forgotten_name_leaves_the_bags_and_indexes_of_a_slide_that_once_had_it(scene, is_cycle):
    scene.rename((A, named := "site/SMITH.tiff"))
    scene.run(), scene.tiles(), scene.tiles(name="later")
    embed("out"), embed("out", index="later", layout="stamp")
    scene.put(named, 0, rescan=True)
    scene.run(), scene.tiles(), embed("out")
    before = served(BagDataset("out", "means"))
    scene.swap(named, B)
    if is_cycle:
        scene.swap(named, C)
    scene.run()
    scene.forget(["MRN-c" if is_cycle else "MRN-b"])

    assert scene.mentions("SMITH") == []
    expected = {B: before[named], C: before[B if is_cycle else C]}
    assert_same_features(served(BagDataset("out", "means")), expected)
    assert_same_features(means_by_slide(TileDataset("out")), expected)
    old = [features for file, features in stored_bags(FOLDER).items() if file.endswith(f"{B}.old")]
    assert any(np.allclose(features, scene.bags[A], atol=1e-5) for features in old)
    assert counts(embed("out")) == (0, 2, 0, 0)


def test_another_function_of_the_same_module_is_another_encoder(scene):
    with pytest.raises(SetupError, match="the function means, not undefined"):
        embed("out", "encoders:undefined", name="means")
    with pytest.raises(SetupError, match="not the encoder that was recorded"):
        load_encoder(embed("out").encoder, weights="encoders:undefined")


def test_a_folder_keeps_its_precision(scene):
    bag = Path(embed("out", "encoders:tiny", precision="bfloat16").folder.path) / f"{A}.h5"
    first = bag.read_bytes()
    bag.unlink()
    with pytest.raises(SetupError, match="was begun in bfloat16"):
        embed("out", "encoders:tiny", precision="float32")
    assert embed("out", "encoders:tiny", precision="auto").encoder.precision == "bfloat16"
    assert bag.read_bytes() == first


def test_other_commands_may_run_during_embed(scene):
    def interfere(done, total):
        if done == total // 3:  # the last tile of the first slide
            scene.rename((A, "site/z.tiff"))
            scene.run()
        elif done == total:
            scene.forget(["MRN-c"])

    assert list(embed("out", name="new", progress=interfere).failures) == [A, C]
    assert bag_table("out/features/new").slide_id.to_dict() == {f"{A}.h5": "site/z.tiff", f"{B}.h5": B}
    assert scene.mentions("MRN-c") == scene.mentions("c.tiff") == []
    assert counts(embed("out", name="new")) == (0, 2, 0, 0)


def test_a_run_withdraws_values_from_the_table_without_h5py(scene, monkeypatch):
    for path in Path(FOLDER).rglob("*.h5"):
        path.touch()  # as copying the dataset would
    monkeypatch.setitem(sys.modules, "h5py", None)
    scene.run(table=scene.csv("slide,patient,label", f"{A},MRN-a,", f"{B},PSEUDO,label-b"))
    assert scene.mentions("label-a") == scene.mentions("MRN-b") == []
    assert bag_table(FOLDER).patient.tolist() == ["MRN-a", "PSEUDO", "MRN-c"]
    assert reasons() == {}


def test_bags_that_have_not_changed_are_not_opened_again(scene, monkeypatch):
    monkeypatch.delattr(h5py, "File")
    scene.review({A: "exclude"})
    assert len(reasons()) == 1
    assert "features/means: 2 bags up to date, 1 not" in status()


def test_a_folder_remembers_its_options(scene, monkeypatch, tmp_path):
    embed("out", name="mine", pixels="raw", layout="stamp", index="paper", trust_remote_code=True)
    assert counts(embed("out", name="mine")) == (0, 3, 0, 0)
    monkeypatch.chdir(scene.source)
    ended = CliRunner().invoke(app, ["embed", str(scene.dest), "--name=mine"], catch_exceptions=False)
    assert ended.stdout.startswith("0 embedded, 0 failed, 3 already finished")
    for option in (f"{tmp_path}/encoders.py:means", "--index paper", "--pixels raw", "--layout stamp"):
        assert option in ended.stderr
    assert "trust" not in ended.stderr
    for options in ({}, {"name": "unknown"}):
        with pytest.raises(SetupError, match="give --encoder"):
            embed(scene.dest, None, **options)


@pytest.mark.slow
def test_a_full_disk_ends_the_command_with_one_line(scene):
    ended = command(
        *("embed", "out", "--encoder=encoders:means", "--name=new", "--engine=inline"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        status=1,
    )
    [line] = ended.stderr.splitlines()
    assert line.startswith(f"error: cannot write {scene.dest}/features/new/{A}.h5: File too large")
    assert set(stamps(scene.dest / "features/new")) == {"features.json"}


@pytest.fixture
def released(tmp_path, encoders):
    """The dataset of format 2, with the bags that its release made of it, and that encoder."""
    for name in ("format-2.zip", "format-2-features.zip"):
        with zipfile.ZipFile(Path(__file__).parents[1] / "released" / name) as archive:
            archive.extractall(tmp_path)
    return means_by_slide(TileDataset("out"))


def test_bags_of_format_2_are_served_as_they_are_and_kept(released):
    before = stamps(Path("out"))
    for name in ("means", "means-frozen-stamp"):
        assert_same_features(served(BagDataset("out", name)), released)
    assert "features/means: 2 bags up to date" in status()
    assert stamps(Path("out")) == before
    assert counts(embed("out", None, name="means-frozen-stamp")) == (0, 2, 0, 0)
    run_here("in", "out")
    write_tiles("out")
    assert counts(embed("out")) == (0, 2, 0, 0)


def test_bags_of_format_2_are_forgotten_by_their_content_and_not_their_names(released, tmp_path):
    scene, (first, second) = Scene(tmp_path), released
    scene.run()
    scene.swap(first, second)
    scene.run()
    Path(FOLDER, "slides.parquet").unlink()
    scene.forget([pd.read_parquet("out/slides.parquet").set_index("slide_id").patient[second]])
    assert_same_features(stored_bags(FOLDER), {f"{first}.h5": released[second]})
