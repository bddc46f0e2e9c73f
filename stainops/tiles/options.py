"""The options that decide a tile index.

`Limits` selects tiles by their scores, `Tiling` adds their size and scale, and `TileOptions` adds labels and
splits to make the options of `stainops tiles`.
"""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from stainops.errors import SetupError
from stainops.models import Options, Text, Texts
from stainops.settings import COARSEST_MPP, FINEST_MPP, ColumnRoles, Computing, Sheets

MIN_SIZE = 8
WHOLE_SLIDE_OPTIONS = {
    "stride",
    "mpp",
    "annotations",
    "annotated_only",
    "max_enlargement",
    "max_pen",
    "max_folds",
    "max_artefacts",
    "max_fat",
    "max_faint",
}
"""The options that mean nothing for a dataset of patches."""

_LIST_COMMA = re.compile(r",(?![^(\[]*[)\]])")

Proportions = tuple[float, float, float]
BagLayout = Literal["trident", "stamp"]


def validate_name(name: str) -> str:
    """Return `name` unchanged, or raise ValueError if it is not safe to use as a file name."""
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise ValueError("give up to 60 letters, digits, dots, dashes and underscores, such as paper-v1")
    return name


def _parse_proportions(value: Any) -> Proportions:
    """Return the shares of train, val and test, scaled to sum to 1, from "70,15,15" or three numbers."""
    try:
        train, val, test = parts = [float(n) for n in (value.split(",") if isinstance(value, str) else value)]
        if train > 0 and min(parts) >= 0 and (total := sum(parts)) < math.inf:
            return train / total, val / total, test / total
    except (TypeError, ValueError):
        pass
    raise ValueError("give the proportions of train, val and test, such as 70,15,15")


def _parse_renames(value: Any) -> Any:
    """Turn a list of "OLD=NEW" into a dict. Any other value is left for pydantic to validate."""
    if not isinstance(value, list | tuple):
        return value
    if wrong := [text for text in value if "=" not in text]:
        raise ValueError(f"give OLD=NEW, not {wrong[0]!r}")
    return {old.strip(): new.strip() for old, _, new in (text.partition("=") for text in value)}


class Limits(Options):
    """The bounds on a tile's scores. A field `min_X` or `max_X` bounds the index's column X."""

    min_tissue: float = Field(0.5, ge=0, le=1, description="The least share of a tile that is tissue.")
    max_pen: float = Field(0, ge=0, le=1, description="The greatest share of a tile under pen.")
    max_folds: float = Field(1, ge=0, le=1, description="The greatest share of a tile that is folded.")
    max_artefacts: float = Field(1, ge=0, le=1, description="The greatest share kept out of the stain fit.")
    max_fat: float = Field(1, ge=0, le=1, description="The greatest share of a tile that is fat.")
    max_faint: float = Field(1, ge=0, le=1, description="The greatest share that is barely stained.")
    min_sharpness: float = Field(0, ge=0, description="The least sharpness, from 0 to 1.")


class _Geometry(Options):
    """The size, stride and scale of tiles."""

    size: int = Field(
        256, ge=MIN_SIZE, le=8192, description="A tile's side in its own pixels. Patches default to theirs."
    )
    stride: int | None = Field(
        None, ge=1, le=2**20, description="The step between tiles, in tile pixels. Default: size."
    )
    mpp: float | None = Field(
        None,
        ge=FINEST_MPP,
        le=COARSEST_MPP,
        description="µm per pixel of a tile. Default: one scale that suits the slides.",
    )


class Tiling(Limits, _Geometry):
    """The options that decide which tiles one slide gives: their geometry and the limits on their scores."""

    focus_samples: int = Field(1024, ge=0, description="The most places per slide to measure sharpness at.")
    # An index or a preprocessor that does not record this option was made by a full search.
    focus_search: Literal["quick", "full"] | None = Field(
        None,
        description="quick measures fewer and smaller places, except at the border of a blur. "
        "Default: as in DEST, or quick.",
    )


