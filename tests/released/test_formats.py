"""A dataset of every released format version, exactly as that release wrote it, must open whole."""

import json
import shutil
import zipfile
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tifffile
import zarr
from PIL import Image

import stainops
from stainops.curation.verify import verify
from stainops.errors import SetupError
from stainops.pipeline.updates import edit_dataset
from stainops.stains.metrics import psnr
from stainops.stains.profile import built_in_reference
from stainops.storage import Location
from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.index import current_rows
from stainops.synthetic import write_slide
from tests.support.archives import contents, put_slide, stamps, table
from tests.support.datasets import build_dataset, run_here
from tests.support.scene import Scene, killed_after

DONE = ["a/small.tiff", "b/long.tiff"]


def unpacked(version, folder):
    name = f"format-{version}"
    with zipfile.ZipFile(Path(__file__).with_name(f"{name}.zip")) as archive:
        archive.extractall(folder / name)
    return folder / name


@pytest.fixture(params=[1, 2, 3])
def frozen(request, tmp_path):
    return unpacked(request.param, tmp_path)


def assert_is_normalized(stored, source, dest, slide_id):
    """The stored pixels are what the slide's profile makes of its source, which is far from the source."""
    manifest, profile = Dataset.open(dest).manifest, stainops.open_slide(dest, slide_id).record.profile
    expected = stainops.normalize(source, profile, manifest.reference, match=manifest.settings.match)
    stored = stored.transpose(1, 2, 0).astype(int)
    assert np.abs(stored - expected).max() <= 1
    assert np.abs(stored - source).mean() > 5


def test_every_pixel_and_tile_is_read(frozen):
    findings = verify(Dataset.open(frozen / "out"))
    assert {finding.slide_id: finding.damage for finding in findings} == {name: [] for name in DONE}
    plain = {name: zarr.open_group(frozen / f"out/slides/{name}.zarr", mode="r") for name in DONE}
    for name, group in plain.items():
        slide = stainops.open_slide(frozen / "out", name)
        for image in ("concentrations", "normalized"):
            assert len(getattr(slide, image)) == len(group[image])
            for number, level in enumerate(getattr(slide, image)):
                np.testing.assert_array_equal(level[:], group[f"{image}/{number}"][:])
    source = tifffile.imread(frozen / "in/a/small.tiff")
    assert_is_normalized(plain["a/small.tiff"]["normalized/0"][:], source, frozen / "out", "a/small.tiff")

    tiles = stainops.TileDataset(frozen / "out")
    assert tiles.classes == ["normal", "tumour"]
    for number, (image, _) in enumerate(tiles):
        at = tiles.tile(number)
        stored = plain[at.slide_id]["normalized/0"][:, at.y : at.y + 64, at.x : at.x + 64]
        np.testing.assert_array_equal(image, stored)


@pytest.mark.parametrize("version", [2, 3])
def test_what_format_2_added_is_read(tmp_path, version):
    folder = unpacked(version, tmp_path)
    assert table(folder / "out")["a/small.tiff"]["age"] == "61"
    assert len(stainops.TileDataset(folder / "out", name="frozen")) == len(
        stainops.TileDataset(folder / "out")
    )
    exact = stainops.open_slide(folder / "out", "a/small.tiff").normalized[0][:].transpose(1, 2, 0)
    assert psnr(tifffile.imread(folder / "out/tiff/a/small.tiff.tif"), exact) > 28

    assert not any(finding.damage for finding in verify(Dataset.open(folder / "patches-out")))
    patches = stainops.TileDataset(folder / "patches-out")
    assert [label for _, label in patches] == [0, 1] * 3
    for number, (image, _) in enumerate(patches):
        source = np.asarray(Image.open(folder / f"patches/{number}.png"))
        assert_is_normalized(image, source, folder / "patches-out", "one")


def test_what_format_3_added_is_read(tmp_path):
    folder = unpacked(3, tmp_path)
    assert table(folder / "out")["a/small.tiff"]["decision"] == "keep"
    run_here(folder / "fine", dest := folder / "fine-out", moved_from="s3://format-3/fine")
    preprocessor = stainops.Preprocessor.load(folder / "preprocessor.json")
    for computed in (stainops.TileDataset(dest), preprocessor.tiles(folder / "fine/fine.tiff")):
        images = np.array([computed[number][0] for number in range(len(computed))], int)
        assert np.abs(images - np.load(folder / "tiles.npy")).mean() < 0.5


def test_the_bags_of_format_3_are_served(tmp_path):
    pytest.importorskip("h5py")
    dest = unpacked(3, tmp_path) / "out"
    bags = stainops.BagDataset(dest, "means")
    assert sorted(label for _, label in bags) == [0, 1]
    assert sum(len(features) for features, _ in bags) == len(stainops.TileDataset(dest))


