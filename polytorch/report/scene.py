"""A result with a few thousand of its rows: all that a picture needs, however large the data are."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from polytorch.data.arrays import as_inputs, as_source
from polytorch.data.sampling import PrioritySampler, Sample
from polytorch.data.schema import Schema
from polytorch.data.source import Source
from polytorch.errors import InputError
from polytorch.host import CPU, filled
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows

if TYPE_CHECKING:
    from polytorch.result import Result

DRAWN_ROWS = 4_000
MOST_TARGETS = 3


@dataclass(frozen=True)
class Scene:
    """Values are as the model sees them, after dates and logarithms."""

    result: Result
    x: np.ndarray  # (rows, inputs)
    y: np.ndarray  # (rows, targets)
    fitted: np.ndarray
    weight: np.ndarray | None
    all_rows: int  # how many rows these were drawn from

    @classmethod
    def of_sample(cls, result: Result, sample: Rows, all_rows: int) -> Scene:
        rows = Sample(sample).thinned(DRAWN_ROWS, seed=0).rows.to(CPU).map(torch.Tensor.double)
        x, y = rows.x.numpy(), rows.y.numpy()
        weight = None if rows.weight is None else rows.weight.numpy()
        return cls(result, x, y, evaluate(result, x), weight, all_rows)

    @classmethod
    def of_data(cls, result: Result, x: Any, y: Any) -> Scene:
        """`x` and `y` as `fit` takes them. Rows with a missing or infinite value are left out."""
        inputs = as_inputs(x, result.schema)
        targets = inputs if inputs is x and y is None else _as_targets(y, inputs.span, result.schema)
        sampler, all_rows = None, 0
        size = min(inputs.batch_rows, targets.batch_rows, 2**20)
        for start in range(0, inputs.span, size):
            stop = min(start + size, inputs.span)
            rows = inputs.read(start, stop)
            if targets is not inputs:
                rows = Rows(rows.x, targets.read(start, stop).x.to(rows.x.device))
            rows = rows.where(rows.x.isfinite().all(1) & rows.y.isfinite().all(1))
            all_rows += len(rows)
            sampler = sampler or PrioritySampler(DRAWN_ROWS, rows[:0], seed=0)
            sampler.offer(rows, filled((len(rows),), 1, rows.x.device))
        if sampler is None or not all_rows:
            raise InputError("there are no rows to plot: each has a missing or infinite value")
        return cls.of_sample(result, sampler.sample().rows, all_rows)

    @property
    def targets(self) -> range:
        """Those that are drawn."""
        return range(min(self.y.shape[1], MOST_TARGETS))

    def notes(self) -> list[str]:
        """What is not drawn."""
        shown = []
        if len(self.x) < self.all_rows:
            shown.append(f"{len(self.x):,} of {self.all_rows:,} rows")
        if self.y.shape[1] > MOST_TARGETS:
            shown.append(f"the first {MOST_TARGETS} of {self.y.shape[1]} targets")
        return [f"Drawn: {', and '.join(shown)}."] if shown else []


def evaluate(result: Result, x: np.ndarray) -> np.ndarray:
    """(rows, targets), by the kernels that need no compiler."""
    basis = result.model.basis(CPU)
    scaled = Kernels(basis).evaluate(torch.from_numpy(x), result.model.stacked_weights().cpu())
    return (scaled * basis.scales.target_scale + basis.scales.target_center).numpy()


def _as_targets(y: Any, rows: int, schema: Schema) -> Source:
    """`y` with the dates and logarithms of the fit's targets, as the `x` of a source."""
    given = as_source(np.broadcast_to(0.0, rows), y).schema.targets
    if len(given) != len(schema.targets):
        raise InputError(f"y has {len(given)} columns but the model has {len(schema.targets)} targets")
    named = {column.name for column in given} == {column.name for column in schema.targets}
    return as_inputs(y, Schema(schema.targets, (), named))
