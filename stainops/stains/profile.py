"""Stain profiles, which describe one slide's colour, and the choice of a reference profile.

The reference is the profile that slides are normalised to. The built-in ones are in references/, with a
file for each look and in it a profile for each method.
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

from stainops import notebook
from stainops.errors import RejectedError, SetupError
from stainops.models import describe_invalid
from stainops.settings import BUILT_IN, DEFAULT_REFERENCE, REFERENCES, Match
from stainops.stains.density import Matrix
from stainops.stains.vectors import STAIN_NAMES, angle, unit, validate_stains, with_residual

__all__ = ["STAIN_NAMES", "StainProfile"]

LENGTH_TOLERANCE = 0.02  # A unit vector typed to two decimals can miss length 1 by this much.
MIN_WHITE = 32  # the darkest 8-bit level that glass may have
_SWATCH_DENSITY = 0.75  # At its P99, haematoxylin would often be too dark to show a hue.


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
    """The colour of one slide: its stain vectors, the colour of its glass, and its stains' strengths.

    A profile is immutable, and is validated when it is made. `stainops.fit` fills in every field. One that
    you write yourself needs only `matrix`, `white` and `p99`, and is then matched by "p99".

    Args:
        matrix: The (3, n) stain matrix. Rows are R, G, B. Columns have length 1, and are haematoxylin, eosin
            and, if n is 3, their cross product, the residual.
        white: The (3,) colour of the glass, each from 32 to 255.
        p99: The (n,) 99th percentile of each concentration over the tissue.
        structures: The (3, 2) typical optical densities of nuclei and of stroma, for the "structures" and
            "tones" matches.
        tones: The (3, 6) typical optical densities of the palest, middle and darkest third of the tissue
            between nuclei, and then of the nuclei, for the "tones" match.
        lab: The (2, 3) mean and standard deviation of the tissue's CIELAB colour, for the "reinhard" match.
        padded: Whether the scanner filled unscanned areas with black, which then counts as glass.
        method: The name of the method that fitted the profile, or "given".
        iterations: The number of iterations that the method took.
        converged: Whether the method converged.
        residual: The RMS distance of the fitted pixels from the two stains' plane, relative to their RMS
            density.

    Raises:
        pydantic.ValidationError: An array has the wrong shape, or its values are not plausible for H&E.

    Example:
        >>> matrix = [[0.56, 0.22], [0.72, 0.80], [0.41, 0.56]]
        >>> reference = stainops.StainProfile(matrix=matrix, white=[255, 255, 255], p99=[0.86, 0.45])
        >>> reference.method, reference.matrix.shape
        ('given', (3, 2))
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    matrix: Array
    white: Array
    p99: Array
    structures: Array | None = None
    tones: Array | None = None
    lab: Array | None = None
    padded: bool = False
    method: str = "given"
    iterations: int = Field(0, ge=0)
    converged: bool = True
    residual: float = Field(0, ge=0)

    @classmethod
    def from_json(cls, content: bytes, source: str) -> Self:
        """Parse and validate the content of a profile's JSON file.

        Args:
            content: UTF-8 JSON, with or without a byte order mark.
            source: The name of the file, for the error message.

        Returns:
            The profile.

        Raises:
            SetupError: The content is not a valid profile. The one-line message names each invalid field.
        """
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            faults = describe_invalid(error)
            raise SetupError(
                f"{source} is not a stain profile ({faults}); `stainops fit` prints a valid one"
            ) from None

    @property
    def floor(self) -> np.float32:
        """The lower bound of a stain's concentration: 0 for the "scan" method, and otherwise -1e30."""
        return np.float32(0 if self.method == "scan" else -1e30)

    @property
    def matches(self) -> tuple[Match, ...]:
        """The matches that this profile has the fields for, with the best first."""
        fields: dict[Match, list[Matrix | None]] = {
            "tones": [self.structures, self.tones],
            "structures": [self.structures],
            "p99": [],
            "reinhard": [self.lab],
        }
        return tuple(match for match, needed in fields.items() if all(field is not None for field in needed))

    def required(self, field: Literal["structures", "tones", "lab"]) -> Matrix:
        """Return an optional statistic that a match needs, or raise if this profile lacks it.

        Args:
            field: The name of the statistic.

        Returns:
            The float64 array: (3, 2) for "structures", (3, 6) for "tones", and (2, 3) for "lab".

        Raises:
            SetupError: The field is None, as in a profile that holds only P99.
        """
        if (value := getattr(self, field)) is None:
            raise SetupError(
                f"a profile without `{field}` can be matched only by {' or '.join(self.matches)}; "
                "use such a match, or fit it again"
            )
        return value

    @field_validator("matrix")
    @classmethod
    def _check_matrix(cls, matrix: Matrix) -> Matrix:
        if matrix.shape not in ((3, 2), (3, 3)):
            raise ValueError("must have rows R, G, B and columns haematoxylin, eosin[, residual]")
        if np.abs(np.linalg.norm(matrix, axis=0) - 1).max() > LENGTH_TOLERANCE:
            raise ValueError("each column must have length 1; rows are R, G, B")
        try:
            stains = validate_stains(matrix[:, :2])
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

    @field_validator("tones")
    @classmethod
    def _check_tones(cls, densities: Matrix | None) -> Matrix | None:
        if densities is not None and not (densities.shape == (3, 6) and densities.min() >= 0):
            raise ValueError("must be optical densities, with rows R, G, B and six columns")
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

    def _repr_html_(self) -> str:
        origin = "as given" if self.method == "given" else f"fitted by {self.method}"
        return notebook.card("Stain profile", origin, stain_swatches(self))


def stain_swatches(profile: StainProfile) -> notebook.Html:
    """Return a profile's colours for a notebook: its stains, its structures, and its glass."""
    swatches = [
        notebook.swatch(
            255 * 10 ** -(vector * _SWATCH_DENSITY),
            name,
            f"{' '.join(f'{v:.2f}' for v in vector)}, P99 {p99:.2f}",
        )
        for name, vector, p99 in zip(STAIN_NAMES[:2], profile.matrix.T, profile.p99, strict=False)
    ]
    if profile.structures is not None:
        swatches += map(notebook.swatch, 255 * 10**-profile.structures.T, ("nuclei", "stroma"))
    glass = notebook.swatch(profile.white, "glass", " ".join(f"{level:.0f}" for level in profile.white))
    return notebook.row([*swatches, glass])


@cache
def built_in_reference(method: str, name: str = BUILT_IN) -> StainProfile:
    """Return a method's profile of the built-in reference `name`, where "built-in" means the default."""
    if (name := DEFAULT_REFERENCE if name == BUILT_IN else name) not in REFERENCES:
        raise SetupError(
            f"there is no built-in reference {name!r}; give one of {', '.join(REFERENCES)}, "
            "or a profile from stainops.load_profile"
        )
    content = files(__package__).joinpath(f"references/{name}.json").read_bytes()
    profiles = TypeAdapter(dict[str, StainProfile]).validate_json(content)
    if method not in profiles:
        raise SetupError(f"method {method!r} has no built-in reference; pass a reference of your own")
    return profiles[method]


def most_typical_index(profiles: Sequence[StainProfile]) -> int:
    """Return the index of the profile nearest to the median, in the hue and strength of both stains."""
    if not profiles:
        raise SetupError("no slide could be fitted, so none can be the reference")
    colours = np.array([(profile.matrix[:, :2] * profile.p99[:2]).ravel() for profile in profiles])
    return int(np.linalg.norm(colours - np.median(colours, axis=0), axis=1).argmin())
