"""Files through the whole pipeline: each gets the right pixels or a named reason."""

import shutil

import numpy as np
import pytest
import zarr

from stainops.storage import Location
from tests.support.archives import field, put_slide, table
from tests.support.datasets import run_here
from tests.support.slide_files import SECRET
from tests.support.slide_files.dicoms import write_instance
from tests.support.slide_files.tiffs import overwrite, set_tags, tile_table, write_svs

SERIES = "CMU-1-Small-Region_dicom"


def normalized(dest, slide_id):
    return zarr.open_array(dest / f"slides/{slide_id}.zarr/normalized/0", mode="r")[:]


@pytest.fixture(scope="module")
def from_svs(data, tmp_path_factory):
    dest = tmp_path_factory.mktemp("svs") / "out"
    run_here(data / "slides/CMU-1-Small-Region.svs", dest, method="ruifrok")
    return normalized(dest, "CMU-1-Small-Region.svs")


def test_real_dicom_gives_the_output_of_its_svs(data, archive, from_svs, tmp_path):
    paths = [*(data / "slides" / SERIES).iterdir(), data / "slides/camelyon_jpeg.dcm"]
    archive.put({str(path.relative_to(data / "slides")): path.read_bytes() for path in paths})
    run_here(archive.root.url, tmp_path / "out", method="ruifrok")
    statuses = {name: row["status"] for name, row in table(tmp_path / "out").items()}
    assert statuses == {f"{SERIES}/694709.dcm": "done", "camelyon_jpeg.dcm": "done"}
    assert np.array_equal(normalized(tmp_path / "out", f"{SERIES}/694709.dcm"), from_svs)


def test_bad_files_fail_alone_and_no_private_text_reaches_dest(tmp_path):
    source, dest = tmp_path / "in", tmp_path / "out"
    put_slide(source / "good.tif")
    write_instance(source / "good.dcm", field())
    content = write_svs(source / "good.svs", field()).read_bytes()
    (source / "empty.svs").touch()
    (source / "truncated.svs").write_bytes(content[: len(content) // 2])
    set_tags(shutil.copy(source / "good.svs", source / "absurd.svs"), ImageWidth=2**31, ImageLength=2**31)
    offsets, sizes = tile_table(shutil.copy(source / "good.svs", source / "corrupt.svs"))
    overwrite(source / "corrupt.svs", offsets[4], bytes(sizes[4]))
    (source / "loop").symlink_to("loop")

    run_here(source, dest, method="ruifrok")
    rows = table(dest)
    reasons = {
        "empty.svs": "empty",
        "truncated.svs": "truncated",
        "absurd.svs": "claims",
        "corrupt.svs": "cannot be decoded",
        "loop": "cannot list",
    }
    for name, reason in reasons.items():
        assert rows[name]["status"] == "failed"
        assert reason in rows.pop(name)["reason"]
        assert not (dest / f"slides/{name}.zarr/normalized").exists()
    assert [row["status"] for row in rows.values()] == ["done"] * 3
    assert not any(SECRET.encode() in entry.location.read() for entry in Location.parse(dest).entries())
