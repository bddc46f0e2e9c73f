"""Released datasets hold hashes of the `repr` that Python 3.11 gave, so `digest` must agree with those."""

import hashlib
import unicodedata

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stainops.digests import digest

CHARACTERS = [
    letter
    for letter in map(chr, range(0x110000))
    if unicodedata.ucd_3_2_0.category(letter) != "Cn" or "\u2000" <= letter <= "\u2064"
]
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab'\"\\\n é\xa0\udc80")
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=8)


@given(st.lists(VALUES, max_size=3))
def test_it_is_the_digest_that_released_datasets_hold(values):
    assert digest(values, "sha256") == hashlib.sha256(repr(values).encode()).hexdigest()


def test_every_character_is_written_as_it_was():
    assert digest(CHARACTERS) == hashlib.blake2b(repr(CHARACTERS).encode(), digest_size=12).hexdigest()


def test_a_numpy_float_has_the_digest_of_its_value():
    assert digest(("a", np.float64(0.25))) == digest(("a", 0.25)) != digest(("a", 0.5))
