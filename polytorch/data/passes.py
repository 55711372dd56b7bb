"""Whole passes over the rows: the unit of work that workers share and that checkpoints keep."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any, cast


class Journal:
    """A cache of whole passes, for a resumed run. This base class stores nothing; `Checkpoint` does.

    Questions are made of tensors, numbers, problems and kernels; answers of tensors, samples and JSON.
    """

    keeps = False
    due = False  # it is time to write to disk

    def recall(self, question: tuple[Any, ...]) -> Any:
        """What an earlier attempt kept for this very question, or None."""

    def keep[Answer](self, question: tuple[Any, ...], answer: Answer, seconds: float) -> Answer:
        """Note an answer that took this long, and return it just as `recall` would."""
        return answer

    def clock(self) -> float:
        """Seconds, counting those that recalled answers once took."""
        return time.perf_counter()


def whole_pass[Work: Callable[..., Any]](work: Work) -> Work:
    """Have every worker run `work`, with the first one's arguments, unless the journal has its answer.

    The first argument's `data` are the rows. `work` combines the workers' parts itself. It must change
    nothing but through its answer, and start no other whole pass.
    """

    @wraps(work)
    def shared(*arguments: Any) -> Any:
        data, question = arguments[0].data, (work, *arguments)
        rows_before = data.rows_read
        if (entry := data.journal.recall(question)) is None:
            started = time.perf_counter()
            data.workers.order(shared, *arguments)
            entry = work(*arguments), sum(data.workers.gather(data.rows_read - rows_before))
            entry = data.journal.keep(question, entry, time.perf_counter() - started)
        answer, rows = entry
        data.rows_read = rows_before + rows
        return answer

    return cast(Work, shared)
