"""DICOM instances, gathered into slides."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from stainops.slides.formats.recognition import Identity


def gather(instances: Mapping[str, Identity], led_before: Callable[[str], bool]) -> Iterator[list[str]]:
    """The keys of each slide's pyramid levels. The first leads: it gives the slide its ID.

    That is the widest instance, unless another already leads, which it then does for as long as it exists.
    """
    levels = sorted(key for key, identity in instances.items() if identity.is_volume)
    for keys in _grouped(levels, lambda key: instances[key].series):
        # A series may be spread over folders, but a level found in two of them is part of a copy.
        places = {(instances[key].width, _folder(key)) for key in keys}
        is_copied = len(places) > len({width for width, _ in places})
        for slide in _grouped(keys, _folder) if is_copied else [keys]:
            yield sorted(slide, key=lambda key: (not led_before(key), -instances[key].width))


def without_levels(instances: Mapping[str, Identity]) -> Iterator[str]:
    """One key for each series that is only labels and overviews, unless a slide lies beside them."""
    levels = [key for key, identity in instances.items() if identity.is_volume]
    series, folders = {instances[key].series for key in levels}, set(map(_folder, levels))
    alone = sorted(
        key for key in instances if instances[key].series not in series and _folder(key) not in folders
    )
    return (keys[0] for keys in _grouped(alone, lambda key: instances[key].series))


def _folder(key: str) -> str:
    return key.rpartition("/")[0]


def _grouped(keys: Iterable[str], group_of: Callable[[str], str | None]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[group_of(key)].append(key)
    return list(groups.values())
