"""The options of `stainops embed` and `stainops audit`."""

from typing import Literal

from pydantic import Field

from stainops.features.encoders.options import EncoderOptions, Name
from stainops.settings import Computing

BagLayout = Literal["trident", "stamp"]
EncoderInput = Literal["normalized", "raw", "tiff"]


class FeatureOptions(EncoderOptions):
    """The options that define a feature set, which the Prefect flows accept too."""

    name: Name | None = Field(
        None, title="NAME", description="Write to DEST/features/NAME. Default: after the encoder."
    )
    pixels: EncoderInput = Field(
        "normalized",
        description="What the encoder sees. raw is read from the sources, and tiff from DEST/tiff.",
    )
    layout: BagLayout = Field("trident", description="Whose h5 files to write. CLAM reads TRIDENT's.")


class EmbedOptions(Computing, FeatureOptions):
    """The options of `stainops embed`."""


class AuditOptions(Computing, EncoderOptions):
    """The options of `stainops audit`."""

    sample: int = Field(2000, ge=16, le=20_000, title="N", description="The most tiles to judge by.")
    seed: int = Field(0, ge=0, description="Seeds the choice of tiles.")
