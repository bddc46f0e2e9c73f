"""The image of a slide of patches: one level in one shard, so that objects do not grow with patches.

A file has one writer, so each block leaves its chunks in a *part*, and `finish` only copies bytes.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from stainops.errors import DamagedError, MissingError
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.layout import BLOCK_CHUNKS, Block, Cell
from stainops.store.outputs.writer import Damage, EncodedLevels, Files
from stainops.store.outputs.zarr_writer import ZarrWriter
from stainops.store.pixels import Planes
from stainops.store.shards import Checksummed, Shard, seal_of, with_checksum


class OneShardWriter(ZarrWriter):
    @property
    def workspace(self) -> Location:
        return self.scratch / self.pixels.name

    def files(self, block: Block) -> list[Location]:
        return [self._part(block).file]

    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        part = self._part(block)
        return {part.file: part.assemble(levels[0])}

    def coarse_chunk(self, block: Block) -> Planes:
        return self.pixels.blank(1, 1)  # there is no coarser level

    def finish(self) -> None:
        if any(self.workspace.entries()):  # a repair of the documents alone has no parts
            self._shard.file.write_stream(self._shard.streamed(self._chunks_of_parts()))
        self.redescribe()

    def written_chunks(self) -> dict[int, Mask]:
        return {0: np.ones_like(self.layout.kept)}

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

    def _part(self, block: Block) -> Shard:
        seal = seal_of(self.record.key, f"{self.pixels.name}/parts/{block.name}")
        return Shard(self.workspace / block.name, (BLOCK_CHUNKS, BLOCK_CHUNKS), seal)

    def _chunks_of_parts(self) -> Iterator[tuple[Cell, Checksummed]]:
        for block in self.layout.all_blocks():
            part, cells = self._part(block), self.layout.chunks(block, 0)
            try:
                yield from zip(cells, map(with_checksum, part.read_whole(cells)), strict=True)
            except (DamagedError, MissingError):
                part.file.delete()  # so that the next try writes it again
                raise DamagedError("a part of it was damaged while it was being written; run again") from None
