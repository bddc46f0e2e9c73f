"""Outputs are added to a dataset and dropped from it without a new fit."""

import pytest

from stainops.curation.verify import verify
from stainops.errors import SetupError
from stainops.pipeline import estimate
from stainops.store.dataset import Dataset
from tests.support.archives import contents, put_long_slide, put_slide, stamps, table
from tests.support.datasets import run_here


@pytest.fixture
def places(tmp_path):
    put_long_slide(tmp_path / "in/long.tiff", 2)
    put_slide(tmp_path / "in/small.tiff")
    run_here(tmp_path / "in", tmp_path / "out", outputs="normalized")
    return tmp_path / "in", tmp_path / "out"


def test_added_outputs_are_those_of_a_fresh_run_and_need_no_fit(places, tmp_path, monkeypatch):
    source, dest = places
    run_here(source, tmp_path / "fresh", outputs="concentrations,normalized,tiff")
    before = {key: stamp for key, stamp in stamps(dest).items() if "/normalized/" in key}
    monkeypatch.delattr(estimate, "plan_slide")
    assert len(run_here(source, dest, outputs="concentrations,normalized,tiff").ended) == 2
    assert run_here(source, dest).ended == []  # left out, --outputs keeps what there is
    assert [contents(dest, part) for part in ("slides", "tiff")] == [
        contents(tmp_path / "fresh", part) for part in ("slides", "tiff")
    ]
    assert before.items() <= stamps(dest).items()


def test_pixels_are_deleted_only_when_asked_and_only_if_the_source_is_there(places):
    source, dest = places
    with pytest.raises(SetupError, match="--delete-outputs"):
        run_here(source, dest, outputs="tiff")
    (source / "small.tiff").unlink()
    assert run_here(source, dest, outputs="tiff", delete_outputs=True).succeeded
    assert {slide_id: row["outputs"] for slide_id, row in table(dest).items()} == {
        "long.tiff": ["tiff"],
        "small.tiff": ["normalized"],
    }
    assert [path.name for path in (dest / "slides/long.tiff.zarr").iterdir()] == ["zarr.json"]
    assert not any(finding.damage for finding in verify(Dataset.open(dest)))
