"""Things that people do to SOURCE and DEST, during a run or between two."""

import os
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import tifffile

from stainops.engine import Failure
from stainops.errors import SetupError, StorageError
from stainops.pipeline import tasks as processing
from stainops.pipeline.apply import SlideWork, apply_block
from stainops.pipeline.estimate import estimate
from stainops.pipeline.run import Run
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.lease import latest_lease
from tests.support.archives import contents, islands, put_slide, stamps, table
from tests.support.datasets import run_here


@pytest.fixture
def source(tmp_path):
    """A slide of three blocks, uncompressed, so that another image can take its place byte for byte."""
    (tmp_path / "in").mkdir()
    rgb = islands(8500, 300, [(100, 0), (4200, 0), (8100, 0)])
    for name, pixels in [("in/a.tiff", rgb), ("other.tiff", rgb[::-1])]:
        tifffile.imwrite(tmp_path / name, pixels, tile=(256, 256))
    return tmp_path / "in"


def before_block(patch, number, action):
    """Act before the slide's first, second or third block, in whatever order they come."""
    blocks = count()

    def apply_block(*arguments, usual=processing.apply_block):
        if next(blocks) == number:
            action()
        return usual(*arguments)

    patch.setattr(processing, "apply_block", apply_block)


def test_a_source_that_is_swapped_and_put_back_leaves_none_of_the_others_pixels(source, tmp_path):
    def swap():
        (source / "a.tiff").rename(tmp_path / "original.tiff")
        (tmp_path / "other.tiff").rename(source / "a.tiff")
        os.utime(source / "a.tiff", (1, 1))

    run_here(source, tmp_path / "clean")
    with pytest.MonkeyPatch.context() as patch:
        before_block(patch, 1, swap)
        [failure] = run_here(source, tmp_path / "out").failures
    assert "has changed" in failure.reason
    (tmp_path / "original.tiff").replace(source / "a.tiff")
    assert run_here(source, tmp_path / "out").succeeded
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_a_move_sees_another_slide_of_the_same_size(source, tmp_path):
    run_here(source, tmp_path / "out")
    (tmp_path / "moved").mkdir()
    (tmp_path / "other.tiff").rename(tmp_path / "moved/a.tiff")
    [row] = run_here(tmp_path / "moved", tmp_path / "out", moved_from=str(source)).ended
    assert row.status == "done"


def test_settings_bind_only_once_a_slide_is_made(tmp_path):
    put_slide(path := tmp_path / "a.tiff", mpp=None)
    assert run_here(path, tmp_path / "out", mpp=1).failures
    assert run_here(path, tmp_path / "out", method="macenko").succeeded
    with pytest.raises(SetupError, match="was made with mpp"):
        run_here(path, tmp_path / "out", mpp=1)


def test_no_dest_hides_slides_or_reaches_them_by_a_link(tmp_path):
    for centre in "ab":
        put_slide(tmp_path / f"real/slides/{centre}/1.tiff")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    for dest, cause in [("link", "would write into SOURCE"), ("link/slides/b", "holds slides of SOURCE")]:
        with pytest.raises(SetupError, match=cause):
            run_here(tmp_path / "real/slides", tmp_path / dest)


