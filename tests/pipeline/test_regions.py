"""Runs on regions: patches of many sizes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import stainops
from stainops.archive.patches import source
from stainops.curation.export import export
from stainops.curation.verify import verify
from stainops.formats.slide import Box, Mosaic, MosaicSlide
from stainops.pipeline.forecast import forecast
from stainops.settings import Settings
from stainops.slides.sampling import slide_to_fit
from stainops.store.dataset import Dataset
from tests.support.archives import field, table
from tests.support.datasets import run_here
from tests.support.patches import cut_patches, put_patches, put_table

SIZES = [(400, 300), (130, 1150), (270, 256), (90, 60)]


def build(folder, **settings):
    """Run on a slide of regions, whose third is glass, and on a slide of two equal patches."""
    regions = [np.tile(field(), (4, 1, 1))[:height, -width:] for width, height in SIZES]
    regions[2] = np.full_like(regions[2], 242)
    rows = put_patches(folder / "in", "a", regions, patient="p", mpp=0.5, label=lambda n: "wxyz"[n])
    rows += put_patches(folder / "in", "b", cut_patches("centre-b", 1, (260, 130), 2), patient="q", label="v")
    assert run_here(
        folder / "in", folder / "out", patches=put_table(folder / "t.csv", rows), **settings
    ).succeeded
    return folder


@pytest.fixture(scope="module", params=["normalized", "none"])
def built(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("regions"), outputs=request.param)


def normalized(folder, path):
    profile = Dataset.open(folder / "out").record(path[0]).profile
    return stainops.normalize(np.asarray(Image.open(folder / "in" / path)), profile)


def test_regions_are_fitted_jointly_as_their_slide_is(built):
    own, whole = Dataset.open(built / "out").record("a").profile, stainops.fit(field())
    assert (
        np.abs(stainops.normalize(field(), own) - stainops.normalize(field(), whole).astype(int)).mean() < 5
    )


def test_each_region_is_exported_whole(built, tmp_path):
    assert [done.patches for done in export(built / "out", ["*"], tmp_path, quality=90)] == [4, 2]
    for path in (f"a/{number:04}.png" for number in range(4)):
        assert np.array_equal(Image.open(tmp_path / path), normalized(built, path))


def test_every_patch_is_cut_on_a_grid_at_its_own_scale(built):
    summary = stainops.write_tiles(built / "out", reset=True, size=128)
    assert any(notice.startswith("1 region of 6 is too small") for notice in summary.notices)
    index, tiles = pd.read_parquet(built / "out/tiles.parquet"), stainops.TileDataset(built / "out")
    assert "".join(index.label) == "w" * 6 + "x" * 8 + "y" * 4 + "v" * 4
    assert (set(index.span), set(index.mpp.dropna())) == ({128}, {0.5})
    for path, rows in index.groupby("patch"):
        region = normalized(built, path)
        for number, x, y in zip(rows.index, rows.x - rows.x.min(), rows.y - rows.y.min(), strict=True):
            assert np.array_equal(tiles[number][0].transpose(1, 2, 0), region[y : y + 128, x : x + 128])


@pytest.mark.parametrize("limit", ["min_tissue", "min_sharpness"])
def test_limits_choose_among_the_tiles_of_any_size(built, limit):
    def labels(**options):
        stainops.write_tiles(built / "out", reset=True, **options)
        return "".join(pd.read_parquet(built / "out/tiles.parquet").label)

    assert labels() == "wy"
    assert labels(**{limit: 0.1}) == "w"
    assert set(labels(size=128, **{limit: 0.1})) == set("wxv")


def test_only_the_chunks_under_regions_are_written_and_a_lost_ledger_is_restored(tmp_path):
    dest = build(tmp_path) / "out"
    shutil.rmtree(dest / "ledger")
    assert not run_here(tmp_path / "in", dest).ended
    assert Dataset.open(dest).finished_plan("a").layout().kept.sum() == 4 + 5 + 2 + 1
    assert not any(finding.damage for finding in verify(Dataset.open(dest)))
    foretold = forecast(
        str(tmp_path / "in"), str(tmp_path / "new"), Settings(patches=str(tmp_path / "t.csv"))
    )
    assert foretold.output_bytes == pytest.approx(
        sum(f.stat().st_size for f in dest.glob("slides/**/c/0/0/0")), 0.1
    )


def test_a_large_file_is_a_region_even_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MAX_PATCH_BYTES", 1000)
    put_patches(tmp_path / "in", "a", [field()])
    run_here(tmp_path / "in", tmp_path / "out", group_patches="folder")
    assert Dataset.open(tmp_path / "out").record("a").patch_sizes == ((400, 300),)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"_MAX_PIXELS": 400 * 299}, "0001.png is too large for a region"),
        ({"_MAX_PATCH_BYTES": 20_000, "_MAX_REGIONS": 1}, "a/0001.png has over"),
    ],
)
def test_a_file_over_a_limit_fails_its_slide_by_name(tmp_path, monkeypatch, limits, cause):
    for name, limit in limits.items():
        monkeypatch.setattr(source, name, limit)
    put_patches(tmp_path / "in", "a", [*cut_patches(count=1), field()])
    run_here(tmp_path / "in", tmp_path / "out", group_patches="folder")
    assert cause in table(tmp_path / "out")["a"]["reason"]


def test_a_stray_is_named_even_if_it_comes_first(tmp_path):
    put_patches(tmp_path / "in", "a", [field(), *cut_patches(count=2)])
    run_here(tmp_path / "in", tmp_path / "out", group_patches="folder")
    assert "0000.png has 400 x 300 pixels" in table(tmp_path / "out")["a"]["reason"]


def test_huge_regions_are_read_only_in_the_parts_that_are_needed():
    mosaic, asked = Mosaic.of_regions([(10_000, 9_000), (300, 200), (8_000, 10_000)]), []

    def read(parts):
        asked.extend(parts)
        return [np.full((box.height, box.width, 3), number, np.uint8) for number, box in parts]

    slide = MosaicSlide(mosaic, read, None)
    slide_to_fit(slide, 0)
    numbers = [number for number, _ in asked]
    assert numbers == sorted(numbers)
    assert min(numbers.count(0), numbers.count(2)) > 30
    assert {box[2:] for number, box in asked if number != 1} == {(256, 256)}

    asked.clear()
    pixels = slide.read(0, Box(9_990, 8_995, 20, 2_000))
    assert asked == [(0, Box(9_990, 8_995, 10, 5))]
    assert (pixels[..., 0] == 0).sum() == 50
