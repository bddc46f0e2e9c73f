import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops import open_slide
from stainops.errors import DamagedError, SetupError
from tests.support.cohort import LARGE, read_level


@pytest.fixture(scope="module")
def pair(built):
    return open_slide(built(), LARGE).normalized[1], read_level(built(), LARGE, level=1)


def along(length):
    return st.slices(length) | st.integers(-length, length - 1)


@given(st.tuples(along(3), along(552), along(2351)), st.integers(0, 3))
def test_indexing_is_numpys(pair, key, axes):
    lazy, whole = pair
    assert np.array_equal(lazy[key[:axes]], whole[key[:axes]])
    assert np.array_equal(lazy[..., *key[axes:]], whole[..., *key[axes:]])


@pytest.mark.parametrize("outputs", ["concentrations,normalized", "none"])
@pytest.mark.parametrize("output", ["normalized", "concentrations"])
def test_every_level_is_what_zarr_reads(built, outputs, output):
    pyramid = getattr(pickle.loads(pickle.dumps(open_slide(built(outputs), LARGE))), output)
    assert len(pyramid) == 5
    for level, array in enumerate(pyramid):
        expected = read_level(built(), LARGE, output, level)
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        assert np.array_equal(np.asarray(array), expected)


def test_dask_gets_the_same_pixels_in_blocks(pair, built):
    lazy, whole = pair
    blocks = lazy.to_dask(chunk=1024)
    assert (blocks.numblocks, blocks.dtype) == ((1, 1, 3), whole.dtype)
    assert np.array_equal(blocks[[2, 0], ::3].compute(), whole[[2, 0], ::3])
    slide = open_slide(built(), LARGE)
    assert len({level.to_dask().name for level in (*slide.normalized, *slide.concentrations)}) == 10


def test_a_flipped_byte_is_noticed(dest):
    shard = dest / f"slides/{LARGE}.zarr/normalized/0/c/0/0/1"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DamagedError, match="checksum"):
        open_slide(dest, LARGE).normalized[0][:]


def test_a_slide_without_its_record_does_not_open(dest):
    (dest / f"slides/{LARGE}.zarr/zarr.json").unlink()
    with pytest.raises(SetupError, match="no finished slide"):
        open_slide(dest, LARGE)
