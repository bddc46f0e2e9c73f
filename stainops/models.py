"""The base classes and field types of the package's pydantic models."""

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from stainops.errors import SetupError


class Frozen(BaseModel):
    """An immutable model."""

    model_config = ConfigDict(frozen=True)

    def replace(self, *parts: "Frozen", **fields: Any) -> Self:
        """Return a copy updated with all fields of `parts` and then with `fields`, without validation."""
        return self.model_copy(update={name: value for part in parts for name, value in part} | fields)

    @classmethod
    def part_of(cls, whole: "Frozen") -> Self:
        """Return an instance that copies this class's fields from `whole`, a model that has more fields."""
        return cast(Self, cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields}))


class Options(Frozen):
    """A model of values that a user supplies. The command line makes an option of each field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build the model from a user's values, and raise a one-line `SetupError` if any is invalid."""
        try:
            return cls(**values)
        except ValidationError as error:
            raise SetupError(describe_invalid(error)) from None


def describe_invalid(error: ValidationError) -> str:
    """Return one line that names each invalid field and says what is wrong with it."""
    return "; ".join(
        ": ".join([*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")])
        for fault in error.errors()
    )


def as_command_line(options: Mapping[str, Any]) -> str:
    """Return options as a user would type them in a shell. Those that are None or False are left out."""
    words = []
    for name, value in options.items():
        option = f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            value = [f"{old}={new}" for old, new in value.items()]
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True:
                words.append(option)
            elif item is not None and item is not False:
                words += [option, f"{item:g}" if isinstance(item, float) else str(item)]
    return shlex.join(words)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_texts(value: Any) -> Any:
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [] if value is None else list(map(_as_text, values))


Text = Annotated[str, BeforeValidator(_as_text)]
"""A string field that also accepts a path object."""
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts, json_schema_input_type=str | list[str] | None)]
"""A field for a tuple of strings that accepts one string or path, an iterable of them, or None."""
