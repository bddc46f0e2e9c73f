import shutil

import pytest
import tifffile
import zarr
from typer.testing import CliRunner

from stainops.cli import app
from stainops.curation.export import export
from stainops.errors import DamagedError, SetupError
from stainops.storage import Location
from stainops.store.images.tiff_file import QUALITY
from tests.support.archives import put_long_slide, put_slide, stamps
from tests.support.datasets import run_here
from tests.support.jpeg import assert_within_jpegs_error

SLIDES = ["a/long.tiff", "a/one [2].tiff", "b/two.tiff"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    put_long_slide(folder / "in" / SLIDES[0], 2)
    for seed, name in enumerate(SLIDES[1:]):
        put_slide(folder / "in" / name, seed=seed)
    run_here(folder / "in", folder / "out", outputs="normalized", method="macenko")
    return folder / "out"


def exported(dest, slides, out, quality=90):
    return {done.slide_id: done.failure for done in export(dest, slides, out, quality=quality)}


def test_the_command_writes_one_slide_to_a_file(built, tmp_path):
    file = tmp_path / "long.ome.tif"
    assert CliRunner().invoke(app, ["export", str(built), SLIDES[0], str(file)]).exit_code == 0
    exact = zarr.open_group(built / f"slides/{SLIDES[0]}.zarr/normalized", mode="r")
    for level in range(5):
        height, width = (side >> level for side in exact["0"].shape[1:])
        assert_within_jpegs_error(tifffile.imread(file, level=level), exact[str(level)][:, :height, :width])
    assert list(tmp_path.iterdir()) == [file]


def test_from_stored_pixels_or_the_source_it_is_the_file_that_a_run_writes(built, tmp_path, bucket):
    run_here(built.with_name("in"), dest := tmp_path / "out", outputs="tiff", method="macenko")
    for number, dataset in enumerate([built, dest]):
        exported(dataset, SLIDES[:1], url := f"{bucket}/{number}.tif", QUALITY)
        assert Location.parse(url).read() == (dest / f"tiff/{SLIDES[0]}.tif").read_bytes()


def test_many_slides_go_into_a_folder_and_a_second_export_adds_only_what_is_missing(built, tmp_path):
    assert exported(built, [SLIDES[1], "b/*"], tmp_path) == dict.fromkeys(SLIDES[1:])
    before = stamps(tmp_path)
    assert exported(built, ["*"], tmp_path) == dict.fromkeys(SLIDES)
    assert stamps(tmp_path).keys() == {f"{name}.tif" for name in SLIDES}
    assert stamps(tmp_path).items() > before.items()
    assert "exists" in exported(built, ["b/*"], tmp_path, quality=50)[SLIDES[2]]


def test_no_file_is_replaced_and_a_failure_leaves_none(built, tmp_path):
    dest = shutil.copytree(built, tmp_path / "dest")
    (mine := tmp_path / f"out/{SLIDES[1]}.tif").parent.mkdir(parents=True)
    mine.write_text("mine")
    (dest / f"slides/{SLIDES[0]}.zarr/normalized/0/c/0/0/1").unlink()
    with pytest.raises(SetupError, match="exists"):
        exported(dest, SLIDES[1:2], mine)
    with pytest.raises(DamagedError):
        exported(dest, SLIDES[:1], tmp_path / "out/new.tif")
    assert list(map(bool, exported(dest, ["*"], tmp_path / "out").values())) == [True, True, False]
    assert stamps(tmp_path / "out").keys() == {f"{name}.tif" for name in SLIDES[1:]}
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("slides", "out", "message"),
    [(["*"], "all.tif", "one file"), (["c/*"], "folder", "no finished slide"), (["b/*"], "two.svs", ".tif")],
)
def test_what_cannot_be_meant_is_refused(built, tmp_path, slides, out, message):
    with pytest.raises(SetupError, match=message):
        exported(built, slides, tmp_path / out)
    assert not list(tmp_path.iterdir())
