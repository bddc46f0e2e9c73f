"""Command-line options made from the settings model, so that each is declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from stainops.settings import Fitting

Command = Callable[..., None]

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A folder, prefix or single slide: a path or URL.")
]
Dest = Annotated[str, typer.Argument(metavar="DEST", help="The dataset: a path or URL.")]


def with_settings(model: type[Fitting]) -> Callable[[Command], Command]:
    """Replace a command's `settings` parameter by an option for each field of `model`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            settings = model.checked(**{name: values.pop(name) for name in model.model_fields})
            command(settings=settings, **values)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        parameters = [*own, *(_option(name, field) for name, field in model.model_fields.items())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    typed_as: dict[str, tuple[Any, Any]] = {
        "outputs": (str | None, None),
        "accept": (list[str], []),
    }
    kind, default = typed_as.get(name, (field.annotation, field.default))
    option = typer.Option(f"--{name.replace('_', '-')}", help=field.description)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
