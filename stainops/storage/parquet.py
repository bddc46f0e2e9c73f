"""Convert between Parquet files held as bytes and Arrow's objects."""

import pyarrow as pa
import pyarrow.parquet as pq


def open_parquet(content: bytes) -> pq.ParquetFile:
    """Open a Parquet file from its bytes.

    Arrow is given a copy, because the process aborts if one of Arrow's threads frees a Python object during
    exit.
    """
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pq.ParquetFile(copy.getvalue())


def parquet_bytes(table: pa.Table) -> bytes:
    """Return a table as the bytes of a zstd-compressed Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()
