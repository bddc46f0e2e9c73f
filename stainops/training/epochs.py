"""Which epoch a tile is drawn for, in memory that a DataLoader's workers share with their parent."""

import ctypes
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

_UNSET = -1


class Epochs:
    """Until an epoch is set, a tile's epoch is the number of times that it has been served."""

    def __init__(self, tiles: int) -> None:
        self._epoch = RawValue(ctypes.c_int64, _UNSET)
        self._visits = RawArray(ctypes.c_uint16, tiles)

    def set(self, epoch: int) -> None:
        self._epoch.value = epoch

    def visit(self, tile: int) -> int:
        if self._epoch.value != _UNSET:
            return self._epoch.value
        visits = self._visits[tile]
        self._visits[tile] = visits + 1
        return visits

    def __getstate__(self) -> Any:
        # Shared memory can be pickled only for a process that is being started. Others get a copy.
        return vars(self) if get_spawning_popen() else (self._epoch.value, bytes(self._visits))

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            epoch, visits = state
            state = vars(Epochs(len(visits) // 2))
            state["_epoch"].value = epoch
            ctypes.memmove(state["_visits"], visits, len(visits))
        vars(self).update(state)
