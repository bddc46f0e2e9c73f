"""The public images under STAINOPS_TEST_DATA, as slides."""

from stainops.slides.opening import open_slide
from stainops.storage import Location


def real_slides(data, *patterns):
    """By file name."""
    paths = [path for pattern in patterns for path in sorted(data.glob(pattern))]
    assert paths
    return {path.name: open_slide([Location.parse(path).entry()]) for path in paths}
