"""Slides that a library reads from a bucket, by way of a local copy."""

import multiprocessing
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter

import numpy as np
import pytest

import stainops
from stainops.archive.listing import list_slides
from stainops.errors import StorageError
from stainops.formats import scratch
from stainops.storage import Location
from stainops.synthetic import CENTRES, render, tissue
from tests.support.commands import wait_until
from tests.support.datasets import build_dataset
from tests.support.slide_files import difference, opened, openslide_pixels, picture, whole
from tests.support.slide_files.stitched import write_mirax, write_trestle, write_vms

RGB = picture(256, 256)
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def disk(tmp_path_factory, monkeypatch):
    """Return the folder that TMPDIR points to."""
    folder = tmp_path_factory.mktemp("disk")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def staged_bytes(disk):
    return sum(path.lstat().st_size for path in disk.rglob("*") if path.is_file())


def filling(size):
    return lambda folder: (folder / "data").write_bytes(bytes(size))


def listed(source):
    return {slide.id: slide for slide in list_slides(Location.parse(source), exclude=None, header_cache={})}


def test_a_slide_is_listed_with_its_parts_and_without_its_labels(tmp_path):
    write_mirax(tmp_path / "m.mrxs", RGB, levels=1)
    write_vms(tmp_path / "renamed.vms", RGB, stem="h")
    write_trestle(tmp_path / "t.tif", RGB[:240, :240], 16)
    slides = listed(tmp_path)
    assert {name: [file.location.name for file in slide.files[1:]] for name, slide in slides.items()} == {
        "m.mrxs": ["Data0000.dat", "Data0001.dat", "Index.dat", "Slidedat.ini"],
        "renamed.vms": ["h.jpg", "h(1,0).jpg", "h_map2.jpg"],
        "t.tif": [],
    }
    assert listed(tmp_path / "m.mrxs") == {"m.mrxs": slides["m.mrxs"]}
    (tmp_path / "m/Data0000.dat").write_bytes(b"scanned again")
    assert listed(tmp_path)["m.mrxs"].version != slides["m.mrxs"].version


def test_processes_share_one_copy_which_holds_no_label(tmp_path, s3, bucket, disk, monkeypatch):
    write_vms(tmp_path / "h.vms", RGB)
    write_mirax(tmp_path / "m.mrxs", RGB, levels=1)
    s3.upload(tmp_path, bucket)
    log, read_range = tmp_path / "log", Location.read_range

    def recording(location, start, stop):
        with log.open("a") as file:
            print(location.name, file=file)
        return read_range(location, start, stop)

    def read():
        assert difference(whole(opened(f"{bucket}/h.vms")), RGB) <= 6
        assert all(difference(whole(inherited), RGB) <= 6 for _ in range(3))

    monkeypatch.setattr(Location, "read_range", recording)
    inherited = opened(f"{bucket}/m.mrxs")
    children = [FORK.Process(target=read, daemon=True) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]
    fetched = Counter(log.read_text().split())
    assert [fetched[name] for name in ("h.jpg", "Data0000.dat", "h_macro.jpg", "m.mrxs")] == [1, 1, 0, 0]
    assert not any(
        (tmp_path / "h_macro.jpg").read_bytes() == path.read_bytes() for path in disk.rglob("*.jpg")
    )


def test_a_slide_that_was_pushed_out_comes_back_and_one_too_large_is_refused(
    tmp_path, s3, bucket, disk, monkeypatch
):
    for name in "ab":
        write_mirax(tmp_path / f"{name}.mrxs", RGB, levels=1)
    s3.upload(tmp_path, bucket)
    budget = 1.5 * staged_bytes(tmp_path / "a")
    monkeypatch.setenv("STAINOPS_STAGING_GB", str(budget / 1e9))
    monkeypatch.setattr(scratch, "_IN_USE_SECONDS", 0)
    for slide in [opened(f"{bucket}/a.mrxs"), opened(f"{bucket}/b.mrxs")] * 2:
        assert difference(whole(slide), RGB) <= 6
        assert 0 < staged_bytes(disk) <= budget
    monkeypatch.setenv("STAINOPS_STAGING_GB", str(budget / 2e9))
    with pytest.raises(StorageError, match=r"there is room for .* raise STAINOPS_STAGING_GB"):
        opened(f"{bucket}/a.mrxs")


def test_a_copy_in_use_is_waited_for(disk, monkeypatch):
    monkeypatch.setattr(scratch, "_IN_USE_SECONDS", 0)

    def second():
        with scratch.shared_copy("b", 70, 100, filling(70)):
            pass

    with scratch.shared_copy("a", 60, 100, filling(60)) as folder:
        (waiting := threading.Thread(target=second)).start()
        waiting.join(0.3)
        assert (waiting.is_alive(), staged_bytes(disk)) == (True, 60)
        handle = (folder / "data").open("rb")
    waiting.join(30)
    with handle:
        assert (staged_bytes(disk), handle.read()) == (70, b"")


def test_removing_a_copy_leaves_the_files_that_it_links_to(tmp_path, disk):
    slide = opened(write_mirax(tmp_path / "a.mrxs", RGB, levels=1))
    before = staged_bytes(tmp_path)
    scratch._remove_idle(*disk.iterdir(), 0)
    assert (staged_bytes(disk), staged_bytes(tmp_path)) == (0, before)
    assert difference(whole(slide), RGB) <= 6


def test_a_copy_that_was_cut_short_is_filled_again():
    def fail(folder):
        raise StorageError("the store is down")

    with pytest.raises(StorageError), scratch.shared_copy("a", 5, 100, fail):
        pass
    with scratch.shared_copy("a", 5, 100, filling(5)) as folder:
        assert (folder / "data").read_bytes() == bytes(5)


def test_nothing_is_left_after_a_kill(disk):
    program = """
import runpy, sys
def fill(folder):
    (folder / "data").write_bytes(bytes(9))
    print(flush=True)
    input()
runpy.run_path(sys.argv[1])["shared_copy"]("a", 9, 100, fill).__enter__()
"""
    with subprocess.Popen([sys.executable, "-c", program, scratch.__file__], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert staged_bytes(disk) == 9
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(disk.iterdir()))


@pytest.mark.slow
def test_mirax_and_czi_go_from_bucket_to_bucket(tmp_path, s3, bucket):
    czi = pytest.importorskip("pylibCZIrw.czi")
    from tests.support.slide_files.czis import write_czi

    rgb = render(tissue(1024, 768, seed=0), next(iter(CENTRES.values())), seed=0)
    theirs = {"a.mrxs": openslide_pixels(write_mirax(tmp_path / "a.mrxs", rgb, unscanned={0}))}
    with czi.open_czi(str(write_czi(tmp_path / "b.czi", [(rgb[::-1], -70, 90, {})]))) as file:
        theirs["b.czi"] = file.read()[..., ::-1]
    s3.upload(tmp_path, bucket)
    dest = s3.new_bucket()
    dataset = build_dataset(bucket, dest)
    for name, pixels in theirs.items():
        stored = stainops.open_slide(dest, name)
        expected = stainops.normalize(pixels, stored.record.profile, dataset.manifest.reference)
        assert np.array_equal(stored.normalized[0][:], expected.transpose(2, 0, 1))
