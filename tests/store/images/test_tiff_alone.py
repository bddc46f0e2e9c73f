"""A copy of a `tiff` dataset whose sources are deleted, as a partner has it."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.curation.export import export
from stainops.errors import DamagedError, SetupError, UnreadableError
from stainops.synthetic import write_slide
from tests.support.archives import islands, put_slide
from tests.support.datasets import run_here
from tests.support.encoders import ENCODERS
from tests.support.scene import Scene

SLIDES = ["a.tiff", "site/b.tiff"]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("partner"))
    put_slide(scene.source / SLIDES[1], seed=7)
    write_slide(scene.source / SLIDES[0], islands(1203, 701, [(0, 0), (803, 401)]), mpp=0.5)
    scene.run(outputs="tiff", method="macenko")
    scene.tiles(size=96)
    shutil.move(scene.source, scene.folder / "elsewhere")
    return scene


@pytest.fixture
def scene(given, tmp_path):
    shutil.copytree(given.dest, (scene := Scene(tmp_path)).dest)
    return scene


def index_of(scene):
    return pd.read_parquet(scene.dest / "tiles.parquet")


@pytest.mark.parametrize("level", [0, 1])
def test_tiles_are_those_that_openslide_and_tifffile_read(scene, level, s3, bucket):
    openslide = pytest.importorskip("openslide")
    scene.tiles(size=96, mpp=0.5 * 2**level)
    s3.upload(scene.dest, bucket)
    tiles, remote = (stainops.TileDataset(dest, output="tiff") for dest in (scene.dest, bucket))
    assert {tiles.tile(number).slide_id for number in range(len(tiles))} == set(SLIDES)
    for number, (image, _) in enumerate(remote.__getitems__(range(len(tiles)))):
        at = tiles.tile(number)
        file = scene.dest / f"tiff/{at.slide_id}.tif"
        np.testing.assert_array_equal(tiles[number][0], image)
        if at.slide_id == SLIDES[0]:  # The other has only one level.
            stored = tifffile.imread(file, level=level)[at.y >> level :, at.x >> level :][:96, :96]
            np.testing.assert_array_equal(image.transpose(1, 2, 0), stored)
        if not level:
            region = np.asarray(openslide.OpenSlide(file).read_region((at.x, at.y), 0, (96, 96)))
            np.testing.assert_array_equal(image.transpose(1, 2, 0), region[..., :3])


def test_tiles_can_be_augmented(scene):
    plain = stainops.TileDataset(scene.dest, output="tiff")[0][0]
    jittered = stainops.TileDataset(scene.dest, output="tiff", augment=True)[0][0]
    assert (jittered.shape, jittered.dtype) == (plain.shape, plain.dtype)
    assert 0.5 < np.abs(jittered.astype(int) - plain).mean() < 30


def test_a_preprocessor_gives_a_new_slide_the_same_pixels(given, scene):
    scene.tiles(size=96, mpp=1)
    tiles = stainops.TileDataset(scene.dest, output="tiff")
    new = stainops.Preprocessor.from_dataset(scene.dest).tiles(
        given.folder / "elsewhere/a.tiff", output="tiff"
    )
    assert len(new) > 1
    for number in range(len(new)):
        np.testing.assert_array_equal(new[number][0], tiles[number][0])


def test_the_tiff_is_read_only_when_it_is_asked_for(scene):
    with pytest.raises(UnreadableError, match=r'is gone.*output="tiff".*--pixels tiff'):
        stainops.TileDataset(scene.dest)[0]
    run_here(put_slide(scene.folder / "c.tiff"), other := scene.folder / "other", outputs="none")
    with pytest.raises(SetupError, match="no TIFF output"):
        stainops.TileDataset(other, output="tiff")
    with pytest.raises(SetupError, match="no TIFF output"):
        stainops.open_slide(other, "c.tiff").tiff[0][:]


def test_embed_reads_the_tiffs_if_it_is_told_to(scene, monkeypatch):
    pytest.importorskip("torch")
    (scene.folder / "tiff_encoders.py").write_text(ENCODERS)
    monkeypatch.syspath_prepend(scene.folder)
    refused = stainops.embed(scene.dest, "tiff_encoders:means", engine="inline", name="exact")
    assert ["--pixels tiff" in reason for reason in refused.failures.values()] == [True, True]
    stainops.embed(scene.dest, "tiff_encoders:means", engine="inline", name="lossy", pixels="tiff")
    rgb = tifffile.imread(scene.dest / "tiff/a.tiff.tif")
    with h5py.File(scene.dest / "features/lossy/a.tiff.h5") as bag:
        means = [rgb[y : y + 96, x : x + 96].mean((0, 1)) / 255 for x, y in bag["coords"]]
        np.testing.assert_allclose(bag["features"], means, atol=1e-3)


def test_the_index_keeps_every_slide_with_cached_or_new_sharpness(scene):
    exact = index_of(scene)
    scene.tiles()
    pd.testing.assert_frame_equal(index_of(scene), exact)
    assert any("--pixels tiff" in notice for notice in scene.summary.notices)
    shutil.rmtree(scene.dest / "ledger/tiles/focus")
    scene.tiles()
    np.testing.assert_allclose(index_of(scene)["sharpness"], exact["sharpness"], atol=0.1)
    (scene.dest / "tiff/a.tiff.tif").unlink()
    assert list(scene.tiles().index) == SLIDES[1:]
    assert "missing" in scene.summary.failures["a.tiff"]


@pytest.mark.parametrize("command", ["status", "verify", "report"])
def test_other_commands_work(scene, command):
    result = CliRunner().invoke(app, [command, str(scene.dest)])
    assert result.exit_code == 0, result.output


def test_an_export_copies_the_tiles_also_of_a_held_slide_and_never_damage(scene):
    scene.review({"a.tiff": "exclude"})
    out = scene.folder / "exported"
    for _ in range(2):
        assert all("a copy" in str(done) for done in export(scene.dest, ["*"], out, quality=90))
    held = scene.dest / "held/a.tiff.tif"
    assert (out / "a.tiff.tif").read_bytes() == held.read_bytes()
    content = bytearray(held.read_bytes())
    content[-100] ^= 1
    held.write_bytes(content)
    with pytest.raises(DamagedError, match="checksum"):
        list(export(scene.dest, ["a.tiff"], scene.folder / "again.tif", quality=90))


def test_a_reader_follows_a_move_and_notices_another_file(scene):
    level = stainops.open_slide(scene.dest, "a.tiff").tiff[0]
    before = level[:, :99, :99]
    scene.review({"a.tiff": "exclude"})
    np.testing.assert_array_equal(level[:, :99, :99], before)
    shutil.copy(scene.dest / "tiff/site/b.tiff.tif", scene.dest / "held/a.tiff.tif")
    with pytest.raises(DamagedError, match="verify --repair"):
        level[:, :99, :99]


def test_a_reader_notices_a_rescan(tmp_path):
    (scene := Scene(tmp_path)).put("a.tiff", 0)
    scene.run(outputs="tiff", method="macenko")
    level = stainops.open_slide(scene.dest, "a.tiff").tiff[0]
    level[:, :9, :9]
    scene.put("a.tiff", 0, rescan=True)
    scene.run()
    with pytest.raises(SetupError, match="changed since it was opened"):
        level[:, :9, :9]
