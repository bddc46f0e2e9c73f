"""Tables of patches that are made from the files' paths."""

from collections import defaultdict

import pytest

from stainops.archive.patches.folders import group_patches
from stainops.errors import SetupError
from stainops.notices import collect_notices
from stainops.storage import Location


def grouped(folder, how, paths):
    """Return each patch's (slide, label), each slide's row, and the notices."""
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    with collect_notices() as notices:
        table = group_patches(how, Location.parse(folder))
    patches = {row["patch"]: (row["slide"], row["label"]) for row in table.patches.to_pylist()}
    return patches, {row.slide: row for row in table.slides.rows}, notices


def test_a_regex_finds_the_slide_and_the_folders_give_the_label_and_split(tmp_path):
    paths = ["train/0_N/B_1_N.png", "train/3_FEA/B_1_F.png", "Validation/0_N/B_2_N.png", "test/B_3.PNG"]
    others = ["figure.png", "train/0_N/._B_1_N.png", "train/B_1.txt"]
    patches, slides, notices = grouped(tmp_path, r"(?P<slide>B_\d+)", paths + others)
    assert [patches.pop(path) for path in paths] == [
        ("B_1", "0_N"),
        ("B_1", "3_FEA"),
        ("B_2", "0_N"),
        ("B_3", None),
    ]
    assert not patches
    assert {name: row.split for name, row in slides.items()} == {"B_1": "train", "B_2": "val", "B_3": "test"}
    assert notices == ["1 image ('figure.png') does not fit --group-patches, and is left out"]


def test_a_regex_may_give_the_patient_centre_and_label(tmp_path):
    how = r"(?P<center>\w+)/(?P<slide>(?P<patient>p\d)-\d)_(?P<label>\w+)"
    patches, slides, _ = grouped(tmp_path, how, ["test/p1-2_tumour.jpg"])
    assert patches == {"test/p1-2_tumour.jpg": ("p1-2", "tumour")}
    assert (slides["p1-2"].patient, slides["p1-2"].centre, slides["p1-2"].split) == ("p1", "test", None)


def test_each_folder_can_be_a_slide(tmp_path):
    paths = ["test/s2/0.png", "train/leeds/s1/0.png", "train/leeds/s1/1.png"]
    patches, slides, _ = grouped(tmp_path, "folder", paths)
    assert list(patches.values()) == [("s2", None), ("leeds/s1", None), ("leeds/s1", None)]
    assert [row.split for row in slides.values()] == ["test", "train"]


def test_random_groups_mix_the_classes_and_stay_as_files_are_added(tmp_path):
    paths = [
        f"{top}/{label}/{n}.tif" for top in ("NCT", "VAL") for label in ("ADI", "TUM") for n in range(200)
    ]
    few, _, _ = grouped(tmp_path, "random", paths[::7])
    patches, slides, (notice,) = grouped(tmp_path, "random", paths)
    assert few.items() < patches.items()
    folders = defaultdict(set)
    for path, (slide, label) in patches.items():
        assert path.startswith(f"{slides[slide].centre}/{label}/")
        folders[slide].add(label)
    assert list(folders.values()) == [{"ADI", "TUM"}] * 40
    assert len({row.patient for row in slides.values()}) == 40
    assert "several splits" in notice


def test_random_groups_keep_to_the_folders_of_the_splits(tmp_path):
    paths = [f"{split}/ADI/{n}.tif" for split in ("train", "test") for n in range(30)]
    patches, slides, _ = grouped(tmp_path, "random", paths)
    assert all(path.startswith(f"{slides[slide].split}/{label}/") for path, (slide, label) in patches.items())
    assert {row.centre for row in slides.values()} == {None}


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("(?P<slide>", "not a valid regex"),
        ("folders", "no group named slide; give folder, random, or a regex"),
        ("(?P<slide>s)(?P<patinet>1)", "unknown group patinet"),
        ("(?P<slide>z)", "none of the 2 images"),
        ("(?P<slide>s1)", "train/s1.png gives the slide 's1' the split 'train'.* Move the files"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, how, cause):
    with pytest.raises(SetupError, match=cause):
        grouped(tmp_path, how, ["train/s1.png", "test/s1.png"])


def test_a_source_without_images_is_refused(tmp_path):
    with pytest.raises(SetupError, match="no PNG, JPEG or TIFF"):
        grouped(tmp_path, "folder", ["a/slide.svs"])
