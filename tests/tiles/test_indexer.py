import shutil

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from typer.testing import CliRunner

from stainops import TileDataset
from stainops.cli import app
from stainops.errors import SetupError
from stainops.store.dataset import Dataset
from stainops.store.lease import Lease
from stainops.synthetic import write_slide
from stainops.tiles.grid import common_scale
from stainops.tiles.indexer import write_tiles
from tests.support.archives import field, put_slide
from tests.support.cohort import LARGE, SMALL, read_index
from tests.support.datasets import build_dataset
from tests.support.marks import PENS, painted


def splits_of(dest):
    return read_index(dest).groupby("slide_id").split.first().to_dict()


def command(*arguments):
    result = CliRunner().invoke(app, ["tiles", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_command_needs_no_options(dest):
    (dest / "tiles.parquet").unlink()
    shutil.rmtree(dest / "ledger/tiles")
    said = command(dest)
    tiles = read_index(dest)
    assert f"{len(tiles)} tiles of 8 slides" in said
    assert {*tiles["size"], *tiles.span} == {256}
    assert np.allclose(tiles.mpp, 0.5)
    small = tiles[tiles.slide_id != LARGE]
    assert {row.slide_id: (row.patient, row.label) for row in small.itertuples()} == SMALL
    assert (tiles.centre == tiles.slide_id.str.partition("/")[0]).all()
    assert tiles.groupby("patient").split.nunique().eq(1).all()


@pytest.mark.parametrize(
    ("options", "span", "step"),
    [
        ({"size": 100, "stride": 50}, 100, 50),
        ({"size": 50, "mpp": 1.01}, 100, 100),
        ({"size": 64, "mpp": 0.75}, 96, 96),
    ],
)
def test_tiles_cover_a_slide_and_know_their_share_of_tissue(archive, dest, options, span, step):
    write_tiles(dest, reset=True, min_tissue=0, **options)
    tiles = read_index(dest).query("slide_id == @LARGE")
    assert set(tiles.span) == {span}
    assert sorted(zip(tiles.y, tiles.x, strict=True)) == [
        (y, x) for y in range(0, 1103 - span + 1, step) for x in range(0, 4701 - span + 1, step)
    ]
    truth = np.zeros((1103, 4701), bool)
    truth[:300, :400] = truth[400:700, 3900:4300] = truth[803:, 4301:] = True
    # A lumen counts as tissue, unless the edge of its island cuts it open.
    enclosed = ndimage.binary_fill_holes(tifffile.imread(archive / LARGE)[..., 1] < 220) & truth
    least, most = (
        np.array([mask[t.y : t.y + span, t.x : t.x + span].mean() for t in tiles.itertuples()])
        for mask in (enclosed, ndimage.maximum_filter(truth, 81))  # the section's outline is known to 20 µm
    )
    assert tiles.tissue.between(least - 0.05, most + 0.05).all()

    write_tiles(dest, reset=True, **options)
    assert len(read_index(dest).query("slide_id == @LARGE")) == (tiles.tissue >= 0.5).sum()


def test_a_tile_of_blood_is_tissue_although_the_fit_leaves_it_out(tmp_path):
    rgb = field(size=(1024, 768)).copy()
    rgb[256:512, 256:512] = np.random.default_rng(0).normal((205, 45, 50), 12, (256, 256, 3)).clip(0, 255)
    write_slide(tmp_path / "source/a.tiff", rgb)
    build_dataset(tmp_path / "source", dest := tmp_path / "dest", method="macenko")
    write_tiles(dest)
    assert read_index(dest).query("x == 256 and y == 256").artefacts.item() > 0.9


def test_pen_and_blur_are_scored_where_they_lie(tmp_path):
    rgb = field(size=(1024, 768)).copy()
    rgb[:, 768:] = ndimage.gaussian_filter(rgb[:, 768:], (3, 3, 0))
    cover = np.zeros(rgb.shape[:2], np.float32)
    cover[560:688, :256] = 1
    write_slide(tmp_path / "source/a.tiff", painted(rgb, cover, PENS["green"]))
    build_dataset(tmp_path / "source", dest := tmp_path / "dest", method="macenko")
    write_tiles(dest, min_tissue=0, max_pen=1)
    tiles = read_index(dest)
    marked, blurred = (tiles.x == 0) & (tiles.y == 512), tiles.x == 768
    assert 0.45 < tiles.pen[marked].item() < 0.75
    assert tiles.pen[marked].item() <= tiles.artefacts[marked].item() <= 1.05 - tiles.tissue[marked].item()
    assert tiles.pen[~marked].max() < 0.1
    assert tiles.sharpness[blurred].max() + 0.2 < tiles.sharpness[~blurred].min()

    shutil.rmtree(dest / "slides/a.tiff.zarr/normalized")  # a second index reads no pixels
    write_tiles(dest, max_pen=0)
    assert read_index(dest).equals(tiles[tiles.pen == 0].reset_index(drop=True))


def test_splits_keep_their_members_as_slides_arrive(source, tmp_path):
    build_dataset(source, dest := tmp_path / "dest", method="macenko")
    write_tiles(dest, patient_from=r"(?P<patient>case\d+)", splits="1,1,1")
    before = splits_of(dest)
    for seed, name in enumerate(("case0_a", "case1_c", "case2_a"), 3):
        put_slide(source / f"centre-b/{name}.tiff", "centre-b", seed)
    build_dataset(source, dest, method="macenko")
    write_tiles(dest, size=128)
    assert before.items() < splits_of(dest).items()
    by_patient = read_index(dest).groupby("patient").split.unique()
    assert sorted(split for splits in by_patient for split in splits) == ["test", "train", "val"]


@pytest.mark.parametrize(
    ("options", "patients"),
    [
        ({"patient_from": "slide"}, {"centre-a/case1_a.tiff", "centre-a/case1_b.tiff"}),
        ({"patient_from": r"case(?P<patient>\d+)"}, {"1"}),
        ({"table": "patients.csv"}, {"007"}),
    ],
)
def test_unknown_patients_get_no_split_until_they_are_named(source, tmp_path, monkeypatch, options, patients):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "patients.csv").write_text("Slide;Patient\ncase1_a;007\ncase1_b;007\n")
    build_dataset(source, dest := tmp_path / "dest", method="macenko")
    assert "--patient-from" in write_tiles(dest).notices[0]
    assert read_index(dest).split.isna().all()
    for given in (options, {}):
        write_tiles(dest, **given)
        assert set(read_index(dest).patient) == patients
        assert read_index(dest).split.notna().all()


def test_centres_can_be_held_out_and_the_usual_splits_return(dest):
    before = splits_of(dest)
    command(dest, "--hold-out", "centre-b", "--hold-out", "centre-c")
    tiles = read_index(dest)
    assert ((tiles.split == "test") == (tiles.centre != "centre-a")).all()
    command(dest, "--hold-out", "")
    assert splits_of(dest) == before


def test_an_unfinished_slide_is_left_out_and_a_run_does_not_hold_up_the_index(dest):
    (dest / f"slides/{LARGE}.zarr/zarr.json").unlink()
    with Lease(Dataset.open(dest).root):
        write_tiles(dest)
    assert set(read_index(dest).slide_id) == set(SMALL)


def test_a_damaged_slide_fails_alone(dest):
    shutil.rmtree(dest / "ledger/tiles/focus")
    (dest / f"slides/{LARGE}.zarr/normalized/0/c/0/0/0").unlink()
    assert "verify --repair" in write_tiles(dest).failures[LARGE]
    assert set(read_index(dest).slide_id) == set(SMALL)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 0}, "size"),
        ({"size": 8000, "reshuffle": 5, "splits": "1,1,1"}, "no slide gives a tile"),
        ({"mpp": 0.06}, "would be enlarged"),
        ({"splits": "80,20"}, "70,15,15"),
        ({"hold_out": "centre-x"}, "centre-a, centre-b, centre-c"),
        ({"hold_out": ["centre-a", "centre-b", "centre-c"]}, "one must stay"),
        ({"folds": 7}, "7 folds need"),
        ({"whole_centres": True}, "--folds"),
        ({"name": "../slides"}, "letters"),
        ({"target": "stage"}, "Grade, age"),
        ({"target": "months,age"}, "neither 1"),
        ({"rename": ["Tumor"]}, "OLD=NEW"),
        ({"patient_from": "(case)"}, "no group named patient"),
        ({"background": "normal"}, "--annotations"),
        ({"annotations": "nowhere"}, "named after a slide"),
    ],
)
def test_bad_options_are_named_and_lose_nothing(dest, options, cause):
    kept = [dest / "tiles.parquet", dest / "ledger/tiles/splits.json"]
    before = [path.read_bytes() for path in kept]
    with pytest.raises(SetupError, match=cause):
        write_tiles(dest, **options)
    assert [path.read_bytes() for path in kept] == before
    assert not list(dest.glob("*.partial"))


