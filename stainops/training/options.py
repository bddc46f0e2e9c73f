"""What decides a tile index."""

import math
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from stainops.errors import SetupError

Proportions = tuple[float, float, float]
Place = Annotated[str | None, BeforeValidator(lambda place: None if place is None else str(place))]


class TileOptions(BaseModel):
    """The options of `stainops tiles`, where each is explained."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: int = Field(256, ge=8, le=8192)
    stride: int | None = Field(None, ge=1, le=2**20)
    mpp: float | None = Field(None, ge=0.05, le=64)
    min_tissue: float = Field(0.5, ge=0, le=1)
    focus_samples: int = Field(1024, ge=0)

    table: Place = None
    annotations: Place = None
    background: str | None = Field(None, min_length=1)
    rename: dict[str, str] = {}
    min_label: float = Field(0.5, gt=0, le=1)

    patient_from: str | None = None
    splits: Proportions | None = None
    hold_out: str | None = None
    reshuffle: int | None = None

    @field_validator("splits", mode="before")
    @classmethod
    def _as_shares(cls, value: Any) -> Any:
        if value is None:
            return None
        try:
            parts = [float(part) for part in (value.split(",") if isinstance(value, str) else value)]
        except (TypeError, ValueError):
            parts = []
        if len(parts) != 3 or min(parts) < 0 or not 0 < sum(parts) < math.inf or not parts[0]:
            raise ValueError("give the proportions of train, val and test, such as 70,15,15")
        return tuple(part / sum(parts) for part in parts)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build from a user's values, with one plain line for any that is wrong."""
        try:
            options = cls(**values)
        except ValidationError as error:
            faults = (f"{f['loc'][0]}: {f['msg'].removeprefix('Value error, ')}" for f in error.errors())
            raise SetupError("; ".join(faults)) from None
        if (options.background or options.rename) and not options.annotations:
            raise SetupError("--background and --rename apply to polygons; give --annotations too")
        return options
