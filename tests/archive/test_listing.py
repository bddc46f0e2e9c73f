import errno
import json
import os
from pathlib import Path

import pytest

from stainops.errors import SetupError, StorageError
from stainops.storage import Location
from tests.support.listings import JPEG, TIFF, Archive, dicom


def test_awkward_names_are_ids_as_they_stand(archive, reads):
    names = ["A.SVS", "a/x.Ndpi", "b/x.Ndpi", "Zürich/é 1#2.tif", "50%25.svs", "why?.png", "*/[1]+.ome.tiff"]
    archive.put({name: TIFF + name.encode() for name in names})
    slides = archive.slides()
    assert [slide.id for slide in slides] == sorted(names)
    assert not reads
    for slide in slides:
        assert slide.fault is None
        assert Location.parse(slide.url).read() == TIFF + slide.id.encode()


def test_clutter_is_passed_over_unread(archive, reads):
    clutter = [
        "._a.svs",
        ".DS_Store",
        "Thumbs.db",
        "a.XML",
        "cohort.csv",
        "b.svs.part",
        "all.zip",
        "a.svs.gz",
    ]
    hidden = [".snapshot/a.svs", "__MACOSX/a.svs", "x/@eaDir/a.svs/SYNOPHOTO.jpg", "$RECYCLE.BIN/a.svs"]
    archive.put(["a.svs", *clutter, *hidden, "features.zarr/zarr.json", "features.zarr/c/0/0"])
    assert archive.ids() == ["a.svs"]
    assert not reads


def test_label_masks_are_not_slides(archive):
    slides = ["b_mask.tif", "images/a.tiff", "masks/c.png", "with_masks/a.svs"]
    archive.put([*slides, "train_label_masks/a_mask.tiff", "Masks/a.png", "images/a_mask.ome.tif"])
    assert archive.ids() == slides


def test_companions_are_not_slides(archive):
    mirax = ["m.mrxs", "m/Slidedat.ini", "m/Index.dat", "m/Data0000.dat"]
    vsi = ["v.vsi", "_v_/stack1/frame_t.ets", "_v_/stack10000/blob_21_f_Frame#0.tif"]
    vms = ["h.vms", "h.jpg", "h(1,0).jpg", "h_macro.jpg", "h_map2.jpg", "h.opt"]
    labels = ["a.svs", "a_label.jpg", "a.svs.macro.png", "a-Thumbnail.png"]
    archive.put({f"site/{key}": JPEG for key in [*mirax, *vsi, *vms, *labels, "b_label.jpg", "m/other.svs"]})
    listed = ["a.svs", "b_label.jpg", "h.vms", "m.mrxs", "m/other.svs", "v.vsi"]
    assert archive.ids() == [f"site/{key}" for key in listed]


def test_slides_that_cannot_be_opened_as_they_lie_are_named(local):
    local.put(["m/Slidedat.ini", "m/Data0000.dat", "a.svs.gz"])
    packed, orphan = local.slides()
    assert "unpack" in packed.fault
    assert "MIRAX" in orphan.fault


def test_other_suffixes_are_recognised_by_content_once(archive, reads):
    archive.put({"scan": TIFF, "scan.001": b"ZISRAWFILE" + bytes(40), "README": b"Slides", "empty": b""})
    assert archive.ids() == ["scan", "scan.001"]
    reads.clear()
    assert archive.ids() == ["scan", "scan.001"]
    assert not reads
    archive.put({"README": TIFF})
    assert archive.ids() == ["README", "scan", "scan.001"]
    assert reads == {"README"}


def test_the_memo_forgets_what_has_vanished_and_names_nothing(local):
    local.put({"a.svs": TIFF, "Jane Doe/letter": b"Dear", "1.dcm": dicom(77, 100)})
    local.slides()
    assert "Jane" not in json.dumps(local.header_cache)
    assert "1.2.826.77" not in json.dumps(local.header_cache)
    (local.root / "Jane Doe/letter").delete()
    (local.root / "1.dcm").delete()
    local.slides()
    assert local.header_cache == {}


def test_a_file_that_cannot_be_read_fails_alone_and_is_tried_again(local, monkeypatch):
    def refuse(location, start, stop):
        raise StorageError(f"cannot read {location}: permission denied")

    local.put(["a.svs", "scan"])
    with monkeypatch.context() as patch:
        patch.setattr(Location, "read_range", refuse)
        good, refused = local.slides()
    assert good.fault is None
    assert "permission denied" in refused.fault
    assert [slide.fault for slide in local.slides()] == [None, None]


def test_a_folder_that_cannot_be_listed_fails_alone(local, monkeypatch):
    def refuse(path, scandir=os.scandir):  # since root, who runs tests in containers, may list any folder
        if path.endswith(("closed.txt", "System Volume Information")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    local.put(["a/closed.txt/x.svs", "a/z.svs", "System Volume Information/x"])
    Path(local.root.path, "loop").symlink_to("loop")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        closed, good, loop = local.slides()
        with pytest.raises(StorageError, match="permission denied"):
            local.slides("a/closed.txt")
    assert (closed.id, good.id, good.fault, loop.id) == ("a/closed.txt", "a/z.svs", None, "loop")
    assert "cannot list it: Permission denied" in closed.fault
    assert local.ids() == ["a/closed.txt/x.svs", "a/z.svs", "loop"]


def test_the_version_follows_the_content(archive):
    archive.put(["a.svs"])
    [before], [again] = archive.slides(), archive.slides()
    archive.put({"a.svs": TIFF + b"rescanned"})
    assert before.version == again.version != archive.slides()[0].version


def test_dest_and_other_datasets_are_passed_over(archive):
    dataset = ["old/dataset.json", "old/ledger/slides/1/thumbnail.jpg"]
    archive.put(["out/ledger/masks.png", "outer/a.svs", "set/dataset.json", "set/b.svs", *dataset])
    assert archive.ids(exclude=archive.root / "out") == ["outer/a.svs", "set/b.svs"]
    assert archive.ids(source="set", exclude=archive.root) == ["b.svs"]
    with pytest.raises(SetupError, match="holds no slides"):
        archive.slides("old")
    with pytest.raises(SetupError, match="folder of its own"):
        archive.slides(exclude=archive.root)


def test_dest_is_passed_over_when_named_through_a_link(local, tmp_path):
    local.put(["a.svs", "out/picture.png"])
    (tmp_path / "link").symlink_to(local.root.path)
    assert local.ids(exclude=Location.parse(tmp_path / "link/out")) == ["a.svs"]


def test_real_slides(data):
    slides = Archive(data / "slides").slides()
    files = {path.name for path in (data / "slides").iterdir() if path.is_file()}
    assert {slide.id for slide in slides} == files | {"CMU-1-Small-Region_dicom/694709.dcm"}
    assert not any(slide.fault for slide in slides)
