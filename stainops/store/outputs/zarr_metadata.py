"""The zarr.json documents of one image, as zarr writes and reads them.

zarr works on a store in memory, since on a real one it asks what exists before each write. It is imported
only when it is needed, which saves a run with nothing to do a fifth of a second.
"""

from typing import Any

from stainops.store import ome
from stainops.store.layout import CHUNK, Layout
from stainops.store.pixels import BLOCK_BYTES, COMPRESSOR, EFFORT, Pixels
from stainops.store.records import Record


def documents(record: Record, layout: Layout, pixels: Pixels) -> dict[str, bytes]:
    """By key under the image's folder."""
    import zarr
    from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec

    blosc = BloscCodec(cname=COMPRESSOR, clevel=EFFORT, shuffle="bitshuffle", blocksize=BLOCK_BYTES)
    sharding = ShardingCodec(
        chunk_shape=(pixels.channels, CHUNK, CHUNK),
        codecs=[BytesCodec(endian="little"), blosc, Crc32cCodec()],
        index_location="end" if record.format_version > 1 else "start",
    )
    store: dict[str, Any] = {}
    group = zarr.create_group(store, zarr_format=3, attributes=ome.image_attributes(record, pixels.name))
    for level in range(layout.levels):
        width, height = layout.size(level)
        group.create_array(
            str(level),
            shape=(pixels.channels, height, width),
            dtype=pixels.dtype,
            fill_value=pixels.glass,
            dimension_names=["c", "y", "x"],
            chunks=(pixels.channels, *(CHUNK * chunks for chunks in layout.shard_shape(level))),
            serializer=sharding,
            compressors=None,
        )
    return {key: content.to_bytes() for key, content in store.items()}


def mean_the_same(found: bytes, expected: bytes) -> bool:
    """Releases of zarr spell one document in different ways."""
    try:
        return found == expected or _parsed(found) == _parsed(expected)
    except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError):
        return False


def _parsed(content: bytes) -> Any:
    import zarr
    from zarr.buffer.cpu import Buffer

    return zarr.open({"zarr.json": Buffer.from_bytes(content)}, mode="r", zarr_format=3).metadata
