"""A value that is withdrawn, and a patient who is forgotten, leave no byte in DEST. All else stays."""

import shutil
import subprocess
from itertools import count

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

import stainops
from stainops.errors import SetupError
from stainops.pipeline.run import Run
from stainops.settings import Settings
from stainops.storage import Location
from stainops.storage.local import atomic_path
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.synthetic import write_slide
from stainops.tiles.bags.files import Bag, BagProvenance, Coordinates, write_bag
from stainops.tiles.grid import TilePositions
from tests.support.archives import field, table
from tests.support.commands import stainops as command
from tests.support.patches import cut_patches, put_patches, put_table
from tests.support.scene import Scene, killed_after

A, B = "leeds/S24-0815.tiff", "york/b.tiff"
HEADER = "slide,patient,label,name,born"
ROWS = (f"{A},MRN4711,rare-label,Ada Secret,1931-05-17", f"{B},MRN2,normal,Bob Private,1950-01-01")


@pytest.fixture
def empty(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def scene(empty):
    empty.put(A, 0)
    empty.put(B, 1)
    empty.run(table=empty.csv(HEADER, *ROWS), keep_columns="name,b*", outputs="normalized,tiff")
    empty.tiles(size=64, focus_samples=0)
    empty.tiles(name="frozen")
    empty.tiles(name="by-birth", target="born")
    return empty


def put_bag(scene, slide_id):
    """Write a bag of one feature for a slide, and return its path."""
    pytest.importorskip("h5py")
    path, record = scene.dest / f"features/encoder/{slide_id}.h5", Dataset.open(scene.dest).record(slide_id)
    coordinates = Coordinates(record, TilePositions(np.zeros((1, 2), np.int32), 64, 64), 0)
    provenance = BagProvenance("encoder", "1", "normalized", "tiles.parquet", 64, "digest")
    write_bag(
        Location.parse(path, "dest"), "trident", provenance, coordinates, 1, [np.zeros((1, 1), np.float32)]
    )
    return path


def test_only_columns_with_a_role_are_copied(empty):
    empty.put(A, 0)
    empty.run(table=empty.csv(HEADER, ROWS[0]), outputs="none")
    assert empty.mentions("Secret") == empty.mentions("1931-05") == []
    assert any("'name', 'born'" in notice and "--keep-columns" in notice for notice in empty.notices)
    assert empty.mentions("rare-label")


def test_a_cleared_overwritten_or_dropped_value_leaves_all_of_dest(scene):
    assert "tiles/by-birth.parquet" in scene.mentions("1931-05")
    scene.run(table=scene.csv("slide,name,label", f"{A},anonymous,"))
    assert scene.mentions("Secret") == scene.mentions("rare-label") == []
    assert scene.column("born")[A] == "1931-05-17"
    with pytest.raises(SetupError, match="relabelled"):
        stainops.TileDataset(scene.dest)

    scene.run(keep_columns="name")
    assert scene.mentions("1931-05") == scene.mentions("1950-01") == []
    assert scene.column("name") == {A: "anonymous", B: "Bob Private"}
    scene.run(table=scene.csv("slide,name", f"{A},", f"{B},"))
    assert scene.mentions("Private") == []
    assert stainops.TileDataset(scene.dest, name="frozen").classes == ["normal"]


def test_a_frozen_index_keeps_a_label_that_was_only_corrected(scene):
    frozen = (scene.dest / "tiles/frozen.parquet").read_bytes()
    scene.run(table=scene.csv("slide,label", f"{A},corrected"))
    assert scene.mentions("rare-label") == ["tiles/frozen.parquet"]
    assert (scene.dest / "tiles/frozen.parquet").read_bytes() == frozen


def test_a_column_of_patches_is_copied_only_while_it_is_named(empty):
    rows = put_patches(empty.source, "one", cut_patches(), patient="p1", reader=lambda n: f"Dr-Who-{n}")
    empty.run(patches=put_table(empty.folder / "patches.csv", rows))
    assert empty.mentions("Dr-Who") == []
    empty.run(keep_columns="reader")
    empty.tiles(name="frozen", target="reader")
    assert "tiles/frozen.parquet" in empty.mentions("Dr-Who")
    empty.run(keep_columns="none")
    assert empty.mentions("Dr-Who") == []


@pytest.mark.parametrize("paper", ["white", "#f4e9a0", "#c8c8c8"])
def test_a_photograph_of_a_label_gets_no_picture(empty, paper):
    label = Image.new("RGB", (700, 600), paper)
    ImageDraw.Draw(label).text((40, 200), "DOE, JANE\n1931-05-17", "black", font_size=90)
    (empty.source / "case1").mkdir(parents=True)
    label.save(empty.source / "case1/label.jpg")
    [row] = empty.run(outputs="none").ended
    assert row.status == "rejected"
    assert not [*empty.dest.rglob("*.jpg"), *empty.dest.rglob("*.png")]
    assert empty.mentions("base64,/9j") == []


@pytest.mark.slow
def test_forget_is_finished_after_a_kill_at_any_step(scene, tmp_path):
    put_bag(scene, A)
    whole = shutil.copytree(scene.dest, tmp_path / "whole")
    for changes in count():
        with killed_after(changes) as was_killed:
            scene.forget(["MRN4711"])
        if not was_killed:
            break
        if (scene.dest / "forgotten.json").exists():  # The slide is hidden from that moment on.
            assert [row.slide_id for row in current_rows(Dataset.open(scene.dest))] == [B]
        if changes % 2 and (scene.dest / "forgotten.json").exists():
            scene.run()
        else:
            scene.forget(["MRN4711"])
        assert scene.mentions("MRN4711") == scene.mentions("S24-0815") == scene.mentions("Secret") == [], (
            changes
        )
        assert list(table(scene.dest)) == [B]
        shutil.rmtree(scene.dest)
        shutil.copytree(whole, scene.dest)
    assert changes > 10


def test_a_command_that_only_reads_finishes_it_too(scene):
    with killed_after(4):
        scene.forget(globs=["S24*"])
    assert scene.mentions("S24-0815")
    assert "interrupted `stainops forget`" in command("status", scene.dest).stderr
    assert scene.mentions("S24-0815") == []


@pytest.mark.parametrize("how", ["rule", "table"])
def test_a_patient_whom_only_tiles_knew_stays_out(empty, how):
    def index():
        lines = (f"{path.name},{path.name[:5]}" for path in empty.source.iterdir())
        told = (
            {"patient_from": "(?P<patient>case.)"}
            if how == "rule"
            else {"table": empty.csv("slide,patient", *lines)}
        )
        return empty.tiles(size=64, focus_samples=0, **told)

    empty.put("case1_a.tiff", 0)
    empty.put("case2_a.tiff", 1)
    empty.run(outputs="none")
    index()
    empty.forget(["case1"])
    empty.put("case1_b.tiff", 2)
    empty.run()
    assert list(index().index) == list(empty.tiles().index) == ["case2_a.tiff"]


def test_a_replaced_slide_and_a_former_id_go_with_the_patient(scene):
    bag = put_bag(scene, A)
    scene.run(table=scene.csv("patient,born", "MRN4711,1931-05-18"))
    scene.run(table=scene.csv("slide,patient", f"{A},PSEUDO1"))
    assert scene.mentions("MRN4711") == []
    with pytest.raises(SetupError, match="once had the patient"):
        scene.forget(["MRN4711"])
    scene.put(A, 0, rescan=True)
    scene.run()
    scene.put(A, 2)
    scene.run(table=scene.csv("slide,patient", f"{A},MRN3"))
    scene.forget(["PSEUDO1"])
    assert scene.column("patient") == {A: "MRN3", B: "MRN2"}
    assert scene.mentions("PSEUDO1") == scene.mentions("1931-05") == []
    assert not bag.exists()
    assert set(pd.read_parquet(scene.dest / "tiles/frozen.parquet").slide_id) == {B}
    assert scene.is_whole()


def test_only_the_patients_own_files_go(scene):
    put_bag(scene, A)
    others = Bag.read(Location.parse(put_bag(scene, B)).entry()).source_key
    scene.swap(A, B)
    scene.run()
    own = [scene.dest / name for name in ("x.partial", "tiles/notes.partial", "features/encoder/x.partial")]
    for path in own:
        path.touch()
    (scene.dest / "my-folder").mkdir()
    with atomic_path(scene.dest / "features/encoder/york/c.tiff.h5") as being_embedded:
        being_embedded.touch()
        scene.forget(["MRN4711"])
    (left,) = (scene.dest / "features").rglob("*.old")  # The bag no longer has the forgotten name.
    assert not any((scene.dest / f"features/encoder/{name}.h5").exists() for name in (A, B))
    assert (Bag.read(Location.parse(left).entry()).source_key, left.stem) == (others, A.rpartition("/")[2])
    assert all(path.exists() for path in (*own, scene.dest / "my-folder"))
    assert scene.column("patient") == {A: "MRN2"}


def test_a_script_must_say_yes_and_a_name_must_mean_one_slide(scene):
    scene.put("leeds/b.tiff", 2)
    scene.run()
    assert "--yes" in command("forget", scene.dest, "--slide", B, status=2, stdin=subprocess.DEVNULL).stderr
    with pytest.raises(SetupError, match="give a whole path"):
        scene.forget(globs=["b.tiff"])
    assert len(table(scene.dest)) == 3


def test_a_forgotten_name_admits_other_tissue_and_no_copy_of_its_own(scene):
    scene.forget(globs=[A])
    scene.put(A, 2)
    write_slide(scene.source / "york/recompressed.tiff", field(seed=0), compression="zlib")
    assert [row.slide_id for row in scene.run().ended] == [A]
    assert scene.column("patient") == {A: None, B: "MRN2"}
    assert scene.mentions("recompressed") == []
    assert scene.run().ended == []
    assert "1 slide is left out" in " ".join(scene.notices)


def test_a_slide_that_is_later_listed_under_a_forgotten_patient_is_held(scene):
    scene.forget(["MRN4711"])
    scene.run(table=scene.csv("slide,patient", f"{B},MRN4711"))
    assert "forgotten patient" in scene.column("held")[B]
    assert scene.mentions("MRN4711") == []
    scene.run(table=scene.csv("slide,patient", f"{B},MRN2"))
    assert scene.column("usable") == {B: True}


def test_an_index_that_is_written_during_a_run_is_not_erased_by_it(scene):
    settings = Settings(engine="inline", table=(scene.csv("slide,label", f"{A},corrected"),))
    with Run(str(scene.source), str(scene.dest), settings) as run:
        run.discover()
        scene.tiles()
        run.process()
        run.summarize()
    assert stainops.TileDataset(scene.dest).classes == ["corrected", "normal"]
