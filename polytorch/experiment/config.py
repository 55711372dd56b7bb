"""A YAML config: the settings of a fit in sections, with its data and the place for its runs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from pydantic_core import to_jsonable_python

from polytorch.data.paths import files_at
from polytorch.data.settings import DataSettings, Text
from polytorch.errors import InputError
from polytorch.experiment.documents import assigned, parse_override, read_document, write_document
from polytorch.settings import FitSettings, ModelSettings, RunSettings, TrainSettings

CONFIG_FILE = "config.yaml"
SECTIONS = ("data", "model", "train")

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
"""The path of a YAML file, or what one would hold."""


class Config(RunSettings):
    name: Text = Field(default="run", min_length=1)
    """Runs go to <output>/<name>/<number>. By default, the name of the file."""
    output: Text = Field(default="runs", min_length=1)
    """The folder that runs go to."""
    check: bool | Literal["auto"] = "auto"
    data: DataSettings
    model: ModelSettings = Field(default_factory=lambda: ModelSettings.parse({}))
    train: TrainSettings = Field(default_factory=lambda: TrainSettings.parse({}))

    @model_validator(mode="before")
    @classmethod
    def _read_layout(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        for key in values:
            if key == "sweep":
                raise ValueError("this config has a `sweep` section; run it with `polytorch compare`")
            section, dot, rest = str(key).partition(".")
            if dot and section in SECTIONS:
                raise ValueError(f"in a config, write {key!r} as `{rest}` indented under `{section}:`")
        return _without_nulls(values, set(cls.dotted_keys()))

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self.fit_settings()
        return self

    def fit_settings(self) -> FitSettings:
        values = dict(self) | dict(self.data) | dict(self.model) | dict(self.train)
        return FitSettings.parse({key: values[key] for key in FitSettings.model_fields})

    def resolved(self) -> dict[str, Any]:
        """Every setting that has a value, with absolute paths, so that it means the same from any folder."""
        values = self.model_dump(mode="json", exclude_none=True)
        data = {key: value for key, value in values["data"].items() if value != []}
        if self.data.path is not None:
            data["path"] = absolute(self.data.path)
        return {"name": self.name} | values | {"output": absolute(self.output), "data": data}

    def save(self, folder: Path) -> None:
        write_document(folder / CONFIG_FILE, self.resolved())


def _without_nulls(values: Mapping[str, Any], known: set[str], prefix: str = "") -> dict[str, Any]:
    """Null, as after a bare `key:`, means the default. An unknown key stays, to be reported."""
    return {
        key: _without_nulls(value, known, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value is not None or f"{prefix}{key}" not in known
    }


def _named(values: dict[str, Any], source: ConfigSource) -> dict[str, Any]:
    if isinstance(source, Mapping) or values.get("name") is not None:
        return values
    return values | {"name": Path(source).stem}


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    values = read_values(source)
    for override in overrides:
        values = changed(values, *parse_override(override))
    return Config.parse(_named(values, source))


def read_values(source: ConfigSource) -> dict[str, Any]:
    """A config's values, not yet checked. A file lends its name, and its folder to `data.path`."""
    if isinstance(source, Mapping):
        try:  # paths, tuples, ranges and NumPy's numbers become what a file would hold
            return to_jsonable_python(dict(source), fallback=lambda value: np.asarray(value).tolist())
        except ValueError:
            raise InputError("a config holds only numbers, text, lists and mappings") from None
    file = Path(source).expanduser()
    values = _named(read_document(file), file)
    if isinstance(data := values.get("data"), dict) and isinstance(data.get("path"), str):
        values = assigned(values, "data.path", find_data(data["path"], file.parent))
    return values


def changed(values: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy with one setting changed. A file replaces synthetic data."""
    if key == "data.path" and value is not None:
        values = assigned(values, "data.synthetic", None)
    return assigned(values, key, value)


def find_data(path: str, folder: Path) -> str:
    """A relative path means the file beside the config or, if there is none, in the current folder."""
    beside = str(folder / Path(path).expanduser())
    return path if data_files(path) and not data_files(beside) else beside


def data_files(path: str) -> list[Path]:
    return files_at(Path(path).expanduser())


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
