import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stainops.store.images.halving import halve
from stainops.store.layout import CHUNK, Layout, chunks_touching

sides = st.integers(1, 150_000)


@given(sides, sides, st.integers(0))
def test_every_written_chunk_of_every_level_has_exactly_one_owner(width, height, seed):
    shape = -(-height // CHUNK), -(-width // CHUNK)
    rng = np.random.default_rng(seed)
    kept = np.zeros(shape, bool)
    kept[rng.integers(0, shape[0], 20), rng.integers(0, shape[1], 20)] = True
    layout = Layout(width, height, kept)

    owned = [(level, *cell) for block, level in layout.shards() for cell in layout.chunks(block, level)]
    needed = {(level, y >> level, x >> level) for y, x in np.argwhere(kept) for level in range(layout.levels)}
    assert sorted(owned) == sorted(needed)
    assert layout.blocks(layout.top.tier) == [layout.top]
    assert max(layout.size(layout.levels - 1)) <= 512


@given(st.integers(1, 3000), st.floats(0.3, 70), st.floats(0, 1, exclude_max=True))
def test_a_speck_keeps_the_chunks_under_it_and_no_others(width, scale, position):
    content = np.zeros((1, int(np.ceil(width / scale))), bool)
    speck = int(position * content.shape[1])
    content[0, speck] = True
    [kept] = chunks_touching(content, scale, width, 1)
    left, right = speck * scale, (speck + 1) * scale
    overlap = [min(right, (i + 1) * CHUNK) - max(left, i * CHUNK) for i in range(len(kept))]
    assert all(keep == (amount > 0) for keep, amount in zip(kept, overlap, strict=True) if abs(amount) > 1e-6)


@given(st.integers(1, 41), st.integers(1, 41), st.sampled_from([("uint8", 0.5), ("float16", 0.002)]))
def test_halving_is_the_mean_of_the_pixels_that_exist(width, height, kind):
    dtype, tolerance = kind
    values = np.random.default_rng(width).integers(0, 256, (2, height, width))
    planes = (values if dtype == "uint8" else (values - 60) / 64).astype(dtype)
    means = [
        [planes[:, y : y + 2, x : x + 2].mean((1, 2), float) for x in range(0, width, 2)]
        for y in range(0, height, 2)
    ]
    np.testing.assert_allclose(halve(planes), np.moveaxis(means, -1, 0), atol=tolerance, rtol=0)


def test_halving_does_not_brighten():
    planes = np.random.default_rng(0).integers(0, 256, (3, 512, 512), np.uint8)
    assert abs(halve(planes).mean() - planes.mean()) < 0.01
