"""Which rows a fit uses: the usable ones, less those that are held out."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.screening import Screen, all_usable
from polytorch.data.source import Rule
from polytorch.data.survey import MANY_ROWS, Survey, UnusableRows, take_surveys
from polytorch.errors import InputError
from polytorch.host import CPU, to_device
from polytorch.kernels import choose_kernels
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.settings import Missing

SAMPLE_ROWS, FIRST_ROWS = 32_768, 4_096
THIN_SAMPLE = 0.4  # of the size that was asked for
LEAST_HELD_OUT = 1_000  # rows in the sample that gives the validation loss
SPLIT_PERIOD = 65_537  # a prime, so that the repeating split does not fall in step with a grid


@dataclass(frozen=True)
class Part:
    """Usable rows and what is known about them."""

    data: Dataset
    survey: Survey


@dataclass(frozen=True)
class Selection:
    training: Part
    validation: Part | None
    dropped_rows: int = 0  # for a missing value


def select_rows(
    data: Dataset,
    kernels: type[Kernels],
    sample_size: int = SAMPLE_ROWS,
    seed: int = 0,
    validation: float = 0.0,
    missing: Missing | None = None,
    skippable: float = 0,
) -> Selection:
    """For `skippable`, see `Filtered`."""

    def surveyed(sides: list[Dataset]) -> list[Part]:
        sides, parts = [side.cached() for side in sides], []
        surveys = take_surveys(sides, kernels, sample_size, seed)
        for side, name in zip(sides, ("training", "validation"), strict=False):
            try:
                parts.append(Part(side, next(surveys)))
            except UnusableRows:
                raise UnusableRows(name) from None
        return parts

    def split(usable: Rule | None) -> Selection:
        parts = surveyed(_sides(data, validation, seed, usable, skippable))
        # A stream is sampled before its rows are counted, and so too thinly if most of them are left out.
        least = zip(parts, (THIN_SAMPLE * sample_size, LEAST_HELD_OUT), strict=False)
        if any(len(part.survey.sample) < min(size, part.survey.rows) for part, size in least):
            parts = surveyed([replace(part.data, counted=part.survey.own_rows) for part in parts])
        return Selection(parts[0], parts[1] if validation else None)

    with suppress(UnusableRows):  # clean data, the usual case, pay for no search
        if _starts_clean(data):
            return split(None)
    source = data.source
    scanner = (
        kernels
        if source.device == data.device
        else choose_kernels(source.device, source.span, len(source.schema.inputs))
    )
    screen = Screen(source, scanner, missing, data.workers)
    try:
        return replace(split(data.remembered(screen)), dropped_rows=screen.dropped_rows())
    except UnusableRows as error:
        dropped = screen.dropped_rows()
        causes = [f"{dropped:,} have a missing value"] * bool(dropped) + [
            f"validation is {validation:g}"
        ] * bool(validation)
        cause = " and ".join(causes) or "every weight is zero"
        raise InputError(f"no rows are left for {error}, out of {data.source.span:,}: {cause}") from None


def _sides(
    data: Dataset, validation: float, seed: int, usable: Rule | None, skippable: float
) -> list[Dataset]:
    """The training rows, and then any that are held out."""
    if not validation:
        return [data.filtered(usable, skippable) if usable else data]
    held_out = _held_out(data.source.span, validation, seed)

    def side(pattern: NDArray[np.bool], skippable: float) -> Dataset:
        def keep(rows: Rows, start: int) -> Tensor:
            mask = to_device(np.resize(np.roll(pattern, -start), len(rows)), rows.x.device)
            return mask & usable(rows, start) if usable else mask

        return data.filtered(keep, skippable)

    return [side(~held_out, skippable), side(held_out, 2 * skippable)]  # the latter is read half as often


def _starts_clean(data: Dataset) -> bool:
    """Gaps are seldom rare, so a look at the first of many rows may spare a survey that would fail."""
    if data.device != CPU or (rows := data.rows_in_place()) is None or len(rows) < MANY_ROWS:
        return True
    return all_usable(data.read(0, FIRST_ROWS))


def _held_out(span: int, share: float, seed: int) -> NDArray[np.bool]:
    """A mask that repeats over the positions."""
    period = min(span, SPLIT_PERIOD)
    return np.random.default_rng(seed).permutation(period) < max(round(period * share), 1)
