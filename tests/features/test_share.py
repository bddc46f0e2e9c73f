"""What `share` writes, read with h5py, pandas, torch and OpenSlide as the other tools read it."""

import json
import re
import shutil
import stat
import sys
from pathlib import Path

import h5py
import numpy as np
import openslide
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stainops import BagDataset, embed, share, write_tiles
from stainops.curation.review import review
from stainops.errors import SetupError
from stainops.features.share.names import flat_names
from stainops.storage import Location
from tests.support.archives import put_slide, stamps, table
from tests.support.commands import stainops
from tests.support.datasets import run_here
from tests.support.encoders import ENCODERS

torch = pytest.importorskip("torch")

TOOLS = ("trident", "stamp", "clam")
# Each slide's path, the name that it gets, its patient, and its split if the table gives one.
SLIDES = [
    ("leeds/s0.tif", "s0", "007", ""),
    ("leeds/0042.tif", "0042", "007", ""),
    ("leeds/twin.tif", "leeds_twin", "smith", ""),
    ("leeds/block.1.tif", "block.1", "jones", "val"),
    ("leeds/s4.tif", "s4", "taylor", "test"),
    ("york/Twin.tif", "york_Twin", "brown", ""),
    ("york/=cmd.tif", "slide_=cmd", "@wilson", ""),
    ("york/s7.ome.tif", "s7", "davies", ""),
    ("york/s8.tif", "s8", "evans", ""),
]
NAMES = {path: name for path, name, *_ in SLIDES}
CLAM_NAMES = NAMES | {"leeds/0042.tif": "slide_0042"}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A dataset at half its sources' resolution. A feature is the mean of one colour of a raw tile."""
    folder, lines = tmp_path_factory.mktemp("share"), ["slide,patient,split,label,age,days,dead,part"]
    for number, (path, _, patient, split) in enumerate(SLIDES):
        put_slide(folder / "source" / path, f"centre-{'ab'[number % 2]}", seed=number)
        n = max(number, 1)
        cells = ("normal", "tumour")[n % 2], 40.5 + n, 100 * n, n % 2, ("None", "+ve")[number % 2]
        lines.append(",".join(map(str, [path, patient, split, *cells])))
    (folder / "cohort.csv").write_text("\n".join(lines))
    options = {"method": "macenko", "mpp": 1, "outputs": ("tiff",), "keep_columns": "*"}
    run_here(folder / "source", folder / "dest", table=folder / "cohort.csv", **options)
    write_tiles(folder / "dest", size=32, mpp=2, folds=2)
    (folder / "colours.py").write_text(ENCODERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        embed(folder / "dest", f"{folder}/colours.py:means", name="means", pixels="raw", engine="inline")
        yield folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def key(tmp_path):
    return tmp_path / "private/key.csv"


def embed_as(name, dest, cohort, **options):
    embed(dest, f"{cohort}/colours.py:means", name=name, engine="inline", **options)


def read(file):
    return pd.read_csv(file, dtype=str)


def served(dest, split=None, **options):
    """The features that BagDataset serves, by slide ID."""
    bags = BagDataset(dest, "means", split, **options)
    return {bags.slide(i).slide_id: np.asarray(bags[i][0]) for i in range(len(bags))}


def assert_shows(slide, corners, side, features):
    """Check that a slide has the colours that the features give, at these corners of level 0."""
    with openslide.open_slide(slide) as image:
        regions = [image.read_region((int(x), int(y)), 0, (side, side)).convert("RGB") for x, y in corners]
    assert np.ptp(features, axis=0).max() > 0.04, "the tiles must differ by far more than the tolerance"
    np.testing.assert_allclose(np.mean(regions, axis=(1, 2)) / 255, features, atol=0.01)


@pytest.mark.parametrize("layout", ["trident", "stamp"])
@pytest.mark.parametrize(("slides", "pixels", "mpp"), [(None, "raw", 0.5), ("tiff", "normalized", 1)])
def test_trident_finds_each_listed_slide_and_its_tiles(cohort, dest, out, layout, slides, pixels, mpp):
    embed_as("other", dest, cohort, layout=layout, pixels=pixels)
    assert share(dest, out, "trident", features="other", slides=slides).slides == len(SLIDES)
    listed = pd.read_csv(out / "wsi_list.csv")
    assert sorted(Path(wsi).stem for wsi in listed.wsi) == sorted(NAMES.values())
    np.testing.assert_allclose(listed.mpp, mpp)
    for wsi in listed.wsi:
        with h5py.File(out / f"5x_32px_0px_overlap/features_other/{Path(wsi).stem}.h5") as bag:
            attributes = bag["coords"].attrs
            assert (attributes["name"], attributes["level0_magnification"]) == (Path(wsi).stem, 10 / mpp)
            assert_shows(out / wsi, bag["coords"][:], attributes["patch_size_level0"], bag["features"][:])


def test_features_of_the_tiffs_pair_with_the_tiffs(cohort, dest, out):
    embed_as("other", dest, cohort, pixels="tiff")
    share(dest, out, "trident", features="other")
    assert all((out / wsi).resolve().is_relative_to(dest / "tiff") for wsi in read(out / "wsi_list.csv").wsi)


def test_stamp_finds_each_listed_slide_and_its_tiles(dest, out):
    share(dest, out, "stamp")
    heatmaps = yaml.safe_load((out / "config.yaml").read_text())["heatmaps"]
    assert len(heatmaps["slide_paths"]) == len(SLIDES)
    for path in heatmaps["slide_paths"]:
        with h5py.File(out / heatmaps["feature_dir"] / Path(path).with_suffix(".h5").name) as bag:
            assert (bag.attrs["unit"], bag.attrs["tile_size_um"]) == ("um", pytest.approx(64))
            assert bag.attrs["extractor"] == "stainops_means"
            assert_shows(out / path, np.rint(bag["coords"][:] / 0.5), 128, bag["feats"][:])


@pytest.mark.parametrize(
    ("preset", "extractor", "folder"),
    [
        ("uni2-h", "uni2", "uni_v2"),
        ("virchow2", "stainops_means", "virchow2"),
        ("virchow2-cls", "virchow2", "means"),
    ],
)
def test_a_presets_bags_have_the_name_under_which_a_tool_makes_the_same(dest, out, preset, extractor, folder):
    # The presets' models are too large to run here, so the recipe is made to name one.
    recipe = json.loads((file := dest / "features/means/features.json").read_text())
    file.write_text(json.dumps(recipe | {"used": recipe["used"] | {"preset": preset}}))
    share(dest, out, "stamp")
    with h5py.File(out / "features/s0.h5") as bag:
        assert bag.attrs["extractor"] == extractor
    share(dest, out, "trident")
    assert (out / f"5x_32px_0px_overlap/features_{folder}/s0.h5").exists()


def test_a_slide_whose_bag_is_gone_is_in_no_table(dest, out):
    (dest / "features/means/york/s8.tif.h5").unlink()
    assert share(dest, out, "stamp").slides == len(SLIDES) - 1
    assert not any(re.search("s8.(h5|tif)|evans", file.read_text()) for file in out.rglob("*.[cjy]*"))


def test_slides_without_a_scale_a_patient_or_a_tiff(cohort, tmp_path, out):
    put_slide(tmp_path / "source/a.tif", mpp=None)
    run_here(tmp_path / "source", dest := tmp_path / "dest", method="macenko", outputs="none")
    write_tiles(dest, size=64)
    embed_as("means", dest, cohort)
    with pytest.raises(SetupError, match=r"a\.tif, STAMP needs its scale"):
        share(dest, out, "stamp")
    with pytest.raises(SetupError, match="has no TIFF"):
        share(dest, out, "trident", slides="tiff")
    (tmp_path / "source/a.tif").unlink()
    unsplit, unpaired = share(dest, out, "trident").notices
    assert "no slide has a split" in unsplit
    assert "1 slide ('a.tif') is not listed" in unpaired
    assert (out / "1x_64px_0px_overlap/features_means/a.h5").exists()


def test_clam_gets_the_bags_and_splits_of_bag_dataset(cohort, dest, out):
    share(dest, out, "clam")
    slides = pd.read_csv(out / "dataset.csv").set_index("slide_id")
    for slide_id, features in served(dest).items():
        name = CLAM_NAMES[slide_id]
        assert slides.label[name] == table(dest)[slide_id]["label"]
        np.testing.assert_array_equal(torch.load(out / f"pt_files/{name}.pt"), features)
        with h5py.File(out / f"h5_files/{name}.h5") as bag:
            coords = bag["coords"]
            assert coords.attrs["patch_level"] == 0
            assert_shows(cohort / "source" / slide_id, coords, coords.attrs["patch_size"], bag["features"][:])
    for file, fold in [("plain/splits_0", None), ("folds/splits_0", 0), ("folds/splits_1", 1)]:
        splits = pd.read_csv(out / f"splits/{file}.csv")
        for split in ("train", "test"):
            assert set(splits[split].dropna()) == set(map(CLAM_NAMES.get, served(dest, split, fold=fold)))
        assert ("s4" in splits.to_numpy()) == (fold is None), "a reserved slide is in no fold"


@pytest.mark.parametrize("options", [{}, {"hold_out": "york"}])
def test_stamp_never_trains_on_a_test_patient(dest, out, options):
    write_tiles(dest, **options)
    share(dest, out, "stamp")
    config = yaml.safe_load((out / "config.yaml").read_text())
    files, patients = {}, {}
    for section in ("training", "deployment", "crossval"):
        slides, clinical = (read(out / config[section][name]) for name in ("slide_table", "clini_table"))
        files[section], patients[section] = set(slides.FILENAME), set(slides.PATIENT)
        assert sorted(clinical.PATIENT) == sorted(patients[section])
    assert files["deployment"] == {f"{NAMES[slide_id]}.h5" for slide_id in served(dest, "test")}
    # While a centre is held out, the table's own test patient is in no split.
    others = {file.name for file in out.glob("features/*")} - files["deployment"]
    assert files["training"] == others - {"s4.h5"}
    assert not patients["training"] & patients["deployment"]
    reserved = {"taylor", *(["brown", "'@wilson", "davies", "evans"] if options else [])}
    assert not reserved & (patients["training"] | patients["crossval"])
    folds = json.loads((out / config["crossval"]["output_dir"] / "splits.json").read_text())["splits"]
    for fold, split in enumerate(folds):
        expected = {table(dest)[slide_id]["patient"] for slide_id in served(dest, "test", fold=fold)}
        assert {patient.lstrip("'") for patient in split["test_patients"]} == expected
        assert sorted(split["train_patients"] + split["test_patients"]) == sorted(patients["crossval"])
    assert len(folds) == config["crossval"]["n_splits"] == 2


@pytest.mark.parametrize(
    ("target", "task", "cells"),
    [("age", "regression", {"value": "44.5"}), ("days,dead", "survival", {"time": "400.0", "event": "0"})],
)
def test_numbers_and_survival_reach_the_tables(dest, out, target, task, cells):
    write_tiles(dest, target=target)
    share(dest, out, "stamp")
    assert yaml.safe_load((out / "config.yaml").read_text())["training"]["task"] == task
    assert read(out / "clini_table_test.csv").set_index("PATIENT").loc["taylor"].to_dict() == cells
    assert any("only classifies" in notice for notice in share(dest, out, "clam").notices)
    assert read(out / "dataset.csv").set_index("slide_id").loc["s4"].to_dict() == cells | {
        "case_id": "taylor"
    }


def test_text_stays_text_and_stamp_gets_one_target_for_a_patient(dest, out):
    write_tiles(dest, target="part")
    (notice,) = share(dest, out, "stamp").notices
    assert "1 patient ('007')" in notice
    assert not any("007" in set(read(file).PATIENT) for file in out.glob("*_table_*.csv"))
    slides = read(out / "slides.csv")
    assert set(slides.label) == {"'None", "'+ve"}
    assert {"007", "'@wilson"} < set(slides.patient)


@pytest.mark.parametrize("tool", TOOLS)
def test_pseudonyms_give_nothing_away(cohort, dest, out, key, tool):
    share(dest, out, tool)
    share(dest, out, tool, pseudonyms=key)
    rows = table(dest).values()
    secrets = {row[column] for row in rows for column in ("slide_id", "key", "source_key", "source_digest")}
    secrets |= {
        "leeds",
        "york",
        "twin",
        "block.1",
        "=cmd",
        "smith",
        "taylor",
        "wilson",
        str(cohort),
        str(dest),
    }
    for file in out.rglob("*"):
        assert not file.is_symlink()
        content = str(file.relative_to(out)).encode() + (file.read_bytes() if file.is_file() else b"")
        assert not [secret for secret in secrets if secret.encode() in content], file

    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    real, slides = read(key).set_index("pseudonym").id, read(out / "slides.csv")
    assert list(slides.name) == sorted(slides.name)
    bags = sorted(out.rglob("*.h5"))
    assert [bag.stat().st_mtime_ns for bag in bags] == sorted(bag.stat().st_mtime_ns for bag in bags)
    expected = map(served(dest).get, real[slides.name])
    for file, slide, features in zip(bags, slides.itertuples(), expected, strict=True):
        assert real[slide.patient].lstrip("'") == table(dest)[real[slide.name]]["patient"]
        with h5py.File(file) as bag:
            np.testing.assert_array_equal(bag["feats" if tool == "stamp" else "features"], features)
            assert not {"level0_width", "source_key"} & {*bag.attrs, *bag["coords"].attrs}
            assert bag["coords"].attrs.get("name", file.stem) == slide.name


def test_pseudonyms_are_random_and_last_as_long_as_their_key(dest, out, key):
    share(dest, out, "stamp", pseudonyms=key)
    first = (out / "slides.csv").read_text()
    # A spreadsheet saves the key again, with a note, semicolons, and 7 for 007.
    edited = read(key).replace("007", "7").assign(note="sent in May")
    edited.to_csv(key, sep=";", index=False, encoding="utf-8-sig")
    share(dest, out, "stamp", pseudonyms=key)
    assert (out / "slides.csv").read_text() == first
    assert set(read(key).note) == {"sent in May"}
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    share(dest, out, "stamp", pseudonyms=key.with_name("other.csv"))
    assert not set(read(key).pseudonym) & set(read(key.with_name("other.csv")).pseudonym)


def test_a_second_share_drops_a_held_slide_and_keeps_the_users_files(dest, out, tmp_path):
    share(dest, out, "trident")
    (out / "slides/notes.txt").write_text("mine")
    (tmp_path / "decisions.csv").write_text("slide,decision\nyork/Twin.tif,exclude\n")
    review(dest, tmp_path / "decisions.csv")
    result = share(dest, out, "clam")
    assert result.slides == len(SLIDES) - 1
    assert any("notes.txt" in notice for notice in result.notices)
    assert {path.name for path in out.iterdir() if path.is_dir()} == {
        "h5_files",
        "pt_files",
        "slides",
        "splits",
    }
    assert [path.read_text() for path in (out / "slides").iterdir()] == ["mine"]
    assert not list(out.rglob("york_Twin*"))
    assert not any("Twin" in file.read_text() for file in [*out.rglob("*.csv"), out / "share.json"])
    assert (out / "pt_files/leeds_twin.pt").exists(), "a name does not depend on who is held"


@pytest.mark.parametrize("path", ["config.yaml", "features/s0.h5", "share.json"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_file_of_the_users_is_never_replaced(dest, out, path, is_edited):
    if is_edited:
        share(dest, out, "stamp")
    (out / path).parent.mkdir(parents=True, exist_ok=True)
    (out / path).write_text("mine")
    before = stamps(out)
    with pytest.raises(SetupError, match=path):
        share(dest, out, "stamp")
    assert stamps(out) == before


def test_a_stopped_share_can_be_repeated(dest, out):
    def stop(done, _):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        share(dest, out, "clam", progress=stop)
    assert not (out / "dataset.csv").exists()
    assert not share(dest, out, "stamp").notices
    assert not (out / "pt_files").exists()


def test_unsafe_places_are_refused_and_nothing_is_written(cohort, dest, out, tmp_path):
    (tmp_path / "alias").symlink_to(dest)
    (tmp_path / "cohort.csv").write_text("slide,patient\na,b\n")
    before = stamps(tmp_path)
    for place, options, words in [
        (dest, {}, "outside the dataset"),
        (tmp_path / "alias/new", {}, "outside the dataset"),
        (tmp_path, {}, "outside the dataset"),
        (cohort / "source/out", {}, "outside SOURCE"),
        (tmp_path / "cohort.csv", {}, "is a file"),
        (out, {"pseudonyms": out / "key.csv"}, "outside OUT"),
        (out, {"pseudonyms": dest / "key.csv"}, "outside OUT and DEST"),
        (out, {"pseudonyms": "memory://keys/key.csv"}, "local file"),
        (out, {"pseudonyms": tmp_path / "cohort.csv"}, "first line"),
        (out, {"features": "absent"}, "means"),
    ]:
        with pytest.raises(SetupError, match=words):
            share(dest, place, "trident", **options)
    with pytest.raises(SetupError, match="trident, stamp, clam"):
        share(dest, out, "qupath")
    assert stamps(tmp_path) == before


def test_several_feature_sets_need_a_choice(dest, out):
    shutil.copytree(dest / "features/means", dest / "features/more")
    with pytest.raises(SetupError, match=r"--features.*means.*more"):
        share(dest, out, "clam")


@pytest.mark.slow
def test_out_may_be_a_bucket(dest, bucket):
    assert any("leeds/twin.tif" in notice for notice in share(dest, bucket, "trident").notices)
    share(dest, bucket, "clam")
    root = Location.parse(bucket, "dest")
    paths = {entry.location.path_under(root) for entry in root.entries()}
    assert {"pt_files/s0.pt", "dataset.csv"} < paths
    assert not any("overlap" in path or "wsi" in path for path in paths)


@pytest.mark.slow
def test_the_command(dest, out, key):
    ended = stainops("share", dest, out, "--for", "stamp", "--features", "means", "--pseudonyms", key)
    assert f"9 slides for STAMP: {out}" in ended.stdout
    assert "outside the dataset" in stainops("share", dest, dest / "out", "--for", "clam", status=2).stderr


def test_names_that_collide_get_folders_then_extensions():
    expected = {
        "a/x.svs": "a_x_svs",
        "a/x.ndpi": "a_x_ndpi",
        "b/X.svs": "b_X",
        "b/y.svs": "y",
        "007.svs": "slide_007",
        "1e5.svs": "slide_1e5",
        "NA.svs": "slide_NA",
    }
    assert flat_names({path: path for path in expected}, has_extension=False) == expected


_PARTS = st.sampled_from(
    ["a", "A", "a_a", "7", "slide_7", "é", "e\u0301", "=a", "a.ome", "x" * 240, "\udcff"]
)


@given(st.sets(st.builds("{}.{}".format, st.lists(_PARTS, min_size=1).map("/".join), st.sampled_from("st"))))
def test_names_are_distinct_and_fit_any_disk(paths):
    names = flat_names({path: path for path in paths}, has_extension=False).values()
    assert len({name.lower().replace("e\u0301", "é") for name in names}) == len(paths)
    assert all(len(name.encode()) < 240 and "/" not in name for name in names)
