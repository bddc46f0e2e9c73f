"""A slide is known by its content and its source: it never gets another's pixels, facts or split."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from boto3.s3.transfer import TransferConfig

import stainops
from stainops.storage import Location
from stainops.store.images import moves as moving
from stainops.store.images.moves import _move_outputs
from tests.support.archives import contents, field, put_slide, stamps, table
from tests.support.datasets import run_here
from tests.support.s3 import s3_server

NAMES = ["leeds/001.tiff", "leeds/002.tiff"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for seed, name in enumerate(NAMES):
        put_slide(folder / "in" / name, seed=seed)
    (folder / "cohort.csv").write_text("slide,patient,label\n001.tiff,p1,tumour\n002.tiff,p2,normal\n")
    run_here(folder / "in", folder / "out", table=str(folder / "cohort.csv"), outputs="normalized,tiff")
    return folder


@pytest.fixture
def places(made, tmp_path):
    """A copy of the archive and its dataset. That the dataset follows is itself a move."""
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    assert run_here(tmp_path / "in", tmp_path / "out").ended == []
    return tmp_path / "in", tmp_path / "out"


def facts(dest):
    return {slide_id: (row["patient"], row["label"]) for slide_id, row in table(dest).items()}


def pixels(dest, slide_id):
    return stainops.open_slide(dest, slide_id).normalized[0][:].tobytes()


def images(dest):
    """When each image file was written. A local move keeps that."""
    return sorted(stamp for key, stamp in stamps(dest).items() if "/c/" in key or key.startswith("tiff/"))


def test_a_touched_slide_is_left_alone(places):
    source, dest = places
    before = images(dest)
    os.utime(source / NAMES[0], (1, 1))
    assert run_here(source, dest).ended == []
    assert images(dest) == before
    assert table(dest)[NAMES[0]]["source_version"].endswith("-1000000000")


def test_one_changed_byte_is_noticed_though_size_and_time_are_preserved(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tiff", field(), tile=(256, 256))
    run_here(path, tmp_path / "out", outputs="none")
    content = bytearray(path.read_bytes())
    content[len(content) // 16] ^= 1  # between two of the samples
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [row.status for row in run_here(path, tmp_path / "out").ended] == ["done"]


def test_a_renamed_folder_keeps_its_output_and_facts(places):
    source, dest = places
    before, own = images(dest), pixels(dest, NAMES[0])
    (source / "leeds").rename(source / "north")
    assert run_here(source, dest).ended == []
    assert facts(dest) == {"north/001.tiff": ("p1", "tumour"), "north/002.tiff": ("p2", "normal")}
    assert (images(dest), pixels(dest, "north/001.tiff")) == (before, own)
    assert not list(dest.rglob("leeds"))
    assert (dest / "tiff/north/001.tiff.tif").exists()


@pytest.mark.parametrize("killed_at", [None, 1, 2, 3, 4])
def test_slides_can_trade_names_even_if_the_run_is_killed(places, killed_at, monkeypatch):
    source, dest = places
    own, calls = [pixels(dest, name) for name in NAMES], []
    for old, new in [(NAMES[0], "x"), (NAMES[1], NAMES[0]), ("x", NAMES[1])]:
        (source / old).rename(source / new)

    def carry_until_killed(*arguments, carry=_move_outputs):
        carry(*arguments)
        calls.append(arguments)
        if len(calls) == killed_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(moving, "_move_outputs", carry_until_killed)
    if killed_at:
        with pytest.raises(KeyboardInterrupt):
            run_here(source, dest)
    assert run_here(source, dest).ended == []
    assert [pixels(dest, name) for name in NAMES] == own[::-1]
    assert facts(dest) == {NAMES[0]: ("p2", "normal"), NAMES[1]: ("p1", "tumour")}


def test_a_new_slide_under_a_vacated_name_inherits_nothing(places):
    source, dest = places
    (source / NAMES[0]).rename(source / "leeds/old.tiff")
    put_slide(source / NAMES[0], seed=2)
    assert [row.slide_id for row in run_here(source, dest).ended] == [NAMES[0]]
    assert (facts(dest)["leeds/old.tiff"], facts(dest)[NAMES[0]]) == (("p1", "tumour"), (None, None))


@pytest.mark.parametrize("how", ["copy", "link"])
def test_a_copy_is_held_as_a_duplicate(places, how):
    source, dest = places
    (source / "a").symlink_to("leeds") if how == "link" else shutil.copytree(source / "leeds", source / "a")
    run_here(source, dest)
    assert {slide_id: (row["duplicate_of"], row["usable"]) for slide_id, row in table(dest).items()} == {
        "a/001.tiff": (NAMES[0], False),
        "a/002.tiff": (NAMES[1], False),
        NAMES[0]: (None, True),
        NAMES[1]: (None, True),
    }


@pytest.mark.parametrize("fate", ["removed", "renamed"])
def test_a_row_does_not_drift_to_a_namesake(places, tmp_path, fate):
    source, dest = places
    (source / NAMES[0]).rename(tmp_path / "cold.tiff" if fate == "removed" else source / "leeds/x.tiff")
    run_here(source, dest)
    put_slide(source / "york/001.tiff", seed=2)
    run_here(source, dest, table=str(tmp_path / "cohort.csv"))
    assert facts(dest)["york/001.tiff"] == (None, None)
    assert ("p1", "tumour") in facts(dest).values()


def test_a_table_speaks_only_of_its_own_source(places, tmp_path):
    put_slide(tmp_path / "york/009.tiff", seed=2)
    (tmp_path / "york.csv").write_text("slide,patient,label\n009.tiff,y9,normal\n002.tiff,y2,tumour\n")
    run_here(tmp_path / "york", places[1], table=str(tmp_path / "york.csv"))
    assert (facts(places[1])[NAMES[1]], facts(places[1])["009.tiff"]) == (("p2", "normal"), ("y9", "normal"))


def test_look_alikes_are_found_across_runs(places, tmp_path, caplog):
    (tmp_path / "later.csv").write_text("slide,label\n002.tiff,Tumour\n")
    run_here(*places, table=str(tmp_path / "later.csv"))
    assert [line for line in caplog.messages if "'tumour'" in line and "'Tumour'" in line]


def test_the_earlier_output_stays_until_its_replacement_is_whole(places, monkeypatch):
    def write_until_full(self, *parts, write=Location.write):
        if "/c/" in self.path:
            raise stainops.errors.StorageError("No space left on device")
        write(self, *parts)

    source, dest = places
    before = contents(dest), pixels(dest, NAMES[0])
    put_slide(source / NAMES[0], "centre-c")  # a rescan
    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", write_until_full)
        [failure] = run_here(source, dest).failures
    assert "the earlier output is kept" in failure.reason
    assert (contents(dest), pixels(dest, NAMES[0])) == before
    assert run_here(source, dest).succeeded
    assert pixels(dest, NAMES[0]) != before[1]
    assert not [path for path in (dest / "ledger/attempts").rglob("*") if path.is_file()]
    assert len(list((dest / "ledger/slides").iterdir())) == 2


def test_an_upload_in_parts_and_a_rename_in_a_bucket_redo_nothing(s3, bucket, tmp_path):
    rgb = np.tile(field(), (3, 3, 1))
    tifffile.imwrite(path := tmp_path / "a.tiff", rgb, tile=(256, 256), compression="zlib")
    path.write_bytes(path.read_bytes() + bytes(6 << 20))
    client, name = s3.client(), bucket.removeprefix("s3://")
    client.put_object(Bucket=name, Key="in/a.tiff", Body=path.read_bytes())
    run_here(f"{bucket}/in", f"{bucket}/out", outputs="normalized")
    before = pixels(f"{bucket}/out", "a.tiff")

    in_parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    client.upload_file(str(path), name, "in/a.tiff", Config=in_parts)
    assert run_here(f"{bucket}/in", f"{bucket}/out").ended == []
    client.copy_object(Bucket=name, Key="in/b.tiff", CopySource=f"{name}/in/a.tiff")
    client.delete_object(Bucket=name, Key="in/a.tiff")
    assert run_here(f"{bucket}/in", f"{bucket}/out").ended == []
    assert (list(table(f"{bucket}/out")), pixels(f"{bucket}/out", "b.tiff")) == (["b.tiff"], before)
    assert all(key.startswith("b.tiff") for key in contents(f"{bucket}/out"))


def test_the_endpoint_is_part_of_a_source(s3, bucket, made, tmp_path, monkeypatch):
    def put(server, file):
        server.client().put_object(Bucket=name, Key="001.tiff", Body=Path(made, "in", file).read_bytes())

    name = bucket.removeprefix("s3://")
    put(s3, NAMES[0])
    run_here(bucket, tmp_path / "out")
    before = contents(tmp_path / "out")
    with s3_server(tmp_path / "other") as other:
        other.client().create_bucket(Bucket=name)
        put(other, NAMES[1])
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.endpoint)
        [failure] = run_here(bucket, tmp_path / "out").failures
    assert all(str(server.port) in failure.reason for server in (s3, other))
    assert contents(tmp_path / "out") == before
