"""The gradient of a few terms and one target, from memory to its sums, with every power in a register.

The general loops pass each power through the cache, which holds them to half the speed of the arithmetic.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from polytorch.kernels.cpu.reading import LONG, Columns
from polytorch.kernels.cpu.simd import (
    REGISTER_BYTES,
    Typed,
    broadcast,
    flags_at,
    intrinsic,
    multiply_add,
    registers,
    select,
    slot_address,
)

REGISTERS = 2  # side by side, which hides the latency of the recurrence


@intrinsic
def accumulate_unrolled(
    typing: Any,
    sums: Any,
    matrices: Any,
    used: Any,
    first: Any,
    stop: Any,
    model: Any,
    weights: Any,
    figures: Any,
    chunk: Any,
) -> Typed:
    """Add the loss and gradient of some rows to `sums`.

    `matrices` are the inputs, targets and row weights. `model` is a `narrow.Model` and `weights` a tuple, so
    their shapes are known when this is compiled. `figures` is None, or as `tiles.gradient` fills it.
    """
    tree, _, _, recurrences = model
    inputs, summed, surveying = len(recurrences), len(weights) + 1, figures != types.none

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots = [(sums, args[0], LONG(cell)) for cell in range(summed)]
        for at in range(count := (2 * inputs + 2) * surveying):
            slots.append((figures, args[7], builder.add(builder.mul(args[8], LONG(count)), LONG(at))))
        cells = [slot_address(context, builder, *slot, REGISTER_BYTES) for slot in slots]
        register = cells[0].type.pointee
        totals = [cgutils.alloca_once_value(builder, register(None)) for _ in range(summed)] + cells[summed:]
        vector = ir.VectorType(register.element, REGISTERS * register.count)
        _, scalings, mixing, steps = _unpacked(builder, args[5])
        x, y, weight = (
            Columns(builder, context.make_array(kind)(context, builder, array), scaling, vector)
            for kind, array, scaling in zip(
                matrices, cgutils.unpack_tuple(builder, args[1]), scalings, strict=True
            )
        )
        last = builder.sub(x.rows, LONG(vector.count))
        flags = context.make_array(used)(context, builder, args[2])
        masked = cgutils.is_not_null(builder, flags.nitems)

        def fold(total: Any, combine: Callable[..., Any], *vectors: Any) -> None:
            value = builder.load(total)
            for pieces in zip(*(registers(builder, each) for each in vectors), strict=True):
                value = combine(builder, *pieces, value)
            builder.store(value, total)

        def once(values: Any) -> Any:
            """The last vector moves back over its neighbour, so its repeated rows become zeros."""
            return _changed_if(
                builder, repeats, values, lambda each: _without(builder, each, builder.sub(row, last))
            )

        def blanked(values: Any) -> Any:
            """Zeros for unused rows. The survey's loop is given none."""

            def blank(each: Any) -> Any:
                chosen = flags_at(builder, builder.gep(flags.data, [start]), vector.count)
                return builder.select(chosen, each, vector(None))

            return values if surveying else _changed_if(builder, masked, values, blank)

        with cgutils.for_range_slice(builder, args[3], args[4], LONG(vector.count)) as (row, _):
            repeats = builder.icmp_signed(">", row, last)
            start = builder.select(repeats, last, row)
            raw = x.raw(start)
            for at, values in enumerate(raw if surveying else (), summed):
                fold(totals[at], select("<"), values)
                fold(totals[at + inputs], select(">"), values)
            factors = _factors(builder, tree, list(map(blanked, x.scaled(raw))), mixing, steps)
            coefficients = (broadcast(builder, each, vector.count) for each in _unpacked(builder, args[6]))
            residual = _polynomial(builder, tree, factors, coefficients)
            if surveying:
                residual = builder.fsub(residual, target := once(y.only(start)))
                fold(totals[-2], ir.IRBuilder.fadd, target)
                fold(totals[-1], multiply_add, target, target)
            else:
                residual = blanked(
                    _changed_if(builder, y.given, residual, lambda each: builder.fsub(each, y.only(start)))
                )
            pull = once(
                _changed_if(
                    builder,
                    weight.given,
                    residual,
                    lambda each: builder.fmul(each, blanked(weight.only(start))),
                )
            )
            fold(totals[0], multiply_add, pull, residual)
            for total, pair in zip(totals[1:summed], _pulls(builder, tree, factors, pull), strict=True):
                fold(total, multiply_add, *pair)
        for total, cell in zip(totals[:summed], cells, strict=False):
            builder.store(builder.fadd(builder.load(total), builder.load(cell)), cell)

    return types.none(
        sums, matrices, used, types.intp, types.intp, model, weights, figures, types.intp
    ), generate


