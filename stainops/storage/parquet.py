"""Parquet to and from bytes."""

import pyarrow as pa
import pyarrow.parquet as pq


def open_parquet(content: bytes) -> pq.ParquetFile:
    """Arrow gets a copy: if one of its threads frees Python's bytes during exit, the process aborts."""
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pq.ParquetFile(copy.getvalue())


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()
