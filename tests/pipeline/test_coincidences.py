"""Two things happen to a slide at once: a rename and a kill, a move and a newcomer, a death and a retry."""

import shutil
from contextlib import contextmanager

import pytest

import stainops
from stainops.archive.sources import SlideSource
from stainops.curation.review import review
from stainops.errors import StorageError
from stainops.pipeline import apply
from stainops.pipeline import tasks as processing
from stainops.store.dataset import Dataset
from stainops.store.images import moves as moving
from tests.support import scene as scene_support
from tests.support.archives import contents, put_long_slide, put_slide, stamps, table
from tests.support.datasets import run_here

A, B, C = (f"leeds/{name}.tiff" for name in ("first", "second", "third"))


class Scene(scene_support.Scene):
    def run(self, patients=None, **settings):
        if patients:
            lines = "".join(f"{slide},{patient}\n" for slide, patient in patients.items())
            (self.folder / "cohort.csv").write_text(f"slide,patient\n{lines}")
            settings["table"] = str(self.folder / "cohort.csv")
        return super().run(**settings)

    def run_until_killed(self, patients=None, **settings):
        """The first slide's shards are written, and the run ends before its record is."""
        with failing(apply, "commit", KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            self.run(patients, **settings)

    def patients(self):
        return {slide_id: row["patient"] for slide_id, row in table(self.dest).items()}


@contextmanager
def failing(owner, name, error):
    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, fail)
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("made"))
    for seed, name in enumerate([A, B]):
        put_slide(scene.source / name, seed=seed)
    scene.run({A: "p1", B: "p2"}, outputs="normalized")
    return scene.folder


@pytest.fixture
def scene(made, tmp_path):
    scene = Scene(shutil.copytree(made, tmp_path, dirs_exist_ok=True))
    scene.run()
    return scene


def test_a_misnamed_slide_takes_the_row_of_its_right_name(scene):
    scene.rename((A, C))
    scene.run({A: "p1", B: "p2", C: "p3"})
    assert scene.patients() == {B: "p2", C: "p3"}


def test_a_name_that_was_vacated_while_the_archive_moved_is_free(scene):
    scene.rename((A, C))
    put_slide(scene.source / A, seed=2)
    scene.source = scene.source.rename(scene.folder / "moved")
    assert [(row.slide_id, row.status) for row in scene.run().ended] == [(A, "done")]
    assert scene.patients() == {A: None, B: "p2", C: "p1"}


def test_a_refused_rename_frees_no_name(scene):
    put_slide(scene.folder / "york" / C, seed=2)
    run_here(scene.folder / "york", scene.dest)
    before = contents(scene.dest)
    scene.rename((B, C), (A, B))
    scene.source = scene.source.rename(scene.folder / "moved")
    assert len(scene.run().failures) == 2
    assert contents(scene.dest) == before


def test_a_row_does_not_drift_after_its_slide_has_left_and_the_archive_has_moved(scene):
    (scene.source / A).unlink()
    scene.source = scene.source.rename(scene.folder / "moved")
    scene.run()
    put_slide(scene.source / "york/first.tiff", seed=2)
    scene.run({"first.tiff": "p1"})
    assert scene.patients() == {A: "p1", B: "p2", "york/first.tiff": None}


def test_a_killed_replacement_lends_no_shard_to_the_slide_that_takes_its_name(scene):
    before, original = contents(scene.dest), (scene.source / A).read_bytes()
    put_long_slide(scene.source / A, 2)
    scene.run_until_killed()
    (scene.source / A).write_bytes(original)
    scene.rename((A, C), (B, A), (C, B))
    scene.run()
    assert sorted(contents(scene.dest).values()) == sorted(before.values())
    assert len(list((scene.dest / "ledger/slides").iterdir())) == 2


def test_a_newcomer_does_not_clear_away_the_ledger_of_the_slide_that_had_its_name(scene):
    scene.run_until_killed(outputs="normalized,tiff")
    scene.rename((A, C))
    put_slide(scene.source / A, seed=2)
    assert scene.run().succeeded
    assert scene.is_whole()


@pytest.mark.parametrize("dies_in", ["erase", "_delete_unlisted"])
def test_a_task_that_dies_in_its_commit_can_be_tried_again(scene, dies_in, monkeypatch):
    def finish_at_the_second_try(*arguments):
        with failing(moving, dies_in, StorageError("died")), pytest.raises(StorageError):
            apply.finish_slide(*arguments)
        apply.finish_slide(*arguments)

    monkeypatch.setattr(processing, "finish_slide", finish_at_the_second_try)
    put_slide(scene.source / A, "centre-c")  # a rescan
    assert scene.run().succeeded
    scene.run()
    assert scene.is_whole()


def test_a_change_of_case_loses_nothing_where_the_disk_ignores_case(scene):
    before, upper = stainops.open_slide(scene.dest, A).normalized[0][:], A.replace("leeds", "LEEDS")
    (scene.dest / "slides/LEEDS").symlink_to("leeds")  # two names for one folder, as on such a disk
    scene.rename(("leeds", "LEEDS"))
    scene.run()
    assert (stainops.open_slide(scene.dest, upper).normalized[0][:] == before).all()


def test_a_slide_that_is_redone_keeps_its_facts_and_its_decision(scene):
    (scene.folder / "review.csv").write_text(f"slide,decision,note\n{A},exclude,torn\n")
    review(str(scene.dest), str(scene.folder / "review.csv"))
    shutil.rmtree(scene.dest / f"slides/{A}.zarr")
    [row] = scene.run().ended
    assert (row.patient, row.held) == ("p1", "excluded in review: torn")


def test_a_slide_of_format_1_in_cold_storage_is_asked_about_only_once(scene):
    dataset = Dataset.open(scene.dest)
    dataset.write_record(dataset.record(A).replace(source_tiles=None, source_checksum=None))
    (scene.dest / "slides.parquet").unlink()
    with failing(SlideSource, "content", StorageError("it is archived")):
        scene.run()
        before = stamps(scene.dest / "slides")
        scene.run()
    assert stamps(scene.dest / "slides") == before


def test_a_patient_is_forgotten_whose_slide_a_kill_left_unfinished(scene):
    put_slide(scene.source / C, seed=2)
    scene.run_until_killed({C: "MRN4711"})
    scene.forget(patients=["MRN4711"])
    scene.run()
    assert scene.mentions("third") + scene.mentions("MRN4711") == []


def test_a_name_that_has_changed_hands_is_forgotten_with_its_present_slide_alone(scene):
    scene.rename((A, C), (B, A))
    scene.run()
    scene.forget(globs=[A])
    assert scene.patients() == {C: "p1"}
    assert scene.mentions("first.tiff") == []


def test_a_slide_that_was_once_filed_under_a_patient_keeps_no_trace_of_them(scene):
    put_slide(scene.source / C, seed=2)
    scene.run({C: "MRN4711"})
    scene.run({A: "MRN4711", C: "p3"})
    scene.forget(patients=["MRN4711"])
    assert scene.mentions("MRN4711") == []
    assert scene.is_whole()


def test_a_table_does_not_bring_a_forgotten_patient_back(scene):
    scene.run({A: "MRN4711"})
    scene.forget(patients=["MRN4711"])
    scene.run({B: "MRN4711"})
    assert scene.mentions("MRN4711") == []
    assert [line for line in scene.notices if B in line and "forgotten patient" in line]
