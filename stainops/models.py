"""What all of our pydantic models start from: frozen values, and values that a user gives."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from stainops.errors import SetupError


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace(self, *parts: "Frozen", **fields: Any) -> Self:
        """A copy that takes the fields of `parts`, and then `fields`."""
        return self.model_copy(update={name: value for part in parts for name, value in part} | fields)

    @classmethod
    def part_of(cls, whole: "Frozen") -> Self:
        """These fields alone, of a model that has more."""
        return cast(Self, cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields}))


class Options(Frozen):
    """Values that a user gives. The command line makes an option of each field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build from a user's values, with one plain line for any that is wrong."""
        try:
            return cls(**values)
        except ValidationError as error:
            faults = (
                ": ".join([*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")])
                for fault in error.errors()
            )
            raise SetupError("; ".join(faults)) from None


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_texts(value: Any) -> Any:
    several = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [] if value is None else list(map(_as_text, several))


Text = Annotated[str, BeforeValidator(_as_text)]
"""It may be given as a path."""
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts, json_schema_input_type=str | list[str] | None)]
"""It may be given as one text or path, as several, or as None."""
