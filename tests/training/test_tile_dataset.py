import pickle
import subprocess
import sys

import numpy as np
import pytest
import tifffile

from stainops import TileDataset, open_slide
from stainops.errors import DamagedError, SetupError, UnreadableError
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.synthetic import write_slide
from stainops.tiles.index import IndexReader
from stainops.tiles.indexer import write_tiles
from stainops.training.augmentation import StainJitter
from stainops.training.slide_tiles import SlideTiles
from tests.support.archives import field, put_slide
from tests.support.cohort import LARGE, max_difference, read_index, read_level, tile_at
from tests.support.datasets import build_dataset


def images(dataset, step=5):
    return np.stack([dataset[number][0] for number in range(0, len(dataset), step)])


@pytest.mark.parametrize(("output", "dtype"), [("normalized", np.uint8), ("concentrations", np.float32)])
@pytest.mark.parametrize("level", [0, 1])
def test_tiles_are_what_zarr_reads(dest, output, dtype, level):
    write_tiles(dest, size=100, stride=90, mpp=0.5 * 2**level)
    rows = read_index(dest).query("slide_id == @LARGE or @level == 0")
    dataset = TileDataset(dest, output=output, tiles=rows)
    whole = {slide_id: read_level(dest, slide_id, output, level) for slide_id in set(rows.slide_id)}
    for (image, label), row in zip(dataset, rows.itertuples(), strict=True):
        assert image.dtype == dtype
        assert np.array_equal(image, tile_at(whole[row.slide_id], row.x >> level, row.y >> level, 100))
        assert dataset.classes[label] == row.label


def test_tiles_between_levels_are_near_an_area_average(dest):
    write_tiles(dest, size=64, mpp=0.75)
    dataset = TileDataset(dest)
    tile = dataset.tile(5)
    doubled = tile_at(read_level(dest, tile.slide_id), tile.x, tile.y, 96).repeat(2, axis=1).repeat(2, axis=2)
    assert np.abs(dataset[5][0] - doubled.reshape(3, 64, 3, 64, 3).mean(axis=(2, 4))).mean() < 2.5


def test_raw_tiles_are_the_source_pixels(built, archive):
    dataset = TileDataset(built(), output="raw")
    tile = dataset.tile(7)
    whole = tifffile.imread(archive / tile.slide_id).transpose(2, 0, 1)
    assert max_difference(dataset[7][0], tile_at(whole, tile.x, tile.y, 64)) <= 1


def test_scaled_concentrations_are_alike_across_centres(built):
    rows = read_index(built())

    def spread(output):
        first, second = (
            np.percentile(images(TileDataset(built(), output=output, tiles=own), 1), 99, axis=(0, 2, 3))
            for own in (rows[rows.slide_id == name] for name in ("centre-b/b1.tiff", "centre-c/c1.tiff"))
        )
        return np.abs(np.log(first / second)).max()

    assert spread("scaled") < 0.1 < 0.3 < spread("concentrations")


@pytest.mark.parametrize("outputs", ["none", "concentrations", "normalized"])
@pytest.mark.parametrize("mpp", [0.5, 1.3])
def test_what_is_not_stored_is_computed_to_match(built, dest, outputs, mpp):
    write_tiles(dest, size=90, mpp=mpp, min_tissue=0.05)
    for output, tolerance in {"normalized": 2, "concentrations": 0.004}.items():
        stored, computed = (
            images(TileDataset(folder, output=output, tiles=dest / "tiles.parquet"), 7)
            for folder in (dest, built(outputs))
        )
        assert np.abs(stored.astype(float) - computed).max() <= tolerance


@pytest.mark.slow
def test_real_slides_give_the_same_tiles_stored_and_on_the_fly(data, tmp_path):
    for outputs in ("normalized", "none"):
        build_dataset(data / "slides/CMU-1-Small-Region.svs", tmp_path / outputs, outputs=outputs)
        write_tiles(tmp_path / outputs)
    assert read_index(tmp_path / "none").equals(read_index(tmp_path / "normalized"))
    assert max_difference(*(images(TileDataset(tmp_path / name), 2) for name in ("none", "normalized"))) <= 2


def test_a_changed_source_is_refused(source, tmp_path):
    build_dataset(source, dest := tmp_path / "dest", outputs="none", method="macenko")
    write_tiles(dest)
    opened, unopened = TileDataset(dest), TileDataset(dest)
    opened[0]
    put_slide(source / "centre-a/case1_a.tiff", "centre-b")
    for dataset in (opened, unopened):
        with pytest.raises(UnreadableError, match=r"case1_a\.tiff has changed"):
            dataset[0]