class TileOptions(Tiling):
    """The options that decide an index. Those that are left out keep their earlier values."""

    name: Annotated[str, AfterValidator(validate_name)] | None = Field(
        None, description="Write a frozen index, DEST/tiles/NAME.parquet.", title="NAME"
    )
    max_enlargement: float = Field(
        2, ge=1, le=4, title="TIMES", description="Leave out a slide whose pixels would be enlarged more."
    )
    table: Texts = Field((), title="FILE", description="A table that overrules the run's. May be repeated.")
    column: ColumnRoles = ()
    sheet: Sheets = ()
    target: str | None = Field(
        None,
        title="COLUMN",
        description="The table's column to predict, or TIME,EVENT, or DEATH,FOLLOW_UP,EVENT. Default: label.",
    )
    target_kind: Literal["class", "number"] | None = Field(
        None, description="The target's type. Default: a number if it has fractions or over 10 values."
    )
    event: Texts = Field(
        (),
        title="VALUE",
        description="A value of the EVENT column that is an event. The others are censored.",
    )
    annotations: Text | None = Field(
        None, description="A folder of outlines or label masks, which are named after their slides."
    )
    annotated_only: bool = Field(False, description="Index only the tiles that lie in annotated regions.")
    background: str | None = Field(
        None, min_length=1, description="The label of tiles that touch no annotation."
    )
    rename: Annotated[dict[str, str], BeforeValidator(_parse_renames)] = Field(
        {}, title="OLD=NEW", description="Rename an annotated class; OLD= ignores it."
    )
    min_label: float = Field(0.5, gt=0, le=1, description="The least share of a tile that its label covers.")

    patient_from: str | None = Field(
        None,
        description="For unknown patients: a regex with a patient group, or 'slide' for one per slide.",
    )
    splits: Annotated[Proportions, BeforeValidator(_parse_proportions)] | None = Field(
        None, description="The proportions of patients in train,val,test. At first: 70,15,15."
    )
    hold_out: Texts = Field(
        (), title="CENTRE", description="Make this centre the test split. May be repeated."
    )
    folds: int | None = Field(
        None, ge=2, le=1000, title="K", description="Also give each patient a fold; 0 stops that."
    )
    whole_centres: bool = Field(False, description="Keep each centre within one fold.")
    reshuffle: int | None = Field(
        None, title="SEED", description="Forget the splits and folds, and place every patient afresh."
    )
    reset: bool = Field(
        False, description="Return the remembered options to their defaults. The splits stay."
    )

    @field_validator("hold_out", "event", "annotations", "background", "target", mode="before")
    @classmethod
    def _clear_if_empty(cls, value: Any) -> Any:
        """Take an empty text as the wish to switch a remembered option off."""
        return None if value in ("", [""]) else value

    @field_validator("folds", mode="before")
    @classmethod
    def _clear_if_zero(cls, value: Any) -> Any:
        return value or None

    @property
    def fold_scheme(self) -> str | None:
        """The name under which the folds are stored, such as "5 by patient"; None without folds."""
        return f"{self.folds} by {'centre' if self.whole_centres else 'patient'}" if self.folds else None

    @property
    def target_headings(self) -> list[str]:
        """The headings that `target` lists. A comma in brackets, as in "Died (1, 0)", is part of one."""
        return [name.strip() for name in _LIST_COMMA.split(self.target, 2)] if self.target else []

    def require_consistent(self) -> None:
        """Raise if an option lacks the one that it applies to. Add the remembered options first."""
        if (self.background or self.rename or self.annotated_only) and not self.annotations:
            raise SetupError("--background, --rename and --annotated-only need --annotations; give that too")
        if self.whole_centres and not self.folds:
            raise SetupError("--whole-centres applies to folds; give --folds too")
        if (self.target_kind or self.event) and not self.target:
            raise SetupError("--target-kind and --event apply to a column; give --target too")
        if self.min_sharpness and not self.focus_samples:
            raise SetupError("--min-sharpness needs sharpness to be measured; raise --focus-samples")


class TilesCommand(Computing, TileOptions):
    """All options of `stainops tiles`: those that decide the index, and where sharpness is measured."""
