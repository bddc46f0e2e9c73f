"""What was said of a slide follows its tissue, and what was said of a patient follows the patient."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import stainops
from stainops.curation.review import review
from stainops.errors import SetupError
from stainops.synthetic import write_slide
from tests.support.archives import contents, field, put_long_slide, stamps, table
from tests.support.patches import cut_patches, put_patches, put_table
from tests.support.scene import Scene, killed_after

A, B = "leeds/a.tiff", "york/b.tiff"
FACTS = ("patient", "label", "months", "split", "decision")
OF_A = ("p1", "tumour", "11", "test", "keep")


@pytest.fixture
def empty(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def scene(empty):
    empty.put(A, 0)
    empty.put(B, 1)
    slides = empty.csv("slide,patient,split", f"{A},p1,test", f"{B},p2,train")
    clinical = empty.csv("patient,label,months", "p1,tumour,11", "p2,normal,22", "p3,other,33", name="c.csv")
    empty.run(table=[slides, clinical], keep_columns="months", outputs="normalized")
    empty.review({A: "keep"})
    return empty


def facts(scene, slide_id):
    return tuple(table(scene.dest)[slide_id].get(name) for name in FACTS)


def superseded(scene):
    [slide_id] = [slide_id for slide_id, row in table(scene.dest).items() if row["superseded"]]
    return slide_id


def pixels(scene, slide_id):
    return stainops.open_slide(scene.dest, slide_id).normalized[0][:]


@pytest.mark.parametrize("left_first", [False, True])
def test_other_tissue_under_a_name_inherits_nothing_and_the_earlier_output_stays(scene, left_first):
    before = pixels(scene, A)
    scene.tiles(size=64, focus_samples=0)
    if left_first:
        (scene.source / A).unlink()
        scene.run()
    scene.put(A, 2)
    assert scene.run().succeeded
    assert facts(scene, A) == (None,) * 5
    assert facts(scene, earlier := superseded(scene)) == OF_A
    assert (pixels(scene, earlier) == before).all()
    assert earlier in " ".join(scene.notices)
    assert scene.tiles().split.isna()[A]
    assert scene.run().ended == []


def test_a_superseded_slide_is_held_until_its_file_returns(scene):
    original = (scene.source / B).read_bytes()
    scene.put(B, 2)
    scene.run()
    assert "replaced its file" in scene.column("held")[superseded(scene)]
    (scene.source / B).write_bytes(original)
    assert scene.run().ended == []
    assert (scene.column("patient")[B], scene.column("usable")[B]) == ("p2", True)
    assert scene.column("patient")[superseded(scene)] is None
    assert scene.is_whole()


def test_a_rename_onto_a_taken_name_loses_no_output(scene):
    before = pixels(scene, A)
    scene.rename((B, A))
    scene.run()
    assert scene.column("patient") == {A: "p2", superseded(scene): "p1"}
    assert (pixels(scene, superseded(scene)) == before).all()


def test_a_rescan_keeps_its_facts_and_takes_its_own_scale(scene):
    scale = scene.csv("slide,mpp", f"{A},0.5")
    scene.run(table=scale)
    scene.put(A, 0, rescan=True)
    for tables in (scale, (), scale):
        scene.run(table=tables)
        assert scene.column("mpp") == {A: 0.25, B: 0.5}
        assert facts(scene, A) == OF_A
    scene.run(table=scene.csv("slide,mpp", f"{A},0.26"))
    assert scene.column("mpp")[A] == 0.26


def test_a_file_that_is_only_saved_again_keeps_the_scale_that_a_table_corrected(scene):
    scene.run(table=scene.csv("slide,mpp", f"{A},0.4"))
    write_slide(scene.source / A, field(seed=0), compression="zlib")
    scene.run()
    assert scene.column("mpp")[A] == 0.4
    assert scene.run().ended == []


@pytest.mark.parametrize(("answer", "label"), [("keep", "normal"), ("p9", None)])
def test_a_slide_that_the_fingerprint_cannot_place_is_held_until_a_person_says(scene, answer, label):
    write_slide(scene.source / B, field(seed=1)[:32, :32])
    scene.run()
    assert "may or may not be a rescan" in scene.column("held")[B]
    assert scene.column("patient")[B] is None
    if answer == "keep":
        scene.review({B: "keep"})
    else:
        scene.run(table=scene.csv("slide,patient", f"{B},{answer}"))
    assert (scene.column("usable")[B], scene.column("label")[B]) == (True, label)


def test_a_blank_scan_does_not_replace_a_good_output(scene):
    before = contents(scene.dest)
    write_slide(scene.source / B, np.full((300, 400, 3), 245, np.uint8))
    [failure] = scene.run().failures
    assert "blank" in failure.reason
    assert (contents(scene.dest), scene.column("usable")[B]) == (before, True)
    # The table may now mean other tissue, so the output that it contradicts must not be trained on.
    scene.run(table=scene.csv("slide,patient", f"{B},p3"))
    assert (scene.column("patient")[B], scene.column("usable")[B]) == ("p2", False)


def test_a_corrected_patient_brings_their_own_label_and_time(scene):
    scene.run(table=scene.csv("slide,patient", f"{A},p3", f"{B},p4"))
    assert facts(scene, A)[:3] == ("p3", "other", "33")
    assert facts(scene, B)[:3] == ("p4", None, None)
    assert any(B in notice and "has a new patient" in notice for notice in scene.notices)
    record = stainops.open_slide(scene.dest, A).record
    assert (record.patient, record.label, record.columns) == ("p3", "other", {"months": "33"})


def test_a_renamed_tcga_file_gets_its_new_patients_row(empty):
    first, second = (f"TCGA-AA-000{n}-01Z-00-DX1.tiff" for n in (1, 2))
    empty.put(first, 0)
    clinical = empty.csv("patient,label", "TCGA-AA-0001,alive", "TCGA-AA-0002,dead")
    empty.run(table=clinical, outputs="none")
    empty.rename((first, second))
    empty.run()
    assert empty.column("label") == {second: "dead"}


def test_one_id_at_two_centres_is_nobody_until_a_table_says(empty):
    empty.put("LDS_007.tiff", 0)
    empty.put("YRK_007.tiff", 1)
    rule, clinical = r"^(?P<centre>[A-Z]+)_(?P<patient>\d+)", empty.csv("patient,label", "007,tumour")
    empty.run(centre_from=rule, table=clinical, outputs="none")
    assert set(empty.column("label").values()) == {None}
    assert "several centres" in " ".join(empty.notices)
    with pytest.raises(SetupError, match="several people"):
        empty.forget(["007"])
    empty.run(table=empty.csv("slide,patient", "LDS_007,007", "YRK_007,Y007"))
    assert empty.column("label") == {"LDS_007.tiff": "tumour", "YRK_007.tiff": None}
    empty.forget(["007"])
    assert list(table(empty.dest)) == ["YRK_007.tiff"]


def test_the_centre_rule_and_the_recipe_hold_until_they_are_changed(empty):
    empty.put("scans/LDS_1.tiff", 0)
    empty.run(centre_from=r"/(?P<centre>[A-Z]+)_(?P<patient>\d+)", mpp=1, method="macenko", outputs="none")
    empty.put("scans/YRK_2.tiff", 1)
    empty.run()
    assert [(row["centre"], row["patient"], row["mpp"]) for row in table(empty.dest).values()] == [
        ("LDS", "1", 1),
        ("YRK", "2", 1),
    ]
    empty.run(centre_from="auto")
    assert set(empty.column("centre").values()) == {"scans"}


def test_copying_running_and_then_deleting_is_a_move(scene):
    splits = scene.tiles(size=64, focus_samples=0).split
    shutil.copytree(scene.source / "york", scene.source / "archive")
    scene.run()
    assert scene.column("held")["archive/b.tiff"] == f"duplicate of {B}"
    shutil.rmtree(scene.source / "york")
    assert scene.run().ended == []
    assert scene.column("usable") == {A: True, "archive/b.tiff": True}
    assert facts(scene, "archive/b.tiff")[:3] == ("p2", "normal", "22")
    assert scene.tiles().split["archive/b.tiff"] == splits[B]
    assert scene.is_whole()


def test_excluding_an_original_says_why_its_duplicate_stays_out(scene):
    shutil.copy(scene.source / B, scene.source / "york/copy.tiff")
    scene.run()
    outcomes = {change.slide_id: change.outcome for change in scene.review({B: "exclude"}).changes}
    assert "which is excluded; keep this" in outcomes["york/copy.tiff"]
    scene.review({"york/copy.tiff": "keep"})
    assert scene.column("usable") == {A: True, B: False, "york/copy.tiff": True}


def test_patches_that_join_another_slide_are_indexed_once(empty):
    rows = put_patches(empty.source, "one", cut_patches(seed=0), patient="p1", split="train")
    moved = put_patches(empty.source, "two", cut_patches(seed=1), patient="p2", split="test")
    empty.run(patches=put_table(empty.folder / "patches.csv", rows + moved))
    put_table(empty.folder / "patches.csv", rows + [rows[0] | {"patch": row["patch"]} for row in moved])
    empty.run()
    empty.review({"two": "keep"})
    stainops.write_tiles(empty.dest)
    index = pd.read_parquet(empty.dest / "tiles.parquet")
    assert sorted(index.patch) == sorted(row["patch"] for row in rows + moved)


def test_like_starts_a_dataset_with_another_look_and_the_same_memory(scene, tmp_path):
    scene.put("york/c.tiff", 2)
    scene.put("york/gone.tiff", 3)
    scene.run(table=scene.csv("slide,patient", "york/c.tiff,p3", "york/gone.tiff,p4"))
    scene.forget(["p4"])
    scene.rename((B, "york/renamed.tiff"))
    scene.review({"york/c.tiff": "exclude"})
    review(str(scene.dest), masks=str(half_mask(tmp_path / "masks")))
    scene.run()
    index = scene.tiles(size=96, folds=None, focus_samples=0, target="months")

    other = Scene(tmp_path)
    other.dest = tmp_path / "other"
    other.run(like=scene.dest, match="reinhard")
    for name in (*FACTS, "usable", "fitted_outlines", "outputs"):
        assert other.column(name) == scene.column(name)
    assert scene.column("fitted_outlines")[A]
    assert (pixels(other, A) != pixels(scene, A)).any()
    columns = ["split", "size", "slide_label"]
    assert other.tiles()[columns].equals(index[columns])
    assert other.run(like=scene.dest).ended == []
    with pytest.raises(SetupError, match="starts a new dataset"):
        scene.run(like=other.dest)


def half_mask(folder):
    """Write a file of edited masks that excludes the left half of slide A."""
    area = {"type": "Polygon", "coordinates": [[[0, 0], [200, 0], [200, 300], [0, 300], [0, 0]]]}
    feature = {"type": "Feature", "geometry": area, "properties": {"classification": {"name": "Ignore*"}}}
    folder.mkdir()
    (folder / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    return folder


def test_redo_writes_a_slide_again_and_keeps_its_facts_and_index(scene):
    put_long_slide(scene.source / "york/long.tiff", blocks=2)
    scene.run()
    scene.tiles(size=64, focus_samples=0)
    before, written, count = (
        contents(scene.dest),
        stamps(scene.dest / "slides"),
        len(stainops.TileDataset(scene.dest)),
    )
    assert {row.slide_id for row in scene.run(redo=["a.tiff", "*/long*"]).ended} == {A, "york/long.tiff"}
    rewritten = {
        name.partition(".zarr")[0] for name, _ in stamps(scene.dest / "slides").items() - written.items()
    }
    assert rewritten == {A, "york/long.tiff"}
    assert (contents(scene.dest), facts(scene, A)) == (before, OF_A)
    assert len(stainops.TileDataset(scene.dest)) == count
    with pytest.raises(SetupError, match="fits no slide"):
        scene.run(redo="c.tiff")


@pytest.mark.parametrize("changes", [0, 1, 2, 3, 4, 6, 8, 12])
@pytest.mark.slow
def test_a_kill_while_a_slide_is_superseded_loses_nothing(scene, changes):
    before = pixels(scene, A)
    scene.put(A, 2)
    with killed_after(changes) as was_killed:
        scene.run(table=scene.csv("slide,patient", f"{A},p3"))
    assert was_killed
    scene.run(table=scene.csv("slide,patient", f"{A},p3"))
    assert scene.column("label") == {A: "other", B: "normal", superseded(scene): "tumour"}
    assert (pixels(scene, superseded(scene)) == before).all()
    assert scene.is_whole()


def test_a_slide_that_was_deleted_by_hand_keeps_its_facts_when_it_is_redone(scene):
    (scene.source / A).touch()
    scene.run()
    shutil.rmtree(scene.dest / f"slides/{A}.zarr")
    scene.review({B: "keep"})
    scene.run()
    assert facts(scene, A) == OF_A


def test_lost_statements_are_taken_from_the_table(scene):
    (scene.dest / "statements.json").unlink()
    scene.run()
    assert facts(scene, A) == OF_A
    assert "lost its statements.json" in " ".join(scene.notices)


def test_a_rescan_keeps_the_facts_and_home_of_a_first_scan_that_is_excluded(scene):
    scene.tiles(size=64, focus_samples=0)
    scene.put("rescans/b.tiff", 1, rescan=True)
    scene.run()
    scene.review({B: "exclude"})
    assert facts(scene, "rescans/b.tiff")[:4] == ("p2", "normal", "22", "train")
    assert scene.tiles().home_centre["rescans/b.tiff"] == "york"


def test_each_source_keeps_its_own_rule_when_it_moves(empty):
    empty.put("LDS_1.tiff", 0)
    empty.run(centre_from=r"(?P<centre>[A-Z]+)_", outputs="none")
    first, empty.source = empty.source, empty.folder / "second"
    empty.put(B, 1)
    empty.run(centre_from="folder")
    empty.source = first.rename(empty.folder / "moved")
    empty.run()
    assert empty.column("centre") == {"LDS_1.tiff": "LDS", B: "york"}


def test_like_waits_for_a_file_that_has_not_been_copied_yet(scene, tmp_path):
    other = Scene(tmp_path)
    other.dest = tmp_path / "other"
    (scene.source / A).rename(tmp_path / "aside.tiff")
    other.run(like=scene.dest, match="p99")
    (tmp_path / "aside.tiff").rename(scene.source / A)
    other.run()
    assert facts(other, A) == OF_A
