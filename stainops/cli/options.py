"""Build command-line options from the fields of a settings model, so that each is declared only once."""

import functools
import inspect
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from stainops.models import Options

Command = Callable[..., None]

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A folder, prefix or single slide: a path or URL.")
]
Dest = Annotated[str, typer.Argument(metavar="DEST", help="The dataset: a path or URL.")]


def with_settings(model: type[Options]) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `settings` parameter by an option for each model field.

    A field's description becomes the option's help, and its title the placeholder for the option's value.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(context: typer.Context, **values: Any) -> None:
            options = {name: values.pop(name) for name in model.model_fields}
            given = {name: value for name, value in options.items() if not _is_default(context, name)}
            command(settings=model.checked(**given), **values)

        declared = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        context = inspect.Parameter(
            "context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context
        )
        generated = [_option(name, field) for name, field in model.model_fields.items()]
        parameters = [context, *declared, *generated]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return the Typer parameter for one field of a model.

    A field that holds arbitrary strings becomes a repeatable option. Any other tuple is given as one
    comma-separated string, which the model splits.
    """
    kind: Any = field.annotation
    default: Any = inspect.Parameter.empty if field.is_required() else field.default
    if kind in (tuple[str, ...], dict[str, str]):
        kind, default = list[str] | None, None
    elif _is_tuple(kind):
        kind, default = str | None, default and ",".join(map(str, default))
    option = typer.Option(f"--{name.replace('_', '-')}", metavar=field.title, help=field.description)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _is_default(context: typer.Context, name: str) -> bool:
    """Return whether the user left an option out.

    A model may treat an omitted option differently from the same value given explicitly.
    """
    source = context.get_parameter_source(name)
    return source is None or source.name == "DEFAULT"


def _is_tuple(kind: Any) -> bool:
    """Return whether a type annotation is a tuple, or a union or `Annotated` that contains one."""
    if get_origin(kind) in (Annotated, Union, UnionType):
        return any(map(_is_tuple, get_args(kind)))
    return get_origin(kind) is tuple