def test_patients_that_a_table_merged_stay_merged(dest, tmp_path):
    write_tiles(dest, size=64)
    slides = read_index(dest).drop_duplicates("patient").slide_id[:3].tolist()
    (tmp_path / "fix.csv").write_text("slide,patient\n" + "".join(f"{slide},X\n" for slide in slides))
    write_tiles(dest, size=64, table=str(tmp_path / "fix.csv"))
    write_tiles(dest, size=64, reshuffle=1)
    merged = read_index(dest).query("slide_id in @slides")
    assert (set(merged.patient), merged.slide_id.nunique(), merged.split.nunique()) == ({"X"}, 3, 1)


def test_slides_of_two_magnifications_give_tiles_of_one_scale(tmp_path):
    for seed, mpp in enumerate((0.25, 0.25, 0.5)):
        write_slide(tmp_path / f"source/{seed}.tiff", field(seed=seed), mpp=mpp)
    build_dataset(tmp_path / "source", dest := tmp_path / "dest", method="macenko")
    assert "cut at 0.5;" in " ".join(write_tiles(dest, size=64).notices)
    assert np.allclose(read_index(dest).mpp, 0.5)
    assert read_index(dest).groupby("slide_id").span.first().tolist() == [128, 128, 64]


@pytest.mark.parametrize(
    ("scales", "chosen"),
    [([0.25] * 9 + [0.5], 0.5), ([0.25, 0.25, 0.25, 4], 0.25), ([0.46, 0.499, 0.499, 0.503, 0.252], 0.499)],
)
def test_the_common_scale_enlarges_only_outliers(scales, chosen):
    assert common_scale(scales) == chosen


