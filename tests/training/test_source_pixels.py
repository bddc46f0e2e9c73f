"""Tiles at 20x of a 40x slide that has no such level, in new datasets and in released ones."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile

import stainops
from stainops.errors import UnreadableError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box
from stainops.store.images.reading import SlidePixels
from stainops.synthetic import CENTRES, render, tissue
from tests.support.datasets import build_dataset
from tests.support.slide_files import opened
from tests.support.slide_files.tiffs import write_svs

RELEASED = Path(__file__).parents[1] / "released/preprocessor.json"
QUICK = {"method": "macenko", "mpp": 0.5}


@pytest.fixture(scope="module")
def scan():
    return render(tissue(901, 701, seed=0, mpp=0.25), CENTRES["centre-a"], seed=0)


@pytest.fixture
def slide(scan, tmp_path):
    (tmp_path / "in").mkdir()
    return write_svs(tmp_path / "in/a.svs", scan, mpp="0.2527")


def assert_is_resampled_from_level_0(record, raw, slide, x=0, y=0):
    assert record.mpp == pytest.approx(0.5)
    box = Box(x, y, raw.shape[2], raw.shape[1])
    (expected,) = read_scaled(opened(slide), 0.5 / 0.2527, [box], "lanczos")
    assert np.array_equal(raw.transpose(1, 2, 0), expected)


@pytest.mark.parametrize(("compression", "mpp"), [(7, "0.2527"), (33005, "0.2325")])
def test_stored_computed_and_inferred_pixels_are_the_same(scan, tmp_path, compression, mpp):
    slide = write_svs(tmp_path / "a.svs", scan, compression, mpp)
    stored, computed = tmp_path / "normalized", tmp_path / "none"
    for dest in (stored, computed):
        assert build_dataset(slide, dest, outputs=dest.name, **QUICK).record("a.svs").from_half_level
    expected, level = (
        stainops.open_slide(stored, "a.svs").normalized[0][:],
        stainops.open_slide(computed, "a.svs").normalized[0],
    )
    assert np.array_equal(level[:], expected)
    for y, x, height, width in np.random.default_rng(0).integers(1, 320, (20, 4)):
        box = np.s_[:, y : y + height, x : x + width]
        assert np.array_equal(level[box], expected[box])
    stainops.write_tiles(stored, size=64)
    inferred = np.concatenate(list(stainops.Preprocessor.from_dataset(stored).tiles(slide).batches(5)))
    assert np.array_equal(inferred, [image for image, _ in stainops.TileDataset(stored)])


def test_tiles_take_the_scale_of_the_run_so_that_no_slide_is_resized(scan, tmp_path):
    (source := tmp_path / "in").mkdir()
    write_svs(source / "a.svs", scan, mpp="0.2527")
    write_svs(source / "b.svs", scan[::-1].copy(), mpp="0.2465")
    build_dataset(source, dest := tmp_path / "dest", outputs="none", **QUICK)
    summary, tiles = stainops.write_tiles(dest, size=64), stainops.TileDataset(dest)
    assert not any("slides range" in notice for notice in summary.notices)
    spans = {(tile.slide_id, tile.span) for tile in map(tiles.tile, range(len(tiles)))}
    assert spans == {("a.svs", 64), ("b.svs", 64)}


@pytest.mark.parametrize("mpp", [None, 0.6])
def test_boxes_that_are_read_together_have_the_stored_pixels(slide, tmp_path, mpp):
    stored, computed = (
        SlidePixels(build_dataset(slide, tmp_path / name, method="macenko", mpp=mpp, outputs=name), "a.svs")
        for name in ("normalized", "none")
    )
    boxes = [Box(*box) for box in np.random.default_rng(0).integers(1, 70, (8, 4)).tolist()]
    for level in range(stored.layout.levels):
        images = computed.map_boxes(np.copy, "normalized", level, boxes)
        for box, image in zip(boxes, images, strict=True):
            assert np.array_equal(image, stored.read("normalized", level, box))
    with pytest.raises(UnreadableError, match="has changed"):
        computed.map_boxes(lambda _: os.utime(slide, (0, 0)), "normalized", 0, boxes)


def test_a_released_preprocessor_decodes_whole_tiles_even_if_saved_again(slide, tmp_path):
    fields = json.loads(RELEASED.read_text())
    fields["dataset"]["settings"]["mpp"], fields["tiling"]["mpp"] = 0.5, 0.5
    (file := tmp_path / "preprocessor.json").write_text(json.dumps(fields))
    stainops.Preprocessor.load(file).save(file)
    tiles = stainops.Preprocessor.load(file).tiles(slide, output="raw")
    assert_is_resampled_from_level_0(tiles.record, tiles[0][0], slide, tiles.tile(0).x, tiles.tile(0).y)


def test_a_dataset_of_format_2_decodes_whole_tiles_after_its_upgrade(slide, tmp_path):
    fields = json.loads(RELEASED.read_text())["dataset"]
    fields["settings"] |= {"mpp": 0.5, "outputs": []}
    (dest := tmp_path / "dest").mkdir()
    (dest / "dataset.json").write_text(json.dumps(fields))
    dataset = build_dataset(slide.parent, dest)
    assert (dataset.manifest.format_version, dataset.manifest.half_levels) == (3, False)
    for name, changes in {"same": {}, "refitted": {"reference": str(slide)}}.items():
        like = build_dataset(slide.parent, tmp_path / name, like=str(dest), **changes)
        assert not like.record("a.svs").from_half_level
    stainops.write_tiles(dest, size=64)
    tiles = stainops.TileDataset(dest, output="raw")
    assert_is_resampled_from_level_0(
        dataset.record("a.svs"), tiles[0][0], slide, tiles.tile(0).x, tiles.tile(0).y
    )


def test_cached_tiles_neither_hide_a_replacement_nor_outlive_it(scan, tmp_path):
    slide = tmp_path / "a.tif"
    tifffile.imwrite(slide, scan, tile=(128, 128))
    build_dataset(slide, tmp_path / "dest", method="macenko", outputs="none")
    expected = stainops.open_slide(tmp_path / "dest", "a.tif").normalized[0][:]
    level = stainops.open_slide(tmp_path / "dest", "a.tif").normalized[0]
    level[:, :100, :100]
    slide.rename(tmp_path / "kept")
    tifffile.imwrite(slide, scan[::-1], tile=(128, 128))
    os.utime(slide, (0, 0))
    for box in (np.s_[:], np.s_[:, :100, :100]):
        with pytest.raises(UnreadableError, match="has changed"):
            level[box]
    (tmp_path / "kept").replace(slide)
    assert np.array_equal(level[:], expected)


def test_tiles_that_are_read_ahead_are_right_and_are_refused_once_the_source_changes(slide, tmp_path):
    build_dataset(slide, dest := tmp_path / "dest", method="macenko", outputs="none")
    stainops.write_tiles(dest, size=64, mpp=0.55)
    for tiles in (stainops.TileDataset(dest), stainops.Preprocessor.from_dataset(dest).tiles(slide)):
        backwards = [tiles[index][0] for index in reversed(range(len(tiles)))]
        assert np.array_equal([image for image, _ in tiles], backwards[::-1])
        assert np.array_equal(pickle.loads(pickle.dumps(tiles))[2][0], backwards[-3])
    tiles[0], tiles[1]
    os.utime(slide, (0, 0))
    with pytest.raises(UnreadableError, match="has changed"):
        tiles[2]
