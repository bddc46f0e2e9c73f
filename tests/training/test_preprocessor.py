import shutil

import numpy as np
import pytest

from stainops import Preprocessor, StainJitter, TileDataset, write_tiles
from stainops.errors import RejectedError, SetupError
from stainops.synthetic import write_slide
from tests.support.archives import islands, put_slide
from tests.support.cohort import LARGE, max_difference, read_index
from tests.support.datasets import build_dataset


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("resampled") / "source/a.tiff"
    write_slide(path, islands(2101, 703, [(0, 0), (390, 100), (1701, 403)]), mpp=0.25)
    return path


@pytest.mark.parametrize("outputs", ["concentrations,normalized", "concentrations"])
def test_a_new_slide_gives_the_datasets_tiles_bit_for_bit(slide, tmp_path, outputs):
    reference = put_slide(tmp_path / "private/jones.tiff", "centre-b")
    build_dataset(slide.parent, dest := tmp_path / "dest", mpp=0.4, outputs=outputs, reference=str(reference))
    tilings = [
        {"size": 50, "stride": 60},
        {"size": 32, "mpp": 0.8},
        {"size": 20, "mpp": 1.1, "min_tissue": 0.1},
    ]
    expected = {}
    for number, tiling in enumerate(tilings):
        write_tiles(dest, name=f"v{number}", **tiling)
        Preprocessor.from_dataset(dest, f"v{number}").save(file := tmp_path / f"{number}.json")
        for output in ("normalized", "scaled", "raw") if number else ["normalized"]:
            tiles = TileDataset(dest, name=f"v{number}", output=output)
            expected[file, output] = list(tiles), [tiles.tile(n)[3:] for n in range(len(tiles))]
    shutil.rmtree(dest)

    for (file, output), (items, places) in expected.items():
        tiles = Preprocessor.load(file).tiles(slide, output=output)
        assert [tiles.tile(n)[3:] for n in range(len(tiles))] == places
        assert np.array_equal(np.concatenate(list(tiles.batches(5))), [image for image, _ in items])
        np.testing.assert_equal(tiles[-1], items[-1])
    assert "jones" not in file.read_text()


def test_a_new_slide_of_another_magnification_is_cut_at_the_datasets_scale(built, slide):
    assert Preprocessor.from_dataset(built()).tiles(slide).tile(0).span == 128


def test_what_is_no_slide_or_no_preprocessor_is_refused_by_name(built, tmp_path):
    write_slide(tmp_path / "glass.tiff", islands(400, 300, []))
    with pytest.raises(RejectedError, match=r"glass\.tiff"):
        Preprocessor.from_dataset(built()).tiles(tmp_path / "glass.tiff")
    with pytest.raises(SetupError, match="no slide or image"):
        Preprocessor.from_dataset(built()).tiles(tmp_path / "absent.svs")
    with pytest.raises(SetupError, match=r"dataset\.json is not a preprocessor"):
        Preprocessor.load(built() / "dataset.json")


def batch(dest, output, **options):
    rows = (tiles := read_index(dest))[tiles.slide_id != LARGE][::15]
    return rows, np.stack([image for image, _ in TileDataset(dest, output=output, tiles=rows, **options)])


def test_the_torch_module_is_within_a_level_on_a_batch_of_many_slides(built):
    torch = pytest.importorskip("torch")
    from stainops import open_slide

    (rows, raw), (_, normalized) = batch(built(), "raw"), batch(built(), "normalized")
    profiles = [open_slide(built(), slide_id).record.profile for slide_id in rows.slide_id]
    module = Preprocessor.from_dataset(built()).module(augment=True).eval()
    assert max_difference(module(torch.from_numpy(raw), profiles), normalized) <= 1
    assert max_difference(module(torch.from_numpy(raw[:1]), profiles[0]), normalized[:1]) <= 1
    assert module.train()(torch.from_numpy(raw).to("meta"), profiles).device.type == "meta"
    with pytest.raises(SetupError, match="uint8"):
        module(torch.from_numpy(raw) / 255, profiles)


def test_the_torch_module_draws_for_each_image_as_torchs_seed_says(built):
    torch = pytest.importorskip("torch")
    image = torch.from_numpy(TileDataset(built())[0][0])
    module = Preprocessor.from_dataset(built()).module(StainJitter(0.3, 0))
    with torch.random.fork_rng():
        first, again = (module(image.expand(8, -1, -1, -1)) for _ in map(torch.manual_seed, (1, 1)))
        later = module(image.expand(8, -1, -1, -1))
    assert first.equal(again)
    assert len({jittered.numpy().tobytes() for jittered in (*first, *later, image)}) == 17
    assert abs(first.float().mean() - image.float().mean()) < 15
