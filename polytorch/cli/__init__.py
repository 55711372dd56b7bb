"""The command line. Results go to standard output; errors and warnings, a line each, to standard error."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import typer

from polytorch.cli.commands import app
from polytorch.errors import PolytorchError

UsageError: Any = typer.BadParameter.__base__  # Typer does not export it


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Without `arguments`, it is all that this process does."""
    if arguments is not None:
        return _run(arguments)
    # Imports make nearly a million lasting objects: too many to search for garbage, or to free one by one.
    gc.set_threshold(1_000_000)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or its idle threads spin on the parser's core
    status = 1
    atexit.register(lambda: _leave(status))  # before the libraries register theirs, so that it runs last
    status = _run(sys.argv[1:])
    return status


def _leave(status: int) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _run(arguments: Sequence[str]) -> int:
    program = typer.main.get_command(app)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every console has R²
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with program.make_context("polytorch", list(arguments) or ["--help"]) as context:
                program.invoke(context)
        sys.stdout.flush()
    except typer.Exit as stop:
        return stop.exit_code
    except UsageError as error:
        return _tell("error", error.format_message(), 2)
    except PolytorchError as error:
        return _tell("error", error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 141
    except OSError as error:
        return _tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError:
        return _tell("error", "out of memory; lower the degree or the number of inputs")
    except KeyboardInterrupt as interruption:
        return _tell("error", "; ".join(["interrupted", *interruption.args]), 130)
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _tell("warning", message)


def _tell(kind: str, message: object, status: int = 1) -> int:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
    return status
