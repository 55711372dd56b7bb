"""The gradient of a curve (one input, one target) from memory to its sums, with every power in a register.

The general loops pass each power through the cache, which holds a curve to half the speed of the arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from polytorch.host import Array
from polytorch.kernels.cpu.reading import LONG, read_vector
from polytorch.kernels.cpu.simd import (
    REGISTER_BYTES,
    Typed,
    broadcast,
    intrinsic,
    multiply_add,
    registers,
    slot_address,
)

REGISTERS = 2  # side by side, which hides the latency of the recurrence
STRIDE = 4
MOST_CONDITION = 16  # by which the shorter recurrence may multiply the rounding


def strided_basis(shift: Array, coupling: Array, gain: Array) -> tuple[int, Array]:
    """A stride s, and the features in terms of the products ψ[s]ⁱ·ψ[j] with j < s, which the loop sums.

    These span the same polynomials for three quarters of the operations. Where they are far from orthogonal,
    the stride is the degree, which leaves ψ itself.
    """
    size = len(gain)
    times_u, one = np.zeros((size, size)), np.eye(size)  # on coefficients of ψ
    times_u.flat[size :: size + 1], times_u.flat[: -1 : size + 1] = 1, shift
    times_u.flat[1 : -size - 1 : size + 1] = coupling[1:]
    previous, times_power = one, times_u - shift[0] * one
    for a, b in zip(shift[1:STRIDE].tolist(), coupling[1:STRIDE].tolist(), strict=True):
        previous, times_power = times_power, times_u @ times_power - a * times_power - b * previous
    blocks = [one[:, :STRIDE]]
    while STRIDE * len(blocks) < size:
        blocks.append(times_power @ blocks[-1])
    products = np.concatenate(blocks, axis=1)[:, :size] / gain[:, None]  # in terms of the features
    lengths = np.sqrt(np.vecdot(products.T, products.T))
    if math.isfinite(lengths.sum()):
        inverse = np.linalg.inv(products / lengths)
        if np.vdot(inverse, inverse) <= MOST_CONDITION**2:
            return STRIDE, inverse / lengths[:, None]
    return size - 1, np.diag(gain)


@intrinsic
def accumulate_curve(
    typing: Any, sums: Any, columns: Any, scaling: Any, first: Any, stop: Any, numbers: Any
) -> Typed:
    """Add the loss and gradient of some rows to `sums`.

    `columns` are the inputs, targets and row weights, and `scaling` has a centre and a scale for each.
    `numbers` are the shifts and couplings up to the stride, and the weights of `strided_basis`. They are
    tuples, so their lengths are known when this is compiled.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cells = [
            slot_address(context, builder, sums, args[0], LONG(cell), REGISTER_BYTES)
            for cell in range(len(numbers[2]) + 1)
        ]
        totals = [cgutils.alloca_once_value(builder, cell.type.pointee(None)) for cell in cells]
        count = REGISTERS * cells[0].type.pointee.count
        vector = ir.VectorType(cells[0].type.pointee.element, count)
        shift, coupling, weights = (
            [broadcast(builder, value, count) for value in cgutils.unpack_tuple(builder, values)]
            for values in cgutils.unpack_tuple(builder, args[5])
        )
        arrays = [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(columns, cgutils.unpack_tuple(builder, args[1]), strict=True)
        ]
        pairs = [cgutils.unpack_tuple(builder, pair) for pair in cgutils.unpack_tuple(builder, args[2])]
        last = builder.sub(builder.extract_value(arrays[0].shape, 0), LONG(count))

        def read(at: int) -> Any:
            return read_vector(builder, arrays[at], start, pairs[at], vector)

        def given(at: int) -> Any:
            return cgutils.is_not_null(builder, arrays[at].nitems)

        with cgutils.for_range_slice(builder, args[3], args[4], LONG(count)) as (row, _):
            # The last vector moves back over its neighbour, and the repeated rows do not pull.
            repeats = builder.icmp_signed(">", row, last)
            start = builder.select(repeats, last, row)
            *lower, power = _monic(builder, read(0), shift, coupling)
            residual = _polynomial(builder, weights, lower, power)
            residual = _changed_if(builder, given(1), residual, lambda value: builder.fsub(value, read(1)))
            pull = _changed_if(builder, given(2), residual, lambda value: builder.fmul(value, read(2)))
            pull = _changed_if(
                builder, repeats, pull, lambda value: _without(builder, value, builder.sub(row, last))
            )
            factors = [(pull, residual)]
            while len(factors) < len(totals):
                factors += [(pull, each) for each in lower]
                pull = builder.fmul(pull, power)
            for total, pair in zip(totals, factors, strict=False):
                for pieces in zip(*(registers(builder, each) for each in pair), strict=True):
                    builder.store(multiply_add(builder, *pieces, builder.load(total)), total)
        for total, cell in zip(totals, cells, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.load(cell)), cell)

    return types.none(sums, columns, scaling, types.intp, types.intp, numbers), generate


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
