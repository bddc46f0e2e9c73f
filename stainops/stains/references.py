"""The profiles that slides are normalised to when the user names none."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np
from pydantic import TypeAdapter

from stainops.errors import SetupError
from stainops.stains.profile import StainProfile


@cache
def built_in(method: str) -> StainProfile:
    """The reference that scripts/build_references.py fitted by `method`."""
    content = files(__package__).joinpath("references.json").read_bytes()
    profiles = TypeAdapter(dict[str, StainProfile]).validate_json(content)
    if method not in profiles:
        raise SetupError(f"method {method!r} has no built-in reference; pass a reference of your own")
    return profiles[method]


def most_typical(profiles: Sequence[StainProfile]) -> int:
    """The index of the profile nearest to the cohort's median, in the hue and strength of both stains."""
    if not profiles:
        raise SetupError("no slide could be fitted, so none can be the reference")
    colours = np.array([(profile.matrix[:, :2] * profile.p99[:2]).ravel() for profile in profiles])
    return int(np.linalg.norm(colours - np.median(colours, axis=0), axis=1).argmin())
