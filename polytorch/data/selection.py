"""Which rows a fit uses: the checks on values, missing and weightless rows, and the validation split."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.source import BATCH_BYTES
from polytorch.data.survey import Survey, UnusableRows, take_survey
from polytorch.errors import InputError
from polytorch.host import nimble
from polytorch.kernels import choose_kernels
from polytorch.kernels.fence import Fence
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows, positions
from polytorch.settings import Missing

SAMPLE_ROWS = 32_768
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
) -> Selection:
    # Clean data, the usual case, pay for no search.
    try:
        return Selection(*_split(data, kernels, sample_size, seed, validation, None), dropped_rows=0)
    except UnusableRows:
        source = data.source
        scanner = choose_kernels(source.device, source.span, len(source.schema.inputs))
        dropped = _count_missing(data, scanner, missing or source.missing)
    usable = partial(_sound, scanner, lightest=sys.float_info.min)
    try:
        return Selection(*_split(data, kernels, sample_size, seed, validation, usable), dropped_rows=dropped)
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
    usable: Callable[[Rows], Tensor] | None,
) -> tuple[Part, Part | None]:
    def surveyed(rows: Dataset, name: str) -> Part:
        rows = rows.cached()
        try:
            return Part(rows, take_survey(rows, kernels, sample_size, seed))
        except UnusableRows:
            raise UnusableRows(name) from None

    if not validation:
        return surveyed(data.filtered(lambda rows, _: usable(rows)) if usable else data, "training"), None
    held_out = _held_out(data.source.span, validation, seed)

    def side(wanted: bool) -> Dataset:
        def keep(rows: Rows, start: int) -> Tensor:
            mask = (held_out(start, len(rows)) == wanted).to(rows.x.device)
            return mask & usable(rows) if usable else mask

        return data.filtered(keep)

    return surveyed(side(False), "training"), surveyed(side(True), "validation")


def _sound(kernels: type[Kernels], rows: Rows, lightest: float) -> Tensor:
    """A mask of the rows with no value that is missing or too large, and with at least this weight."""
    sound = torch.ones(len(rows), dtype=torch.bool, device=rows.x.device)
    weights = [] if rows.weight is None else [(rows.weight[:, None], lightest)]
    for values, least in [(rows.x, -LARGEST_VALUE), (rows.y, -LARGEST_VALUE), *weights]:
        box = np.repeat([[least], [LARGEST_VALUE]], values.shape[1], axis=1)
        nimble(sound)[nimble(kernels.outside(values, Fence.around(box)))] = False
    return sound


def _held_out(span: int, share: float, seed: int) -> Callable[[int, int], Tensor]:
    """A function from a range of positions to the mask of those held out."""
    period = min(span, SPLIT_PERIOD)
    pattern = np.random.default_rng(seed).permutation(period) < max(round(period * share), 1)
    return lambda start, count: torch.from_numpy(np.resize(np.roll(pattern, -start), count))


def _count_missing(data: Dataset, kernels: type[Kernels], missing: Missing) -> int:
    """The number of rows with a missing value. Raises at the first value that cannot be used."""
    source, count, fault = data.source, 0, None
    names = [repr(column.name) for column in (*source.schema.inputs, *source.schema.targets)] + ["the weight"]
    size = max(BATCH_BYTES // source.row_bytes, 1)
    for start in data.share[::size]:
        rows = source.read(start, min(start + size, data.share.stop))
        rows = rows.take(suspects := positions(~_sound(kernels, rows, lightest=0)))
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
