"""Settings as command-line flags, with the names and explanations that they are declared with."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from polytorch.settings import Settings

Command = Callable[..., None]
METAVARS = {"weight": "COLUMN", "log": "COLUMN", "validation": "SHARE", "skip": "LINES", "footer": "ROWS"}


def with_flags(group: type[Settings], *names: str) -> Callable[[Command], Command]:
    """Give a command's `**flags` an option for each named setting of `group`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=_option(name, group.model_fields[name]),
            )
            for name in names
        ]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the user typed."""
    return {name: value for name, value in flags.items() if value is not None and value != []}


def _option(name: str, field: FieldInfo) -> Any:
    """Values stay text, for the settings to check."""
    flag, kind, explanation = "--" + name.replace("_", "-"), field.annotation, field.description
    if kind is bool:
        return Annotated[bool | None, typer.Option(flag, help=explanation)]
    if kind == bool | None:
        return Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=explanation)]
    if get_origin(kind) is tuple:
        option = typer.Option(flag, metavar=METAVARS.get(name, "TEXT"), help=f"{explanation} Repeatable.")
        return Annotated[list[str] | None, option]
    return Annotated[str | None, typer.Option(flag, metavar=METAVARS.get(name, "TEXT"), help=explanation)]
