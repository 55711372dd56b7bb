"""One mini-batch step of `sgd` or `adam`. State changes in place and the host never waits."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Update(ABC):
    """Moves `position` as the `torch.optim` optimiser of the same name would."""

    def __init__(self, position: Tensor, momentum: float) -> None:
        self.position, self.momentum = position, momentum
        self.velocity = torch.zeros_like(position)
        self.state = [self.position, self.velocity]

    @abstractmethod
    def apply(self, gradient: Tensor, rate: Tensor) -> None:
        """`rate` holds the value from `corrected`; a recorded step would freeze a plain number."""

    def corrected(self, learning_rate: float, step: int) -> float:
        """The rate to apply at this step, counted from 1."""
        return learning_rate

    @abstractmethod
    def default_rate(
        self, steps: int, batch_rows: int, lowest: float, highest: float, longest_row: float
    ) -> float:
        """A first step size, from the ends of the curvature's spectrum and the longest row's squared length.

        It is as small as still reaches the optimum, for the least noise, and never past stability.
        """


class Sgd(Update):
    def apply(self, gradient: Tensor, rate: Tensor) -> None:
        torch.add(gradient, self.velocity, alpha=self.momentum, out=self.velocity)
        self.position.addcmul_(self.velocity, rate, value=-1)

    def default_rate(
        self, steps: int, batch_rows: int, lowest: float, highest: float, longest_row: float
    ) -> float:
        enough = 15 / (steps * lowest) if lowest else math.inf
        return min((1 - self.momentum) * min(enough, 0.5 * batch_rows / longest_row), 0.5 / highest)


class Adam(Update):
    DECAY, EPSILON = 0.999, 1e-12

    def __init__(self, position: Tensor, momentum: float) -> None:
        super().__init__(position, momentum)
        self.squares = torch.zeros_like(position)
        self.state.append(self.squares)

    def apply(self, gradient: Tensor, rate: Tensor) -> None:
        self.velocity.lerp_(gradient, 1 - self.momentum)
        self.squares.mul_(self.DECAY).addcmul_(gradient, gradient, value=1 - self.DECAY)
        self.position.addcdiv_(self.velocity * rate, self.squares.sqrt().add_(self.EPSILON), value=-1)

    def corrected(self, learning_rate: float, step: int) -> float:
        return learning_rate * math.sqrt(1 - self.DECAY**step) / (1 - self.momentum**step)

    def default_rate(
        self, steps: int, batch_rows: int, lowest: float, highest: float, longest_row: float
    ) -> float:
        enough = 15 / (steps * math.sqrt(lowest)) if lowest else math.inf
        return min(enough, 0.1, 3 / math.sqrt(highest))


UPDATES: dict[str, type[Update]] = {"sgd": Sgd, "adam": Adam}
