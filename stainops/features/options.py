"""The options of `stainops embed` and `stainops audit`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from stainops.models import Options, Text
from stainops.settings import Computing
from stainops.tiles.options import validate_name

Name = Annotated[str, AfterValidator(validate_name)]
BagLayout = Literal["trident", "stamp"]
EncoderInput = Literal["normalized", "raw"]

_BATCH_PIXELS = 2**21
_LARGEST_BATCH = 64


class EncoderOptions(Options):
    """The options that both commands share: which encoder to run, and on which tile index."""

    encoder: Text = Field(
        min_length=1,
        title="NAME",
        description="A Hugging Face or timm name, perhaps with @REVISION; a folder; or module:function.",
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model.")
    index: Name | None = Field(None, title="NAME", description="A frozen index. Default: DEST/tiles.parquet.")
    batch_size: int | None = Field(
        None, ge=1, le=4096, description="Tiles to encode at once. Default: 32 of 256 px, or as many pixels."
    )

    def tiles_per_batch(self, size: int) -> int:
        """Return the batch size for tiles of `size` pixels square: the one given, or else the default."""
        return self.batch_size or max(min(_BATCH_PIXELS // size**2, _LARGEST_BATCH), 1)


class FeatureOptions(EncoderOptions):
    """The options that define a feature set, which the Prefect flows accept too."""

    name: Name | None = Field(
        None, title="NAME", description="Write to DEST/features/NAME. Default: after the encoder."
    )
    pixels: EncoderInput = Field(
        "normalized", description="What the encoder sees. raw is read from the sources."
    )
    layout: BagLayout = Field("trident", description="Whose h5 files to write. CLAM reads TRIDENT's.")


class EmbedOptions(Computing, FeatureOptions):
    """The options of `stainops embed`."""


class AuditOptions(Computing, EncoderOptions):
    """The options of `stainops audit`."""

    sample: int = Field(2000, ge=16, le=20_000, title="N", description="The most tiles to judge by.")
    seed: int = Field(0, ge=0, description="Seeds the choice of tiles.")
