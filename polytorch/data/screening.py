"""The search for values that cannot be used."""

import sys

import numpy as np
import torch
from torch import Tensor

from polytorch.data.source import Source
from polytorch.data.workers import Workers
from polytorch.errors import InputError
from polytorch.host import nimble, to_device
from polytorch.kernels.fence import Fence
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows, positions
from polytorch.settings import Missing

LARGEST_VALUE = 1e140  # sums of squares must stay finite
HOW_TO_DROP = ' with missing="drop"'


class Screen:
    """A `Rule` that keeps the usable rows. It notes what is wrong with the others as it first meets them."""

    def __init__(
        self, source: Source, kernels: type[Kernels], missing: Missing | None, workers: Workers
    ) -> None:
        """`kernels` are for the source's own device."""
        self._source, self._kernels, self._missing = source, kernels, missing or source.missing
        self._workers = workers
        self._seen_to = self._dropped = 0
        self._fault: str | None = None

    def __call__(self, rows: Rows, start: int) -> Tensor:
        sound, stop = _sound(self._kernels, rows), start + len(rows)
        if stop > self._seen_to and self._fault is None:
            suspects = positions(~sound)
            self._note(rows, suspects[suspects >= self._seen_to - start], start)
            self._seen_to = stop
        if rows.weight is None:
            return sound
        return sound & to_device(nimble(rows.weight) >= sys.float_info.min, sound.device)

    def dropped_rows(self) -> int:
        """How many have a missing value. It raises for the first value that cannot be used."""
        faults, counts = zip(*self._workers.gather((self._fault, self._dropped)), strict=True)
        if any(faults):
            raise InputError(next(filter(None, faults)))
        return sum(counts)

    def _note(self, rows: Rows, suspects: Tensor, start: int) -> None:
        rows, schema = rows.take(suspects), self._source.schema
        values = torch.cat([rows.x.double(), rows.y.double(), rows.weights()[:, None]], dim=1)
        absent = values.isnan()
        self._dropped += int(absent.any(1).sum())
        bad = (values.abs() > LARGEST_VALUE) | (absent & (self._missing == "error"))
        bad[:, -1] |= values[:, -1] < 0
        if bad.any():
            names = [repr(column.name) for column in (*schema.inputs, *schema.targets)] + ["the weight"]
            row, column = bad.nonzero()[0].tolist()
            place = self._source.locate(start + int(suspects[row]))
            self._fault = f"{place}: {names[column]} {_complaint(float(values[row, column]))}"
            if self._workers.count == 1:  # others would be left waiting
                raise InputError(self._fault)


def all_usable(rows: Rows) -> bool:
    return bool(_sound(Kernels, rows).all() and rows.weights().all())


def _sound(kernels: type[Kernels], rows: Rows) -> Tensor:
    """A mask of the rows with no value that is missing or too large, and no negative weight."""
    sound = torch.ones(len(rows), dtype=torch.bool, device=rows.x.device)
    weights = [] if rows.weight is None else [(rows.weight[:, None], 0.0)]
    for values, least in [(rows.x, -LARGEST_VALUE), (rows.y, -LARGEST_VALUE), *weights]:
        box = np.repeat([[least], [LARGEST_VALUE]], values.shape[1], axis=1)
        nimble(sound)[nimble(kernels.outside(values, Fence.around(box)))] = False
    return sound


def _complaint(value: float) -> str:
    if np.isnan(value):
        return f"is NaN; fill it in, or leave such rows out{HOW_TO_DROP}"
    if np.isinf(value):
        return "is infinite; correct or remove that row"
    if abs(value) > LARGEST_VALUE:
        return f"is {value:g}, past the limit of {LARGEST_VALUE:g}; change its unit"
    return f"is {value:g}; weights cannot be negative"
