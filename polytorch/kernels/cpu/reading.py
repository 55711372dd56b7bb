"""Reading a tile of the user's rows, in any precision and with any strides, into a kernel's table.

Values are centred and scaled in float64 on the way. Each loop is an LLVM function of its own: inlined, its
addresses become hundreds of loop counters that spill to the stack.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from polytorch.kernels.apart import KINDS
from polytorch.kernels.cpu.simd import (
    FEATURES,
    INT,
    REGISTER_BYTES,
    TILE_BYTES,
    Typed,
    address_of,
    broadcast,
    cast,
    intrinsic,
    pick,
    slot_address,
)

COLUMNS_AHEAD = 4096  # bytes
# Rows that bypass the outer caches leave Python's code there. It is measured only on AMD's processors.
LOCALITY = 0 if "+sse4a" in FEATURES else 3
NARROW = (2, 3, 4)  # columns, of which one register holds several rows
WIDTH = REGISTER_BYTES // 8
BYTE, LONG, DOUBLE = ir.IntType(8), ir.IntType(64), ir.DoubleType()
ITEMS = {"float64": DOUBLE, "float32": ir.FloatType()}


@intrinsic
def read(
    typing: Any, matrix: Any, place: Any, column: Any, center: Any, scale: Any, table: Any, slot: Any
) -> Typed:
    """table[slot] = (matrix[start:, column] - center) * scale.

    `place` is the start, and the start of a later tile, which is prefetched.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, _, column, center, scale, tiles, slot = args
        stride = builder.extract_value(context.make_array(matrix)(context, builder, array).strides, 0)
        start, ahead = _start_and_ahead(builder, args[1], stride)
        source = address_of(context, builder, matrix, array, [start, column])
        tile = slot_address(context, builder, table, tiles, slot, TILE_BYTES)
        _call(
            builder,
            _one_column,
            context.get_value_type(matrix.dtype),
            tile,
            source,
            stride,
            ahead,
            center,
            scale,
        )

    return types.none(matrix, place, types.intp, types.float64, types.float64, table, types.intp), generate


@intrinsic
def read_columns(
    typing: Any, matrix: Any, place: Any, centers: Any, scales: Any, table: Any, slots: Any
) -> Typed:
    """`read` for every column. `centers`, `scales` and `slots` are padded by a register's length."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array = context.make_array(matrix)(context, builder, args[0])
        columns = builder.extract_value(array.shape, 1)
        stride, step = cgutils.unpack_tuple(builder, array.strides)
        start, ahead = _start_and_ahead(builder, args[1], stride)
        item, tiles = (
            context.get_value_type(matrix.dtype),
            slot_address(context, builder, table, args[4], LONG(0), TILE_BYTES),
        )

        def at(column: Any) -> list[Any]:
            """Where this column's values, centre, scale and slot are."""
            lists = ((centers, args[2]), (scales, args[3]), (slots, args[5]))
            source = address_of(context, builder, matrix, args[0], [start, column])
            return [source, *(address_of(context, builder, kind, values, [column]) for kind, values in lists)]

        def column_by_column(sources: Callable[[Any], Iterable[tuple[Any, Any, Any]]]) -> None:
            with cgutils.for_range(builder, columns) as loop:
                entry, *lists = at(loop.index)
                center, scale, slot = map(builder.load, lists)
                for source, *steps in sources(entry):
                    tile = builder.gep(tiles, [slot])
                    _call(builder, _one_column, source.type.pointee, tile, source, *steps, center, scale)

        def apart(entry: Any) -> Iterator[tuple[Any, Any, Any]]:
            for source in _by_kind(builder, entry, start):
                size = _size(source.type.pointee)
                yield source, size, _start_and_ahead(builder, args[1], size)[1]

        if item == LONG:
            return column_by_column(apart)
        adjacent = builder.icmp_signed("==", step, _size(item))
        packed = _is_packed(builder, item, stride, step, columns)
        row_major = builder.and_(adjacent, builder.icmp_signed(">", columns, LONG(1)))
        with ExitStack() as otherwise:
            for count in NARROW:
                with _case(
                    builder, otherwise, builder.and_(packed, builder.icmp_signed("==", columns, LONG(count)))
                ):
                    _call(builder, _unzipped, item, tiles, ahead, *at(LONG(0)), count=count)
            with (
                _case(builder, otherwise, row_major),
                cgutils.for_range_slice(builder, LONG(0), columns, LONG(WIDTH)) as (column, _),
            ):
                source, *lists = at(column)
                _call(
                    builder,
                    _transposed,
                    item,
                    tiles,
                    source,
                    stride,
                    ahead,
                    builder.sub(columns, column),
                    *lists,
                )
            column_by_column(lambda source: [(source, stride, ahead)])

    return types.none(matrix, place, centers, scales, table, slots), generate


