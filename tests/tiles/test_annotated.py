"""What `stainops tiles` makes of lesions, marks, regions and label masks."""

import numpy as np
import pytest
from PIL import Image

from stainops.curation.review import review
from stainops.errors import SetupError
from stainops.tiles.indexer import write_tiles
from tests.support.archives import field, put_slide
from tests.support.cohort import read_index
from tests.support.datasets import build_dataset
from tests.support.drawings import asap, feature, freehand, geojson, ndpa, square, stroke
from tests.support.slide_files.ndpi import write_ndpi

NORMAL, TUMOUR = "centre-a/a1.tiff", "centre-a/a2.tiff"


@pytest.fixture
def drawn(tmp_path):
    (tmp_path / "drawn").mkdir()
    return tmp_path / "drawn"


def index(dest, drawn, **options):
    """Return the notices as one text, and the labels by slide and by a tile's (column, row)."""
    result = write_tiles(dest, size=64, min_tissue=0, focus_samples=0, annotations=drawn, **options)
    labels = {}
    for tile in read_index(dest).fillna({"label": ""}).itertuples():
        labels.setdefault(tile.slide_id, {})[tile.x // 64, tile.y // 64] = tile.label
    return "\n".join(result.notices), labels


def other_than(label, labels):
    return {place: found for place, found in labels.items() if found != label}


def test_a_tile_that_holds_a_small_lesion_is_never_background(dest, drawn):
    (drawn / "a2.xml").write_text(asap(("Tumor", square(0, 0, 64)), ("Tumor", square(140, 140, 9))))
    notices, labels = index(dest, drawn, background="normal")
    assert other_than("normal", labels[TUMOUR]) == {(0, 0): "Tumor", (2, 2): ""}
    assert "1 tile has no label" in notices
    assert "a2.xml: 1 polygon of class 'Tumor' labels no tile; lower --min-label" in notices
    notices, labels = index(dest, drawn, min_label=0.01)
    assert labels[TUMOUR][2, 2] == "Tumor"
    assert "a2.xml" not in notices


def test_marks_keep_tiles_from_being_background(dest, drawn):
    marks = stroke("Point", (70, 70)), stroke("Point", (200, 9), name="normal")
    (drawn / "a1.geojson").write_text(geojson(*marks))
    (drawn / "a2.xml").write_text(asap(("Tumor", square(0, 0, 64)), ("None", square(130, 130, 60))))
    _, labels = index(dest, drawn, background="normal")
    assert other_than("normal", labels[NORMAL]) == {(1, 1): ""}
    assert other_than("normal", labels[TUMOUR]) == {(0, 0): "Tumor", (2, 2): ""}


@pytest.mark.parametrize("shape", [stroke("Point", (9, 9)), feature(square(0, 0, 9), objectType="cell")])
def test_a_file_whose_shapes_were_skipped_is_not_empty(dest, drawn, shape):
    (drawn / "a2.geojson").write_text(geojson(shape))
    (drawn / "b2.geojson").write_text(geojson())
    _, labels = index(dest, drawn, background="normal")
    assert set(labels[TUMOUR].values()) == {""}
    assert set(labels["centre-b/b2.tiff"].values()) == {"normal"}


def test_annotated_only_keeps_classes_regions_and_masks(dest, drawn):
    (drawn / "a1.geojson").write_text(geojson(feature(square(0, 0, 80), name="Stroma")))
    (drawn / "a2.geojson").write_text(geojson(feature(square(64, 64, 80), name="Region*")))
    mask = np.zeros((75, 100), np.uint8)
    mask[32:48, 16:36] = 3
    for name in ("b1_mask.png", "a1.png"):  # The polygons of a1 win over its mask.
        Image.fromarray(mask).save(drawn / name)
    notices, labels = index(dest, drawn, annotated_only=True, rename={"3": "gland", "9": "rare"})
    assert labels == {
        NORMAL: {(0, 0): "Stroma"},
        TUMOUR: {(1, 1): "tumour"},
        "centre-b/b1.tiff": {(1, 2): "gland"},
    }
    assert "69 tiles lie outside" in notices
    assert "5 slides" in notices.splitlines()[-1]
    assert "no annotation is of class '9'" in notices
    assert "no whole tile" not in notices


def test_masks_beside_their_slides_are_not_slides_and_slides_are_not_masks(tmp_path, caplog):
    for name, seed in (("a", 0), ("b", 1)):
        put_slide(tmp_path / f"source/{name}.tiff", seed=seed)
    mask = np.zeros((300, 400), np.uint8)
    mask[:64, :65] = 255
    Image.fromarray(mask).save(tmp_path / "source/a_mask.tif")
    build_dataset(tmp_path / "source", dest := tmp_path / "dest", method="macenko")
    assert "1 image ('a_mask.tif') is left out as a label mask" in caplog.text
    _, labels = index(dest, tmp_path / "source", background="normal")
    assert other_than("normal", labels["a.tiff"]) == {(0, 0): "255", (1, 0): ""}
    assert set(labels["b.tiff"].values()) == {""}


def test_an_ndpa_file_labels_its_slide(tmp_path):
    (source := tmp_path / "source").mkdir()
    write_ndpi(source / "a.ndpi", {0: field(size=(512, 256))}, offset=(5_000_000, -70_000))
    (source / "a.ndpi.ndpa").write_text(ndpa(("Tumor", *freehand(square(5_016_000, -86_000, 16_000)))))
    build_dataset(source, dest := tmp_path / "dest", method="macenko")
    assert other_than("", index(dest, source)[1]["a.ndpi"]) == {(5, 1): "Tumor"}


def test_geojson_is_refused_for_a_czi_of_several_scenes(tmp_path, drawn):
    pytest.importorskip("pylibCZIrw")
    from tests.support.slide_files.czis import write_czi

    (source := tmp_path / "source").mkdir()
    write_czi(source / "one.czi", [(field(), -900, 70, {"scene": 0})])
    write_czi(source / "two.czi", [(field(seed=n), 500 * n, 0, {"scene": n - 1}) for n in (1, 2)])
    build_dataset(source, dest := tmp_path / "dest", method="macenko")
    for name in ("one", "two"):
        (drawn / f"{name}.geojson").write_text(geojson(feature(square(64, 0, 64), name="Pen")))
    assert "several scenes" in write_tiles(dest, size=64, annotations=drawn).failures["two.czi"]
    assert other_than("", index(dest, drawn)[1]["one.czi"]) == {(1, 0): "Pen"}
    with pytest.raises(SetupError, match=r"two\.czi: it has several scenes"):
        review(str(dest), masks=str(drawn))
    assert review(str(dest), masks=str(drawn / "one.geojson")).changes[0].change == "masks edited"


def test_the_user_is_told_that_remembered_annotations_overrule_a_target(dest, drawn):
    (drawn / "a2.xml").write_text(asap(("Tumor", square(0, 0, 64))))
    assert "--target" not in index(dest, drawn)[0]
    assert any("not from --target Grade" in notice for notice in write_tiles(dest, target="grade").notices)
    write_tiles(dest, annotations="")
    assert set(read_index(dest).label) == {"1", "2"}
