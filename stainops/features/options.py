"""The options of `stainops embed` and `stainops audit`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from stainops.features.encoders.options import EncoderOptions, Name
from stainops.models import Text
from stainops.settings import Computing, Match
from stainops.tiles.options import BagLayout, validate_name

EncoderInput = Literal["normalized", "raw", "tiff"]
Preprocessing = Literal["raw", "normalized", Match]
"""What an audit can do to a tile: nothing, the dataset's own match, or any match."""


def _parse_preprocessings(value: Any) -> tuple[str, ...]:
    """Return "raw" and then the other distinct names in a list or a comma-separated string."""
    names = value if isinstance(value, list | tuple | set) else str(value).split(",")
    given, known = {"raw", *(str(name).strip().lower() for name in names)}, get_args(Preprocessing)
    if len(given) < 2 or not given <= set(known):
        raise ValueError(
            f"give one or more of {', '.join(known[1:])}, with commas between, to compare with raw"
        )
    return tuple(name for name in known if name in given)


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

    compare: Annotated[tuple[Preprocessing, ...], BeforeValidator(_parse_preprocessings)] = Field(
        ("raw", "normalized"),
        title="LIST",
        description="What to compare with raw tiles, with commas between: normalized, which is the dataset's "
        f"own match, and any of {', '.join(get_args(Match))}.",
    )
    sample: int = Field(2000, ge=16, le=20_000, title="N", description="The most tiles to judge by.")
    seed: int = Field(0, ge=0, description="Seeds the choice of tiles.")
