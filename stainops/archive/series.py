"""DICOM instances, gathered into slides."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from stainops.formats.recognition import Recognised


def gather(instances: Mapping[str, Recognised], led_before: Callable[[str], bool]) -> Iterator[list[str]]:
    """The keys of each slide's pyramid levels. The first leads: it gives the slide its ID.

    That is the widest instance, unless another already leads, which it then does for as long as it exists.
    """
    levels = sorted(key for key, recognised in instances.items() if recognised.is_volume)
    for keys in _grouped(levels, lambda key: instances[key].series):
        # A series may be spread over folders, but a level found in two of them is part of a copy.
        places = {(instances[key].width, _folder(key)) for key in keys}
        is_copied = len(places) > len({width for width, _ in places})
        for slide in _grouped(keys, _folder) if is_copied else [keys]:
            yield sorted(slide, key=lambda key: (not led_before(key), -instances[key].width))


def without_levels(instances: Mapping[str, Recognised]) -> Iterator[str]:
    """One key for each series that is only labels and overviews, unless a slide lies beside them."""
    levels = [key for key, recognised in instances.items() if recognised.is_volume]
    series, folders = {instances[key].series for key in levels}, set(map(_folder, levels))
    alone = sorted(
        key for key in instances if instances[key].series not in series and _folder(key) not in folders
    )
    return (keys[0] for keys in _grouped(alone, lambda key: instances[key].series))


def lost_bases(
    slides: Sequence[Sequence[str]],
    instances: Mapping[str, Recognised],
    damaged: Iterable[str],
    size_of: Callable[[str], int],
) -> Iterator[str | None]:
    """For each slide, a damaged file beside it that may be its full resolution, if there is one.

    Such a file no longer shows its series, so the evidence is in the levels that are left.
    """
    largest = {_folder(key): key for key in sorted(damaged, key=lambda key: (size_of(key), key))}
    neighbours = Counter(folder for levels in slides for folder in set(map(_folder, levels)))
    for levels in slides:
        finest = max(levels, key=lambda key: instances[key].width)
        suspect = next((largest[folder] for folder in map(_folder, levels) if folder in largest), None)
        if suspect is None or instances[finest].is_resampled:
            yield suspect
        elif any(instances[key].is_resampled for key in levels) or neighbours[_folder(suspect)] > 1:
            yield None
        else:  # A pyramid that marks no level as resampled vouches for none.
            yield suspect if len(levels) > 1 or size_of(suspect) > size_of(finest) else None


def _folder(key: str) -> str:
    return key.rpartition("/")[0]


def _grouped(keys: Iterable[str], group_of: Callable[[str], str | None]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[group_of(key)].append(key)
    return list(groups.values())
