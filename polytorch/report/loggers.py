"""Several loggers as one."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch import Tensor

from polytorch.kernels.rows import Rows
from polytorch.solvers.monitor import Logger, Step

if TYPE_CHECKING:
    from polytorch.result import Result


class Loggers(Logger):
    """Passes everything on to each logger, in order."""

    def __init__(self, *loggers: Logger) -> None:
        self._loggers = loggers

    def begin(self, activity: str, positions: int) -> None:
        for logger in self._loggers:
            logger.begin(activity, positions)

    def advance(self, positions: int) -> None:
        for logger in self._loggers:
            logger.advance(positions)

    def reference(self, loss: float) -> None:
        for logger in self._loggers:
            logger.reference(loss)

    def step(self, step: Step, weights: Tensor) -> None:
        for logger in self._loggers:
            logger.step(step, weights)

    def finish(self, result: Result, sample: Rows) -> None:
        for logger in self._loggers:
            logger.finish(result, sample)

    def close(self) -> None:
        """Closes every logger, even if one fails."""
        with ExitStack() as stack:
            for logger in reversed(self._loggers):
                stack.callback(logger.close)
