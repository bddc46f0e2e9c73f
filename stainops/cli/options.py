"""Command-line options made from a model's fields, so that each is declared once."""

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
    """Replace a command's `settings` parameter by an option for each field of `model`.

    A field's description is the option's help, and its title the name of its value.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(context: typer.Context, **values: Any) -> None:
            options = {name: values.pop(name) for name in model.model_fields}
            typed = {name: value for name, value in options.items() if not _is_default(context, name)}
            command(settings=model.checked(**typed), **values)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        context = inspect.Parameter(
            "context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context
        )
        parameters = [context, *own, *(_option(name, field) for name, field in model.model_fields.items())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """An option that holds free texts is repeated. Any other tuple is one text, which its model splits."""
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
    """A model may treat a value that was left out otherwise than the same value typed."""
    source = context.get_parameter_source(name)
    return source is None or source.name == "DEFAULT"


def _is_tuple(kind: Any) -> bool:
    if get_origin(kind) in (Annotated, Union, UnionType):
        return any(map(_is_tuple, get_args(kind)))
    return get_origin(kind) is tuple
