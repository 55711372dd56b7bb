"""Predictions, intervals and derivatives from a result, batch by batch."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from torch import Tensor

from polytorch.analysis.export.series import derivative
from polytorch.analysis.inference import IntervalKind
from polytorch.data.arrays import as_inputs
from polytorch.data.source import Source
from polytorch.errors import InputError
from polytorch.extrapolation import RangeCheck, block_rows
from polytorch.host import as_array, beside, joined, nimble, to_device
from polytorch.kernels import choose_kernels
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.threads import calculating, calculating_on

if TYPE_CHECKING:
    from polytorch.result import Result

CHUNK_VALUES = 2**17  # within the cache
FOLDED_MEAN = 16  # a mean of up to this many deviations joins the bias, which saves a pass


def predict(result: Result, x: Any, check_range: bool = True) -> Any:
    rows = x.shape[0] if isinstance(x, np.ndarray | Tensor) and x.ndim else math.inf
    with calculating_on(rows * len(result.model.terms) * result.model.targets), np.errstate(all="ignore"):
        return _like(x, result, predict_batches(result, as_inputs(x, result.schema), check_range))


@calculating()
def interval(result: Result, x: Any, level: float, kind: IntervalKind, weight: Any) -> tuple[Any, Any]:
    batches = interval_batches(result, as_inputs(x, result.schema), level, kind, weight)
    lower, upper = zip(*(bounds for _, *bounds in batches), strict=True)
    return _like(x, result, lower), _like(x, result, upper)


def differentiate(result: Result, x: Any, order: int) -> Any:
    if not isinstance(order, int | np.integer) or order < 1:
        raise InputError(f"order should be a whole number from 1 up, not {order!r}")
    order = min(order, result.degree + 1)  # zero from there on
    source, parts = as_inputs(x, result.schema), []
    check = RangeCheck(result.input_low, result.input_high, _kernels(result, source))
    for rows in _batches(source):
        check.add(rows.x)
        parts += [derivative(result.model, chunk, order) for chunk in rows.x.split(CHUNK_VALUES // order)]
    check.report(result.schema)
    return _like(x, result, parts)


def predict_batches(result: Result, source: Source, check_range: bool = True) -> Iterator[Tensor]:
    """(rows, targets) in the targets' units, for consecutive batches of the source; at least one.

    After the last, it warns of rows outside the fitted range unless `check_range` is false.
    """
    for _, predictions in _evaluated(result, source, check_range):
        yield _without_logs(result, predictions)


def interval_batches(
    result: Result,
    source: Source,
    level: float = 0.95,
    kind: IntervalKind = "prediction",
    weight: Any = None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Like `predict_batches`, with the lower and upper bounds. What cannot be given is refused at once.

    Without a `weight`, each row has that of the source, or else 1.
    """
    if kind not in get_args(IntervalKind):
        raise InputError(f"kind should be 'prediction' or 'confidence', not {kind!r}")
    inference = result.inference()
    kernels, weights = _kernels(result, source), nimble(_row_weights(weight, source))
    reach = beside(weights, inference.quantile(level) * inference.residual_deviation)

    def batches() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        done = 0
        for rows, predictions in _evaluated(result, source, check_range=True):
            x = rows.x
            variance = nimble(inference.leverage(x, kernels))
            if kind == "prediction" and weight is None and rows.weight is not None:
                if len(negative := (rows.weight < 0).nonzero()):
                    raise InputError(f"{source.locate(done + int(negative[0]))} has a negative weight")
                variance += nimble(1 / rows.weight)
            elif kind == "prediction":
                variance += 1 / weights[done : done + len(x)]
            done += len(x)
            variance **= 0.5
            middle, half = nimble(predictions), variance[:, None] * reach
            lower, upper = (
                _without_logs(result, to_device(each, x.device)) for each in (middle - half, middle + half)
            )
            yield _without_logs(result, predictions), lower, upper

    return batches()


def _row_weights(weight: Any, source: Source) -> Tensor:
    values = torch.ones(()) if weight is None else weight
    with suppress(TypeError, ValueError):  # what is not numbers is refused below
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
    if not isinstance(values, Tensor) or values.shape not in ((), (source.span,)) or not (values > 0).all():
        raise InputError(
            f"sample_weight should be one positive number, or one for each of {source.span} rows"
        )
    return values.detach().to(source.device, torch.float64).expand(source.span)


def _kernels(result: Result, source: Source) -> type[Kernels]:
    return choose_kernels(source.device, source.span, len(result.model.terms))


def _evaluated(result: Result, source: Source, check_range: bool) -> Iterator[tuple[Rows, Tensor]]:
    """Batches of rows with the polynomial's values, which are logarithms for a target in `log`."""
    model, basis = result.model, result.model.basis(source.device)
    kernels = _kernels(result, source)(basis)
    mean, scale = basis.numbers.target_center, basis.numbers.target_scale
    weights = nimble(model.stacked_weights().to(source.device)) * scale
    folded = all(abs(each) <= FOLDED_MEAN for each in (mean / scale).tolist())
    if folded:
        weights[0] += mean
    unused = [at for at, limit in enumerate(model.terms.limits) if not limit]
    factors = to_device(weights, source.device)
    check = RangeCheck(result.input_low, result.input_high, type(kernels))
    for rows in _batches(source):
        predictions, doubtful = kernels.evaluate_in_box(rows.x, factors, check.box, block_rows(rows.x))
        if check_range:
            check.add(rows.x, doubtful)
        if unused:
            predictions[rows.x[:, unused].isnan().any(1)] = torch.nan
        yield rows, predictions if folded else predictions.add_(basis.scales.target_center)
    check.report(result.schema)


def _without_logs(result: Result, values: Tensor) -> Tensor:
    for at, column in enumerate(result.schema.targets):
        if column.log:
            values[:, at].exp_()
    return values


def _batches(source: Source) -> Iterator[Rows]:
    for start in range(0, max(source.span, 1), source.batch_rows):
        yield source.read(start, min(start + source.batch_rows, source.span))


def _like(x: Any, result: Result, batches: Iterable[Tensor]) -> Any:
    """The batches as one array or, for a tensor, one tensor, shaped as the training targets were."""
    values = joined(list(batches))
    given = values if isinstance(x, Tensor) else as_array(values)
    return given[:, 0] if result.schema.flat else given