def _unpacked(builder: Any, value: Any) -> Any:
    """Nested tuples as nested lists."""
    if not isinstance(value.type, ir.Aggregate) or isinstance(value.type, ir.VectorType):
        return value
    return [_unpacked(builder, each) for each in cgutils.unpack_tuple(builder, value)]


def _factors(builder: Any, tree: Any, scaled: list[Any], mixing: Any, recurrences: Any) -> list[list[Any]]:
    """What each level of the tree multiplies its branches by. LLVM leaves out the first, which is 1."""
    if len(scaled) > 1:
        return _monic(builder, scaled, mixing, recurrences)
    if _is_leaf(tree[0]):  # a curve is laid out by `narrow._by_pairs`, or else by `narrow._by_stride`
        return _paired(builder, scaled[0], [node for node, _ in recurrences[0]])
    return _strided(builder, _monic(builder, scaled, mixing, recurrences)[0], len(tree))


def _is_leaf(tree: Any) -> bool:
    return not isinstance(tree, types.BaseTuple)


def _monic(builder: Any, scaled: list[Any], mixing: Any, recurrences: Any) -> list[list[Any]]:
    """Each input's ψ."""
    spread = partial(broadcast, builder, lanes=scaled[0].type.count)
    whitened = [_combination(builder, list(map(spread, line)), scaled[: len(line)]) for line in mixing]
    factors = []
    for u, ((first, _), *rest) in zip(whitened or scaled, recurrences, strict=True):
        monic = [u.type([1.0] * u.type.count), builder.fsub(u, spread(first))]
        for shift, coupling in rest:
            fall = builder.fmul(builder.fneg(spread(coupling)), monic[-2])
            monic.append(multiply_add(builder, builder.fsub(u, spread(shift)), monic[-1], fall))
        factors.append(monic)
    return factors


def _strided(builder: Any, monic: list[Any], count: int) -> list[list[Any]]:
    """So many powers of the last ψ for the first level, and the other ψ for the second."""
    return [list(accumulate(monic[:1] + monic[-1:] * (count - 1), builder.fmul)), monic[:-1]]


def _paired(builder: Any, u: Any, nodes: list[Any]) -> list[list[Any]]:
    """Newton's form. A level takes two nodes, which halves the chain of steps that wait for one another."""
    one = u.type([1.0] * u.type.count)
    offsets = [builder.fsub(u, broadcast(builder, node, u.type.count)) for node in nodes]
    return [[one, *accumulate(offsets[at : at + 2], builder.fmul)] for at in range(0, len(nodes) + 1, 2)]


def _combination(builder: Any, coefficients: list[Any], values: list[Any]) -> Any:
    (first, *rest) = zip(coefficients, values, strict=False)
    total = builder.fmul(*first)
    for pair in rest:
        total = multiply_add(builder, *pair, total)
    return total


def _polynomial(builder: Any, tree: Any, factors: list[list[Any]], coefficients: Iterator[Any]) -> Any:
    if _is_leaf(tree):
        return next(coefficients)
    branches = [_polynomial(builder, branch, factors[1:], coefficients) for branch in tree]
    return _combination(builder, branches, factors[0])


def _pulls(builder: Any, tree: Any, factors: list[list[Any]], pull: Any) -> Iterator[tuple[Any, Any]]:
    """For each leaf, two values whose product is its term times `pull`."""
    for branch, factor in zip(tree, factors[0], strict=False):
        if _is_leaf(branch):
            yield pull, factor
        else:
            yield from _pulls(builder, branch, factors[1:], builder.fmul(pull, factor))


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
