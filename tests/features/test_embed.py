import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tiffslide
from PIL import Image
from typer.testing import CliRunner

import stainops
from stainops import BagDataset, TileDataset, write_tiles
from stainops.cli import app
from stainops.errors import SetupError
from stainops.storage import Location
from tests.support.archives import field, put_slide, stamps
from tests.support.bags import counts, embed
from tests.support.commands import kill, start, wait_until
from tests.support.commands import stainops as command
from tests.support.datasets import run_here

FIRST = "centre-a/slide0.tiff"


def bags(folder):
    return {str(path.relative_to(folder)).removesuffix(".h5") for path in Path(folder).rglob("*.h5")}


def require_means_of_the_tiles(folder, tiles, dataset="features"):
    """The bags hold what `encoders:means` gives for a TileDataset's tiles, in its order, and no more."""
    slides = [tiles.tile(number).slide_id for number in range(len(tiles))]
    assert bags(folder) == set(slides)
    stored = [h5py.File(f"{folder}/{slide_id}.h5")[dataset][:] for slide_id in dict.fromkeys(slides)]
    expected = [tiles[number][0].mean((1, 2)) / 255 for number in range(len(tiles))]
    np.testing.assert_allclose(np.concatenate(stored), expected, atol=1e-5)


@pytest.fixture
def archive(tmp_path, encoders):
    """Three slides with no stored pixels, indexed and embedded, and the function that does that again."""

    def update():
        run_here("source", "out", outputs="none", method="macenko")
        write_tiles("out", size=96)
        return embed("out")

    for seed, name in enumerate("abc"):
        put_slide(tmp_path / f"source/site/{name}.tiff", seed=seed)
    assert counts(update()) == (3, 0, 0, 0)
    return update


@pytest.mark.parametrize(("pixels", "name"), [("normalized", "means"), ("raw", "means-raw")])
def test_a_bag_has_a_row_for_each_tile_in_the_order_of_the_index(dest, encoders, pixels, name):
    ended = CliRunner().invoke(
        app, ["embed", str(dest), "--encoder=encoders:means", f"--pixels={pixels}", "--engine=inline"]
    )
    assert ended.stdout.startswith("9 embedded, 0 failed")
    require_means_of_the_tiles(dest / "features" / name, TileDataset(dest, output=pixels))


def test_tridents_coordinates_find_the_tiles_in_the_source(cohort, dest, encoders):
    write_tiles(dest, size=32, stride=24, mpp=2)
    embed(dest, pixels="raw", name="set")
    source = tiffslide.TiffSlide(cohort / "source" / FIRST)
    with h5py.File(dest / f"features/set/{FIRST}.h5") as bag:
        facts, corners = dict(bag["coords"].attrs), bag["coords"][:]
        assert facts == {
            "name": "slide0",
            "patch_size": 32,
            "patch_size_level0": 128,
            "overlap": 8,
            "level0_magnification": 20,
            "target_magnification": 5,
            "level0_width": 400,
            "level0_height": 300,
        }
        means = [source.read_region(tuple(xy), 0, (128, 128), as_array=True).mean((0, 1)) for xy in corners]
        np.testing.assert_allclose(255 * bag["features"][:], means, atol=1)
    assert np.ptp(means, axis=0).max() > 4


def test_stamps_layout_is_in_micrometres(dest, encoders):
    write_tiles(dest, size=32, mpp=2)
    result = embed(dest, layout="stamp")
    require_means_of_the_tiles(result.folder.path, TileDataset(dest), "feats")
    with h5py.File(dest / f"features/means-stamp/{FIRST}.h5") as bag:
        assert bag["coords"][:].tolist() == [[x, y] for y in (0, 64) for x in (0, 64, 128)]
        wanted = {"tile_size_um": 64, "tile_size_px": 32, "unit": "um", "feat_type": "tile"}
        assert wanted.items() <= dict(bag.attrs).items()
        assert "encoder" not in bag.attrs  # STAMP would take it for a whole slide's features


def test_only_what_is_new_or_broken_is_done(archive, tmp_path):
    before = stamps(folder := tmp_path / "out/features/means")
    assert counts(embed("out")) == (0, 3, 0, 0)
    assert stamps(folder) == before

    put_slide(tmp_path / "source/site/d.tiff", seed=3)
    (cut := folder / "site/a.tiff.h5").write_bytes(cut.read_bytes()[:-9])
    (folder / "mine.h5").write_text("the user's own")
    assert counts(archive()) == (2, 2, 0, 0)
    assert {name for name, _ in stamps(folder).items() & before.items()} == {
        "site/b.tiff.h5",
        "site/c.tiff.h5",
    }
    assert len(list(folder.glob("set-aside/*/site/a.tiff.old"))) == 1
    (folder / "mine.h5").unlink()
    require_means_of_the_tiles(folder, TileDataset("out"))


