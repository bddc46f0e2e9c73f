"""The options that choose an encoder, which `stainops embed` and `stainops audit` share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from stainops.models import Options, Text
from stainops.tiles.options import validate_name

PrecisionChoice = Literal["auto", "float32", "bfloat16", "float16"]
Name = Annotated[str, AfterValidator(validate_name)]

_BATCH_PIXELS = 2**21
_LARGEST_BATCH = 64


class EncoderOptions(Options):
    """The options that both commands share: which encoder to run, and on which tile index."""

    encoder: Text = Field(
        min_length=1,
        title="NAME",
        description="A preset such as uni2-h, a Hugging Face or timm name, a folder, or module:function.",
    )
    weights: Text | None = Field(
        None, title="PATH", description="A local file or folder with a preset's weights. Nothing is fetched."
    )
    precision: PrecisionChoice = Field(
        "auto", description="The type to compute in. auto takes 16 bits where that is fast and accurate."
    )
    any_tiles: bool = Field(False, description="Let a preset take tiles of another size or scale.")
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model.")
    index: Name | None = Field(None, title="NAME", description="A frozen index. Default: DEST/tiles.parquet.")
    batch_size: int | None = Field(
        None, ge=1, le=4096, description="Tiles to encode at once. Default: 32 of 256 px, or as many pixels."
    )

    def tiles_per_batch(self, size: int) -> int:
        """Return the batch size for tiles of `size` pixels square: the one given, or else the default."""
        return self.batch_size or max(min(_BATCH_PIXELS // size**2, _LARGEST_BATCH), 1)
