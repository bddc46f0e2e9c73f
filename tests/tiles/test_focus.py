import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import ndimage

from stainops import Preprocessor, TileDataset
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.verdict import sharpness
from stainops.storage import Location
from stainops.store.images.reading import SlidePixels
from stainops.synthetic import write_slide
from stainops.tiles import focus
from stainops.tiles.indexer import write_tiles
from tests.support.archives import field
from tests.support.cohort import LARGE, read_index
from tests.support.datasets import build_dataset

BORDER = 768  # The slide is blurred to the left of this, which is between two of the first samples.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("focus")
    rgb = np.tile(field(size=(1024, 768)), (2, 2, 1))
    rgb[:, :BORDER] = ndimage.gaussian_filter(rgb[:, :BORDER], (3, 3, 0))
    write_slide(folder / "source/a.tiff", rgb)
    build_dataset(folder / "source", folder / "dest", method="macenko", outputs="none")
    return folder


@pytest.fixture
def blurred(folder, tmp_path):
    return shutil.copytree(folder / "dest", tmp_path / "blurred")


@pytest.fixture
def boxes(monkeypatch):
    """The samples that this process reads, as (slide ID, box)."""
    seen, map_boxes = [], SlidePixels.map_boxes

    def noting(slide, *call):
        seen.extend((slide.record.slide_id, box) for box in call[-1])
        return map_boxes(slide, *call)

    monkeypatch.setattr(SlidePixels, "map_boxes", noting)
    return seen


def positions(tiles):
    return [(tiles.tile(number).x, tiles.tile(number).y) for number in range(len(tiles))]


def test_a_quick_search_finds_the_border_of_a_blur_with_few_samples_of_one_scanner_tile_each(blurred, boxes):
    write_tiles(blurred, focus_samples=48, min_tissue=0.2)
    tiles = read_index(blurred)
    assert tiles.sharpness[tiles.x < BORDER].max() + 0.2 < tiles.sharpness[tiles.x >= BORDER].min()
    assert 12 < len(boxes) < 0.75 * len(tiles)
    for _, (x, y, width, height) in boxes:
        for side in (240, 256):
            assert (x // side, y // side) == ((x + width - 1) // side, (y + height - 1) // side)


def test_a_source_on_s3_is_not_checked_for_each_sample(folder, proxy, bucket, boxes, tmp_path):
    (Location.parse(bucket) / "a.tiff").write((folder / "source/a.tiff").read_bytes())
    build_dataset(bucket, tmp_path / "dest", method="macenko", outputs="none")
    proxy.requests.clear()
    write_tiles(tmp_path / "dest", focus_search="full")
    assert 0 < len(proxy.requests) < len(boxes) / 2


@pytest.mark.parametrize("search", ["quick", "full"])
def test_a_preprocessor_gives_the_tiles_of_the_index(folder, blurred, tmp_path, search):
    write_tiles(blurred, focus_samples=48, focus_search=search)
    write_tiles(blurred, min_sharpness=float(read_index(blurred).sharpness.quantile(0.7)))
    Preprocessor.from_dataset(blurred).save(file := tmp_path / "saved.json")
    if search == "full":  # An earlier release saved no such option.
        saved = json.loads(file.read_text())
        del saved["tiling"]["focus_search"]
        file.write_text(json.dumps(saved))
    tiles = Preprocessor.load(file).tiles(folder / "source/a.tiff")
    assert positions(tiles) == positions(TileDataset(blurred))


def test_a_dataset_that_records_no_search_keeps_the_sharpness_of_whole_chunks_until_a_reset(blurred):
    write_tiles(blurred)
    quick = read_index(blurred)
    memory = json.loads((file := blurred / "ledger/tiles/splits.json").read_text())
    del memory["options"]["focus_search"]
    file.write_text(json.dumps(memory))

    assert "--focus-search full" in write_tiles(blurred).options
    chunks = [image.transpose(1, 2, 0) for image, _ in TileDataset(blurred)]
    expected = [sharpness(rgb, tissue_mask(rgb, 255)) for rgb in chunks]
    np.testing.assert_allclose(read_index(blurred).sharpness, expected, atol=1e-3)
    write_tiles(blurred, reset=True)
    assert read_index(blurred).sharpness.equals(quick.sharpness)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_small_or_cached_dataset_starts_no_engine(dest, monkeypatch, is_cached):
    monkeypatch.delattr(focus, "open_engine")
    if is_cached:
        monkeypatch.setattr(focus, "_SAMPLES_WITHOUT_ENGINE", 0)
    else:
        shutil.rmtree(dest / "ledger/tiles/focus")
    write_tiles(dest)
    assert read_index(dest).sharpness.notna().all()


@pytest.mark.slow
def test_ray_measures_all_but_a_damaged_slide_and_the_index_is_the_same(dest, boxes, monkeypatch):
    (dest / f"slides/{LARGE}.zarr/normalized/0/c/0/0/0").unlink()
    monkeypatch.setattr(focus, "_SAMPLES_WITHOUT_ENGINE", 0)
    indexes, reads = [], []
    for engine in ("inline", "ray"):
        shutil.rmtree(dest / "ledger/tiles/focus")
        boxes.clear()
        assert list(write_tiles(dest, engine=engine, workers=1).failures) == [LARGE]
        indexes.append(pq.read_table(dest / "tiles.parquet"))
        reads.append({slide_id for slide_id, _ in boxes})
    assert indexes[0].equals(indexes[1])
    assert reads[0] > reads[1] == {LARGE}  # Reading it here finds why the damaged slide failed.
