"""The commands. What they need is imported lazily, so that `--help` does not wait for torch."""

import json
import signal
from enum import StrEnum
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import polytorch
from polytorch.cli.flags import given, with_flags
from polytorch.data.settings import DataSettings, ReadSettings
from polytorch.errors import InputError, PolytorchError
lazy from polytorch.cli.predictions import open_rows, write_intervals, write_predictions
lazy from polytorch.cli.startup import start
lazy from polytorch.result import Result

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG.yaml", help="`polytorch init` writes one to edit.")]
DataFile = Annotated[str, Argument(metavar="FILE", help="A text table, workbook, .npy file or Parquet set.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder. Without its number, the latest run.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="section.key=value", help="Settings, such as train.epochs=20.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Resume = Annotated[bool, Option("--resume", help="Continue the latest run of this name, if there is one.")]
Summary = Annotated[bool, Option("--summary", help="Also give standard errors, t and p values.")]


class Language(StrEnum):
    python = "python"
    c = "c"
    latex = "latex"


class Kind(StrEnum):
    prediction = "prediction"
    confidence = "confidence"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"polytorch {version('polytorch-regression')}")
        raise Exit


@app.callback()
def program(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Exact polynomial regression by gradient descent."""


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    resume: Resume = False,
    summary: Summary = False,
    as_json: AsJson = False,
) -> None:
    """Train from a YAML config, and keep the run."""
    _train(config, overrides, resume, summary, as_json)


@app.command()
@with_flags(DataSettings, "validation", "weight", "log", "missing", "keep_nines", *ReadSettings.model_fields)
def fit(
    file: DataFile,
    target: Annotated[list[str], Option(metavar="COLUMN", help="The column to predict. Repeatable.")],
    overrides: Overrides = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="COLUMN", help="A column to predict from. Repeatable; by default all."),
    ] = None,
    degree: Annotated[
        str | None,
        Option(metavar="K|auto", help="The highest degree, by default 2, or 1,2 for each input's."),
    ] = None,
    output: Annotated[
        str | None, Option(metavar="DIR", help="The run goes to DIR/<file>/<number>; by default in runs.")
    ] = None,
    check: Annotated[
        bool | None, Option("--check/--no-check", help="Compare with the closed form; by default if quick.")
    ] = None,
    device: Annotated[str | None, Option(metavar="auto|cpu|cuda", help="Where to train.")] = None,
    resume: Resume = False,
    summary: Summary = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Fit a column of a file, and keep the run."""
    config = {
        "name": Path(file).stem or None,
        "output": output,
        "check": check,
        "device": device,
        "data": given({"path": file, "target": target, "inputs": inputs} | flags),
        "model": given({"degree": degree and _degree(degree)}),
    }
    _train(given(config), overrides, resume, summary, as_json)


@app.command()
@with_flags(ReadSettings, *ReadSettings.model_fields)
def predict(
    run: Run,
    file: DataFile,
    interval: Annotated[bool, Option("--interval", help="Add the columns `lower` and `upper`.")] = False,
    level: Annotated[float | None, Option(help="The interval's coverage; by default 0.95.")] = None,
    kind: Annotated[Kind | None, Option(help="Bound a new value (the default), or the curve itself.")] = None,
    sample_weight: Annotated[
        float | None, Option(help="The weight of every new value, in place of the file's column of weights.")
    ] = None,
    as_trained: Annotated[
        bool, Option("--as-trained", help="Read FILE with the reading options of the run's own file.")
    ] = False,
    **flags: Any,
) -> None:
    """Print CSV with a prediction for each row of a file."""
    result = polytorch.load(run)
    if not kind and (interval or level is not None or sample_weight is not None):
        kind = Kind.prediction
    weighted = kind == Kind.prediction and sample_weight is None
    source = open_rows(result, file, given(flags), as_trained, weighted)
    if kind:
        write_intervals(result, source, 0.95 if level is None else level, kind.value, sample_weight)
    else:
        write_predictions(result, source)


@app.command()
def compare(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run every combination in a config's `sweep` section."""
    try:
        comparison = polytorch.compare(config, *(overrides or ()))
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command continues from here") from None
    print(json.dumps(comparison.to_dict(), allow_nan=False) if as_json else comparison)
    if all(trial["reason"] for trial in comparison.trials):
        raise PolytorchError(f"no trial gave a fit: {comparison.trials[0]['reason']}")


@app.command()
def export(
    run: Run, language: Annotated[Language, Option("--format", help="What to write.")] = Language.python
) -> None:
    """Print a model as a stand-alone function, or as LaTeX."""
    print(polytorch.load(run).export(language.value).rstrip("\n"))


@app.command()
def init(file: Annotated[Path, Argument(metavar="CONFIG.yaml")] = Path("config.yaml")) -> None:
    """Write a commented config to start from."""
    starter = files("polytorch.experiment").joinpath("starter.yaml").read_bytes()
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("xb") as new:
            new.write(starter)
    except FileExistsError:
        raise InputError(
            f"{file} exists already; give another name, as in `polytorch init new.yaml`"
        ) from None
    print(f"Wrote {file}. Edit it, then run: polytorch train {file}")


def _degree(text: str) -> str | list[str]:
    """A list, with or without its brackets, has a degree for each input."""
    return [each.strip() for each in text.strip("[]").split(",")] if "," in text or "[" in text else text


def _train(
    config: Path | dict[str, Any], overrides: list[str] | None, resume: bool, summary: bool, as_json: bool
) -> None:
    if summary and as_json:
        raise InputError("--summary prints a table, so it cannot go with --json; leave one out")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    overrides = ["inference=true"] * summary + (overrides or [])
    try:
        start(config, overrides, resume, partial(_show, summary=summary, as_json=as_json))
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command with --resume continues") from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _show(result: Result, summary: bool, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result, flush=True)
    if summary:
        print(f"\n{result.summary()}", flush=True)
