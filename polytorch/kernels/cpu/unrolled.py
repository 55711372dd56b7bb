"""The gradient of a curve (one input, one target) with every power in a register.

The general loops pass each power through the cache, which holds a curve to half the speed of memory.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from polytorch.kernels.cpu.simd import (
    REGISTER_BYTES,
    TILE_BYTES,
    Typed,
    broadcast,
    intrinsic,
    multiply_add,
    slot_address,
)


@intrinsic
def accumulate_curve(typing: Any, sums: Any, table: Any, shift: Any, coupling: Any, weights: Any) -> Typed:
    """Add one tile's loss and gradient to `sums`. The table's first slots hold u, the target and the weight.

    The coefficients are tuples, so their length, the degree, is known when this is compiled.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        index = context.get_value_type(types.intp)
        pieces = TILE_BYTES // REGISTER_BYTES

        def register(kind: Any, array: Any, number: Any) -> Any:
            return slot_address(context, builder, kind, array, number, REGISTER_BYTES)

        cells = [register(sums, args[0], index(cell)) for cell in range(len(weights) + 1)]
        totals = [cgutils.alloca_once_value(builder, cell.type.pointee(None)) for cell in cells]
        with cgutils.for_range(builder, index(pieces)) as loop:
            u, target, weight = (
                builder.load(register(table, args[1], builder.add(loop.index, index(slot * pieces))))
                for slot in range(3)
            )
            a, b, w = (
                [broadcast(builder, value, u.type.count) for value in cgutils.unpack_tuple(builder, values)]
                for values in args[2:]
            )
            monic = [u.type([1.0] * u.type.count), builder.fsub(u, a[0])]
            for k in range(1, len(a)):
                fall = builder.fmul(builder.fneg(b[k]), monic[-2])
                monic.append(multiply_add(builder, builder.fsub(u, a[k]), monic[-1], fall))
            residual = builder.fsub(w[0], target)
            for coefficient, value in zip(w[1:], monic[1:], strict=True):
                residual = multiply_add(builder, coefficient, value, residual)
            pull = builder.fmul(residual, weight)
            for total, value in zip(totals, [residual, *monic], strict=True):
                builder.store(multiply_add(builder, pull, value, builder.load(total)), total)
        for total, cell in zip(totals, cells, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.load(cell)), cell)

    return types.none(sums, table, shift, coupling, weights), generate
