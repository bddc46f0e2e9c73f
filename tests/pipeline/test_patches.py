"""Runs on pre-cut patches."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image

import stainops
from stainops.curation.export import export
from stainops.curation.verify import verify
from stainops.errors import SetupError, UnreadableError
from stainops.pipeline.forecast import forecast
from stainops.settings import Settings
from stainops.slides.sampling import join_patches, sample_crops
from stainops.slides.survey import survey
from stainops.storage import Location
from stainops.store.dataset import Dataset
from tests.support.archives import contents, field, stamps, table
from tests.support.datasets import run_here
from tests.support.patches import cut_patches, put_patches, put_table


class Patches:
    """Two slides of patches, and their dataset."""

    def __init__(self, folder):
        self.source, self.dest = folder / "source", folder / "dest"
        self.rows = put_patches(self.source, "a", cut_patches(), patient="p", label=lambda n: "xy"[n % 2])
        self.rows += put_patches(
            self.source, "b", cut_patches("centre-b", 1, count=7), patient="q", label="x"
        )

    def run(self, **settings):
        return run_here(
            self.source, self.dest, patches=put_table(self.source / "t.csv", self.rows), **settings
        )

    def pixels(self, path):
        return np.asarray(Image.open(self.source / path))

    def normalized(self, path):
        profile = Dataset.open(self.dest).record(path.split("/")[0]).profile
        return stainops.normalize(self.pixels(path), profile)


@pytest.fixture
def patches(tmp_path):
    return Patches(tmp_path)


@pytest.fixture
def built(patches):
    assert patches.run().succeeded
    return patches


@pytest.fixture
def tall(patches):
    """One slide of two blocks."""
    strips = [np.vstack([patch] * 46) for patch in cut_patches(count=3)]
    patches.rows = put_patches(patches.source, "tall", strips)
    return patches


def test_a_slide_has_the_profile_that_its_patches_give_jointly(built):
    dataset = Dataset.open(built.dest)
    assert dataset.record("a").profile.model_dump_json() == stainops.fit(cut_patches()).model_dump_json()
    whole, own = stainops.fit(field()), dataset.record("a").profile
    assert (
        np.abs(stainops.normalize(field(), own) - stainops.normalize(field(), whole).astype(int)).mean() < 5
    )
    rows = table(built.dest)
    assert [(row["usable"], row["label"], row["patch_count"]) for row in rows.values()] == [
        (True, None, 12),
        (True, "x", 7),
    ]


def test_the_fit_takes_no_piece_across_a_border():
    slide = join_patches([np.full((98, 300, 3), (150, 60 + n, 150), np.uint8) for n in range(7)], None, 0)
    seen = survey(slide)
    pieces = sample_crops(slide, seen, np.ones_like(seen.tissue), 0).native.rgb
    assert (pieces == pieces[:, :1, :1]).all()
    assert set(pieces[:, 0, 0, 1]) == set(range(60, 67))


@pytest.mark.parametrize("outputs", ["normalized", "none"])
def test_every_patch_is_served_and_exported_with_its_own_pixels(patches, outputs, tmp_path):
    patches.run(outputs=outputs)
    stainops.write_tiles(patches.dest)
    index = pd.read_parquet(patches.dest / "tiles.parquet")
    assert index[["patch", "label"]].values.tolist() == [[row["patch"], row["label"]] for row in patches.rows]
    normalized, raw = (stainops.TileDataset(patches.dest, output=kind) for kind in ("normalized", "raw"))
    for _ in range(2):  # an export can be resumed
        assert [done.patches for done in export(patches.dest, ["*"], tmp_path / "out", quality=90)] == [12, 7]
    for number, path in enumerate(index.patch):
        assert (raw[number][0].transpose(1, 2, 0) == patches.pixels(path)).all()
        assert (normalized[number][0].transpose(1, 2, 0) == patches.normalized(path)).all()
        assert (np.asarray(Image.open(tmp_path / "out" / path)) == patches.normalized(path)).all()


def test_an_export_never_replaces_the_originals(built):
    before = stamps(built.source)
    assert all(
        "replaces nothing" in done.failure for done in export(built.dest, ["*"], built.source, quality=90)
    )
    assert stamps(built.source) == before


def test_an_export_replaces_nothing_where_conditional_writes_are_ignored(built, lax_bucket, lax_proxy):
    lax_proxy.dropped_headers.add("if-none-match")
    (theirs := Location.parse(lax_bucket) / built.rows[0]["patch"]).write(b"theirs")
    first, second = export(built.dest, ["*"], lax_bucket, quality=90)
    assert "replaces nothing" in first.failure
    assert (theirs.read(), second.failure) == (b"theirs", None)


def test_several_blocks_become_one_shard_that_zarr_reads_and_a_repair_restores(tall):
    tall.run()
    assert len(stamps(tall.dest / "slides")) + len(stamps(tall.dest / "ledger/slides")) == 14
    image = zarr.open_array(tall.dest / "slides/tall.zarr/normalized/0", mode="r")
    assert image.shape == (3, 2 * 2208, 2 * 48)
    assert (image[:, 2208:, :48].transpose(1, 2, 0) == tall.normalized("tall/0002.png")).all()

    whole, dataset = contents(tall.dest), Dataset.open(tall.dest)
    shard = tall.dest / "slides/tall.zarr/normalized/0/c/0/0/0"
    shard.write_bytes(b"\0" * 9 + shard.read_bytes()[9:])
    (tall.dest / "slides/tall.zarr/concentrations/0/zarr.json").unlink()
    (finding,) = verify(dataset, repair=True)
    assert (len(finding.damage), finding.repair_error) == (2, None)
    assert contents(tall.dest) == whole
    assert not next(verify(dataset)).damage


def test_a_run_that_is_killed_before_the_shard_is_whole_is_resumed(tall, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Location, "write_stream", killed)
    with pytest.raises(KeyboardInterrupt):
        tall.run()
    monkeypatch.undo()
    assert tall.run().succeeded
    assert not stamps(tall.dest / "ledger/attempts")
    image = stainops.open_slide(tall.dest, "tall").normalized[0]
    assert (image[:, 2208:, :48].transpose(1, 2, 0) == tall.normalized("tall/0002.png")).all()


def test_a_corrected_label_changes_no_pixel_and_outdates_the_index(built):
    stainops.write_tiles(built.dest)
    before = stamps(built.dest / "slides")
    built.rows[-1]["label"] = "y"
    assert not built.run().ended
    assert [name for name, at in stamps(built.dest / "slides").items() if at != before[name]] == [
        "b.zarr/zarr.json"
    ]
    assert table(built.dest)["b"]["label"] is None
    with pytest.raises(SetupError, match="out of date"):
        stainops.TileDataset(built.dest)
    stainops.write_tiles(built.dest)
    assert stainops.TileDataset(built.dest).tile(-1).label == "y"


def test_only_the_slide_of_a_removed_added_or_changed_patch_is_redone(built):
    def redone():
        return [(row.slide_id, row.patch_count) for row in built.run().ended]

    last = built.rows.pop()
    assert redone() == [("b", 6)]
    built.rows.insert(0, last)
    assert redone() == [("b", 7)]
    Image.fromarray(built.pixels("a/0003.png")[::-1]).save(built.source / "a/0003.png")
    stainops.write_tiles(built.dest)
    with pytest.raises(UnreadableError, match=r"0003\.png has changed"):
        stainops.TileDataset(built.dest, output="raw")[3]
    assert redone() == [("a", 12)]
    before = stamps(built.dest / "ledger/slides")
    assert redone() == []
    assert stamps(built.dest / "ledger/slides") == before


def test_copied_files_a_renamed_slide_and_a_lost_ledger_cost_no_pixel(built, tmp_path):
    built.source = shutil.copytree(old := built.source, tmp_path / "copy", copy_function=shutil.copy)
    built.rows = [row | {"slide": row["slide"].replace("a", "c")} for row in built.rows]
    assert not built.run(moved_from=str(old)).ended
    shutil.rmtree(built.dest / "ledger")
    assert not built.run().ended
    stainops.write_tiles(built.dest)
    tiles = stainops.TileDataset(built.dest, output="raw")
    assert tiles.tile(-1).slide_id == "c"
    assert (tiles[-1][0].transpose(1, 2, 0) == built.pixels("a/0011.png")).all()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: Image.fromarray(field()[:40, :48]).save(file), "0005.png has 48 x 40 pixels"),
        (lambda file: file.write_bytes(file.read_bytes()[:200]), "0005.png: "),
        (lambda file: file.unlink(), "1 of its 7 patches cannot be found under"),
    ],
)
def test_a_bad_patch_fails_its_slide_by_name(patches, spoil, cause):
    spoil(patches.source / "b/0005.png")
    assert not patches.run().succeeded
    rows = table(patches.dest)
    assert (rows["a"]["status"], rows["b"]["status"]) == ("done", "failed")
    assert cause in rows["b"]["reason"]


@pytest.mark.parametrize("suffix", [".tif", ".jpg"])
def test_patches_of_other_formats_keep_theirs(patches, suffix, tmp_path):
    patches.rows = put_patches(patches.source, "a", cut_patches(count=4), suffix)
    patches.run()
    list(export(patches.dest, ["a"], tmp_path / "out", quality=95))
    with Image.open(tmp_path / f"out/a/0001{suffix}") as image:
        assert image.format == Image.registered_extensions()[suffix]
        assert np.abs(image - patches.normalized(f"a/0001{suffix}").astype(int)).mean() < 3


def test_a_forecast_is_of_the_bytes_that_are_then_written(patches):
    settings = Settings(patches=str(put_table(patches.source / "t.csv", patches.rows)))
    foretold = forecast(str(patches.source), str(patches.dest), settings).output_bytes
    patches.run()
    assert foretold == pytest.approx(
        sum(f.stat().st_size for f in patches.dest.glob("slides/**/c/0/0/0")), 0.1
    )


@pytest.mark.slow
def test_a_bucket_is_asked_for_each_patch_about_once(patches, s3, bucket, proxy):
    patches.rows = put_patches(patches.source, "a", cut_patches(size=(16, 16), count=300))
    put_table(patches.source / "t.csv", patches.rows)
    s3.upload(patches.source, f"{bucket}/in")
    for most in (300 + 256 + 10, 0):  # with the fit's sample, and a few headers
        proxy.requests.clear()
        assert run_here(f"{bucket}/in", f"{bucket}/out", patches=f"{bucket}/in/t.csv").succeeded
        assert most // 2 <= sum(".png" in r.path and "/in/" in r.path for r in proxy.requests) <= most


def test_a_wilds_folder_works_as_it_is(tmp_path):
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for serial, (patient, centre) in enumerate([("004", "centre-a"), ("042", "centre-b")]):
        name = f"patient_{patient}_node_3"
        (folder := tmp_path / "patches" / name).mkdir(parents=True)
        for n, patch in enumerate(cut_patches(centre, serial, (96, 96), 5)):
            Image.fromarray(patch).convert("RGBA").save(folder / f"patch_{name}_x_{n * 96}_y_7.png")
            lines.append(
                f"{len(lines) - 1},{patient},3,{n * 96},7,{n % 2},{serial},{2 * serial},{int(n == 4)}"
            )
    (tmp_path / "metadata.csv").write_text("\n".join(lines))
    run_here(tmp_path, tmp_path / "out", patches=tmp_path / "metadata.csv")
    stainops.write_tiles(tmp_path / "out", hold_out="2")
    index = pd.read_parquet(tmp_path / "out/tiles.parquet").set_index("patch")
    row = index.loc["patches/patient_042_node_3/patch_patient_042_node_3_x_288_y_7.png"]
    assert row[["slide_id", "patient", "centre", "label", "size", "x_coord"]].tolist() == [
        *("patient_042_node_3", "patient_042", "2", "1", 96, "288")
    ]
    assert Counter(zip(index.centre, index.split, strict=True)) == {("0", "train"): 5, ("2", "test"): 5}
    assert Counter(index.wilds_split) == {"0": 8, "1": 2}


@pytest.mark.parametrize("settings", [{"mpp": 1}, {"outputs": "tiff"}, {"region": "largest"}])
def test_what_needs_a_whole_slide_is_refused(patches, settings):
    with pytest.raises(SetupError, match="does not go with --patches"):
        patches.run(**settings)


def test_a_dataset_of_patches_remembers_its_table(built):
    summary = run_here(built.source, built.dest)
    assert (summary.ended, summary.unchanged) == ([], len(table(built.dest)))


def test_a_grouping_is_remembered_taken_over_and_replaced_by_a_table(patches, tmp_path):
    def options(dest, **settings):
        return forecast(str(patches.source), str(dest), Settings(**settings)).options

    run_here(patches.source, patches.dest, group_patches="folder")
    assert run_here(patches.source, patches.dest).unchanged == 2
    assert "--group-patches folder" in options(tmp_path / "new", like=str(patches.dest))
    assert not patches.run().ended
    assert "--group-patches" not in options(patches.dest)
    assert "--patches" not in options(patches.dest, group_patches="folder")
    with pytest.raises(SetupError, match="--group-patches does not go with --patches"):
        patches.run(group_patches="folder")


def test_folders_of_classes_give_labels_splits_and_the_official_test_set(tmp_path, monkeypatch):
    monkeypatch.setattr("stainops.archive.patches.folders._RANDOM_GROUPS", 2)
    for seed, folder in enumerate(["NCT/ADI", "NCT/TUM", "VAL/ADI", "VAL/TUM"]):
        put_patches(tmp_path, folder, cut_patches(seed=seed, count=8), ".tif")
    run_here(tmp_path, tmp_path / "out", group_patches="random", outputs="none")
    stainops.write_tiles(tmp_path / "out", hold_out="VAL")
    index = pd.read_parquet(tmp_path / "out/tiles.parquet")
    assert (len(index), index.split.isna().sum()) == (32, 0)
    assert index.label.tolist() == [path.split("/")[1] for path in index.patch]
    assert (index.split == "test").tolist() == [path.startswith("VAL") for path in index.patch]
    assert run_here(tmp_path, tmp_path / "out").unchanged == 4


def test_hundreds_of_small_images_stop_a_run_until_they_are_declared_slides(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    put_patches(source, "few", cut_patches(count=1))
    run_here(source, tmp_path / "declared", small_slides=True)
    put_patches(source, "many", cut_patches(size=(16, 16), count=200))
    with pytest.raises(
        SetupError, match=r"201 images of 512 px or less.*--patches TABLE.*--group-patches.*--small-slides"
    ):
        run_here(source, dest)
    assert not dest.exists()
    assert forecast(str(source), str(tmp_path / "declared"), Settings()).slides == 200


def test_a_format_1_dataset_of_small_slides_takes_more(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    source, dest = tmp_path / "new", tmp_path / "out"
    put_patches(source, "many", cut_patches(size=(16, 16), count=200))
    with pytest.raises(SetupError, match="look like patches"):
        forecast(str(source), str(dest), Settings())
    shutil.rmtree(dest / "slides/b/long.tiff.zarr")  # which leaves only a small one
    assert forecast(str(source), str(dest), Settings()).slides == 200


@pytest.mark.slow
def test_real_patches_are_all_usable_and_none_is_taken_for_another(data, tmp_path):
    run_here(data / "patches", tmp_path, patches=data / "patches/patches.csv", outputs="none")
    rows = table(tmp_path).values()
    assert sum(row["patch_count"] for row in rows if row["usable"]) == 2020
    assert not any(row["same_glass_as"] for row in rows)
    assert sum(bool(row["flags"]) for row in rows) <= 2
