"""Another library as an entry in a comparison, on the same rows and by the same measures."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytorch.analysis.equation import label
from polytorch.analysis.metrics import measure_gap, predictor
from polytorch.data.selection import Part
from polytorch.data.source import Source
from polytorch.errors import PolytorchError
from polytorch.experiment.measuring import measure, memory_bytes
from polytorch.experiment.peers import PEERS, Array, Predict
from polytorch.host import CPU
from polytorch.job import Job
from polytorch.kernels.rows import Rows
from polytorch.result import Result
from polytorch.settings import FitSettings

PLAIN_ONLY = ("interactions", "intercept", "l2", "loss")  # peers take only the defaults of these
PREDICTED_ROWS = 8_192  # at a time, since most peers expand all that they are given


class Skipped(PolytorchError):
    """A peer cannot be given this problem."""


def try_peer(
    name: str, source: Source, settings: FitSettings, reference: Callable[[], Result | None], first: bool
) -> tuple[dict[str, Any], Predict]:
    """The peer's figures and its predictions. Its time is for the fit alone, from arrays that are ready."""
    degree = _require_suitable(name, source, settings)
    job = Job.prepare(source, settings.model_copy(update={"device": "cpu"}))
    training, validation = job.selection.training, job.selection.validation
    x, y = _arrays(training)

    def fit() -> tuple[Predict, float]:
        started = time.perf_counter()
        return PEERS[name].fit(x, y, degree), time.perf_counter() - started

    (fitted, seconds), megabytes = measure(fit, first)

    def predict(x: Array) -> Array:
        return np.concatenate(
            [fitted(x[at : at + PREDICTED_ROWS]) for at in range(0, len(x), PREDICTED_ROWS)]
        )

    figures = {"status": "finished", "method": name, "degree": degree, "rows": len(x)}
    figures |= {
        "dropped_rows": job.selection.dropped_rows,
        "targets": list(map(label, source.schema.targets)),
    }
    figures |= _errors(predict, x, y) | {"seconds": seconds, "peak_memory_mb": megabytes}
    if validation is not None:
        errors = {"rows": validation.survey.rows} | _errors(predict, *_arrays(validation))
        figures |= {f"validation_{key}": value for key, value in errors.items()}
    if (exact := reference()) is not None:
        figures["gap"] = _gap(job, predict, exact)
    return figures, predict


def _require_suitable(name: str, source: Source, settings: FitSettings) -> int:
    peer, inputs = PEERS[name], len(source.schema.inputs)
    if not peer.available():
        raise Skipped(f"{peer.library} is not installed")
    if not isinstance(settings.degree, int):
        raise Skipped("other libraries need one number as the degree")
    if len(source.schema.targets) > 1 or source.read(0, 1).weight is not None:
        raise Skipped("other libraries are compared only on one target, without weights")
    for key in PLAIN_ONLY:
        if getattr(settings, key) != FitSettings.model_fields[key].default:
            raise Skipped(f"other libraries are compared only on plain least squares, without `{key}`")
    rows = round(source.span * (1 - settings.validation))
    needed = peer.bytes_needed(rows, inputs, settings.degree) + 2 * source.span * source.row_bytes
    if needed > (allowed := memory_bytes(CPU) // 2):
        raise Skipped(f"{name} needs {needed / 1e9:,.1f} GB, over half the memory ({allowed / 1e9:.1f} GB)")
    return settings.degree


def _arrays(part: Part) -> tuple[Array, Array]:
    rows = Rows.join(list(part.data.batches("reading")))
    return rows.x.double().contiguous().numpy(), rows.y[:, 0].double().contiguous().numpy()


def _errors(predict: Predict, x: Array, y: Array) -> dict[str, Any]:
    mean_square, variance = float(np.mean(np.square(predict(x) - y))), float(y.var())
    return {"rmse": mean_square**0.5, "r2": 1 - mean_square / variance if variance else None}


def _gap(job: Job, predict: Predict, exact: Result) -> float:
    problem = job.problem(exact.model)

    def fitted(x: Tensor) -> Tensor:
        return problem.basis.scaled_targets(torch.from_numpy(predict(x.double().numpy()))[:, None])

    return measure_gap(problem, fitted, predictor(exact.model, problem, job.kernels))