def test_a_slide_whose_shards_are_deleted_under_way_is_not_published(source, tmp_path):
    run_here(source, tmp_path / "clean")
    with pytest.MonkeyPatch.context() as patch:
        before_block(patch, 2, lambda: next(tmp_path.glob("out/slides/*/normalized/0/c/0/0/*")).unlink())
        [failure] = run_here(source, tmp_path / "out").failures
    assert "deleted" in failure.reason
    assert run_here(source, tmp_path / "out").succeeded
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_an_interrupted_run_keeps_its_failures(tmp_path, monkeypatch):
    def fail_one_and_stop(dataset, jobs, *_):
        yield [(jobs[0], Failure("a reason"))]
        raise KeyboardInterrupt

    for name in "ab":
        put_slide(tmp_path / f"in/{name}.tiff")
    monkeypatch.setattr(processing, "process", fail_one_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run_here(tmp_path / "in", tmp_path / "out")
    index = Index(Dataset.open(tmp_path / "out"))
    assert (index.failures["a.tiff"].reason, index.pending) == ("a reason", {"b.tiff"})


def test_an_overruled_rejection_stays_overruled_when_the_file_is_replaced(tmp_path):
    brown = np.random.default_rng(0).normal((150, 110, 70), 15, (300, 300, 3)).astype(np.uint8)
    tifffile.imwrite(path := tmp_path / "a.tiff", brown)
    assert run_here(path, tmp_path / "out").ended[0].status == "rejected"
    run_here(path, tmp_path / "out", accept=("*",))
    tifffile.imwrite(path, brown[::-1])
    assert run_here(path, tmp_path / "out").ended[0].status == "done"


def test_a_failed_slide_keeps_what_the_table_said_of_it(tmp_path):
    put_slide(path := tmp_path / "in/a.tiff").write_bytes(b"")
    (tmp_path / "cohort.csv").write_text("slide,centre,patient,mpp\na,Leeds,007,1.0\n")
    run_here(tmp_path / "in", tmp_path / "out", table=str(tmp_path / "cohort.csv"))
    put_slide(path)
    [row] = run_here(tmp_path / "in", tmp_path / "out").ended
    assert (row.status, row.centre, row.patient, row.mpp) == ("done", "Leeds", "007", 1.0)


def test_a_slide_that_is_dropped_leaves_no_picture(tmp_path):
    for name in "ab":
        put_slide(tmp_path / f"in/{name}.tiff")
    run_here(tmp_path / "in", tmp_path / "out")
    (tmp_path / "in/a.tiff").unlink()
    shutil.rmtree(tmp_path / "out/slides/a.tiff.zarr")
    run_here(tmp_path / "in", tmp_path / "out")
    assert list(table(tmp_path / "out")) == ["b.tiff"]
    assert len(list(tmp_path.glob("out/ledger/slides/*"))) == 1


@pytest.mark.parametrize("name", ["unsettled.json", "recognised.json"])
def test_damaged_bookkeeping_is_rebuilt(tmp_path, name):
    put_slide(tmp_path / "in/a.tiff")
    run_here(tmp_path / "in", tmp_path / "out")
    (tmp_path / "out/ledger" / name).write_text('["a')
    summary = run_here(tmp_path / "in", tmp_path / "out")
    assert (summary.ended, summary.unchanged) == ([], 1)


@pytest.mark.parametrize("setting", ["reference", "prior", "table", "address"])
def test_a_password_in_a_setting_is_refused_unrepeated(source, tmp_path, setting):
    with pytest.raises(SetupError, match="must not hold credentials") as refusal:
        run_here(source, tmp_path / "out", **{setting: "s3://key:hunter2@bucket/a"})
    assert "hunter2" not in str(refusal.value)


def test_a_worker_of_a_superseded_run_changes_nothing(source, tmp_path):
    with Run(str(source), str(tmp_path / "out"), Settings()) as paused:
        [job] = paused.discover().to_process
        dataset = replace(
            Dataset.open(tmp_path / "out"), lease=latest_lease(Location.parse(tmp_path / "out"))
        )
        plan = estimate(dataset, job, 600)
    run_here(source, tmp_path / "out")
    before, work = stamps(tmp_path / "out"), SlideWork(dataset, job.slide, plan)
    for wake in (lambda: estimate(dataset, job, 600), lambda: apply_block(work, plan.layout().blocks(0)[0])):
        with pytest.raises(StorageError, match="another run has taken over"):
            wake()
    assert stamps(tmp_path / "out") == before


def test_accept_works_by_file_name_or_says_why_not(tmp_path, caplog):
    brown = np.random.default_rng(0).normal((150, 110, 70), 15, (300, 300, 3)).astype(np.uint8)
    (tmp_path / "in/a").mkdir(parents=True)
    tifffile.imwrite(tmp_path / "in/a/brown.tiff", brown)
    tifffile.imwrite(tmp_path / "in/a/grey.tiff", brown[..., 0])
    for processed in (2, 0):
        summary = run_here(tmp_path / "in", tmp_path / "out", accept=["brown.tiff", "grey.tiff", "typo.tiff"])
        assert len(summary.ended) == processed
    assert table(tmp_path / "out")["a/brown.tiff"]["usable"]
    assert "--accept cannot overrule a/grey.tiff" in caplog.text
    assert "--accept 'typo.tiff' fits no slide" in caplog.text
