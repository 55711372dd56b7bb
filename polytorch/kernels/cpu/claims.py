"""How the threads that run one kernel share its rows."""

from typing import Any

from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from polytorch.kernels.cpu.simd import Typed, align_stack, intrinsic


class _Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.UniTuple(types.int64, 2))


@register_model(_Claims)
class _ClaimsModel(models.StructModel):
    def __init__(self, manager: Any, kind: _Claims) -> None:
        members = [("counter", types.CPointer(types.int64)), ("size", types.int64), ("rows", types.int64)]
        super().__init__(manager, kind, members)


@intrinsic
def claimed(typing: Any, counter: Any, size: Any, rows: Any) -> Typed:
    """Iterates over the start and stop of each chunk that this thread is the first to take from `counter`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        align_stack(builder)  # every kernel starts here
        address = context.make_array(counter)(context, builder, args[0]).data
        return context.make_tuple(builder, signature.return_type, [address, *args[1:]])

    return _Claims()(counter, types.int64, types.int64), generate


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next_claim(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    counter, size, rows = (builder.extract_value(args[0], at) for at in range(3))
    first = builder.atomic_rmw("add", counter, size, "monotonic")
    stop = builder.add(first, size)
    stop = builder.select(builder.icmp_signed("<", stop, rows), stop, rows)
    result.set_valid(builder.icmp_signed("<", first, rows))
    result.yield_(context.make_tuple(builder, signature.args[0].yield_type, [first, stop]))
