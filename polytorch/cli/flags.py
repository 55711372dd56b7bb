"""Settings as command-line flags, with the names and explanations that they are declared with."""

import ast
import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Annotated, Any, get_origin

import typer

from polytorch.settings import Settings

Command = Callable[..., None]
METAVARS = {"weight": "COLUMN", "log": "COLUMN", "validation": "SHARE", "skip": "LINES", "footer": "ROWS"}


def with_flags(group: type[Settings], *names: str) -> Callable[[Command], Command]:
    """Give a command's `**flags` an option for each named setting of `group`."""

    def decorate(command: Command) -> Command:
        signature, explanations = inspect.signature(command), _explanations(group)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=_option(name, group.model_fields[name].annotation, explanations[name]),
            )
            for name in names
        ]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the user typed."""
    return {name: value for name, value in flags.items() if value is not None and value != []}


def _option(name: str, kind: Any, explanation: str) -> Any:
    """Values stay text, for the settings to check."""
    flag = "--" + name.replace("_", "-")
    if kind == bool | None:
        return Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=explanation)]
    if get_origin(kind) is tuple:
        option = typer.Option(flag, metavar=METAVARS.get(name, "TEXT"), help=f"{explanation} Repeatable.")
        return Annotated[list[str] | None, option]
    return Annotated[str | None, typer.Option(flag, metavar=METAVARS.get(name, "TEXT"), help=explanation)]


def _explanations(group: type[Settings]) -> dict[str, str]:
    """The docstring under each field."""
    statements = [
        statement
        for base in reversed(group.__mro__[: group.__mro__.index(Settings)])
        for statement in ast.iter_child_nodes(ast.parse(inspect.getsource(base)).body[0])
    ]
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for field, text in pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
