"""What is known about one slide's colour.

The profiles that slides are normalised to when the user names none.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from stainops.errors import RejectedError, SetupError
from stainops.stains.density import Matrix
from stainops.stains.vectors import STAIN_NAMES, angle, unit, validated, with_residual

__all__ = ["STAIN_NAMES", "StainProfile"]

ROUNDING = 0.02  # how far from 1 the length of a vector typed to two decimals can be
MIN_WHITE = 32


def _frozen_array(value: Any) -> NDArray[np.float64]:
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must hold only numbers, in rows of equal length") from None
    if not np.isfinite(array).all():
        raise ValueError("must hold only finite numbers")
    array.flags.writeable = False
    return array


Array = Annotated[NDArray[np.float64], PlainValidator(_frozen_array), PlainSerializer(np.ndarray.tolist)]


class StainProfile(BaseModel):
    """A slide's stain vectors, glass colour and stain strengths. An invalid one cannot be made.

    `stainops.fit` gives every field. One that is typed needs only the first three, and is matched by P99.

    Example:
        >>> matrix = [[0.56, 0.22], [0.72, 0.80], [0.41, 0.56]]
        >>> reference = stainops.StainProfile(matrix=matrix, white=[255, 255, 255], p99=[0.86, 0.45])
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    matrix: Array
    """(3, n). Rows are R, G, B; unit columns are haematoxylin, eosin and, if n is 3, the residual."""
    white: Array
    """(3,) the colour of the slide's glass, from 0 to 255."""
    p99: Array
    """(n,) the 99th percentile of each concentration over the slide's tissue."""
    structures: Array | None = None
    """(3, 2) the typical optical densities of nuclei and of stroma."""
    lab: Array | None = None
    """(2, 3) the mean and the SD of the tissue's CIELAB colour."""
    padded: bool = False
    """Whether the scanner filled what it skipped with black, which then counts as glass."""
    method: str = "given"
    iterations: int = Field(0, ge=0)
    converged: bool = True
    residual: float = Field(0, ge=0)
    """The RMS distance of the fitted pixels from the two stains' plane, as a share of their RMS density."""

    @classmethod
    def from_json(cls, content: bytes, source: str) -> Self:
        """Read a user's profile, with one plain line for whatever is wrong with it."""
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            faults = (
                ": ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])
                for fault in error.errors()
            )
            raise SetupError(
                f"{source} is not a stain profile ({'; '.join(faults)}); `stainops fit` prints a valid one"
            ) from None

    @property
    def floor(self) -> np.float32:
        """The least concentration of a stain. Only SCAN's are never negative."""
        return np.float32(0 if self.method == "scan" else -1e30)

    def required(self, field: Literal["structures", "lab"]) -> Matrix:
        """A statistic that a typed profile, or one from an earlier release, may lack."""
        if (value := getattr(self, field)) is None:
            raise SetupError(
                f"a profile without `{field}` can be matched only by p99; ask for that, or fit it again"
            )
        return value

    @field_validator("matrix")
    @classmethod
    def _check_matrix(cls, matrix: Matrix) -> Matrix:
        if matrix.shape not in ((3, 2), (3, 3)):
            raise ValueError("must have rows R, G, B and columns haematoxylin, eosin[, residual]")
        if np.abs(np.linalg.norm(matrix, axis=0) - 1).max() > ROUNDING:
            raise ValueError("each column must have length 1; rows are R, G, B")
        try:
            stains = validated(matrix[:, :2])
        except RejectedError as error:
            raise ValueError(str(error)) from None
        if angle(stains, matrix[:, :2]).max() > 1:
            raise ValueError("the columns must be positive, with haematoxylin first and eosin second")
        exact = with_residual(unit(matrix))[:, : matrix.shape[1]]
        if angle(exact, matrix).max() > 5:
            raise ValueError("the third column must be the cross product of the first two")
        # Exact values are left alone, so that a profile equals itself after being saved and read.
        return matrix if np.allclose(exact, matrix, rtol=0, atol=1e-12) else _frozen_array(exact)

    @field_validator("white")
    @classmethod
    def _check_white(cls, white: Matrix) -> Matrix:
        if white.shape != (3,) or white.min() < MIN_WHITE or white.max() > 255:
            raise ValueError(f"must be the R, G and B of glass, each from {MIN_WHITE} to 255")
        return white

    @field_validator("structures")
    @classmethod
    def _check_structures(cls, densities: Matrix | None) -> Matrix | None:
        if densities is not None and not (
            densities.shape == (3, 2) and densities.min() >= 0 and densities.max(axis=0).min() > 1e-3
        ):
            raise ValueError("must be optical densities, with rows R, G, B and columns nuclei, stroma")
        return densities

    @field_validator("lab")
    @classmethod
    def _check_lab(cls, lab: Matrix | None) -> Matrix | None:
        if lab is not None and (lab.shape != (2, 3) or lab[1].min() < 0 or np.abs(lab).max() > 200):
            raise ValueError("must have a row of means and a row of SDs, each of L, a and b")
        return lab

    @model_validator(mode="after")
    def _check_p99(self) -> Self:
        if self.p99.shape != self.matrix.shape[1:] or self.p99[:2].min() <= 0 or self.p99.max() > 50:
            raise ValueError("p99: must be one positive optical density for each column of the matrix")
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StainProfile) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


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
