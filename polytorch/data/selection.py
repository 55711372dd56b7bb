"""Which rows a fit uses: the checks on values, missing and weightless rows, and the validation split."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.source import BATCH_BYTES, Rule
from polytorch.data.survey import MANY_ROWS, Survey, UnusableRows, take_survey
from polytorch.errors import InputError
from polytorch.host import CPU, nimble, to_device
from polytorch.kernels import choose_kernels
from polytorch.kernels.fence import Fence
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows, positions
from polytorch.settings import Missing

SAMPLE_ROWS, FIRST_ROWS = 32_768, 4_096
SPLIT_PERIOD = 65_537  # a prime, so that the repeating split does not fall in step with a grid
LARGEST_VALUE = 1e140  # sums of squares must stay finite
HOW_TO_DROP = ' with missing="drop"'


@dataclass(frozen=True)
class Part:
    """Usable rows and what is known about them."""

    data: Dataset
    survey: Survey


@dataclass(frozen=True)
class Selection:
    training: Part
    validation: Part | None
    dropped_rows: int  # for a missing value


def select_rows(
    data: Dataset,
    kernels: type[Kernels],
    sample_size: int = SAMPLE_ROWS,
    seed: int = 0,
    validation: float = 0.0,
    missing: Missing | None = None,
    skippable: float = 0,
) -> Selection:
    """For `skippable`, see `Dataset.filtered`."""
    split, source = partial(_split, data, kernels, sample_size, seed, validation, skippable), data.source
    with suppress(UnusableRows):  # clean data, the usual case, pay for no search
        if _starts_clean(data):
            return Selection(*split(None), dropped_rows=0)
    scanner = choose_kernels(source.device, source.span, len(source.schema.inputs))
    sound = data.remembered(lambda rows, _: _sound(scanner, rows))
    dropped = _count_missing(data, sound, missing or source.missing)

    def usable(rows: Rows, start: int) -> Tensor:
        mask = sound(rows, start)
        return mask if rows.weight is None else mask & to_device(nimble(rows.weight) > 0, mask.device)

    try:
        return Selection(*split(usable), dropped_rows=dropped)
    except UnusableRows as error:
        causes = [f"{dropped:,} have a missing value"] * bool(dropped) + [
            f"validation is {validation:g}"
        ] * bool(validation)
        cause = " and ".join(causes) or "every weight is zero"
        raise InputError(f"no rows are left for {error}, out of {data.source.span:,}: {cause}") from None


def _split(
    data: Dataset,
    kernels: type[Kernels],
    sample_size: int,
    seed: int,
    validation: float,
    skippable: float,
    usable: Rule | None,
) -> tuple[Part, Part | None]:
    def surveyed(rows: Dataset, name: str) -> Part:
        rows = rows.cached()
        try:
            return Part(rows, take_survey(rows, kernels, sample_size, seed))
        except UnusableRows:
            raise UnusableRows(name) from None

    if not validation:
        rows = data.filtered(usable, skippable) if usable else data
        return surveyed(rows, "training"), None
    held_out = _held_out(data.source.span, validation, seed)

    def side(pattern: NDArray[np.bool]) -> Dataset:
        def keep(rows: Rows, start: int) -> Tensor:
            mask = to_device(np.resize(np.roll(pattern, -start), len(rows)), rows.x.device)
            return mask & usable(rows, start) if usable else mask

        return data.filtered(keep, skippable)

    return surveyed(side(~held_out), "training"), surveyed(side(held_out), "validation")


def _starts_clean(data: Dataset) -> bool:
    """Gaps are seldom rare, so a look at the first of many rows may spare a survey that would fail."""
    if data.device != CPU or (rows := data.whole()) is None or len(rows) < MANY_ROWS:
        return True
    head = data.read(0, FIRST_ROWS)
    return bool(_sound(Kernels, head).all() and head.weights().all())


def _sound(kernels: type[Kernels], rows: Rows) -> Tensor:
    """A mask of the rows with no value that is missing or too large, and no negative weight."""
    sound = torch.ones(len(rows), dtype=torch.bool, device=rows.x.device)
    weights = [] if rows.weight is None else [(rows.weight[:, None], 0.0)]
    for values, least in [(rows.x, -LARGEST_VALUE), (rows.y, -LARGEST_VALUE), *weights]:
        box = np.repeat([[least], [LARGEST_VALUE]], values.shape[1], axis=1)
        nimble(sound)[nimble(kernels.outside(values, Fence.around(box)))] = False
    return sound


def _held_out(span: int, share: float, seed: int) -> NDArray[np.bool]:
    """A mask that repeats over the positions."""
    period = min(span, SPLIT_PERIOD)
    return np.random.default_rng(seed).permutation(period) < max(round(period * share), 1)


def _count_missing(data: Dataset, sound: Rule, missing: Missing) -> int:
    """The number of rows with a missing value. Raises at the first value that cannot be used."""
    source, count, fault = data.source, 0, None
    names = [repr(column.name) for column in (*source.schema.inputs, *source.schema.targets)] + ["the weight"]
    for rows, start in data.stretches(max(BATCH_BYTES // source.row_bytes, 1), data.share):
        rows = rows.take(suspects := positions(~sound(rows, start)))
        values = torch.cat([rows.x.double(), rows.y.double(), rows.weights()[:, None]], dim=1)
        absent = values.isnan()
        count += int(absent.any(1).sum())
        bad = (values.abs() > LARGEST_VALUE) | (absent & (missing == "error"))
        bad[:, -1] |= values[:, -1] < 0
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            place = source.locate(start + int(suspects[row]))
            fault = f"{place}: {names[column]} {_complaint(float(values[row, column]))}"
            break
    faults, counts = zip(*data.workers.gather((fault, count)), strict=True)
    if any(faults):
        raise InputError(next(filter(None, faults)))
    return sum(counts)


def _complaint(value: float) -> str:
    if np.isnan(value):
        return f"is NaN; fill it in, or leave such rows out{HOW_TO_DROP}"
    if np.isinf(value):
        return "is infinite; correct or remove that row"
    if abs(value) > LARGEST_VALUE:
        return f"is {value:g}, past the limit of {LARGEST_VALUE:g}; change its unit"
    return f"is {value:g}; weights cannot be negative"