class Columns:
    """Reads a narrow matrix straight into a vector for each column, for a loop that needs no table."""

    def __init__(self, builder: Any, matrix: Any, scaling: list[Any], vector: Any) -> None:
        """`scaling` has a centre and a scale for each column."""
        self._builder, self._matrix, self._scaling, self._vector = builder, matrix, scaling, vector
        self.rows = builder.extract_value(matrix.shape, 0)
        self.given = cgutils.is_not_null(builder, matrix.nitems)

    def only(self, start: Any) -> Any:
        return self.scaled(self.raw(start))[0]

    def raw(self, start: Any) -> list[Any]:
        """The values from this row on, in float64."""
        builder, data, lanes, count = self._builder, self._matrix.data, self._vector.count, len(self._scaling)
        item, (stride, step) = data.type.pointee, cgutils.unpack_tuple(builder, self._matrix.strides)
        if item == LONG:
            return [
                self._apart(_moved(builder, data, builder.mul(step, LONG(at)), item), start)
                for at in range(count)
            ]
        source = _moved(builder, data, builder.mul(start, stride), item)
        results = [cgutils.alloca_once(builder, ir.VectorType(item, lanes)) for _ in range(count)]
        with ExitStack() as otherwise:
            if count > 1:
                with _case(builder, otherwise, _is_packed(builder, item, stride, step, LONG(count))):
                    values = _contiguous(builder, count * lanes, LONG(COLUMNS_AHEAD * count), source)
                    for at, result in enumerate(results):
                        builder.store(pick(builder, values, list(range(at, count * lanes, count))), result)
            for fetch in _layouts(builder, item, stride, lanes, LONG(COLUMNS_AHEAD)):
                for at, result in enumerate(results):
                    builder.store(fetch(_moved(builder, source, builder.mul(step, LONG(at)), item)), result)
        return [cast(builder, builder.load(result), DOUBLE) for result in results]

    def scaled(self, raw: list[Any]) -> list[Any]:
        builder, pairs = self._builder, zip(raw, self._scaling, strict=True)
        return [cast(builder, _scaled(builder, each, *pair), self._vector.element) for each, pair in pairs]

    def _apart(self, entry: Any, start: Any) -> Any:
        builder, lanes = self._builder, self._vector.count
        result = cgutils.alloca_once(builder, ir.VectorType(DOUBLE, lanes))
        for source in _by_kind(builder, entry, start):
            builder.store(
                cast(builder, _contiguous(builder, lanes, LONG(COLUMNS_AHEAD), source), DOUBLE), result
            )
        return builder.load(result)


def _by_kind(builder: Any, entry: Any, start: Any) -> Iterator[Any]:
    """For an entry of `Apart.addresses`: a branch for each kind of column, with the address of this row."""
    address, kind = (builder.load(builder.gep(entry, [LONG(at)])) for at in range(2))
    with ExitStack() as otherwise:
        for number, dtype in enumerate(KINDS):
            item = ITEMS.get(dtype.name) or ir.IntType(8 * dtype.itemsize)
            last = number == len(KINDS) - 1
            with (
                nullcontext()
                if last
                else _case(builder, otherwise, builder.icmp_signed("==", kind, LONG(number)))
            ):
                yield builder.gep(builder.inttoptr(address, item.as_pointer()), [start])


