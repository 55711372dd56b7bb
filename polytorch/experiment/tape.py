"""A trial's events, which are written after it has ended so that they are no part of its time."""

from torch import Tensor

from polytorch.solvers.monitor import Logger, Step


class Tape(Logger):
    """Keeps the steps of a fit, also of one that fails."""

    def __init__(self) -> None:
        self.loss: float | None = None
        self.steps: list[tuple[Step, Tensor]] = []

    def reference(self, loss: float) -> None:
        self.loss = loss

    def step(self, step: Step, weights: Tensor) -> None:
        self.steps.append((step, weights.to("cpu", copy=True)))

    def replay(self, logger: Logger) -> None:
        if self.loss is not None:
            logger.reference(self.loss)
        for step, weights in self.steps:
            logger.step(step, weights)