def test_a_run_adds_to_it_and_redoes_nothing(frozen, s3, bucket):
    put_slide(frozen / "in/b/new.tiff")
    s3.client().create_bucket(Bucket=frozen.name)
    s3.upload(frozen, url := f"s3://{frozen.name}")
    summary = run_here(f"{url}/in", f"{url}/out")
    assert {row.slide_id: row.status for row in summary.ended} == {
        "b/empty.svs": "failed",
        "b/new.tiff": "done",
    }
    rows = table(f"{url}/out")
    assert (rows["a/small.tiff"]["patient"], rows["a/blank.tiff"]["status"]) == ("007", "rejected")


@pytest.mark.parametrize("writes_before_a_kill", [None, 3])
def test_migration_keeps_images_index_and_look(tmp_path, writes_before_a_kill, monkeypatch):
    def write_until_killed(self, *parts, write=Location.write):
        if "/lease/" not in self.path and next(writes) == writes_before_a_kill:
            raise KeyboardInterrupt
        write(self, *parts)

    folder, writes = unpacked(1, tmp_path), count()
    dest, before = folder / "out", contents(folder / "out")
    tiles = [image.tobytes() for image, _ in stainops.TileDataset(dest)]
    (folder / "in/b/long.tiff").rename(folder / "in/b/renamed.tiff")
    shutil.copy(folder / "in/a/small.tiff", folder / "in/b/copy.tiff")
    monkeypatch.setattr(Location, "write", write_until_killed)
    if writes_before_a_kill:
        with pytest.raises(KeyboardInterrupt):
            run_here(folder / "in", dest, moved_from="s3://format-1/in")
        assert len(stainops.TileDataset(dest)) == len(tiles)
    run_here(folder / "in", dest, moved_from="s3://format-1/in")

    manifest = Dataset.open(dest).manifest
    assert (manifest.format_version, manifest.settings.match) == (FORMAT_VERSION, "p99")
    assert {(key.replace("long", "renamed"), digest) for key, digest in before.items()} < contents(
        dest
    ).items()
    assert [image.tobytes() for image, _ in stainops.TileDataset(dest)] == tiles
    assert table(dest)["b/copy.tiff"]["duplicate_of"] == "a/small.tiff"
    old, new = (stainops.open_slide(dest, name).normalized[0][:] for name in ("a/small.tiff", "b/copy.tiff"))
    assert np.abs(old.astype(int) - new).mean() < 2
    assert not any(finding.damage for finding in verify(Dataset.open(dest)))


@pytest.mark.parametrize("version", [1, 2])
def test_the_unnamed_built_in_reference_is_called_pale_and_is_kept(tmp_path, version):
    frozen = unpacked(version, tmp_path)
    source, dest = frozen / "in", frozen / "out"
    before = Dataset.open(dest).manifest
    assert (before.settings.reference, before.reference_origin) == ("pale", "pale (built-in)")
    np.testing.assert_allclose(before.reference.p99, built_in_reference("sg-l1", "pale").p99, rtol=0.02)
    with pytest.raises(SetupError, match="reference pale, not classic"):
        run_here(source, dest, reference="classic")
    run_here(source, dest, reference="built-in")
    assert Dataset.open(dest).manifest.reference == before.reference
    put_slide(one := tmp_path / "one/a.tiff")
    like = build_dataset(one.parent, tmp_path / "like", like=str(dest), outputs="none").manifest
    assert (like.reference, like.reference_origin) == (before.reference, "pale (built-in)")
    assert like.settings.match == before.settings.match
    toned = build_dataset(one.parent, tmp_path / "toned", like=str(dest), outputs="none", match="tones")
    assert toned.manifest.reference == built_in_reference("sg-l1", "pale")


def test_a_new_slide_gets_the_look_of_format_2_by_every_route(tmp_path):
    folder = unpacked(2, tmp_path)
    stored = stainops.open_slide(folder / "out", "a/small.tiff").normalized[0][:].astype(int)
    slide = shutil.copy(folder / "in/a/small.tiff", folder / "in/b/copy.tiff")
    run_here(folder / "in", folder / "out", moved_from="s3://format-2/in")
    added = stainops.open_slide(folder / "out", "b/copy.tiff").normalized[0][:]
    named = stainops.normalize(tifffile.imread(slide), stainops.fit(slide), "pale", match="structures")
    for image in (added, named.transpose(2, 0, 1)):
        assert np.abs(image - stored).mean() < 1

    tiles = stainops.Preprocessor.load(Path(__file__).with_name("preprocessor.json")).tiles(slide)
    at = tiles.tile(0)
    assert np.abs(tiles[0][0] - stored[:, at.y : at.y + 64, at.x : at.x + 64]).mean() < 1


def facts_and_tiles(dest):
    """What a reader gets of a dataset: each slide's facts, and every tile of every index."""
    rows = current_rows(Dataset.open(dest))
    facts = [(row.slide_id, row.status, row.usable, row.description) for row in rows]
    indexes = [stainops.TileDataset(dest, name=file.stem) for file in dest.glob("tiles/*")]
    indexes += [stainops.TileDataset(dest, "train")]
    return facts, [(tiles.tile(n), tiles[n][0].tobytes()) for tiles in indexes for n in range(len(tiles))]


