"""Saved results: one safetensors file with the module's state, and the rest as JSON in its header."""

import hashlib
import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from polytorch.analysis.evidence import Evidence
from polytorch.atomic import write_atomically
from polytorch.data.schema import Schema
from polytorch.errors import InputError
from polytorch.figures import Figures
from polytorch.kernels.basis import Scales
from polytorch.model.polynomial import STATE, Polynomial
from polytorch.result import Result
from polytorch.settings import FitSettings

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
EVIDENCE = "inference."  # begins the names of the tensors for inference


def save(result: Result, path: Path, overwrite: bool = False) -> Path:
    path = path.expanduser()
    file = path if path.suffix == ".safetensors" else path / MODEL_FILE
    if file.parent.is_file():
        raise InputError(
            f"{file.parent} is a file; save into a folder, or under a name that ends in .safetensors"
        )
    model = result.model
    # The `state_dict` of a pruned or parametrised module would lack the weights that it predicts with.
    state = {name: getattr(model, name).detach() for name in STATE} | {"fitted": result.fitted}
    state |= _evidence_tensors(result.evidence)
    tensors = {
        name: values.cpu().clone(memory_format=torch.contiguous_format) for name, values in state.items()
    }
    text = json.dumps(
        {
            "model": {"inputs": model.inputs, "targets": model.targets}
            | model.settings.model_dump(exclude={"max_degree"}),
            "schema": asdict(result.schema),
            "settings": result.settings.model_dump(),
            "figures": {each.name: getattr(result, each.name) for each in fields(Figures)},
        }
    )
    header = {"format_version": str(FORMAT_VERSION), "polytorch": text, "sha256": digest(tensors, text)}
    if result.run is not None and (result.run / MODEL_FILE).resolve() == file.resolve():
        header["run"] = "true"
    if not overwrite:
        _protect(file, header)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, safetensors.torch.save(tensors, header))
    return file


def load(path: str | os.PathLike[str]) -> Result:
    """Open a saved result or a run's folder.

    The folder of a name, with no number, means its latest run. So does the folder above, if it has one name.
    """
    folder = Path(path).expanduser()
    file = _find(folder) or _find_among_names(folder)
    header = read_header(file)
    version = header.get("format_version", "")
    if "polytorch" not in header or not version.isdecimal():
        raise InputError(f"{file} is damaged, or was not saved by polytorch")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {version}, newer than {FORMAT_VERSION}; upgrade polytorch"
        )
    try:
        tensors = safetensors.torch.load(file.read_bytes())
        if header.get("sha256") == digest(tensors, header["polytorch"]):
            return _restore(
                json.loads(header["polytorch"]), tensors, file.parent if "run" in header else None
            )
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{file} is damaged: its contents are not those of a saved model") from error
    raise InputError(f"{file} is damaged: its contents do not match their checksum")


def _protect(file: Path, header: dict[str, str]) -> None:
    """A save may replace an earlier save, but never another program's file, nor replace or hide a run's."""
    advice = "save somewhere else, or pass overwrite=True"
    current = _find(file.parent) if file.name == MODEL_FILE else file
    if current is None or not current.is_file():
        return
    earlier = read_header(current)
    if current == file and "polytorch" not in earlier:
        raise InputError(f"{file} exists, and is not a model that polytorch can read; {advice}")
    if "run" in earlier and current != file:
        raise InputError(f"{file.parent} holds numbered runs, which a model there would hide; {advice}")
    if "run" in earlier and earlier != header:
        raise InputError(f"{file} is the model of a run; {advice}")


def read_header(file: Path) -> dict[str, str]:
    """Empty if this is not a whole safetensors file."""
    try:
        with safetensors.safe_open(file, "pt") as saved:
            return saved.metadata() or {}
    except safetensors.SafetensorError:
        return {}


def numbered_folders(home: Path) -> list[Path]:
    """From the first run to the latest."""
    return sorted((each for each in home.glob("*") if each.name.isdecimal()), key=lambda each: int(each.name))


def _find(path: Path) -> Path | None:
    folders = [path, *reversed(numbered_folders(path))]
    return next(filter(Path.is_file, [path, *(folder / MODEL_FILE for folder in folders)]), None)


def _find_among_names(output: Path) -> Path:
    latest = {home: _find(home) for home in sorted(output.glob("*/"))}
    runs = {home.name: file for home, file in latest.items() if file and file.parent != home}
    if len(runs) > 1:
        raise InputError(f"{output} holds runs named {', '.join(runs)}; add one, as in {output / min(runs)}")
    if not runs:
        raise InputError(f"there is no saved model at {output}")
    return runs.popitem()[1]


def _evidence_tensors(evidence: Evidence | None) -> dict[str, Tensor]:
    if evidence is None:
        return {}
    values = vars(evidence) | evidence.scales._asdict()
    del values["scales"]
    return {EVIDENCE + name: torch.as_tensor(value, dtype=torch.float64) for name, value in values.items()}


def _restore(saved: dict[str, Any], tensors: dict[str, Tensor], run: Path | None) -> Result:
    model = Polynomial(**saved["model"]).to(tensors["weight"].dtype)
    model.load_state_dict({name: tensors[name] for name in STATE})

    evidence = None
    parts: dict[str, Any] = {
        name.removeprefix(EVIDENCE): values if values.dim() else float(values)
        for name, values in tensors.items()
        if name.startswith(EVIDENCE)
    }
    if parts:
        scales = Scales(*(parts.pop(name) for name in Scales._fields))
        evidence = Evidence(scales, **parts)

    schema, figures = TypeAdapter(Schema).validate_python(saved["schema"]), saved["figures"]
    for name in ("degree_errors", "degree_error_spreads"):  # JSON has no integer keys
        figures[name] = {int(degree): value for degree, value in figures[name].items()}
    settings = FitSettings.parse(saved["settings"])
    return Result(
        model=model,
        fitted=tensors["fitted"],
        schema=schema,
        settings=settings,
        run=run,
        evidence=evidence,
        **figures,
    )


def digest(tensors: dict[str, Tensor], text: str) -> str:
    """safetensors notices a cut-off file but not a changed byte, which would be a silently wrong model."""
    checksum = hashlib.sha256(text.encode())
    for name, values in sorted(tensors.items()):
        checksum.update(f"{name}{list(values.shape)}".encode())
        checksum.update(values.double().numpy().astype("<f8").tobytes())
    return checksum.hexdigest()