def test_a_renamed_slide_keeps_its_features_and_no_trace_of_its_old_name(archive, tmp_path):
    (tmp_path / "source/site/a.tiff").rename(tmp_path / "source/site/smith.tiff")
    archive()
    (tmp_path / "source/site/smith.tiff").rename(tmp_path / "source/site/z.tiff")
    assert counts(archive()) == (0, 3, 0, 0)
    require_means_of_the_tiles("out/features/means", TileDataset("out"))
    assert not any(b"smith" in path.read_bytes() for path in Path("out/features").rglob("*.*"))


def test_a_slide_that_cannot_be_read_fails_alone(archive, tmp_path):
    (tmp_path / "source/site/b.tiff").unlink()
    arguments = [
        "embed",
        "out",
        "--encoder=encoders:means",
        "--name=new",
        "--engine=inline",
        "--batch-size=4",
    ]
    ended = CliRunner().invoke(app, arguments)
    assert ended.exit_code == 1
    assert "site/b.tiff has no features" in ended.stdout
    assert set(stamps(tmp_path / "out/features/new")) == {
        "features.json",
        "slides.parquet",
        "site/a.tiff.h5",
        "site/c.tiff.h5",
    }


def test_forgetting_a_patient_leaves_no_trace_among_the_features(dest, encoders):
    embed(dest)
    assert CliRunner().invoke(app, ["forget", str(dest), "--patient=patient0", "--yes"]).exit_code == 0
    files = [path for path in dest.glob("**/features/**/*") if path.is_file()]
    assert len(files) > 8
    assert not any(b"slide0" in path.read_bytes() + bytes(path) for path in files)


def test_a_slide_that_is_forgotten_while_it_is_embedded_gets_no_bag(dest, encoders):
    def forget(done, _):
        if done == 6:  # its last tile
            shutil.rmtree(dest / f"slides/{FIRST}.zarr")

    assert list(embed(dest, progress=forget).failures) == [FIRST]
    assert FIRST not in bags(dest / "features/means")


def test_features_of_a_frozen_index_outlast_the_default_one(dest, encoders):
    write_tiles(dest, size=48, name="paper")
    assert embed(dest, index="paper").folder.name == "means-paper"
    embed(dest, name="paper")
    write_tiles(dest, size=96)
    assert counts(embed(dest)) == (9, 0, 0, 0)
    assert counts(embed(dest, name="paper")) == (0, 9, 0, 0)
    require_means_of_the_tiles(dest / "features/means", TileDataset(dest))
    require_means_of_the_tiles(dest / "features/paper", TileDataset(dest, name="paper"))
    origin = json.loads((dest / "features/paper/features.json").read_text())
    assert (origin["index"], origin["tiling"]["size"]) == ("tiles/paper.parquet", 48)


def test_two_kinds_of_features_never_share_a_folder(dest, encoders):
    embed(dest, "encoders:tiny", name="set")
    before = stamps(dest / "features")
    for other in ({"pixels": "raw"}, {"layout": "stamp"}, {"encoder": "encoders:means"}):
        with pytest.raises(SetupError, match=r"was made with .*another --name"):
            embed(dest, **{"encoder": "encoders:tiny", "name": "set"} | other)
    encoders.write_text(f"# A remark changes nothing.\n{encoders.read_text()}")
    assert counts(embed(dest, "encoders:tiny", name="set")) == (0, 9, 0, 0)
    encoders.write_text(encoders.read_text().replace("ReLU", "GELU"))
    with pytest.raises(SetupError, match="at revision"):
        embed(dest, "encoders:tiny", name="set")
    assert stamps(dest / "features") == before


def test_a_tile_size_that_the_encoder_cannot_take_leaves_no_folder(dest, encoders):
    write_tiles(dest, size=8, stride=64)
    with pytest.raises(SetupError, match="encoders:tiny cannot take tiles of 8 px"):
        embed(dest, "encoders:tiny")
    assert not (dest / "features").exists()


def test_from_bucket_to_bucket(cohort, s3, bucket, encoders):
    s3.upload(cohort / "source/centre-a", f"{bucket}/in")
    run_here(f"{bucket}/in", out := f"{bucket}/out", outputs="tiff", method="macenko")
    write_tiles(out, size=96)
    assert counts(embed(out)) == (3, 0, 0, 0)
    assert counts(embed(out)) == (0, 3, 0, 0)
    for entry in Location.parse(f"{out}/features", "dest").entries():
        (Location.parse("fetched") / entry.location.name).write(entry.location.read())
    require_means_of_the_tiles("fetched", TileDataset(out))


def test_a_new_slide_gets_the_features_that_it_would_have_had(cohort, dest, encoders):
    embed(dest, "encoders:tiny")
    tiles = stainops.Preprocessor.from_dataset(dest).tiles(cohort / "source" / FIRST)
    features = np.concatenate(list(map(stainops.load_encoder("encoders:tiny"), tiles.batches(5))))
    np.testing.assert_allclose(features, h5py.File(dest / f"features/tiny/{FIRST}.h5")["features"], atol=1e-6)


