"""After `stainops forget`, and any later run, DEST holds no trace of the patient."""

import os
import pty
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from tests.support import commands
from tests.support.archives import put_slide, stamps, table
from tests.support.datasets import run_here

PATIENT, SLIDE = "MRN4711", "MRN4711/S24-0815.tiff"
TABLE = f"slide,centre,patient,label\nS24-0815,a,{PATIENT},x\nbroken-0815,a,{PATIENT},x\nstays,b,other,y\n"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    put_slide(folder / "in" / SLIDE)
    shutil.copy(folder / "in" / SLIDE, folder / "in/copy-0815.tiff")
    (folder / "in/broken-0815.svs").touch()
    put_slide(folder / "in/stays.tiff", "centre-b", seed=1)
    (folder / "in/cohort.csv").write_text(TABLE)
    return folder / "in"


def build(source, dest):
    options = {
        "table": f"{source}/cohort.csv",
        "reference": f"{source}/{SLIDE}",
        "outputs": "normalized,tiff",
    }
    run_here(source, dest, **options)
    for name in (None, "frozen"):
        stainops.write_tiles(dest, size=64, name=name, focus_samples=4)
    for slide in (SLIDE, "stays.tiff"):
        (Location.parse(dest, "dest") / f"features/encoder/{slide}.h5").write(slide.encode())
    return options


def traces(dest):
    """The files whose name or content holds an ID. Parquet is compressed, so its cells are read too."""
    found = []
    for entry in Location.parse(dest, "dest").entries():
        content = entry.location.path.encode() + entry.location.read()
        if entry.location.name.endswith(".parquet"):
            content += open_parquet(entry.location.read()).read().to_pandas().to_csv().encode()
        found += [entry.location.path for word in (PATIENT.encode(), b"-0815") if word in content]
    return found


def forget(*arguments):
    return CliRunner().invoke(app, ["forget", "--yes", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize("store", ["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def test_no_trace_is_left_and_no_run_brings_one_back(archive, tmp_path, store, request):
    source = shutil.copytree(archive, tmp_path / "in")
    dest = str(tmp_path / "out") if store == "disk" else f"{request.getfixturevalue('bucket')}/out"
    options = build(source, dest)
    assert traces(dest)
    said = forget(dest, "--patient", PATIENT.lower())
    assert all(name in said for name in (SLIDE, "copy-0815.tiff", "broken-0815.svs", "old versions"))
    assert traces(dest) == []

    (source / SLIDE).rename(source / "renamed-0815.tiff")
    put_slide(source / "later-0815.tiff", seed=2)
    (source / "cohort.csv").write_text(f"{TABLE}later-0815,a,{PATIENT},x\n")
    assert run_here(source, dest, **options).ended == []
    assert traces(dest) == []
    assert not list(tmp_path.glob(f"out/**/{PATIENT}"))
    assert list(table(dest)) == ["stays.tiff"]
    assert (Location.parse(dest, "dest") / "features/encoder/stays.tiff.h5").entry()
    assert stainops.TileDataset(dest, name="frozen")[0][0].shape == (3, 64, 64)


def test_a_mistyped_id_or_a_no_deletes_nothing(archive, tmp_path):
    build(archive, tmp_path)
    before = {key: stamp for key, stamp in stamps(tmp_path).items() if "lease" not in key}
    for wrong in (["--patient", "MRN47"], ["--slide", "S24-0816*"], ["--slide", "stays*", "--patient", "x"]):
        with pytest.raises(SetupError, match="nothing is deleted"):
            forget(tmp_path, *wrong)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    assert (
        "stays.tiff"
        in commands.stainops("forget", tmp_path, "--slide", "stays*", stdin=terminal, status=1).stdout
    )
    assert before.items() <= stamps(tmp_path).items()

    forget(tmp_path, "--slide", "stays*")
    assert set(pd.read_parquet(tmp_path / "tiles.parquet").slide_id) == {SLIDE}


@pytest.mark.parametrize("name", ["s[1].tiff", "1.tiff"])
def test_a_slide_and_a_reference_with_a_similar_name_stay(tmp_path, name):
    source, dest = tmp_path / "in", tmp_path / "out"
    put_slide(source / "s1.tiff")
    (source / name).touch()
    run_here(source, dest, outputs="none", reference=str(source / "s1.tiff"))
    manifest = (dest / "dataset.json").read_text()
    forget(dest, "--slide", name)
    assert pd.read_parquet(dest / "slides.parquet").slide_id.tolist() == ["s1.tiff"]
    assert (dest / "dataset.json").read_text() == manifest


def test_a_look_alike_patient_is_not_deleted_unasked(archive, tmp_path):
    (tmp_path / "cohort.csv").write_text("slide,patient\nS24-0815,007\nstays,7\n")
    run_here(archive, tmp_path / "out", table=str(tmp_path / "cohort.csv"), outputs="none")
    with pytest.raises(SetupError, match="'007', '7' look alike"):
        forget(tmp_path / "out", "--patient", "007")
    forget(tmp_path / "out", "--patient", "007", "--patient", "7")
    assert list(table(tmp_path / "out")) == ["broken-0815.svs"]
