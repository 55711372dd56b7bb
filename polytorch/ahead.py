"""Work on a stream in parallel, in bounded memory. It needs no torch, so it serves while that is loading."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextvars import copy_context


def map_ahead[Item, Answer](
    function: Callable[[Item], Answer], items: Iterable[Item], pool: Executor, ahead: int
) -> Iterator[Answer]:
    """`pool.map`, but taking only this many items beyond the one whose answer is awaited."""
    pending: deque[Future[Answer]] = deque()
    for item in items:
        pending.append(pool.submit(copy_context().run, function, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
