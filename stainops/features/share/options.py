"""The options of `stainops share`."""

from typing import Literal

from pydantic import Field

from stainops.features.encoders.options import Name
from stainops.models import Options, Text

ToolName = Literal["trident", "stamp", "clam"]


class ShareOptions(Options):
    """The options of `stainops share`, except for the tool: Python has no keyword that is named `for`."""

    features: Name | None = Field(
        None, title="NAME", description="The folder in DEST/features. Default: the only one."
    )
    slides: Literal["source", "tiff"] | None = Field(
        None,
        description="The slides whose coordinates the bags get: the sources, or DEST/tiff. "
        "Default: those that the features were made from.",
    )
    pseudonyms: Text | None = Field(
        None,
        title="KEY.csv",
        description="Give slides, patients and centres random names, and keep the key in this local file.",
    )
