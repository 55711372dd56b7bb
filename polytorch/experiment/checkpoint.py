"""A run's checkpoint: a folder with a file for each answer that took a pass over the rows.

A fit is deterministic, so a resumed run simply starts again, and finds those passes done. A file is named
after its question and never changes. So any set of them is a sound checkpoint, and a run that comes to ask
something else, as on a processor that rounds otherwise, just does the work.
"""

import hashlib
import json
import time
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from polytorch import storage
from polytorch.atomic import write_atomically
from polytorch.data.passes import Journal
from polytorch.data.sampling import Sample
from polytorch.data.selection import Part
from polytorch.errors import InputError
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.solvers.problem import Problem

FORMAT_VERSION = "1"
SAVE_SECONDS = 5.0
SAVE_SHARE = 0.01  # of the time so far, if that is longer
RECORDS: dict[str, type] = {"Sample": Sample, "Rows": Rows}


class Checkpoint(Journal):
    keeps = True

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._earlier = {file.name for file in folder.iterdir()}
        self._unsaved: dict[str, tuple[dict[str, Tensor], str]] = {}
        self._started = self._saved = time.perf_counter()
        self._recalled_seconds = 0.0

    @property
    def due(self) -> bool:  # type: ignore[override]
        waited = time.perf_counter() - self._saved
        return waited >= max(SAVE_SECONDS, SAVE_SHARE * (self._saved - self._started))

    def clock(self) -> float:
        return time.perf_counter() + self._recalled_seconds

    def recall(self, question: tuple[Any, ...]) -> Any:
        if not self._earlier or (name := _file_name(question)) not in self._earlier:
            return None
        file = self._folder / name
        header = storage.read_header(file)
        if header.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"{file} is from another version of polytorch; delete its folder to start over")
        tensors = safetensors.torch.load(file.read_bytes()) if "answer" in header else {}
        if header.get("sha256") != storage.digest(tensors, header.get("answer", "")):
            raise InputError(f"{file} is damaged; delete it, and resume again")
        answer, seconds = self._decode(json.loads(header["answer"]), tensors)
        self._recalled_seconds += seconds
        return answer

    def keep[Answer](self, question: tuple[Any, ...], answer: Answer, seconds: float) -> Answer:
        tensors: dict[str, Tensor] = {}
        text = json.dumps(_encode((answer, seconds), tensors))
        self._unsaved[_file_name(question)] = tensors, text
        if self.due:
            self._save()
        return self._decode(json.loads(text), tensors)[0]

    def _save(self) -> None:
        for name, (tensors, text) in self._unsaved.items():
            header = {
                "format_version": FORMAT_VERSION,
                "answer": text,
                "sha256": storage.digest(tensors, text),
            }
            write_atomically(self._folder / name, safetensors.torch.save(tensors, header))
        self._unsaved, self._saved = {}, time.perf_counter()

    def _decode(self, value: Any, tensors: dict[str, Tensor]) -> Any:
        match value:
            case {"tensor": name, "transposed": transposed}:
                tensor = tensors[name].to(self._device, copy=True)
                return tensor.T if transposed else tensor
            case {"record": kind, "fields": parts}:
                return RECORDS[kind](*self._decode(parts, tensors))
            case list():
                return tuple(self._decode(each, tensors) for each in value)
        return value


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON, with copies of the tensors put aside. Their layout is kept, since it sways rounding."""
    match value:
        case Tensor():
            name, transposed = str(len(tensors)), value.dim() == 2 and not value.is_contiguous()
            tensors[name] = (value.T if transposed else value).to("cpu", copy=True).contiguous()
            return {"tensor": name, "transposed": transposed}
        case Sample() | Rows():
            parts = [getattr(value, each.name) for each in fields(value)]
            return {"record": type(value).__name__, "fields": _encode(parts, tensors)}
        case tuple() | list():
            return [_encode(each, tensors) for each in value]
    return value


def _file_name(question: tuple[Any, ...]) -> str:
    return hashlib.sha256(_spelled(question)).hexdigest()[:32] + ".safetensors"


def _spelled(value: Any) -> bytes:
    """All that an answer depends on, besides the run's own data and settings."""
    match value:
        case None | int() | float() | str() | torch.dtype():
            return repr(value).encode()
        case Tensor():
            return f"{value.shape}".encode() + value.cpu().numpy().tobytes()
        case tuple():
            return b"(" + b",".join(map(_spelled, value)) + b")"
        case Problem():
            return _spelled((value.basis.scales, value.expand(value.zeros(value.size, 1) + 1)))
        case Kernels():
            return _spelled((value.name, value.basis.scales))
        case Part():
            return _spelled(value.survey.rows)
        case partial():
            return _spelled((value.func, *value.args, *value.keywords.items()))
        case MethodType():
            return _spelled((value.__self__, value.__name__))
        case FunctionType() | type():
            return _spelled((value.__module__, value.__qualname__))
    raise TypeError(f"a whole pass cannot take a {type(value).__name__}")
