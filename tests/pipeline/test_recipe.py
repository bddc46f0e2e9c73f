"""A dataset never mixes settings or references, and a run that cannot start leaves nothing."""

import json

import pytest

import stainops
from stainops.errors import SetupError
from stainops.stains.profile import built_in_reference
from stainops.store.dataset import FORGOTTEN, Dataset
from tests.support.archives import field, put_slide, stamps
from tests.support.datasets import build_dataset, run_here


@pytest.fixture
def source(tmp_path):
    return put_slide(tmp_path / "in/a.tiff").parent


def save_profile(path, centre):
    path.write_text(stainops.fit(field(centre)).model_dump_json())
    return str(path)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"method": "macenko"}, "method sg-l1, not macenko"),
        ({"mpp": 2, "residual": True}, "residual False, not True; mpp left to its default, not 2.0"),
        ({"outputs": "none"}, "has concentrations and normalized, which --outputs leaves out"),
        ({"match": "p99"}, "match tones, not p99"),
        ({"reference": "cohort"}, "reference classic, not cohort"),
        ({"reference": "pale"}, "reference classic, not pale"),
    ],
)
def test_a_conflicting_run_is_refused_naming_the_difference(source, tmp_path, other, named):
    run_here(source, tmp_path / "out")
    before = stamps(tmp_path / "out")
    with pytest.raises(SetupError, match=named):
        run_here(source, tmp_path / "out", **other)
    assert stamps(tmp_path / "out") == before


@pytest.mark.parametrize("role", ["reference", "prior"])
def test_a_profile_is_pinned_by_its_content_not_its_name(source, tmp_path, role):
    dest, first = tmp_path / "out", save_profile(tmp_path / "first.json", "centre-b")
    pinned = getattr(build_dataset(source, dest, **{role: first}).manifest, role)
    assert pinned == stainops.fit(field("centre-b"))
    run_here(source, dest, **{role: save_profile(tmp_path / "copy.json", "centre-b")})
    with pytest.raises(SetupError, match="whose profile is not"):
        run_here(source, dest, **{role: save_profile(tmp_path / "first.json", "centre-c")})
    (tmp_path / "first.json").unlink()
    assert run_here(source, dest, **{role: first}).succeeded


@pytest.mark.parametrize(("given", "name"), [("built-in", "classic"), ("deep", "deep")])
def test_a_built_in_reference_is_chosen_and_recorded_by_name(source, tmp_path, given, name):
    manifest = build_dataset(source, tmp_path / "out", reference=given, outputs="none").manifest
    assert manifest.reference == built_in_reference("sg-l1", name)
    assert (manifest.settings.reference, manifest.reference_origin) == (name, f"{name} (built-in)")
    for again in ({}, {"reference": name}):
        assert run_here(source, tmp_path / "out", **again).ended == []


def test_a_mistyped_reference_is_answered_with_the_names(source, tmp_path):
    with pytest.raises(SetupError, match="give one of cohort, classic, deep, pale"):
        run_here(source, tmp_path / "out", reference="Deep")


def test_a_forgotten_reference_is_not_fitted_again(source, tmp_path):
    dataset = build_dataset(source, dest := tmp_path / "out", reference="cohort", outputs="none")
    settings = dataset.manifest.settings.replace(reference=FORGOTTEN)
    forgotten = dataset.manifest.replace(settings=settings, reference_origin=FORGOTTEN)
    (dest / "dataset.json").write_text(forgotten.model_dump_json())
    with pytest.raises(SetupError, match="its slide is forgotten; give --reference"):
        run_here(source, tmp_path / "new", like=str(dest), method="macenko")


def test_a_newer_format_is_refused_clearly(source, tmp_path):
    run_here(source, tmp_path / "out")
    (tmp_path / "out/dataset.json").write_text(json.dumps({"format_version": 99, "unheard": "of"}))
    for attempt in (lambda: run_here(source, tmp_path / "out"), lambda: Dataset.open(tmp_path / "out")):
        with pytest.raises(SetupError, match=r"format version 99.*upgrade"):
            attempt()


def test_no_dest_is_taken_that_would_overwrite_the_users_files(source, tmp_path):
    put_slide(tmp_path / "slides/a.tiff")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/report.html").write_text("mine")
    before = stamps(tmp_path)
    for places in [(source, source), (tmp_path / "slides", tmp_path), (source, tmp_path / "other")]:
        with pytest.raises(SetupError, match="DEST"):
            run_here(*places)
    assert stamps(tmp_path) == before


def test_a_bad_reference_stops_the_run_before_it_writes(source, tmp_path):
    with pytest.raises(SetupError, match="as the reference"):
        run_here(source, tmp_path / "out", reference=str(tmp_path / "nothing.png"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("newer", [{"unheard": 1}, {"method": "unheard"}, {"outputs": ["unheard"]}])
def test_a_setting_of_a_newer_release_is_not_taken_for_damage(source, tmp_path, newer):
    run_here(source, tmp_path / "out", outputs="none")
    manifest = json.loads((file := tmp_path / "out/dataset.json").read_text())
    file.write_text(json.dumps(manifest | {"settings": manifest["settings"] | newer}))
    with pytest.raises(SetupError, match="written by a newer release"):
        Dataset.open(tmp_path / "out")


@pytest.mark.parametrize("ignored", [{"p": 0.5}, {"prior": "ruifrok"}])
def test_a_setting_that_the_method_would_ignore_is_refused(source, tmp_path, ignored):
    with pytest.raises(SetupError, match="means nothing to --method macenko"):
        run_here(source, tmp_path / "out", method="macenko", **ignored)
