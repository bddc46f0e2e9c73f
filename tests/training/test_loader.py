import numpy as np
import pytest

from stainops import TileDataset
from stainops.tiles.indexer import write_tiles
from tests.support.cohort import max_difference, read_index, read_level, tile_at
from tests.support.datasets import build_dataset

torch = pytest.importorskip("torch")


def loader(dataset, context, workers=2, **options):
    return torch.utils.data.DataLoader(
        dataset, batch_size=8, num_workers=workers, multiprocessing_context=context, timeout=200, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["normalized", "none"])
def test_forked_workers_read_from_s3_after_the_parent_has(source, tmp_path, s3, bucket, outputs):
    build_dataset(source, local := tmp_path / "local", method="macenko")
    write_tiles(local, size=64)
    rows = read_index(local)
    whole = {slide_id: read_level(local, slide_id) for slide_id in set(rows.slide_id)}
    expected = np.stack([tile_at(whole[row.slide_id], row.x, row.y, 64) for row in rows.itertuples()])

    s3.upload(source, f"{bucket}/source")
    build_dataset(f"{bucket}/source", f"{bucket}/dest", outputs=outputs, method="macenko")
    write_tiles(f"{bucket}/dest", size=64)
    dataset = TileDataset(f"{bucket}/dest")
    assert (
        max_difference(np.stack([image for image, _ in dataset.__getitems__([0, -1])]), expected[[0, -1]])
        == 0
    )
    assert max_difference(torch.cat([images for images, _ in loader(dataset, "fork")]).numpy(), expected) == 0
    assert max_difference(dataset[1][0], expected[1]) == 0


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_new_epoch_reaches_persistent_workers(built, context):
    dataset = TileDataset(built(), augment=True, tiles=read_index(built())[::20])
    batches = loader(dataset, context, workers=1, persistent_workers=True)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        images, labels = map(torch.cat, zip(*batches, strict=True))
        assert np.array_equal(images, [image for image, _ in dataset])
        assert labels.dtype == torch.int64
        assert np.array_equal(labels, dataset.labels)


def test_workers_that_start_afresh_each_epoch_draw_anew_without_being_told(built):
    forked, alone = (TileDataset(built(), augment=True, tiles=read_index(built())[::20]) for _ in range(2))
    epochs = [torch.cat([images for images, _ in loader(forked, "fork")]).numpy() for _ in range(2)]
    assert max_difference(*epochs) > 2
    assert np.array_equal(epochs, [[image for image, _ in alone] for _ in range(2)])