def test_each_fold_tests_other_patients(dest):
    command(dest, "--size", 128, "--folds", 3)

    def patients(split, fold):
        tiles = TileDataset(dest, split, fold=fold)
        return {tiles.tile(number).patient for number in range(len(tiles))}

    tested = [patients("test", fold) for fold in range(3)]
    assert sorted(patient for own in tested for patient in own) == sorted(set(read_index(dest).patient))
    assert all(own.isdisjoint(patients("train", fold)) for fold, own in enumerate(tested))


def test_lost_splits_are_recovered_from_the_index(dest):
    write_tiles(dest, reshuffle=4, splits="1,1,1", folds=2)
    before = read_index(dest)
    write_tiles(dest, hold_out="centre-a", folds=2)
    (dest / "ledger/tiles/splits.json").unlink()
    assert "recovered" in write_tiles(dest, hold_out=()).notices[0]
    assert read_index(dest).equals(before)


def test_lost_splits_that_no_index_can_give_back_stop_the_command(dest):
    (dest / "ledger/tiles/splits.json").unlink()
    (dest / "tiles.parquet").write_bytes(b"PAR1")
    with pytest.raises(SetupError, match=r"are lost.*--reshuffle"):
        write_tiles(dest)
    assert write_tiles(dest, reshuffle=0).slides == 8
