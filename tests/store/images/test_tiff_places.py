"""DEST/tiff holds the usable slides' TIFFs, and DEST/held all others."""

import shutil
from itertools import count

import pytest
import tifffile

import stainops
from stainops.curation.export import export
from stainops.curation.review import review
from stainops.curation.verify import verify
from stainops.pipeline.updates import edit_dataset
from stainops.store.dataset import Dataset
from tests.released.test_formats import unpacked
from tests.support.archives import contents, stamps, table
from tests.support.scene import Scene, killed_after


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("places"))
    scene.put("a.tiff", 0)
    scene.put("site/b.tiff", 1)
    shutil.copy(scene.source / "a.tiff", scene.source / "copy.tiff")
    scene.run(outputs="tiff", method="macenko")
    return scene


@pytest.fixture
def scene(built, tmp_path):
    shutil.copytree(built.folder, tmp_path, dirs_exist_ok=True)
    (scene := Scene(tmp_path)).run()
    return scene


def held(dest):
    """The slides in held/, once it is certain that both folders agree with slides.parquet."""
    rows = [row for row in table(dest).values() if row["has_output"]]
    for folder, usable in [("tiff", True), ("held", False)]:
        assert set(contents(dest, folder)) == {f"{r['slide_id']}.tif" for r in rows if r["usable"] == usable}
    assert not any(finding.damage for finding in verify(Dataset.open(dest)))
    return sorted(row["slide_id"] for row in rows if not row["usable"])


def test_a_new_duplicate_is_held_and_forget_reaches_it(built, scene):
    assert held(built.dest) == ["copy.tiff"]
    scene.forget(globs=["a.tiff"])
    assert (held(scene.dest), list(table(scene.dest))) == ([], ["site/b.tiff"])


def test_review_moves_a_file_both_ways_without_writing_it_or_touching_others(scene):
    written = stamps(scene.dest)["tiff/site/b.tiff.tif"]
    scene.review({"site/b.tiff": "exclude"})
    assert held(scene.dest) == ["copy.tiff", "site/b.tiff"]
    assert not (scene.dest / "tiff/site").exists()
    (scene.dest / "tiff/mine.tif").write_text("mine")
    scene.review({"site/b.tiff": "keep"})
    assert stamps(scene.dest)["tiff/site/b.tiff.tif"] == written
    assert (scene.dest / "tiff/mine.tif").exists()


def test_a_held_file_is_renamed_superseded_redone_repaired_and_deleted(scene):
    scene.review({"site/b.tiff": "exclude"})
    scene.rename(("site/b.tiff", "b.tiff"))
    scene.run()
    assert held(scene.dest) == ["b.tiff", "copy.tiff"]
    scene.run(redo=["b.tiff"], table=scene.csv("slide,mpp", "b.tiff,0.46"))
    assert held(scene.dest) == ["b.tiff", "copy.tiff"]
    assert "0.46" in tifffile.tiffcomment(scene.dest / "held/b.tiff.tif")
    (scene.dest / "held/b.tiff.tif").unlink()
    (scene.dest / "held/copy.tiff.tif").write_text("damaged")
    assert not any(finding.repair_error for finding in verify(Dataset.open(scene.dest), repair=True))
    assert held(scene.dest) == ["b.tiff", "copy.tiff"]
    scene.put("b.tiff", 2)
    scene.run()
    assert [name.partition("~")[:2] for name in held(scene.dest)] == [("b.tiff", "~"), ("copy.tiff", "")]
    scene.run(outputs="none", delete_outputs=True)
    [left] = scene.dest.rglob("*.tif")  # The superseded slide has no source to be made from again.
    assert left.match("held/b.tiff~*")


def test_a_held_and_a_usable_slide_swap_names(scene):
    (scene.source / "copy.tiff").unlink()
    scene.review({"site/b.tiff": "exclude"})
    excluded = contents(scene.dest, "held")["site/b.tiff.tif"]
    scene.swap("a.tiff", "site/b.tiff")
    scene.run()
    assert "a.tiff" in held(scene.dest)
    assert contents(scene.dest, "held")["a.tiff.tif"] == excluded


@pytest.mark.parametrize("store", ["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def test_a_kill_at_any_step_loses_nothing(built, tmp_path, store, request):
    decisions = Scene(tmp_path).csv("slide,decision", "site/b.tiff,exclude", "copy.tiff,keep")
    files = contents(built.dest, "tiff") | contents(built.dest, "held")
    for changes in count():
        if store == "disk":
            dest = str(shutil.copytree(built.dest, tmp_path / str(changes)))
        else:
            request.getfixturevalue("bucket")
            (s3 := request.getfixturevalue("s3")).upload(built.dest, dest := s3.new_bucket())
        with killed_after(changes) as was_killed:
            review(dest, decisions)
        assert stainops.open_slide(dest, "site/b.tiff").tiff[0][:].shape == (3, 300, 400)
        with edit_dataset(dest):
            pass
        now_held = held(dest)
        assert contents(dest, "tiff") | contents(dest, "held") == files
        if not was_killed:
            break
    assert "site/b.tiff" in now_held


def test_the_last_releases_tiffs_are_read_exported_and_moved_as_they_are(tmp_path):
    dest = unpacked(2, tmp_path) / "out"
    before, files = stamps(dest), contents(dest, "tiff")
    for level, ours in enumerate(stainops.open_slide(dest, "b/long.tiff").tiff):
        assert (
            ours[:].transpose(1, 2, 0) == tifffile.imread(dest / "tiff/b/long.tiff.tif", level=level)
        ).all()
    assert not any(
        done.failure
        for done in export(dest, ["*"], shutil.copytree(dest / "tiff", tmp_path / "e"), quality=80)
    )
    assert stamps(dest) == before
    review(str(dest), Scene(tmp_path).csv("slide,decision", "b/long.tiff,exclude"))
    assert held(dest) == ["b/long.tiff"]
    assert contents(dest, "tiff") | contents(dest, "held") == files
