import shutil
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stainops import open_slide
from stainops.cli import app
from stainops.curation.verify import verify
from stainops.errors import DamagedError
from stainops.store.dataset import Dataset
from tests.support.archives import contents, put_long_slide, put_slide, stamps
from tests.support.datasets import build_dataset, run_here


@pytest.fixture
def dataset(tmp_path):
    put_long_slide(tmp_path / "in/a.tiff", 3)
    return build_dataset(tmp_path / "in", tmp_path / "out", method="macenko")


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_damage_is_found_and_only_that_is_rewritten(dataset, tmp_path):
    dest, slide = tmp_path / "out", tmp_path / "out/slides/a.tiff.zarr"
    whole = contents(dest)
    damage = {
        "normalized/0/c/0/0/1": lambda path: path.unlink(),
        "concentrations/0/c/0/0/2": lambda path: flip(path, -5000),
        "concentrations/3/c/0/0/0": lambda path: flip(
            path, -9
        ),  # in the index of a shard that feeds the next
        "concentrations/4/c/0/0/0": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    }
    for key, spoil in damage.items():
        spoil(slide / key)
    before = stamps(slide)

    found = CliRunner().invoke(app, ["verify", str(dest)])
    assert found.exit_code == 1
    assert all(key in found.stdout for key in damage)
    assert stamps(slide) == before
    assert "1 repaired" in CliRunner().invoke(app, ["verify", str(dest), "--repair"]).stdout
    assert contents(dest) == whole
    assert {key for key, stamp in stamps(slide).items() if stamp != before.get(key)} == set(damage)
    assert not any(finding.damage for finding in verify(dataset))


def test_a_quick_check_sees_what_is_missing_and_metadata_is_restored(dataset, tmp_path):
    whole, lost = contents(tmp_path / "out"), ["normalized/1/zarr.json", "normalized/5/c/0/0/0"]
    for key in lost:
        (dataset.folder("a.tiff") / key).delete()
    [finding] = verify(dataset, quick=True, repair=True)
    assert [damage.file.path_under(dataset.folder("a.tiff")) for damage in finding.damage] == lost
    assert contents(tmp_path / "out") == whole


def test_no_shard_is_repaired_from_a_source_that_has_changed(dataset, tmp_path):
    shard = dataset.folder("a.tiff") / "normalized/0/c/0/0/0"
    shard.delete()
    put_slide(tmp_path / "in/a.tiff")
    [finding] = verify(dataset, repair=True)
    assert "has changed" in finding.repair_error
    assert not shard.entry()


def test_a_shard_from_another_slide_or_place_is_caught_and_replaced(dataset, tmp_path):
    put_long_slide(tmp_path / "in/b.tiff", 2)
    run_here(tmp_path / "in", dest := tmp_path / "out", method="macenko")
    whole, slide = contents(dest), dest / "slides/a.tiff.zarr"
    copies = {
        "normalized/0/c/0/0/0": dest / "slides/b.tiff.zarr/normalized/0/c/0/0/0",
        "concentrations/0/c/0/0/0": slide / "concentrations/0/c/0/0/1",
    }
    for key, other in copies.items():
        shutil.copy(other, slide / key)
    for image in ("normalized", "concentrations"):
        with pytest.raises(DamagedError, match="another slide or place"):
            getattr(open_slide(dest, "a.tiff"), image)[0][:, 200, 800]
    finding, _ = verify(dataset, repair=True)
    assert {damage.file.path for damage in finding.damage} == {str(slide / key) for key in copies}
    assert contents(dest) == whole


def test_a_format_1_slide_is_repaired_in_its_own_layout(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "released/format-1.zip") as archive:
        archive.extractall(tmp_path)
    whole = contents(dest := tmp_path / "out")
    (dest / "slides/b/long.tiff.zarr/normalized/4/c/0/0/0").unlink()
    assert [len(finding.damage) for finding in verify(Dataset.open(dest), repair=True)] == [0, 1]
    assert contents(dest) == whole


@pytest.mark.parametrize("outputs", ["concentrations,normalized", "tiff", "none"])
def test_the_next_run_rebuilds_a_lost_ledger_and_writes_no_pixel(tmp_path, outputs):
    source, dest = put_long_slide(tmp_path / "a.tiff", 2), tmp_path / "out"
    dataset = build_dataset(source, dest, method="macenko", outputs=outputs)
    ledger = contents(dest, "ledger/slides")
    images = {name: stamp for name, stamp in stamps(dest).items() if name.startswith(("slides/", "tiff/"))}
    shutil.rmtree(dest / "ledger")
    [finding] = verify(dataset)
    assert "plan of a.tiff is missing" in finding.damage[0].cause

    assert not run_here(source, dest, method="macenko").ended
    assert contents(dest, "ledger/slides") == ledger
    assert stamps(dest).items() >= images.items()


def test_without_the_source_a_damaged_plan_is_rebuilt_and_lost_masks_are_reported(dataset, tmp_path):
    plan = dataset.finished_plan("a.tiff")
    ledger = Path(dataset.ledger.slide(plan.record.key).path)
    flip(ledger / "plan.json", (ledger / "plan.json").read_text().index(plan.kept) + 5)
    (ledger / "masks.png").unlink()
    (tmp_path / "in/a.tiff").unlink()
    [finding] = verify(dataset, repair=True)
    assert "is gone" in finding.repair_error
    assert dataset.finished_plan("a.tiff") == plan


def test_shards_that_are_lost_with_the_plan_are_not_taken_for_glass(dataset, tmp_path):
    tissue = open_slide(dest := tmp_path / "out", "a.tiff").normalized[0][:, 90:390, 4796:5196]
    dataset.ledger.plan(dataset.record("a.tiff").key).delete()
    for shard in dest.glob("slides/a.tiff.zarr/*/[0123]/c/0/0/1"):
        shard.unlink()
    [finding] = verify(dataset, repair=True)
    assert (len(finding.damage), finding.repair_error) == (9, None)
    assert (open_slide(dest, "a.tiff").normalized[0][:, 90:390, 4796:5196] == tissue).all()
    assert not any(finding.damage for finding in verify(dataset))
