"""The options of `stainops embed` and `stainops audit`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from stainops.features.encoders.options import EncoderOptions, Name
from stainops.models import Text
from stainops.settings import Computing
from stainops.tiles.options import BagLayout, validate_name

EncoderInput = Literal["normalized", "raw", "tiff"]


class FeatureOptions(EncoderOptions):
    """The options that define a feature set, which the Prefect flows accept too.

    Those that are left out keep the values that the folder was last made with.
    """

    encoder: Text = Field("", title="NAME", description=EncoderOptions.model_fields["encoder"].description)
    index: Annotated[str, AfterValidator(lambda name: name and validate_name(name))] | None = Field(
        None, title="NAME", description="A frozen index, or '' for DEST/tiles.parquet, which is the default."
    )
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

    prune: bool = Field(False, description="Delete the folder's bags that are out of date.")


class AuditOptions(Computing, EncoderOptions):
    """The options of `stainops audit`."""

    sample: int = Field(2000, ge=16, le=20_000, title="N", description="The most tiles to judge by.")
    seed: int = Field(0, ge=0, description="Seeds the choice of tiles.")
