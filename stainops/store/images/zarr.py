"""The writers of a slide's images as sharded OME-Zarr, with lossless compression.

`ZarrWriter` writes a whole slide: the files of a block are its shards, in their final place. `OneShardWriter`
writes a slide of patches as one level in one shard, so that more patches do not make more objects.

The zarr library only makes and parses the zarr.json documents. It works on a store in memory, because on a
real store it checks what exists before each write. It is imported only when needed, which saves a run with
nothing to do a fifth of a second.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stainops.errors import DamagedError
from stainops.formats.slide import Box
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.images.halving import halve_into
from stainops.store.images.reading import StoredImage
from stainops.store.images.shards import Checksummed, Shard, with_checksum
from stainops.store.images.writer import Damage, EncodedLevels, Files, PartsWriter, Writer, write_files
from stainops.store.layout import (
    BLOCK_CHUNKS,
    BLOSC_BLOCK_BYTES,
    CHUNK,
    COMPRESSION_LEVEL,
    COMPRESSOR,
    Block,
    Cell,
    Layout,
    PixelFormat,
    Planes,
)
from stainops.store.records import Record, image_attributes

_SHARDS_AT_ONCE = 4  # This limits how many shards are in memory while they are checked.


class ZarrWriter(Writer):
    """The writer of one OME-Zarr pyramid, in which each block writes one shard for each of its levels."""

    @cached_property
    def image(self) -> StoredImage:
        return StoredImage(self.place.parent, self.record, self.layout, self.pixels)

    @property
    def workspace(self) -> Location:
        return self.place.parent

    def files(self, block: Block) -> list[Location]:
        return [self.image.shard(block, level).file for level in self.layout.levels_of(block)]

    def encode(self, chunk: Planes, box: Box) -> bytes:
        return self.pixels.compress(chunk)

    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        shards = {level: self.image.shard(block, level) for level in levels}
        return {shard.file: shard.assemble(levels[level]) for level, shard in shards.items()}

    def coarse_chunk(self, block: Block) -> Planes:
        level = self.layout.levels_of(block)[-1]
        width, height = self.layout.size(level)
        x, y = 2 * CHUNK * block.column, 2 * CHUNK * block.row
        box = Box(x, y, min(2 * CHUNK, width - x), min(2 * CHUNK, height - y))
        coarse = self.pixels.blank()
        halve_into(self.image.read(level, box), box.width, box.height, coarse, 0, 0)
        return coarse

    def finish(self) -> None:
        self.update_metadata()

    def update_metadata(self) -> None:
        write_files({file: [content] for file, content in self._documents().items()})

    def written_chunks(self) -> dict[int, Mask]:
        present = {entry.location for entry in self.place.entries()}
        whole = replace(self.layout, kept=np.ones_like(self.layout.kept))
        written = {level: np.zeros_like(whole.kept_at(level)) for level in range(whole.levels)}

        def note_chunks(block: Block, level: int) -> None:
            if (shard := self.image.shard(block, level)).file in present:
                with suppress(DamagedError):
                    for cell in whole.chunks(block, level):
                        written[level][cell] = shard.holds(cell)

        self.place.each(lambda shard: note_chunks(*shard), whole.shards())
        return written

    def find_damage(self, *, quick: bool) -> list[Damage]:
        found = self.place.each(lambda item: _check_document(*item), self._documents().items())
        return [*filter(None, found), *self._damaged_shards(quick=quick)]

    def _damaged_shards(self, *, quick: bool) -> list[Damage]:
        present = {entry.location for entry in self.place.entries()}

        def check_shard(block: Block, level: int) -> Damage | None:
            shard = self.image.shard(block, level)
            if shard.file not in present:
                return Damage(shard.file, "it is missing", [block])
            try:
                if not quick:
                    deque(shard.read_whole(self.layout.chunks(block, level)), maxlen=0)
            except DamagedError as error:
                return Damage(shard.file, str(error), [block])
            return None

        found, shards = [], self.layout.shards()
        for start in range(0, len(shards), _SHARDS_AT_ONCE):
            batch = shards[start : start + _SHARDS_AT_ONCE]
            found += self.place.each(lambda shard: check_shard(*shard), batch)
        return [damage for damage in found if damage]

    def _documents(self) -> dict[Location, bytes]:
        """Return the zarr.json files that the image should have, with their content."""
        documents = _metadata_documents(self.record, self.layout, self.pixels)
        return {self.place / key: content for key, content in documents.items()}


class OneShardWriter(PartsWriter, ZarrWriter):
    """The writer of the OME-Zarr image of a slide of patches, which is one level in a single shard."""

    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        part = self._part(block)
        return {part.file: part.assemble(levels[0])}

    def coarse_chunk(self, block: Block) -> Planes:
        return self.pixels.blank(1, 1)  # There is no coarser level, so this is a placeholder.

    def finish(self) -> None:
        if any(self.workspace.entries()):  # There are no parts when only the zarr.json files are repaired.
            self._shard.file.write_stream(self._shard.stream(self._chunks_of_parts()))
        self.update_metadata()

    def written_chunks(self) -> dict[int, Mask]:
        assert self.record.mosaic
        return {0: self.record.mosaic.stored_chunks(CHUNK)}

    def _damaged_shards(self, *, quick: bool) -> list[Damage]:
        shard, blocks = self._shard, self.layout.all_blocks()
        try:
            if (entry := shard.file.entry()) is None:
                raise DamagedError("it is missing")
            if not quick and entry.size != shard.length:
                raise DamagedError("its length is wrong")
            for block in () if quick else blocks:
                deque(shard.read(self.layout.chunks(block, 0)), maxlen=0)
        except DamagedError as error:
            return [Damage(shard.file, str(error), blocks)]
        return []

    @property
    def _shard(self) -> Shard:
        return self.image.shard(self.layout.top, 0)

    @property
    def _name(self) -> str:
        return self.pixels.name

    def _part_format(self, block: Block) -> tuple[str, tuple[int, int]]:
        return f"{self._name}/parts/{block.name}", (BLOCK_CHUNKS, BLOCK_CHUNKS)

    def _chunks_of_parts(self) -> Iterator[tuple[Cell, Checksummed]]:
        for block in self.layout.all_blocks():
            cells = self.layout.chunks(block, 0)
            with self._open_part(block) as part:
                yield from zip(cells, map(with_checksum, part.read_whole(cells)), strict=True)


def _metadata_documents(record: Record, layout: Layout, pixels: PixelFormat) -> dict[str, bytes]:
    """Return the zarr.json of an image's group and of each level, by path relative to the image's folder."""
    import zarr
    from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec

    blosc = BloscCodec(
        cname=COMPRESSOR, clevel=COMPRESSION_LEVEL, shuffle="bitshuffle", blocksize=BLOSC_BLOCK_BYTES
    )
    sharding = ShardingCodec(
        chunk_shape=(pixels.channels, CHUNK, CHUNK),
        codecs=[BytesCodec(endian="little"), blosc, Crc32cCodec()],
        index_location="end" if record.conventions.is_sealed else "start",
    )
    store: dict[str, Any] = {}
    group = zarr.create_group(store, zarr_format=3, attributes=image_attributes(record, pixels.name))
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


def _check_document(file: Location, expected: bytes) -> Damage | None:
    """Return the damage to a zarr.json, if any. It is parsed, as releases of zarr format it differently."""
    found = file.read_if_present() or b""
    with suppress(ValueError, KeyError, TypeError, AttributeError, FileNotFoundError):
        if found == expected or _parse_metadata(found) == _parse_metadata(expected):
            return None
    return Damage(file, "it is missing or altered")


def _parse_metadata(content: bytes) -> Any:
    import zarr
    from zarr.buffer.cpu import Buffer

    return zarr.open({"zarr.json": Buffer.from_bytes(content)}, mode="r", zarr_format=3).metadata
