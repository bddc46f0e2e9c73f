from pathlib import Path

import pytest

from stainops.pipeline.repair import verify
from tests.support.archives import contents, put_long_slide, put_slide, stamps
from tests.support.commands import stainops
from tests.support.datasets import build_dataset, run_here


@pytest.fixture
def dataset(tmp_path):
    put_long_slide(tmp_path / "in/a.tiff", 3)
    return build_dataset(tmp_path / "in", tmp_path / "out")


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

    found = stainops("verify", dest, status=1).stdout
    assert all(key in found for key in damage)
    assert stamps(slide) == before
    assert "1 repaired" in stainops("verify", dest, "--repair").stdout
    assert contents(dest) == whole
    assert {key for key, stamp in stamps(slide).items() if stamp != before.get(key)} == set(damage)
    assert not any(finding.damage for finding in verify(dataset))


def test_a_quick_check_sees_what_is_missing_and_metadata_is_restored(dataset, tmp_path):
    whole, lost = contents(tmp_path / "out"), ["normalized/1/zarr.json", "normalized/5/c/0/0/0"]
    for key in lost:
        (dataset.folder("a.tiff") / key).delete()
    [finding] = verify(dataset, quick=True, repair=True)
    assert [damage.file.key_under(dataset.folder("a.tiff")) for damage in finding.damage] == lost
    assert contents(tmp_path / "out") == whole


def test_no_shard_is_repaired_from_a_source_that_has_changed(dataset, tmp_path):
    shard = dataset.folder("a.tiff") / "normalized/0/c/0/0/0"
    shard.delete()
    put_slide(tmp_path / "in/a.tiff")
    [finding] = verify(dataset, repair=True)
    assert "has changed" in finding.unrepaired
    assert not shard.entry()


def test_a_slide_that_cannot_be_redone_keeps_its_record(dataset, tmp_path):
    (dataset.ledger(dataset.record("a.tiff").key) / "plan.json").delete()
    (tmp_path / "in/a.tiff").unlink()
    [finding] = verify(dataset, repair=True)
    assert "is gone" in finding.unrepaired
    assert dataset.record("a.tiff")


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("plan.json", Path.unlink),
        ("plan.json", lambda path: flip(path, path.read_bytes().index(b'"kept"') + 12)),
        ("masks.png", Path.unlink),
    ],
)
def test_a_slide_whose_ledger_is_damaged_is_left_to_the_next_run(dataset, tmp_path, name, spoil):
    spoil(Path(dataset.ledger(dataset.record("a.tiff").key).path, name))
    [finding] = verify(dataset, repair=True)
    assert "stainops run" in finding.unrepaired
    assert len(run_here(tmp_path / "in", tmp_path / "out").ended) == 1
    assert not any(finding.damage for finding in verify(dataset))
