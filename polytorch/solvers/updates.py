"""One mini-batch step of `sgd` or `adam`. State changes in place and the host never waits."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polytorch.host import nimble


class Curvature(NamedTuple):
    """In the optimiser's coordinates."""

    lowest: float
    highest: float
    longest_row: float  # squared


class Update(ABC):
    """Moves `position` as the `torch.optim` optimiser of the same name would."""

    MOMENTS: int

    def __init__(self, position: Tensor, momentum: float) -> None:
        self.position, self.momentum = position, momentum
        self.state = [position, *(torch.zeros_like(position) for _ in range(self.MOMENTS))]
        self._state = list(map(nimble, self.state))

    @abstractmethod
    def apply(self, gradient: Any, rate: Any) -> None:
        """Arrays on a CPU. `rate` holds the value from `corrected`; a recorded step would freeze a number."""

    def corrected(self, learning_rate: float, step: int) -> float:
        """The rate to apply at this step, counted from 1."""
        return learning_rate

    @abstractmethod
    def default_rate(self, steps: int, batch_rows: int, curvature: Curvature) -> float:
        """The least first step size that reaches the optimum, for the least noise; never past stability."""


class Sgd(Update):
    MOMENTS = 1

    def apply(self, gradient: Any, rate: Any) -> None:
        position, velocity = self._state
        velocity *= self.momentum
        velocity += gradient
        position -= rate * velocity

    def default_rate(self, steps: int, batch_rows: int, curvature: Curvature) -> float:
        lowest, highest, longest_row = curvature
        enough = 20 / (steps * lowest) if lowest else math.inf  # an exact fit needs e¹⁶
        return min((1 - self.momentum) * min(enough, 0.5 * batch_rows / longest_row), 0.5 / highest)


class Adam(Update):
    MOMENTS, DECAY, EPSILON = 2, 0.999, 1e-12

    def apply(self, gradient: Any, rate: Any) -> None:
        position, velocity, squares = self._state
        velocity += (1 - self.momentum) * (gradient - velocity)
        squares += (1 - self.DECAY) * (gradient * gradient - squares)
        position -= rate * velocity / (squares**0.5 + self.EPSILON)

    def corrected(self, learning_rate: float, step: int) -> float:
        return learning_rate * math.sqrt(1 - self.DECAY**step) / (1 - self.momentum**step)

    def default_rate(self, steps: int, batch_rows: int, curvature: Curvature) -> float:
        lowest, highest, _ = curvature
        enough = 15 / (steps * math.sqrt(lowest)) if lowest else math.inf
        return min(enough, 0.1, 3 / math.sqrt(highest))


UPDATES: dict[str, type[Update]] = {"sgd": Sgd, "adam": Adam}
