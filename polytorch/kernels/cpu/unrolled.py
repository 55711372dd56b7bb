"""The gradient of a curve (one input, one target) from memory to its sums, with every power in a register.

The general loops pass each power through the cache, which holds a curve to half the speed of the arithmetic.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from polytorch.kernels.cpu.reading import LONG, Column
from polytorch.kernels.cpu.simd import (
    REGISTER_BYTES,
    Typed,
    broadcast,
    intrinsic,
    multiply_add,
    registers,
    select,
    slot_address,
)

REGISTERS = 2  # side by side, which hides the latency of the recurrence


@intrinsic
def accumulate_curve(
    typing: Any,
    sums: Any,
    columns: Any,
    scaling: Any,
    first: Any,
    stop: Any,
    numbers: Any,
    figures: Any,
    chunk: Any,
) -> Typed:
    """Add the loss and gradient of some rows to `sums`.

    `columns` are the inputs, targets and row weights, and `scaling` has a centre and a scale for each.
    `numbers` are the shifts and couplings up to the stride, and the weights of the strided basis. They are
    tuples, so their lengths are known when this is compiled. Unless `figures` is None, its four registers
    for this chunk take in the lowest and highest input, and the sums of the scaled target and its square.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots = [(sums, args[0], LONG(cell)) for cell in range(len(numbers[2]) + 1)]
        if surveying := figures != types.none:
            slots += [
                (figures, args[6], builder.add(builder.mul(args[7], LONG(4)), LONG(at))) for at in range(4)
            ]
        cells = [slot_address(context, builder, *slot, REGISTER_BYTES) for slot in slots]
        register, summed = cells[0].type.pointee, len(numbers[2]) + 1
        starts = [register(None)] * summed + [builder.load(cell) for cell in cells[summed:]]
        totals = [cgutils.alloca_once_value(builder, value) for value in starts]
        vector = ir.VectorType(register.element, REGISTERS * register.count)
        shift, coupling, weights = (
            [broadcast(builder, value, vector.count) for value in cgutils.unpack_tuple(builder, values)]
            for values in cgutils.unpack_tuple(builder, args[5])
        )
        x, y, weight = (
            Column(builder, context.make_array(kind)(context, builder, array), pair, vector)
            for kind, array, pair in zip(
                columns, *(cgutils.unpack_tuple(builder, each) for each in args[1:3]), strict=True
            )
        )
        last = builder.sub(x.rows, LONG(vector.count))

        def fold(total: Any, combine: Callable[..., Any], *vectors: Any) -> None:
            for pieces in zip(*(registers(builder, each) for each in vectors), strict=True):
                builder.store(combine(builder, *pieces, builder.load(total)), total)

        def once(values: Any) -> Any:
            """The last vector moves back over its neighbour, so its repeated rows become zeros."""
            return _changed_if(
                builder, repeats, values, lambda each: _without(builder, each, builder.sub(row, last))
            )

        with cgutils.for_range_slice(builder, args[3], args[4], LONG(vector.count)) as (row, _):
            repeats = builder.icmp_signed(">", row, last)
            start = builder.select(repeats, last, row)
            *lower, power = _monic(builder, x.scaled(raw := x.raw(start)), shift, coupling)
            residual = _polynomial(builder, weights, lower, power)
            if surveying:
                residual = builder.fsub(residual, target := once(y.read(start)))
                fold(totals[-4], select("<"), raw)
                fold(totals[-3], select(">"), raw)
                fold(totals[-2], ir.IRBuilder.fadd, target)
                fold(totals[-1], multiply_add, target, target)
            else:
                residual = _changed_if(
                    builder, y.given, residual, lambda each: builder.fsub(each, y.read(start))
                )
            pull = once(
                _changed_if(
                    builder, weight.given, residual, lambda each: builder.fmul(each, weight.read(start))
                )
            )
            fold(totals[0], multiply_add, pull, residual)
            for term, total in enumerate(totals[1:summed]):
                pull = builder.fmul(pull, power) if term and not term % len(lower) else pull
                fold(total, multiply_add, pull, lower[term % len(lower)])
        for at, (total, cell) in enumerate(zip(totals, cells, strict=True)):
            value = builder.load(total)
            builder.store(builder.fadd(value, builder.load(cell)) if at < summed else value, cell)

    return types.none(sums, columns, scaling, types.intp, types.intp, numbers, figures, types.intp), generate


def _monic(builder: Any, u: Any, shift: list[Any], coupling: list[Any]) -> list[Any]:
    values = [u.type([1.0] * u.type.count), builder.fsub(u, shift[0])]
    for a, b in zip(shift[1:], coupling[1:], strict=True):
        fall = builder.fmul(builder.fneg(b), values[-2])
        values.append(multiply_add(builder, builder.fsub(u, a), values[-1], fall))
    return values


def _polynomial(builder: Any, weights: list[Any], lower: list[Any], power: Any) -> Any:
    """Horner's rule in `power`, whose coefficients are weighted sums of `lower`."""
    value = weights[0]
    for weight, each in zip(weights[1:], lower[1:], strict=False):
        value = multiply_add(builder, weight, each, value)
    if rest := weights[len(lower) :]:
        value = multiply_add(builder, _polynomial(builder, rest, lower, power), power, value)
    return value


def _changed_if(builder: Any, condition: Any, value: Any, change: Callable[[Any], Any]) -> Any:
    result = cgutils.alloca_once_value(builder, value)
    with builder.if_then(condition):
        builder.store(change(value), result)
    return builder.load(result)


def _without(builder: Any, vector: Any, skipped: Any) -> Any:
    """The vector with zeros in that many of its first lanes."""
    count = vector.type.count
    lanes = ir.VectorType(LONG, count)(list(range(count)))
    return builder.select(
        builder.icmp_signed(">=", lanes, broadcast(builder, skipped, count)), vector, vector.type(None)
    )