def _is_packed(builder: Any, item: Any, stride: Any, step: Any, count: Any) -> Any:
    """Whether rows of `count` values follow one another with no gaps."""
    adjacent = builder.icmp_signed("==", step, _size(item))
    return builder.and_(adjacent, builder.icmp_signed("==", stride, builder.mul(step, count)))


def _start_and_ahead(builder: Any, place: Any, stride: Any) -> tuple[Any, Any]:
    start, later = cgutils.unpack_tuple(builder, place)
    return start, builder.mul(builder.sub(later, start), stride)


def _one_column(
    builder: Any, item: Any, tile: Any, source: Any, stride: Any, ahead: Any, center: Any, scale: Any
) -> None:
    width = _width(tile)
    for fetch in _layouts(builder, item, stride, width, ahead):
        with cgutils.for_range(builder, LONG(tile.type.pointee.count // width)) as loop:
            first = _moved(builder, source, builder.mul(loop.index, builder.mul(stride, LONG(width))), item)
            _store(builder, _scaled(builder, fetch(first), center, scale), tile, loop.index)


def _layouts(builder: Any, item: Any, stride: Any, count: int, ahead: Any) -> Iterator[Callable[[Any], Any]]:
    """A branch for a contiguous column and one for any other, each with its way to fetch `count` values."""
    vector = ir.VectorType(item, count)

    def strided(first: Any) -> Any:
        values = vector(ir.Undefined)
        for lane in range(count):  # plain loads beat the hardware's gather instruction
            values = builder.insert_element(values, builder.load(first, align=1), INT(lane))
            first = _moved(builder, first, stride, item)
        return values

    fetches: list[Callable[[Any], Any]] = [partial(_contiguous, builder, count, ahead), strided]
    with builder.if_else(builder.icmp_signed("==", stride, _size(item))) as branches:
        for branch, fetch in zip(branches, fetches, strict=True):
            with branch:
                yield fetch


def _contiguous(builder: Any, count: int, ahead: Any, first: Any) -> Any:
    item = first.type.pointee
    for line in range(0, count * _size(item).constant, 64):
        _prefetch(builder, first, builder.add(ahead, LONG(line)))
    return builder.load(builder.bitcast(first, ir.VectorType(item, count).as_pointer()), align=1)


def _unzipped(
    builder: Any,
    item: Any,
    tiles: Any,
    ahead: Any,
    source: Any,
    centers: Any,
    scales: Any,
    slots: Any,
    count: int,
) -> None:
    """Rows of `count` values with no gaps between them, a register of rows at a time."""
    columns = [
        [builder.load(builder.gep(each, [LONG(at)])) for each in (centers, scales, slots)]
        for at in range(count)
    ]
    size = count * _width(tiles)
    with cgutils.for_range(builder, LONG(tiles.type.pointee.count // _width(tiles))) as loop:
        values = _contiguous(builder, size, ahead, builder.gep(source, [builder.mul(loop.index, LONG(size))]))
        for at, (center, scale, slot) in enumerate(columns):
            column = pick(builder, values, list(range(at, size, count)))
            _store(builder, _scaled(builder, column, center, scale), builder.gep(tiles, [slot]), loop.index)


def _transposed(
    builder: Any,
    item: Any,
    tiles: Any,
    source: Any,
    stride: Any,
    ahead: Any,
    columns: Any,
    centers: Any,
    scales: Any,
    slots: Any,
) -> None:
    """A register of adjacent columns at a time. Read one by one, they would all hit the same cache bank."""
    register, wide = ir.VectorType(item, WIDTH), ir.VectorType(DOUBLE, WIDTH)
    center, scale = (
        builder.load(builder.bitcast(each, wide.as_pointer()), align=8) for each in (centers, scales)
    )
    targets = [builder.gep(tiles, [builder.load(builder.gep(slots, [LONG(at)]))]) for at in range(WIDTH)]
    mask = builder.icmp_signed(
        "<", ir.VectorType(LONG, WIDTH)(list(range(WIDTH))), broadcast(builder, columns, WIDTH)
    )
    kind = ir.FunctionType(register, [register.as_pointer(), INT, mask.type, register])
    load = cgutils.get_or_insert_function(
        builder.module, kind, f"llvm.masked.load.v{WIDTH}{item.intrinsic_name}.p0"
    )

    with cgutils.for_range(builder, LONG(tiles.type.pointee.count // WIDTH)) as loop:
        block = []
        for lane in range(WIDTH):
            row = builder.add(builder.mul(loop.index, LONG(WIDTH)), LONG(lane))
            address = _moved(builder, source, builder.mul(row, stride), register)
            _prefetch(builder, address, ahead)
            block.append(
                _scaled(builder, builder.call(load, [address, INT(1), mask, register(None)]), center, scale)
            )
        for values, tile in zip(_transpose(builder, block), targets, strict=True):
            _store(builder, values, tile, loop.index)


def _transpose(builder: Any, block: list[Any]) -> list[Any]:
    """Swaps ever larger squares across the diagonal, as each such shuffle is one quick instruction."""
    size = len(block)
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        orders = [
            ir.VectorType(INT, size)([(lane & ~bit | side) + size * bool(lane & bit) for lane in range(size)])
            for side in (0, bit)
        ]
        block = [
            builder.shuffle_vector(block[at & ~bit], block[at | bit], orders[bool(at & bit)])
            for at in range(size)
        ]
    return block


def _call(
    builder: Any, body: Callable[..., None], item: Any, tile: Any, *operands: Any, **fixed: int
) -> None:
    """Call `body` as a function, defining it on first use."""
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in (tile, *operands)])
    variant = item.intrinsic_name, tile.type.pointee.element.intrinsic_name, *map(str, fixed.values())
    name = f"polytorch{body.__name__}.{'.'.join(variant)}"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    if not function.blocks:
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        body(inner, item, *function.args, **fixed)
        inner.ret_void()
    builder.call(function, [tile, *operands])


@contextmanager
def _case(builder: Any, otherwise: ExitStack, condition: Any) -> Iterator[None]:
    """One branch of an if-elif chain. What follows it, until `otherwise` closes, is its else."""
    then, rest = otherwise.enter_context(builder.if_else(condition))
    with then:
        yield
    otherwise.enter_context(rest)


def _width(tile: Any) -> int:
    """The lanes of a whole register: a load must wait for two halves that were stored apart."""
    return tile.type.pointee.count * REGISTER_BYTES // TILE_BYTES


def _size(item: Any) -> Any:
    return LONG(item.width // 8 if isinstance(item, ir.IntType) else 8 if item == DOUBLE else 4)


def _moved(builder: Any, address: Any, offset: Any, pointee: Any) -> Any:
    return builder.bitcast(
        builder.gep(builder.bitcast(address, BYTE.as_pointer()), [offset]), pointee.as_pointer()
    )


def _scaled(builder: Any, values: Any, center: Any, scale: Any) -> Any:
    center, scale = (broadcast(builder, each, values.type.count) for each in (center, scale))
    return builder.fmul(builder.fsub(cast(builder, values, DOUBLE), center), scale)


def _store(builder: Any, values: Any, tile: Any, piece: Any) -> None:
    values = cast(builder, values, tile.type.pointee.element)
    builder.store(values, builder.gep(builder.bitcast(tile, values.type.as_pointer()), [piece]), align=16)


def _prefetch(builder: Any, address: Any, offset: Any) -> None:
    address = _moved(builder, address, offset, BYTE)
    kind = ir.FunctionType(ir.VoidType(), [address.type, INT, INT, INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, INT(0), INT(LOCALITY), INT(1)])  # to read, as data
