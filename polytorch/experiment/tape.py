"""A trial's events, which are written after it has ended so that they are no part of its time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor

from polytorch.report.tensorboard import TensorBoardLogger
from polytorch.solvers.monitor import Logger, Step


class Tape(Logger):
    """Keeps the steps of a fit, also of one that fails."""

    def __init__(self) -> None:
        self.loss: float | None = None
        self.steps: list[tuple[Step, Tensor]] = []

    def reference(self, loss: float) -> None:
        self.loss = loss

    def step(self, step: Step, weights: Tensor) -> None:
        self.steps.append((step, weights.to("cpu", copy=True)))


class TrialLogger(TensorBoardLogger):
    """One entry in TensorBoard for any trial: peers and failures too, which have no `Result`."""

    def __init__(self, folder: Path, swept: Mapping[str, Any], tape: Tape) -> None:
        super().__init__(folder, swept)
        if tape.loss is not None:
            self.reference(tape.loss)
        for step, weights in tape.steps:
            self.step(step, weights)

    def conclude(self, settings: Mapping[str, Any], status: str, figures: Mapping[str, float | None]) -> None:
        self._write_hyperparameters(settings, status)
        known = {f"result/{name}": value for name, value in figures.items() if value is not None}
        self._write(
            Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in known.items()])
        )
