"""Saved results: one safetensors file with the module's state, and the rest as JSON in its header."""

import hashlib
import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from polytorch.atomic import write_atomically
from polytorch.data.schema import Column, Schema
from polytorch.errors import InputError
from polytorch.figures import Figures
from polytorch.model.polynomial import Polynomial
from polytorch.result import Result
from polytorch.settings import FitSettings

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"


def save(result: Result, path: Path) -> Path:
    file = path if path.suffix == ".safetensors" else path / MODEL_FILE
    model = result.model
    tensors = {name: values.cpu().contiguous() for name, values in model.state_dict().items()}
    text = json.dumps(
        {
            "model": {"inputs": model.inputs, "targets": model.targets}
            | model.settings.model_dump(exclude={"max_degree"}),
            "schema": asdict(result.schema),
            "settings": result.settings.model_dump(),
            "figures": {each.name: getattr(result, each.name) for each in fields(Figures)},
        }
    )
    header = {"format_version": str(FORMAT_VERSION), "polytorch": text, "sha256": _digest(tensors, text)}
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, safetensors.torch.save(tensors, header))
    return file


def load(path: str | os.PathLike[str]) -> Result:
    """Open a saved result or a run's folder. The folder of a name, with no number, means its latest run."""
    file = _find(Path(path))
    try:
        with safetensors.safe_open(file, "pt") as saved:
            header = saved.metadata() or {}
            tensors = {name: saved.get_tensor(name).clone() for name in saved.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is damaged, or is not a saved model ({error})") from None
    version = header.get("format_version", "")
    if "polytorch" not in header or not version.isdecimal():
        raise InputError(f"{file} is damaged, or was not saved by polytorch")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {version}, newer than {FORMAT_VERSION}; upgrade polytorch"
        )
    if header.get("sha256") != _digest(tensors, header["polytorch"]):
        raise InputError(f"{file} is damaged: its contents do not match their checksum")
    return _restore(
        json.loads(header["polytorch"]), tensors, file.parent if file.parent.name.isdecimal() else None
    )


def _restore(saved: dict[str, Any], tensors: dict[str, Tensor], run: Path | None) -> Result:
    model = Polynomial(**saved["model"]).to(tensors["weight"].dtype)
    model.load_state_dict(tensors)
    columns = {
        side: tuple(Column(**column) for column in saved["schema"][side]) for side in ("inputs", "targets")
    }
    schema = Schema(**saved["schema"] | columns)
    return Result(
        model=model, schema=schema, settings=FitSettings.parse(saved["settings"]), run=run, **saved["figures"]
    )


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    numbered = sorted(
        (each for each in path.glob("*") if each.name.isdecimal()), key=lambda each: -int(each.name)
    )
    for folder in (path, *numbered):
        if (folder / MODEL_FILE).is_file():
            return folder / MODEL_FILE
    raise InputError(f"there is no saved model at {path}")


def _digest(tensors: dict[str, Tensor], text: str) -> str:
    """safetensors notices a cut-off file but not a changed byte, which would be a silently wrong model."""
    return hashlib.sha256(text.encode() + safetensors.torch.save(tensors)).hexdigest()
