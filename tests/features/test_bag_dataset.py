import pickle
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from stainops import BagDataset, TileDataset, write_tiles
from stainops.curation.review import review
from stainops.errors import SetupError
from tests.support.bags import assert_same_features, bag_table, embed, means_by_slide, served
from tests.support.datasets import run_here

FIRST = "centre-a/slide0.tiff"


@pytest.fixture
def embedded(dest, encoders):
    embed(dest)
    return dest


def targets(dataset, slide_of):
    return {slide_of(number).slide_id: label.tolist() for number, label in enumerate(dataset.labels)}


def assert_follows_the_tiles(dest, *arguments, **options):
    bags, tiles = BagDataset(dest, "means", *arguments, **options), TileDataset(dest, *arguments, **options)
    assert bags.classes == tiles.classes
    assert targets(bags, bags.slide) == targets(tiles, tiles.tile)
    assert_same_features(served(bags), means_by_slide(tiles))
    np.testing.assert_array_equal([label for _, label in bags], bags.labels)
    return bags


def test_bags_are_chosen_and_labelled_as_tiles_are(embedded):
    for split in (None, "train", "test"):
        assert_follows_the_tiles(embedded, split)
    for split in ("train", "test"):
        assert_follows_the_tiles(embedded, split, fold=1)
        bags = assert_follows_the_tiles(embedded, split, hold_out="centre-b")
    assert {(bags.slide(n).centre, bags.slide(n).split) for n in range(len(bags))} == {("centre-b", "test")}
    assert len(assert_follows_the_tiles(embedded, classes=["tumour"])) == 4

    write_tiles(embedded, hold_out="centre-c")
    for fold in range(3):
        bags = assert_follows_the_tiles(embedded, "train", fold=fold)
        assert "centre-c" not in {bags.slide(number).centre for number in range(len(bags))}


def test_a_bag_says_whose_it_is_and_where_its_tiles_lie(embedded):
    bags, tiles = BagDataset(embedded, "means"), TileDataset(embedded)
    features, label = bags[0]
    assert (features.dtype, features.shape, features.flags.writeable, label) == ("float32", (6, 3), True, 0)
    slide, row = bags.slide(0), bag_table(embedded / "features/means").loc[f"{FIRST}.h5"]
    assert slide[:4] == (FIRST, "patient0", "centre-a", "normal")
    assert slide[:8] == tuple(row[list(slide._fields[:8])])
    assert bags.coords(-1).tolist() == [[tiles.tile(n).x, tiles.tile(n).y] for n in range(-6, 0)]
    assert (bags.positions(0).span, bags.positions(0).size) == (64, 64)
    np.testing.assert_array_equal(np.concatenate(list(bags.parts(0))), features)


@pytest.mark.parametrize("target", ["months", "months,died"])
def test_slides_whose_number_is_unknown_are_left_out(embedded, target):
    rows = (f"patient{number},{number + 0.5 if number else ''},{number % 2}" for number in range(9))
    Path("survival.csv").write_text("\n".join(["patient,months,died", *rows]))
    write_tiles(embedded, table="survival.csv", target=target)
    bags = assert_follows_the_tiles(embedded)
    assert (len(bags), bags.slide(0).value) == (8, 1.5)


def test_a_slide_that_is_excluded_later_is_not_served(embedded, caplog):
    pickled = pickle.dumps(BagDataset(embedded, "means"))
    Path("review.csv").write_text(f"slide,decision\n{FIRST},exclude\n")
    review(str(embedded), "review.csv")
    assert len(BagDataset(embedded, "means")) == 8
    assert "held after being indexed" in caplog.text
    with pytest.raises(SetupError, match="has been excluded"):
        pickle.loads(pickled)[0]


def test_a_stale_table_misleads_nobody(embedded, cohort):
    folder = embedded / "features/means"
    first, second = folder / f"{FIRST}.h5", folder / "centre-a/slide1.tiff.h5"
    first.rename("aside"), second.rename(first), Path("aside").rename(second)
    assert_follows_the_tiles(embedded)
    (folder / "slides.parquet").write_text("damaged")
    assert_follows_the_tiles(embedded)

    Path("labels.csv").write_text("slide,label\nslide0.tiff,tumour\n")
    run_here(cohort / "source", embedded, table="labels.csv")
    with pytest.raises(SetupError, match="relabelled; run `stainops tiles`"):
        BagDataset(embedded, "means")


def test_a_mistake_gets_a_clear_error(embedded):
    with pytest.raises(SetupError, match="no features 'uni'; it has 'means'"):
        BagDataset(embedded, "uni")
    with pytest.raises(SetupError, match="no split 'training'"):
        BagDataset(embedded, "means", "training")
    with pytest.raises(SetupError, match=r"there is no .*paper\.parquet"):
        BagDataset(embedded, "means", name="paper")
    for path in embedded.rglob("*.h5"):
        h5py.File(path, "w").close()
    with pytest.raises(SetupError, match=r"every slide that .* has no bag"):
        BagDataset(embedded, "means")


@pytest.mark.slow
def test_a_dataloaders_workers_read_from_a_bucket(embedded, s3, bucket):
    from torch.utils.data import DataLoader

    s3.upload(embedded, f"{bucket}/out")
    bags = pickle.loads(pickle.dumps(BagDataset(f"{bucket}/out", "means")))
    loaded = [features.numpy() for features, _ in DataLoader(bags, batch_size=None, num_workers=2)]
    found = {bags.slide(number).slide_id: features for number, features in enumerate(loaded)}
    assert_same_features(found, means_by_slide(TileDataset(embedded)))


def test_bags_describe_themselves(embedded):
    bags = BagDataset(embedded, "means")
    assert repr(bags).endswith("9 bags from 9 slides, 9 patients, 3 centres; classes 'normal', 'tumour'>")
    assert re.findall(r">(normal|tumour)</td><td[^>]*>(\d+)<", bags._repr_html_()) == [
        ("normal", "5"),
        ("tumour", "4"),
    ]
