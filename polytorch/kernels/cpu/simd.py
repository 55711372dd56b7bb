"""A vector type for Numba, so that a kernel holds one value per row of a tile in registers.

A tile is several machine registers wide, and LLVM splits each operation on it into that many independent
instructions. Unlike automatic vectorisation, this needs no alias checks and fuses only what `fma` names.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
_AVX512 = "+avx512f" in FEATURES
REGISTER_BYTES = 64 if _AVX512 else 32
TILE_BYTES = 512 if _AVX512 else 128  # a quarter of the register file, as kernels keep three tiles live
BLOCK = 4 if _AVX512 else 3  # this squared many sums, and a row of factors, fit in the registers

Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and a code generator
intrinsic: Any = extending.intrinsic  # its own annotations keep the `typing` argument that callers omit
INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        )


def _vector(dtype: types.Float, size: int) -> Vector:
    return Vector(dtype, size * 8 // dtype.bitwidth)


def address_of(context: Any, builder: Any, kind: Any, array: Any, index: list[Any]) -> Any:
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, array), index
    )


def slot_address(context: Any, builder: Any, kind: Any, array: Any, slot: Any, size: int) -> Any:
    """The address of a row of an aligned array whose rows are vectors of `size` bytes."""
    vector = context.get_value_type(_vector(kind.dtype, size))
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [slot])


def align_stack(builder: Any) -> None:
    """LLVM does so only for a local that asks. Otherwise spilled registers straddle cache lines."""
    local = cgutils.alloca_once(builder, INT)
    local.align = REGISTER_BYTES
    builder.asm(ir.FunctionType(ir.VoidType(), [local.type]), "", "r", [local], side_effect=True)


def cast(builder: Any, vector: Any, element: Any) -> Any:
    if vector.type.element == element:
        return vector
    if vector.type.element == ir.IntType(8):  # flags, of which any but zero is true
        return builder.uitofp(_are_set(builder, vector), ir.VectorType(element, vector.type.count))
    if isinstance(vector.type.element, ir.IntType):
        return builder.sitofp(vector, ir.VectorType(element, vector.type.count))
    resize = builder.fpext if element == ir.DoubleType() else builder.fptrunc
    return resize(vector, ir.VectorType(element, vector.type.count))


def pick(builder: Any, vector: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INT(0))
    return pick(builder, single, [0] * lanes)


def _native(builder: Any, name: str, *operands: Any) -> Any:
    kind = operands[0].type
    signature, name = ir.FunctionType(kind, [kind] * len(operands)), f"llvm.{name}.v{kind.count}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, name + kind.element.intrinsic_name),
        operands,
    )


def multiply_add(builder: Any, *operands: Any) -> Any:
    return _native(builder, "fmuladd", *operands)


def select(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _define(function: Any, build: Callable[..., Any]) -> None:
    """Give `function` a lane-by-lane meaning for a vector and a vector or scalar of its own precision."""

    def typer(a: Any, b: Any) -> Vector | None:
        return a if isinstance(a, Vector) and b in (a, a.dtype) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return build(builder, args[0], broadcast(builder, args[1], signature.return_type.lanes))

    type_callable(function)(lambda context: typer)
    lower_builtin(function, Vector, Vector)(lower)
    lower_builtin(function, Vector, types.Float)(lower)


_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.add, ir.IRBuilder.fadd)
_define(operator.mul, ir.IRBuilder.fmul)
_define(min, select("<"))
_define(max, select(">"))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Typed:
    """a * b + c, for vectors a and c and a vector or scalar b."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return multiply_add(builder, args[0], broadcast(builder, args[1], a.lanes), args[2])

    return a(a, b, c), generate


@intrinsic
def root(typing: Any, tile: Any) -> Typed:
    return tile(tile), lambda context, builder, signature, args: _native(builder, "sqrt", *args)


def _within(builder: Any, value: Any, low: Any, high: Any) -> Any:
    above, below = (
        builder.fcmp_ordered(comparison, value, broadcast(builder, limit, value.type.count))
        for comparison, limit in ((">=", low), ("<=", high))
    )
    return builder.and_(above, below)


@intrinsic
def if_within(typing: Any, value: Any, low: Any, high: Any, tile: Any) -> Typed:
    """`tile` in the lanes where low <= value <= high, and zero in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_within(builder, *args[:3]), args[3], args[3].type(None))

    return tile(value, value.dtype, value.dtype, tile), generate


def flags_at(builder: Any, address: Any, lanes: int) -> Any:
    """Which of that many bytes are set."""
    kind = ir.VectorType(ir.IntType(8), lanes)
    return _are_set(builder, builder.load(builder.bitcast(address, kind.as_pointer()), align=1))


def _are_set(builder: Any, flags: Any) -> Any:
    return builder.icmp_unsigned("!=", flags, flags.type(None))


@intrinsic
def if_used(typing: Any, used: Any, start: Any, tile: Any, other: Any) -> Typed:
    """`tile` in the lanes where `used[start:]` is true, and `other` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = flags_at(builder, address_of(context, builder, used, args[0], [args[1]]), tile.lanes)
        return builder.select(flags, args[2], broadcast(builder, args[3], tile.lanes))

    return tile(used, types.intp, tile, tile.dtype), generate


def _bits_beyond(builder: Any, value: Any, low: Any, high: Any) -> Any:
    return builder.not_(builder.bitcast(_within(builder, value, low, high), ir.IntType(value.type.count)))