def test_patches_keep_their_order_and_their_own_labels(tmp_path, encoders):
    lines = ["patch,slide,patient,centre,label"]
    for slide, number in np.ndindex(4, 6):
        centre, name = f"centre-{'ab'[slide % 2]}", f"{slide}-{number}.png"
        (tmp_path / "patches").mkdir(exist_ok=True)
        Image.fromarray(field(centre, slide)[:96, 60 * number :][:, :96]).save(tmp_path / "patches" / name)
        lines.append(f"{name},s{slide},p{slide},{centre},{'xxy'[number % 3]}")
    Path("patches.csv").write_text("\n".join(lines))
    run_here("patches", "out", patches="patches.csv", method="macenko")
    write_tiles("out")
    embed("out", pixels="raw")
    for slide_id, rows in pd.read_parquet("out/tiles.parquet").groupby("slide_id"):
        means = [np.mean(Image.open(f"patches/{name}"), (0, 1)) / 255 for name in rows["patch"]]
        np.testing.assert_allclose(
            h5py.File(f"out/features/means-raw/{slide_id}.h5")["features"], means, 1e-5
        )
    assert BagDataset("out", "means-raw").labels.tolist() == [-100] * 4  # No slide's patches agree.
    audit = stainops.audit("out", "encoders:means", engine="inline")
    assert (audit.tiles, audit.classes) == (16, 2)


@pytest.mark.slow
def test_after_a_kill_there_are_only_whole_bags_and_the_next_run_does_the_rest(dest, encoders):
    Path("stall").write_text("7")  # the trial, two slides of two batches, and half of the third
    run = start("embed", dest, "--encoder=encoders:stalling", "--batch-size=4", "--engine=inline")
    wait_until(lambda: Path("stalled").exists())
    wait_until(lambda: len(bags(dest / "features")) == 2 and any(dest.rglob("features/**/*.partial")))
    kill([run]), run.wait()
    Path("stall").unlink()
    assert counts(embed(dest, "encoders:stalling")) == (7, 2, 0, 0)
    assert not any(dest.rglob("*.partial"))
    require_means_of_the_tiles(dest / "features/stalling", TileDataset(dest))


@pytest.mark.slow
def test_each_of_rays_gpus_gets_one_actor(dest, encoders):
    """The GPUs are logical: Ray is told that the machine has two."""
    resources = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "GPU": 2}'}
    command("embed", dest, "--encoder=encoders:whereabouts", "--batch-size=1", env=resources)
    rows = np.concatenate([h5py.File(path)["features"][:] for path in dest.rglob("*.h5")])
    assert len(rows) == len(pd.read_parquet(dest / "tiles.parquet"))
    assert sorted(np.unique(rows, axis=0)[:, 1]) == [0, 1]


def test_a_preprocessor_carries_a_folders_tiling_pixels_and_encoder(archive):
    result = embed("out", pixels="raw")
    assert (result.encoder.side, result.encoder.precision) == (96, "float32")
    write_tiles("out", size=64)
    stainops.Preprocessor.from_dataset("out", features=result.folder.name).save("saved.json")
    preprocessor = stainops.Preprocessor.load("saved.json")
    encode = stainops.load_encoder(preprocessor, weights="encoders.py:means")
    features = encode(next(preprocessor.tiles("source/site/a.tiff").batches(99)))
    np.testing.assert_allclose(features, h5py.File(f"{result.folder}/site/a.tiff.h5")["features"], atol=1e-5)
    assert str(Path.cwd()) not in Path("saved.json").read_text()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_folder_that_the_encoder_made_otherwise_gets_no_more_bags(archive, is_recorded):
    recipe = json.loads((file := Path("out/features/means/features.json")).read_text())
    file.write_text(json.dumps(recipe | {"used": recipe["used"] | {"side": 9} if is_recorded else None}))
    Path("out/features/means/site/c.tiff.h5").unlink()
    with h5py.File("out/features/means/site/a.tiff.h5", "r+") as bag:
        bag["features"][0] *= 2
    with pytest.raises(SetupError, match="another --name"):
        embed("out")
    if not is_recorded:
        with h5py.File("out/features/means/site/a.tiff.h5", "r+") as bag:
            bag["features"][0] /= 2
        assert embed("out").written == 1


def test_a_preset_names_the_tiles_that_it_needs_before_anything_is_fetched(archive):
    with pytest.raises(SetupError, match=r"stainops tiles .*out --size 224 --mpp 0\.5"):
        embed("out", "virchow")


def test_a_slide_that_is_too_coarse_for_the_index_is_not_called_new(tmp_path, encoders, caplog):
    put_slide(tmp_path / "source/site/fine.tiff")
    put_slide(tmp_path / "source/site/coarse.tiff", seed=1, mpp=2)
    run_here("source", "out", outputs="none", method="macenko")
    write_tiles("out", size=96, mpp=0.5)
    put_slide(tmp_path / "source/site/new.tiff", seed=2)
    run_here("source", "out")
    caplog.clear()
    embed("out")
    coarse, new = (message for message in caplog.messages if "no tile in the index" in message)
    assert "('site/coarse.tiff')" in coarse
    assert "too coarse for its 0.5 µm" in coarse
    assert "('site/new.tiff')" in new
    assert "any that are new" in new
