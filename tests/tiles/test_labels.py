import json
import shutil
import tracemalloc

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from skimage.draw import polygon2mask

from stainops.archive.names import find_annotation_files
from stainops.errors import SetupError
from stainops.slides.annotations.coverage import Coverage, Squares
from stainops.slides.annotations.drawing import Annotation, Drawing, areas_by_class
from stainops.slides.annotations.formats import read_drawing
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.synthetic import write_slide
from stainops.tiles.indexer import write_tiles
from tests.support.archives import field
from tests.support.cohort import LARGE, read_index
from tests.support.datasets import build_dataset
from tests.support.drawings import asap, feature, geojson, square

OUTLINE = [(70, 50), (900, 130), (820, 700), (400, 520), (110, 690)]
HOLE = [(330, 170), (640, 190), (600, 430), (350, 400)]


def areas(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    regions = read_drawing(Location.parse(path).entry()).areas
    return {label: shape.area for label, shape in areas_by_class(regions).items()}


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    """A slide scanned at 0.5 µm and stored at 0.8."""
    folder = tmp_path_factory.mktemp("coarse")
    write_slide(folder / "source/a.tiff", field(size=(1024, 768)))
    build_dataset(folder / "source", folder / "dest", mpp=0.8, method="macenko")
    return folder / "dest"


@pytest.mark.parametrize("mpp", [0.8, 2])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.geojson", geojson(feature(OUTLINE, HOLE))), ("a.xml", asap(("_0", OUTLINE), ("_2", HOLE)))],
    ids=["qupath", "asap"],
)
def test_labels_match_a_raster_of_the_source_at_other_resolutions(coarse, tmp_path, name, content, mpp):
    (tmp_path / name).write_text(content)
    write_tiles(coarse, size=16, mpp=mpp, min_tissue=0, annotations=tmp_path, background="normal")
    tiles = read_index(coarse)
    outline, hole = (polygon2mask((1024, 768), np.subtract(ring, 0.5)) for ring in (OUTLINE, HOLE))
    side, starts = 16 * mpp / 0.5, zip(tiles.x * 1.6, tiles.y * 1.6, strict=True)
    tumour = outline & ~hole
    truth = np.array(
        [tumour[round(x) : round(x + side), round(y) : round(y + side)].mean() for x, y in starts]
    )
    is_tumour, is_normal = tiles.label == "Tumor", tiles.label == "normal"
    assert np.abs(tiles.label_share - truth)[is_tumour].max() < 0.04
    assert is_tumour[truth > 0.54].all()
    assert truth[is_normal].max() == 0
    assert is_normal[truth == 0].mean() > 0.98  # The raster misses corners that are smaller than a pixel.
    assert tiles.label_share.min() >= 0.5


@given(st.lists(st.tuples(st.sampled_from("ab"), *[st.integers(0, 30)] * 2), max_size=8))
def test_nested_and_overlapping_squares_label_as_if_painted_largest_first(squares):
    canvas, regions = np.full((64, 64), "-"), []
    for number, (label, x, y) in enumerate(squares):
        side = 30 - 3 * number
        canvas[y : y + side, x : x + side] = label
        regions.append(Annotation(label, shapely.box(x, y, x + side, y + side)))
    ys, xs = (axis.ravel() for axis in np.mgrid[:64:8, :64:8])
    coverage = Coverage.of_drawing(Drawing(regions[::-1], 0, "pixels"), Squares(xs, ys, 8), "-")
    names, codes, *_ = coverage.labels("-", 0.7)
    for x, y, code in zip(xs, ys, codes, strict=True):
        least = {"a": 0.7, "b": 0.7, "-": 1}
        expected = [name for name in least if (canvas[y : y + 8, x : x + 8] == name).mean() >= least[name]]
        assert [names[code]] == (expected or [None])


