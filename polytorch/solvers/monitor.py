"""What a fit reports as it goes: the history, and the logger that hears of each step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict

from torch import Tensor

from polytorch.data.dataset import Progress
from polytorch.data.selection import Part
from polytorch.host import Array, Nimble, as_array, to_device
from polytorch.kernels.rows import Rows
from polytorch.solvers.accuracy import gap_unit
from polytorch.solvers.objective import Objective

if TYPE_CHECKING:
    from polytorch.result import Result


class Step(TypedDict):
    """One entry of `Result.history`. Losses are in the targets' units, averaged over rows and targets."""

    step: int
    rows_seen: int
    passes: float
    seconds: float
    batch_rows: int
    step_size: float
    loss: float  # on the step's batch
    validation_loss: float | None  # on a fixed sample of the held-out rows
    gap: float | None  # on a fixed sample of the training rows; None without a check
    gap_estimate: float | None  # only where the batch is every row


class Logger(Progress):
    """Hears of a fit, and does nothing. Subclasses write to TensorBoard or draw a progress bar."""

    def reference(self, loss: float) -> None:
        """The closed form's training loss, before the first step."""

    def step(self, step: Step, weights: Tensor) -> None:
        """`weights` is (terms, targets), on the scaled features."""

    def finish(self, result: Result, sample: Rows) -> None:
        """The fit is done. `sample` is an even sample of the training rows, for pictures."""

    def close(self) -> None:
        """The fit has ended, well or not."""


class Monitor:
    def __init__(
        self,
        objective: Objective,
        logger: Logger,
        validation: Part | None = None,
        exact: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`exact` gives the closed form's predictions in this problem's scaled units."""
        self.history: list[Step] = []
        self._objective, self._logger, self._validation = objective, logger, validation
        self._problem = problem = objective.problem
        self._units = problem.target_scale**2 / problem.targets
        self._started = problem.data.journal.clock()
        self._watched = None
        if exact is not None:
            rows = problem.coverage.whole.weighted
            optimal, weight = exact(rows.x), rows.weights()
            residual = _lengths(optimal - problem.basis.scaled_targets(rows.y), weight)
            self._watched = (rows.x, weight, optimal, gap_unit(problem, residual))

    def record(
        self,
        weights: Nimble,
        loss: Nimble,
        batch_rows: int,
        step_size: float,
        gap_estimate: float | None = None,
        step: int | None = None,
    ) -> None:
        """`loss` is the summed loss of all rows, or an estimate of it."""
        problem, rows_seen = self._problem, self._problem.data.rows_read
        entry = Step(
            step=len(self.history) if step is None else step,
            rows_seen=rows_seen,
            passes=rows_seen / problem.survey.rows,
            seconds=problem.data.journal.clock() - self._started,
            batch_rows=batch_rows,
            step_size=step_size,
            loss=float(as_array(loss) @ self._units) / problem.survey.total_weight,
            validation_loss=self.validation_loss(weights),
            gap=self._sampled_gap(weights),
            gap_estimate=gap_estimate,
        )
        self.repeat(entry, weights)

    def repeat(self, entry: Step, weights: Nimble) -> None:
        """Record a step whose figures are known."""
        self.history.append(entry)
        self._logger.step(entry, to_device(self._problem.expand(weights), self._problem.device))

    def validation_loss(self, weights: Nimble) -> float | None:
        if self._validation is None:
            return None
        rows = self._validation.survey.sample.rows
        return float(as_array(self._objective.mean_loss(rows, weights)) @ self._units)

    def _sampled_gap(self, weights: Nimble) -> float | None:
        if self._watched is None:
            return None
        x, weight, optimal, unit = self._watched
        return float((_lengths(self._objective.predict(x, weights) - optimal, weight) / unit).max())


def _lengths(columns: Tensor, weight: Tensor) -> Array:
    return as_array((weight @ columns.square_()).sqrt())