def test_a_slide_that_was_replaced_is_never_served_under_the_old_index(source, tmp_path):
    build_dataset(source, dest := tmp_path / "dest", method="macenko")
    write_tiles(dest)
    opened, unopened = TileDataset(dest), TileDataset(dest)
    opened[0]
    put_slide(source / "centre-a/case1_a.tiff", "centre-b")
    build_dataset(source, dest, method="macenko")
    for attempt in (lambda: opened[0], lambda: unopened[0], lambda: TileDataset(dest)):
        with pytest.raises(SetupError, match="stainops tiles"):
            attempt()


def test_a_slide_that_is_partial_or_damaged_is_never_served(dest):
    dataset = TileDataset(dest)
    first = read_index(dest).slide_id.tolist().index(LARGE)
    (dest / f"slides/{LARGE}.zarr/normalized/0/c/0/0/0").unlink()
    with pytest.raises(DamagedError, match="missing"):
        dataset[first]
    (dest / f"slides/{LARGE}.zarr/zarr.json").unlink()
    for attempt in (lambda: dataset[first], lambda: TileDataset(dest)):
        with pytest.raises(SetupError, match=LARGE):
            attempt()


def test_draws_differ_by_epoch_unasked_and_a_seed_repeats_them_all(built):
    def training(dataset):
        return [images(dataset, 40) for _ in range(3)]

    first, second, third = epochs = training(TileDataset(built(), augment=True, seed=3))
    assert all(
        max_difference(*tiles) > 2
        for pair in ((first, second), (second, third))
        for tiles in zip(*pair, strict=True)
    )
    assert np.array_equal(training(TileDataset(built(), augment=True, seed=3)), epochs)


def test_raw_tiles_are_augmented_in_their_own_stains(built):
    rows = read_index(built()).query("slide_id == 'centre-c/c1.tiff'")
    raw, stains = (
        [
            images(TileDataset(built(), output=output, augment=augment, tiles=rows))
            for augment in (False, True)
        ]
        for output in ("raw", "concentrations")
    )
    vectors = open_slide(built(), "centre-c/c1.tiff").record.profile.matrix
    expected = (raw[0] * 10 ** -np.einsum("cs,nsyx->ncyx", vectors, stains[1] - stains[0])).clip(0, 255)
    assert np.abs(raw[1] - expected).mean() < 1 < 3 < np.abs(raw[0] - expected).mean()


def test_a_slides_batches_are_the_datasets_tiles(dest):
    write_tiles(dest, size=48, stride=40, mpp=0.7)
    dataset, opened = TileDataset(dest), Dataset.open(dest)
    slides = [(opened.record(i), tiles) for i, tiles in IndexReader(dest / "tiles.parquet").positions()]
    batches = [
        batch
        for row, positions in slides
        for batch in SlideTiles(SlidePixels(opened, row.slide_id), positions).batches(7)
    ]
    assert np.array_equal(np.concatenate(batches), images(dataset, 1))
    assert len({positions.digest(row.key) for row, positions in slides}) == 8


def test_once_an_epoch_is_set_augmentation_depends_on_seed_epoch_and_index_alone(built):
    dataset = TileDataset(built(), augment=True, seed=3)
    dataset.set_epoch(0)
    first = dataset[4][0]
    dataset[9]
    assert np.array_equal(dataset[4][0], first)
    assert np.array_equal(pickle.loads(pickle.dumps(dataset))[4][0], first)
    assert max_difference(TileDataset(built(), augment=True, seed=4)[4][0], first) > 2
    dataset.set_epoch(1)
    assert max_difference(dataset[4][0], first) > 2


def test_augmented_tiles_are_centred_on_the_plain_ones(built):
    assert (
        max_difference(*(images(TileDataset(built(), augment=a), 20) for a in (StainJitter(0, 0), False)))
        == 0
    )


@pytest.mark.parametrize("mpp", [0.5, 1])
def test_augmented_rgb_shows_the_augmented_concentrations(dest, mpp):
    write_tiles(dest, size=64, mpp=mpp)
    rgb, scaled = (
        [images(TileDataset(dest, output=output, augment=augment)) for augment in (False, True)]
        for output in ("normalized", "scaled")
    )
    stains = Dataset.open(dest).manifest.reference.matrix
    expected = (rgb[0] * 10 ** -np.einsum("cs,nsyx->ncyx", stains, scaled[1] - scaled[0])).clip(0, 255)
    assert np.abs(rgb[1] - expected).mean() < np.abs(rgb[0] - expected).mean() / 2


