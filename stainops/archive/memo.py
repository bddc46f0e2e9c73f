"""What files turned out to hold, remembered between runs so that an unchanged file is read once."""

from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import astuple, replace
from typing import Any

from stainops.archive.content import digest
from stainops.errors import StorageError
from stainops.formats.recognition import Recognised
from stainops.slides.opening import recognise
from stainops.storage import Entry, Location

_BATCH = 1024  # reads queued at a time


class Recogniser:
    """One SOURCE's part of the memo. That is stored in DEST, so names and UIDs enter only as digests."""

    def __init__(self, source: Location, memo: MutableMapping[str, Any]) -> None:
        self._source, self._memo, self._name = source, memo, digest(source.url)
        earlier = memo.get(self._name, {})
        self._earlier: dict[str, list[Any]] = earlier.get("files", {})
        self._leaders = set(earlier.get("leaders", ()))
        self._current: dict[str, list[Any]] = {}

    def of(self, files: Mapping[str, Entry]) -> dict[str, Recognised | StorageError | None]:
        """What each file holds, or why that could not be found out."""
        keys = list(files)
        answers = []
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            answers += self._source.each(lambda key: self._identify(digest(key), files[key]), batch)
        return dict(zip(keys, answers, strict=True))

    def led_a_series(self, key: str) -> bool:
        """Whether this instance gave a DICOM slide its ID in the last run."""
        return digest(key) in self._leaders

    def remember(self, leaders: Iterable[str]) -> None:
        """Keep what this run saw, and so forget the files that have vanished."""
        if self._current:
            self._memo[self._name] = {"files": self._current, "leaders": sorted(map(digest, leaders))}
        else:
            self._memo.pop(self._name, None)

    def _identify(self, name: str, entry: Entry) -> Recognised | StorageError | None:
        version, *fields = self._earlier.get(name, [None])
        earlier = Recognised(*fields) if fields else None
        if version != entry.version:
            answer = _read(entry)
            # A level that has gone bad stays in its series, or the rest would pass for a new, coarser slide.
            was_level = earlier is not None and earlier.series and earlier.is_volume
            if not was_level or (isinstance(answer, Recognised) and answer.series):
                if not isinstance(answer, StorageError):
                    self._current[name] = [entry.version, *(astuple(answer) if answer else ())]
                return answer
        self._current[name] = self._earlier[name]
        return earlier


def _read(entry: Entry) -> Recognised | StorageError | None:
    try:
        recognised = recognise(entry) if entry.size else None
    except StorageError as error:
        return error
    if recognised and recognised.series:
        return replace(recognised, series=digest(recognised.series))
    return recognised
