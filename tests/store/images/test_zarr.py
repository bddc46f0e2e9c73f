"""What a run writes, as plain zarr and an independent validator see it."""

import json

import numpy as np
import pytest
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models.v05 import Image

from stainops.errors import DamagedError, SetupError
from stainops.formats.slide import Box
from stainops.store.dataset import Dataset
from stainops.store.images.reading import stored_images
from stainops.synthetic import CENTRES, write_slide
from tests.support.archives import field, islands, put_slide
from tests.support.datasets import build_dataset

WIDTH, HEIGHT = 8461, 4337  # primes: three blocks by two
# Across the corner of four blocks, in the first corner, and in the ragged last one.
CORNERS = [(3900, 3950), (0, 0), (WIDTH - 400, HEIGHT - 300)]
OUTPUTS = ["concentrations", "normalized"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    rgb = islands(WIDTH, HEIGHT, CORNERS)
    (folder / "in").mkdir()
    write_slide(folder / "in/a.tiff", rgb, mpp=0.5, tile=240, compression="zlib")
    build_dataset(folder / "in", folder / "out", match="p99")
    return rgb, folder / "out", zarr.open_group(folder / "out/slides/a.tiff.zarr", mode="r")


def formula(rgb, group, dest):
    profile = group.attrs["stainops"]["profile"]
    reference = json.loads((dest / "dataset.json").read_text())["reference"]
    density = np.maximum(-np.log10(np.maximum(rgb, 1) / np.array(profile["white"])), 0)
    concentrations = density @ np.linalg.pinv(profile["matrix"]).T
    scaled = concentrations * reference["p99"] / profile["p99"]
    return concentrations, np.minimum(255 * 10 ** -(scaled @ np.transpose(reference["matrix"])), 255)


@pytest.mark.parametrize(("x", "y"), CORNERS)
def test_tissue_is_stored_as_the_formula_gives_it(written, x, y):
    rgb, dest, group = written
    concentrations, normalized = formula(rgb[y : y + 300, x : x + 400], group, dest)
    stored = [np.moveaxis(group[f"{name}/0"][:, y : y + 300, x : x + 400], 0, -1) for name in OUTPUTS]
    np.testing.assert_allclose(stored[0], concentrations, atol=0.002, rtol=0)
    np.testing.assert_allclose(stored[1], normalized, atol=2, rtol=0)


@pytest.mark.parametrize(("name", "tolerance"), [("concentrations", 0.002), ("normalized", 0.5)])
def test_each_level_is_the_mean_of_the_one_above(written, name, tolerance):
    image = written[2][name]
    assert image["0"].shape[1:] == (HEIGHT, WIDTH)
    assert sorted(image.array_keys()) == list("012345")
    for level in range(5):
        finer = image[str(level)][-1]
        even = np.pad(finer, [(0, n % 2) for n in finer.shape], "edge").astype(np.float32)
        mean = (even[::2, ::2] + even[1::2, ::2] + even[::2, 1::2] + even[1::2, 1::2]) / 4
        assert abs(image[str(level + 1)][-1] - mean).max() <= tolerance


def test_glass_is_left_unwritten_and_reads_as_glass(written):
    _, dest, group = written
    shards = dest / "slides/a.tiff.zarr/normalized"
    assert sum(path.stat().st_size for path in (shards / "0").rglob("*")) < 3 * 3 * 400 * 300 * 1.5
    assert [path.name for path in (shards / "4/c/0/0").iterdir()] == ["0"]  # the blocks were merged
    assert (group["normalized/0"][:, 1500:2500, 1500:6000] == 255).all()
    assert (group["concentrations/0"][:, 1500:2500, 1500:6000] == 0).all()


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_validator_accepts_the_image_with_its_scale(written, name):
    attributes = Image.from_zarr(written[2][name]).ome_attributes
    [multiscale] = attributes.multiscales
    assert [axis.unit for axis in multiscale.axes] == [None, "micrometer", "micrometer"]
    scale, translation = multiscale.datasets[2].coordinateTransformations
    assert scale.scale == pytest.approx([1, 2, 2])
    assert translation.translation == pytest.approx([0, 0.75, 0.75])
    assert len(written[2][name].attrs["ome"]["omero"]["channels"]) == written[2][f"{name}/0"].shape[0]


def test_a_viewer_that_is_given_the_slide_shows_the_normalised_image(written):
    _, dest, group = written
    [multiscale] = Image.from_zarr(group).ome_attributes.multiscales
    [node] = Reader(parse_url(dest / "slides/a.tiff.zarr"))()
    assert len(node.data) == len(multiscale.datasets) == 6
    assert (node.data[5].compute() == group["normalized/5"][:]).all()
    assert group["normalized/0"].metadata.codecs[0].to_dict()["configuration"]["index_location"] == "end"


def test_our_reader_agrees_with_zarr(written):
    _, dest, group = written
    dataset = Dataset.open(dest)
    plan = dataset.finished_plan("a.tiff")
    for name, image in stored_images(dataset.folder("a.tiff"), plan).items():
        for level, (x, y, width, height) in [(0, (3801, 3903, 700, 400)), (4, (0, 0, 529, 272))]:
            expected = group[f"{name}/{level}"][:, y : y + height, x : x + width]
            assert (image.read(level, Box(x, y, width, height)) == expected).all()


def test_our_reader_takes_neither_a_lost_shard_for_glass_nor_a_partial_slide_for_whole(tmp_path):
    put_slide(tmp_path / "in/a.tiff")
    dataset = build_dataset(tmp_path / "in", tmp_path / "out")
    plan, folder = dataset.finished_plan("a.tiff"), dataset.folder("a.tiff")
    (folder / "concentrations/0/c/0/0/0").delete()
    with pytest.raises(DamagedError, match="missing"):
        stored_images(folder, plan)["concentrations"].read(0, Box(0, 0, 9, 9))
    (folder / "zarr.json").delete()
    with pytest.raises(SetupError, match="no finished slide"):
        dataset.finished_plan("a.tiff")


def test_fat_faint_tissue_and_a_small_fragment_are_all_written(tmp_path):
    white = CENTRES["centre-a"].white
    rgb = islands(5000, 2500, [(100, 100), (500, 100)])
    rgb[1500:1600, 4300:4400] = field()[:100, :100]  # 50 µm
    rgb[1800:2100, 600:1000] = white * (field() / white) ** 0.1
    rgb[300:1201, 2500:3401][::180] = rgb[300:1201, 2500:3401][:, ::180] = (215, 150, 195)
    rgb[301:1202, 2501:3402][::180] = rgb[301:1202, 2501:3402][:, ::180] = (215, 150, 195)  # walls of 1 µm
    (tmp_path / "in").mkdir()
    write_slide(tmp_path / "in/a.tiff", rgb, compression="zlib")
    build_dataset(tmp_path / "in", tmp_path / "out")
    group = zarr.open_group(tmp_path / "out/slides/a.tiff.zarr", mode="r")
    stained = (rgb != white.astype(np.uint8)).any(axis=-1)
    expected, _ = formula(rgb[stained], group, tmp_path / "out")
    np.testing.assert_allclose(group["concentrations/0"][:][:, stained].T, expected, atol=0.002, rtol=0)


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({"outputs": "normalized"}, {"normalized": (3, 300, 400)}),
        ({"outputs": "concentrations", "residual": True}, {"concentrations": (3, 300, 400)}),
        ({"outputs": "none"}, {}),
        ({"mpp": 1.25}, {"concentrations": (2, 120, 160), "normalized": (3, 120, 160)}),
    ],
)
def test_the_recipe_decides_what_is_stored(tmp_path, settings, shapes):
    put_slide(tmp_path / "in/a.tiff")
    build_dataset(tmp_path / "in", tmp_path / "out", **settings)
    group = zarr.open_group(tmp_path / "out/slides/a.tiff.zarr", mode="r")
    assert {name: image["0"].shape for name, image in group.groups()} == shapes
    assert group.attrs["stainops"]["mpp"] == pytest.approx(settings.get("mpp", 0.5))
    assert all(image["0"][:].std() > 0 for _, image in group.groups())


@pytest.mark.parametrize("method", ["scan", "ruifrok"])
def test_the_method_decides_the_concentrations(tmp_path, method):
    put_slide(tmp_path / "in/a.tiff", compression="zlib")
    dataset = build_dataset(tmp_path / "in", tmp_path / "out", method=method)
    group = zarr.open_group(tmp_path / "out/slides/a.tiff.zarr", mode="r")
    expected, _ = formula(field(), group, tmp_path / "out")
    stored = np.moveaxis(group["concentrations/0"][:], 0, -1)
    np.testing.assert_allclose(stored, expected.clip(0) if method == "scan" else expected, atol=0.002, rtol=0)
    assert dataset.manifest.reference.method == group.attrs["stainops"]["profile"]["method"] == method