def test_augmentation_scales_each_stain_within_its_bounds(built):
    before, after = (
        images(TileDataset(built(), output="concentrations", augment=augment), 2).sum(axis=(2, 3))
        for augment in (False, StainJitter(0.2, 0))
    )
    assert 0.8 <= (after / before).min() < 0.85 < 1.15 < (after / before).max() <= 1.2


def test_selections(built):
    rows = read_index(built())
    for split, own in rows.groupby("split"):
        dataset = TileDataset(built(), split)
        assert (len(dataset), dataset.classes) == (len(own), ["normal", "tumour"])
    tumour = TileDataset(built(), classes=["tumour"], transform=np.shape)
    assert (len(tumour), tumour[0]) == ((rows.label == "tumour").sum(), ((3, 64, 64), 0))
    held = TileDataset(built(), "test", hold_out="centre-a")
    assert {held.tile(number).centre for number in range(len(held))} == {"centre-a"}
    least = rows.sharpness.median()
    assert len(TileDataset(built(), min_sharpness=least)) == (rows.sharpness >= least).sum()
    partly = TileDataset(built(), tiles=rows.assign(label=rows.label.where(rows.label == "tumour")))
    assert partly.labels.tolist() == [0 if label == "tumour" else -100 for label in rows.label]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "validation"}, "no split 'validation'; it has"),
        ({"classes": ["Tumour"]}, "normal, tumour"),
        ({"classes": "tumour"}, "list of"),
        ({"output": "rgb"}, "normalized"),
        ({"fold": 0, "split": "test"}, "--folds"),
        ({"max_ink": 0}, "max_ink"),
        ({"name": "v9"}, "v9.parquet"),
        ({"hold_out": "x"}, "centre-a"),
        ({"min_sharpness": 2}, "no tile"),
        ({"tiles": "nowhere.parquet"}, "stainops tiles"),
    ],
)
def test_bad_arguments_are_named(built, options, cause):
    with pytest.raises(SetupError, match=cause):
        TileDataset(built(), **options)


def test_a_pickle_holds_no_credentials(built, s3, bucket):
    s3.upload(built(), bucket)
    dataset = TileDataset(bucket)
    image, slide = dataset[0][0], open_slide(bucket, LARGE)
    corner = slide.normalized[0][:, :9, :9]
    pickled = pickle.dumps((dataset, slide, slide.normalized[0].to_dask()))
    assert s3.secret.encode() not in pickled
    dataset, slide, lazy = pickle.loads(pickled)
    assert np.array_equal(dataset[0][0], image)
    assert np.array_equal(slide.normalized[0][:, :9, :9], corner)
    assert np.array_equal(lazy[:, :9, :9], corner)


def test_a_tile_costs_one_chunk_and_one_check_on_s3(built, s3, bucket, proxy):
    s3.upload(built(), bucket)
    dataset = TileDataset(bucket)
    dataset[0]
    proxy.requests.clear()
    dataset[1]
    assert [request.method for request in proxy.requests] == ["GET", "HEAD"]
    assert proxy.requests[0].size < 3 * 256**2


@pytest.mark.slow
def test_reading_loads_neither_torch_nor_the_cluster(built):
    script = "import sys, stainops; stainops.TileDataset(sys.argv[1])[0]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, built()], text=True).split()
    assert not {"torch", "ray", "dask", "prefect"} & set(loaded)


@pytest.mark.parametrize("output", ["normalized", "raw"])
def test_pigment_stays_brown_on_the_fly_and_under_augmentation(tmp_path, output):
    rgb, brown = field().copy(), (120, 80, 30)
    rgb[100:116, 100:116] = brown
    write_slide(tmp_path / "source/a.tiff", rgb, compression="zlib")
    build_dataset(tmp_path / "source", dest := tmp_path / "dest", outputs="none", method="macenko")
    write_tiles(dest, max_pen=1, focus_samples=0)
    tiles = TileDataset(dest, output=output, augment=True)
    draws = np.array([tiles[0][0] for _ in range(4)], int)
    assert np.abs(draws[..., 108, 108] - brown).max() < 15
    assert np.ptp(draws[..., 108, 108], axis=0).max() <= 1 < 8 < np.ptp(draws, axis=0).mean()