def test_reading_writes_nothing(frozen):
    before = stamps(frozen)
    facts_and_tiles(frozen / "out")
    assert stainops.open_slide(frozen / "out", "a/small.tiff").record.patient == "007"
    assert stamps(frozen) == before


@pytest.mark.parametrize(("version", "name"), [(1, "out"), (2, "out"), (2, "patches-out")])
@pytest.mark.slow
def test_the_upgrade_keeps_facts_splits_and_images_wherever_it_is_killed(tmp_path, version, name):
    original = unpacked(version, tmp_path) / name
    expected, splits = facts_and_tiles(original), pd.read_parquet(original / "tiles.parquet").split
    for changes in count():
        dest = shutil.copytree(original, tmp_path / str(changes))
        images = {key: stamp for key, stamp in stamps(dest / "slides").items() if "/c/" in key}
        with killed_after(changes) as was_killed, edit_dataset(dest):
            pass
        assert facts_and_tiles(dest) == expected, changes
        with edit_dataset(dest):
            pass
        assert facts_and_tiles(dest) == expected, changes
        assert images.items() <= stamps(dest / "slides").items()
        if not was_killed:
            break
    assert changes > 5
    assert Dataset.open(dest).manifest.format_version == FORMAT_VERSION
    assert not [file for file in dest.glob("*/**/*.json") if b'"centre"' in file.read_bytes()]
    stainops.write_tiles(dest, **{"size": 64} if version == 1 else {})  # Format 1 recorded no options.
    assert pd.read_parquet(dest / "tiles.parquet").split.equals(splits)


def test_format_2_keeps_its_columns_until_they_are_withdrawn(tmp_path):
    scene = Scene(unpacked(2, tmp_path))
    scene.run(moved_from="s3://format-2/in")
    assert scene.column("age")["a/small.tiff"] == "61"
    scene.run(keep_columns="none")
    assert scene.mentions('"age"') == []
    assert scene.column("label")["a/small.tiff"] == "normal"


@pytest.mark.parametrize("has_source", [True, False])
def test_a_rescan_of_a_format_1_slide_shares_its_split(tmp_path, has_source):
    scene = Scene(unpacked(1, tmp_path))
    scan = tifffile.imread(scene.source / "a/small.tiff")
    write_slide(scene.source / "b/rescan.tiff", np.ascontiguousarray(scan[::-1]))
    if not has_source:
        (scene.source / "a/small.tiff").unlink()
    scene.run(moved_from="s3://format-1/in")
    assert scene.column("same_glass_as")["b/rescan.tiff"] == "a/small.tiff"
    index = scene.tiles(size=64, splits="0.001,0,1")
    assert index.split["b/rescan.tiff"] == index.split["a/small.tiff"] != "test"


def with_a_table_for_tiles(folder):
    """Return format 2, as if its index had been made with a table that relabels and reserves a slide."""
    scene = Scene(unpacked(2, folder))
    told = scene.csv("slide,label,split", "a/small.tiff,other,test")
    index = pq.read_table(scene.dest / "tiles.parquet")
    provenance = json.loads(index.schema.metadata[b"stainops"])
    provenance["options"]["table"] = [told]
    pq.write_table(
        index.replace_schema_metadata({"stainops": json.dumps(provenance)}), scene.dest / "tiles.parquet"
    )
    return scene


@pytest.mark.parametrize("is_copy", [False, True])
def test_an_old_index_passes_on_its_options_and_its_table(tmp_path, is_copy):
    scene = with_a_table_for_tiles(tmp_path)
    like, scene.dest = (scene.dest, tmp_path / "new") if is_copy else (None, scene.dest)
    scene.run(like=like, moved_from="s3://format-2/in")
    (scene.folder / "cohort.csv").unlink()
    cells = scene.tiles().loc["a/small.tiff"]
    assert (cells["size"], cells.label, cells.reserved) == (64, "other", True)
    cells = scene.tiles(reset=True, size=64).loc["a/small.tiff"]
    assert (cells.label, cells.reserved) == ("normal", True)


def test_an_old_index_whose_table_is_gone_asks_for_it(tmp_path):
    scene = with_a_table_for_tiles(tmp_path)
    (scene.folder / "cohort.csv").unlink()
    with pytest.raises(SetupError, match=r"was made with .*cohort\.csv.*--reset"):
        scene.tiles()
    assert scene.tiles(reset=True, size=64).label["a/small.tiff"] == "normal"


def test_like_does_not_take_an_old_datasets_patches_for_slides(tmp_path):
    folder = unpacked(2, tmp_path)
    with pytest.raises(SetupError, match="give --patches"):
        run_here(folder / "patches", tmp_path / "new", like=folder / "patches-out")
