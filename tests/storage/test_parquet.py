"""Parquet from bytes."""

import sys

import pandas as pd

from stainops.storage.parquet import open_parquet


def test_arrow_keeps_no_hold_on_pythons_bytes():
    content = pd.DataFrame({"slide": ["a", "b"]}).to_parquet()
    holders = sys.getrefcount(content)
    file = open_parquet(content)
    assert sys.getrefcount(content) == holders
    assert file.read().to_pydict() == {"slide": ["a", "b"]}