@intrinsic
def lanes_beyond(typing: Any, value: Any, low: Any, high: Any) -> Typed:
    """A bit for each lane of a float64 tile, which is clear where low <= value <= high."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(_bits_beyond(builder, *args), ir.IntType(64))

    return types.int64(value, value.dtype, value.dtype), generate


@intrinsic
def any_beyond(typing: Any, value: Any, low: Any, high: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.is_not_null(builder, _bits_beyond(builder, *args))

    return types.boolean(value, value.dtype, value.dtype), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Typed:
    return bits(bits), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def zeros(typing: Any, table: Any) -> Typed:
    """A tile of zeros in the precision of `table`."""
    tile = _vector(table.dtype, TILE_BYTES)
    return tile(table), lambda context, *_: context.get_value_type(tile)(None)


@intrinsic
def lanes(typing: Any, table: Any) -> Typed:
    """The number of rows in a tile of `table`, as a constant."""
    count = _vector(table.dtype, TILE_BYTES).lanes
    return types.intp(table), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def load(typing: Any, table: Any, slot: Any) -> Typed:
    """The tile `table[slot]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(slot_address(context, builder, table, args[0], args[1], TILE_BYTES), align=64)

    return _vector(table.dtype, TILE_BYTES)(table, types.intp), generate


@intrinsic
def entry(typing: Any, array: Any, index: Any) -> Typed:
    """`array.flat[index]` for a contiguous array, without Numba's test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))

    return array.dtype(array, types.intp), generate


@intrinsic
def store(typing: Any, table: Any, slot: Any, tile: Any) -> Typed:
    """table[slot] = tile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], slot_address(context, builder, table, args[0], args[1], TILE_BYTES), align=64)

    return types.none(table, types.intp, tile), generate


def registers(builder: Any, tile: Any) -> list[Any]:
    width = REGISTER_BYTES // (8 if tile.type.element == ir.DoubleType() else 4)
    return [pick(builder, tile, list(range(at, at + width))) for at in range(0, tile.type.count, width)]


@intrinsic
def accumulate(typing: Any, sums: Any, slot: Any, a: Any, b: Any) -> Typed:
    """Add the products of two tiles into `sums[slot]`, which is one register wide and is rounded once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = slot_address(context, builder, sums, args[0], args[1], REGISTER_BYTES)
        first, *rest = zip(registers(builder, args[2]), registers(builder, args[3]), strict=True)
        products = reduce(lambda total, pair: multiply_add(builder, *pair, total), rest, builder.fmul(*first))
        builder.store(builder.fadd(builder.load(address), products), address)

    return types.none(sums, types.intp, a, b), generate


@intrinsic
def accumulate_block(typing: Any, sums: Any, slot: Any, table: Any, down: Any, across: Any) -> Typed:
    """`accumulate` for `BLOCK` tiles from `down` on with as many from `across` on, row by row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cells = slot_address(context, builder, sums, args[0], args[1], REGISTER_BYTES)
        totals = [builder.load(builder.gep(cells, [INT(at)])) for at in range(BLOCK**2)]
        sides = [
            builder.bitcast(slot_address(context, builder, table, args[2], first, TILE_BYTES), cells.type)
            for first in args[3:]
        ]
        for piece in range(pieces := TILE_BYTES // REGISTER_BYTES):
            factors = (
                [builder.load(builder.gep(side, [INT(at * pieces + piece)])) for at in range(BLOCK)]
                for side in sides
            )
            totals = [
                multiply_add(builder, *pair, total)
                for pair, total in zip(product(*factors), totals, strict=True)
            ]
        for at, total in enumerate(totals):
            builder.store(total, builder.gep(cells, [INT(at)]))

    return types.none(sums, types.intp, table, types.intp, types.intp), generate


@intrinsic
def drain(typing: Any, sums: Any, slot: Any) -> Typed:
    """The sum of the lanes of `sums[slot]` in float64. They are left at zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = slot_address(context, builder, sums, args[0], args[1], REGISTER_BYTES)
        value = cast(builder, builder.load(address), ir.DoubleType())
        builder.store(address.type.pointee(None), address)
        while half := value.type.count // 2:
            value = builder.fadd(*(pick(builder, value, list(range(at, at + half))) for at in (0, half)))
        return builder.extract_element(value, INT(0))

    return types.float64(sums, types.intp), generate


def _keeping(comparison: str) -> Any:
    """An intrinsic that folds a tile's extreme values into `extremes[slot]`, which is one register wide."""

    def keep(typing: Any, extremes: Any, slot: Any, tile: Any) -> Typed:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address = slot_address(context, builder, extremes, args[0], args[1], REGISTER_BYTES)
            first, *rest = registers(builder, args[2])
            values = [first, builder.load(address), *rest]  # were it last, a slow masked store would follow
            builder.store(reduce(partial(select(comparison), builder), values), address)

        return types.none(extremes, types.intp, tile), generate

    return intrinsic(keep)


keep_lowest, keep_highest = _keeping("<"), _keeping(">")


@intrinsic
def write(typing: Any, matrix: Any, row: Any, start: Any, tile: Any) -> Typed:
    """Write a tile from `matrix[row, start]` on, in the matrix's precision."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = cast(builder, args[3], context.get_value_type(matrix.dtype))
        address = address_of(context, builder, matrix, args[0], list(args[1:3]))
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    return types.none(matrix, types.intp, types.intp, tile), generate
