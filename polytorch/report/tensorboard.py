"""A fit as one entry in TensorBoard.

Events are written here, not through `SummaryWriter`, whose hyperparameters go to a second entry.
"""

import itertools
import math
import struct
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import custom_scalars

from polytorch.analysis.targets import pooled
from polytorch.errors import InputError
from polytorch.kernels.rows import Rows
from polytorch.solvers.monitor import Logger, Step
lazy from polytorch.report.pictures import pictures

if TYPE_CHECKING:
    from polytorch.result import Result

LAYOUT = {
    "fit": {
        "loss: training, validation and closed form": ["Multiline", ["^fit/loss"]],
        "log10 of the gap: measured and estimated": ["Multiline", ["^fit/log10_gap"]],
    }
}
# This sorts after `fit/` among the charts, and before it in the HParams table, which opens with five metrics.
FINAL = "fit-end/"
FINAL_FIGURES = ("gap", "passes", "seconds", "rmse", "r2", "validation_rmse", "validation_r2")
BINS = 30


class TensorBoardLogger(Logger):
    """Writes curves against rows seen and, at the end, hyperparameters, final figures and pictures.

    If `folder` holds another fit's events, these go to `folder/fit-2`, and so on.
    """

    def __init__(self, folder: Path, hyperparameters: Mapping[str, Any] | None = None) -> None:
        self._folder, self._given = folder, dict(hyperparameters or {})
        self._writer: RecordWriter | None = None
        self._reference: float | None = None
        self._latest: Step | None = None
        self._steps = self._position = self._next_histogram = 0
        self._finished = False

    def reference(self, loss: float) -> None:
        self._reference = loss

    def step(self, step: Step, weights: Tensor) -> None:
        rows, seconds = step["rows_seen"], step["seconds"]
        if self._latest is not None:
            rows, seconds = rows - self._latest["rows_seen"], seconds - self._latest["seconds"]
        values = _scalars(
            {
                "fit/loss": step["loss"],
                "fit/loss_validation": step["validation_loss"],
                "fit/loss_closed_form": self._reference,
                "fit/log10_gap": _log10(step["gap"]),
                "fit/log10_gap_estimate": _log10(step["gap_estimate"]),
                "steps/gap": step["gap"],
                "steps/gap_estimate": step["gap_estimate"],
                "steps/step_size": step["step_size"],
                "steps/batch_rows": step["batch_rows"],
                # The first step's rows include the scaling's, which its clock does not.
                "steps/rows_per_second": rows / seconds if self._latest and rows and seconds else None,
            }
        )
        if self._steps >= self._next_histogram:
            values += _histogram(weights)
            self._next_histogram += 1 + self._steps // 10
        self._latest, self._steps = step, self._steps + 1
        self._position = max(step["rows_seen"], self._position + 1)  # TensorBoard drops repeated steps
        self._write(Summary(value=values))

    def finish(self, result: Result, sample: Rows) -> None:
        figures = {name: pooled(name, getattr(result, name)) for name in FINAL_FIGURES}
        self.conclude(result.settings.model_dump(), result.status, figures)
        for name, png in pictures(result, sample).items():
            width, height = struct.unpack(">II", png[16:24])
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
            self._write(Summary(value=[Summary.Value(tag=f"pictures/{name}", image=image)]))

    def conclude(self, settings: Mapping[str, Any], status: str, figures: Mapping[str, float | None]) -> None:
        """Write this entry's row of the HParams table. Work that has no `Result` calls this for `finish`."""
        self._write_hyperparameters(settings, status)
        self._write(Summary(value=_scalars({FINAL + name: value for name, value in figures.items()})))

    def close(self) -> None:
        if self._writer is None or self._writer.closed:
            return
        try:
            if not self._finished:
                self._write_hyperparameters({}, "failed")
        finally:
            self._writer.close()

    def _write_hyperparameters(self, settings: Mapping[str, Any], status: str) -> None:
        """Once only, as TensorBoard keeps the first that it reads."""
        repeated = {key.partition(".")[2] for key in self._given}  # `model.degree` stands for `degree`
        own = {name: value for name, value in settings.items() if name not in repeated}
        cells = {name: _table_cell(value) for name, value in (own | self._given | {"status": status}).items()}
        self._finished = True
        self._write(
            hparams_pb(cells, trial_id="")
        )  # with no id, each row of the table is named after its run

    def _write(self, summary: Summary) -> None:
        events = [Event(wall_time=time.time(), step=self._position, summary=summary)]
        if self._writer is None:
            self._writer = RecordWriter(_new_event_file(self._folder).open("wb"))
            events[:0] = [
                Event(wall_time=time.time(), file_version="brain.Event:2"),
                Event(wall_time=time.time(), summary=custom_scalars(LAYOUT)),
            ]
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()


def _new_event_file(folder: Path) -> Path:
    """An empty file in a folder with no other events, since TensorBoard joins those of one folder."""
    name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
    places = itertools.chain([folder], (folder / f"fit-{count}" for count in itertools.count(2)))
    try:
        while True:
            place = next(places)
            place.mkdir(parents=True, exist_ok=True)
            # Claim first and look second, so that two fits that start together never share a folder.
            (place / name).touch()
            if len(list(place.glob("*tfevents*"))) == 1:
                return place / name
            (place / name).unlink()
    except OSError as error:
        raise InputError(
            f"cannot write events to {folder}: {error.strerror}; choose another folder"
        ) from None


def _table_cell(value: Any) -> bool | float | str:
    """Of a kind that the HParams table holds."""
    if isinstance(value, bool | int | float | str):
        return value
    return "default" if value is None else str(value)


def _scalars(values: Mapping[str, float | None]) -> list[Summary.Value]:
    return [
        Summary.Value(tag=tag, simple_value=value)
        for tag, value in values.items()
        if value is not None and math.isfinite(value)
    ]


def _log10(gap: float | None) -> float | None:
    return math.log10(gap) if gap else None


def _histogram(weights: Tensor) -> list[Summary.Value]:
    values = weights.detach().cpu().double().numpy().ravel()
    values = np.sort(values[np.abs(values) < 1e150])  # a run may be about to diverge
    if not len(values):
        return []
    limits = np.linspace(values[0], values[-1], BINS + 1)[1:]
    histogram = HistogramProto(
        min=values[0],
        max=values[-1],
        num=len(values),
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=limits.tolist(),
        bucket=np.diff(values.searchsorted(limits, "right"), prepend=0).tolist(),
    )
    return [Summary.Value(tag="weights", histo=histogram)]