def test_an_island_in_a_hole_stays(tmp_path):
    nested = asap(("Tumor", square(0, 0, 100)), ("Exclusion", square(10, 10, 50)), ("_1", square(20, 20, 10)))
    assert areas(tmp_path / "a.xml", nested) == {"Tumor": 100**2 - 50**2 + 10**2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", json.dumps([feature(square(0, 0, 10))])),
        ("single.geojson", json.dumps(feature(square(0, 0, 10)))),
        ("bom.geojson", geojson(feature(square(0, 0, 10))).encode("utf-8-sig")),
        ("utf16.geojson", geojson(feature(square(0, 0, 10))).encode("utf-16")),
        ("named.geojson", geojson(feature(square(0, 0, 10), name=" Tumor "))),
        ("cells.geojson", geojson(feature(square(0, 0, 10)), feature(square(0, 0, 5), objectType="cell"))),
        ("crossed.geojson", geojson(feature([(0, 0), (20, 10), (20, 0), (0, 10)]))),
        ("commas.xml", asap(("Tumor", [("0,5", 0), ("10,5", 0), ("10,5", 10), ("0,5", 10)]))),
        ("UPPER.XML", asap(("_0", square(0, 0, 10))).encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert areas(tmp_path / name, content) == {"Tumor": 100}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.geojson", geojson(feature(OUTLINE))[:-9], "QuPath GeoJSON"),
        ("a.geojson", geojson(feature([(0, 0), (float("nan"), 5), (9, 9)])), "coordinate"),
        ("a.json", '{"tumor": []}', "'type' is missing"),
        ("a.json", "[" * 100_000, "nesting"),
        ("a.xml", "<session><Annotation/></session>", "not <ASAP_Annotations>"),
        ("a.xml", "", "ASAP, Aperio or NDPA XML"),
        ("a.json", geojson(feature(OUTLINE, name="Tumor\0")), "not text"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(SetupError, match=f"{name}.*{cause}"):
        areas(tmp_path / name, content)


def test_files_are_matched_to_one_slide_or_refused(tmp_path):
    for name in ("a.svs.geojson", "b.xml", "._b.xml", "z.xml"):
        (tmp_path / name).touch()
    files, strays = find_annotation_files(Location.parse(tmp_path), ["x/a.svs", "x/b.ome.tif", "x/c.svs"])
    assert {slide: file.location.name for slide, file in files.items()} == {
        "x/a.svs": "a.svs.geojson",
        "x/b.ome.tif": "b.xml",
    }
    assert strays == ["z.xml"]
    with pytest.raises(SetupError, match="fits both"):
        find_annotation_files(Location.parse(tmp_path), ["x/a.svs", "y/a.svs"])


def test_beside_polygons_only_the_background_label_holds_for_a_whole_slide(dest, tmp_path):
    (folder := tmp_path / "drawn").mkdir()
    (folder / "large.xml").write_text(asap(("_0", square(0, 0, 128))))
    result = write_tiles(dest, size=64, annotations=folder, background="normal", rename={"Tumor": "tumour"})
    tiles = read_index(dest)
    large, others = tiles[tiles.slide_id == LARGE], tiles[tiles.slide_id != LARGE]
    assert ((large.label == "tumour") == ((large.x < 128) & (large.y < 128))).all()
    assert (others.label.isna() == (others.slide_label == "tumour")).all()
    assert "3 slides" in result.notices[-1]


def test_classes_that_differ_only_in_case_are_pointed_out(dest, tmp_path):
    (folder := tmp_path / "drawn").mkdir()
    (folder / "a1.xml").write_text(asap(("Tumor", square(0, 0, 99)), ("tumor", square(100, 0, 99))))
    assert "'Tumor', 'tumor' differ" in write_tiles(dest, annotations=folder).notices[0]


def test_polygons_that_miss_their_slide_fail_it(dest, tmp_path):
    (folder := tmp_path / "drawn").mkdir()
    (folder / "a1.xml").write_text(asap(("_0", square(5000, 5000, 128))))
    assert "outside" in write_tiles(dest, annotations=folder).failures["centre-a/a1.tiff"]


def test_an_ignored_region_costs_its_tiles_and_nothing_else(dest, tmp_path):
    before = read_index(dest)
    (folder := tmp_path / "drawn").mkdir()
    regions = feature(square(64, 64, 100), name="Ignore*"), feature(square(0, 0, 300), name="Region*")
    (folder / "a1.geojson").write_text(geojson(*regions))
    assert (
        "4 tiles touch an area of class Ignore*" in write_tiles(dest, size=64, annotations=folder).notices[0]
    )
    under = (before.slide_id == "centre-a/a1.tiff") & before.x.isin([64, 128]) & before.y.isin([64, 128])
    assert under.sum() == 4
    assert read_index(dest).equals(before[~under].reset_index(drop=True))


def test_qupath_counts_from_the_bounds_and_asap_from_the_corner(coarse, tmp_path):
    dataset = Dataset.open(shutil.copytree(coarse, dest := tmp_path / "dest"))
    dataset.write_record(dataset.record("a.tiff").replace(origin=(512, 256)))
    files = {"a.geojson": geojson(feature(square(0, 0, 128))), "a.xml": asap(("_0", square(512, 256, 128)))}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        write_tiles(dest, reset=True, size=80, min_tissue=0, annotations=tmp_path / name)
        assert read_index(dest).query("label == 'Tumor'")[["x", "y"]].values.tolist() == [[320, 160]]


def test_detections_take_no_memory(tmp_path):
    cell = feature([(n, n * n % 97) for n in range(1000, 1030)], objectType="cell")
    content = geojson(feature(square(0, 0, 10)), *[cell] * 2000)
    (tmp_path / "a.geojson").write_text(content)
    tracemalloc.start()
    drawing = read_drawing(Location.parse(tmp_path / "a.geojson").entry())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(drawing.areas), drawing.skipped) == (1, 2000)
    assert peak < 3 * len(content)


def test_a_shape_past_the_limit_is_refused_before_it_is_parsed(tmp_path):
    with pytest.raises(SetupError, match="2,000,000 vertices"):
        areas(tmp_path / "a.json", '{"type": "Polygon", "coordinates": [[' + "[1,2]," * 2_000_002)
