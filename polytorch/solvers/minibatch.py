"""`sgd` and `adam`: shuffled mini-batches, a schedule, and early stopping."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from polytorch.data.shuffle import shuffled_windows
from polytorch.errors import DivergedError
from polytorch.kernels.rows import Rows
from polytorch.settings import TrainSettings
from polytorch.solvers.gauge import Gauge
from polytorch.solvers.monitor import Monitor
from polytorch.solvers.objective import Objective
from polytorch.solvers.preconditioner import Preconditioning
from polytorch.solvers.problem import Solution, Status
from polytorch.solvers.replay import Replayed
from polytorch.solvers.updates import UPDATES

DEFAULT_STEPS = 2_000
LEAST_BATCH, LARGEST_BATCH = 8, 65_536
RECORDS = 200  # history entries over a whole run, besides the first steps and each epoch's end
BLOWN_UP = 1e6  # times the first loss


class MiniBatch:
    """Steps are taken on the mean squared error of the scaled targets, as a `torch.optim` loop would.

    The optimiser's position is the change from the first weights, in coordinates where the preconditioner
    makes the curvature nearly the identity; with `precondition: none`, in the weights themselves.
    """

    def __init__(
        self, objective: Objective, settings: TrainSettings, monitor: Monitor, random: np.random.Generator
    ) -> None:
        self._objective, self._problem = objective, objective.problem
        self._settings, self._monitor, self._random = settings, monitor, random
        builder = Preconditioning(objective, random)
        self._preconditioner = builder.first()
        self._factor = self._preconditioner.factor if settings.precondition == "auto" else builder.identity
        self._root = math.sqrt(self._problem.survey.total_weight)
        self._plain = self._factor is builder.identity
        self._dtype = objective.final_dtype

        rows = self._problem.survey.rows
        even_batch = min(max(rows * settings.max_epochs // DEFAULT_STEPS, LEAST_BATCH), LARGEST_BATCH)
        self._batch_rows = min(settings.batch_size or even_batch, rows)
        per_epoch = -(-rows // self._batch_rows)
        self._epochs = settings.epochs or max(settings.max_epochs, DEFAULT_STEPS // per_epoch)
        self._steps = self._epochs * per_epoch
        # Every row counts the same, so a short last batch takes a shorter step.
        factors = [rows / self._batch_rows, 2 / self._root**2 if self._plain else 2 / self._root]
        self._to_all_rows, self._to_mean = self._problem.total_squares.new_tensor(factors)

    def descend(self, weights: Tensor) -> Solution:
        problem, settings = self._problem, self._settings
        gauge = Gauge(self._objective, self._preconditioner, settings.target_gap)
        self._start = weights
        self._objective.update_threshold(weights)
        self._huber, self._step_rate = self._objective.huber, weights.new_zeros(())
        take_step = Replayed(self._take_step) if weights.is_cuda else self._take_step
        self._update = UPDATES[settings.optimizer](
            self._factor.to_whitened(weights).zero_(), settings.momentum
        )
        self._rate = settings.learning_rate or self._update.default_rate(
            self._steps, self._batch_rows, *self._curvature()
        )
        self._step, self._next_record, self._limit = 0, 1, math.inf
        shuffle_seed = int(self._random.integers(2**63))

        stop: Status = "out of epochs"
        best, best_loss, best_epoch = None, math.inf, 0
        for epoch in range(self._epochs):
            for batch in self._batches(np.random.default_rng([shuffle_seed, epoch])):
                self._train_on(batch, take_step)

            weights = self._weights()
            self._objective.update_threshold(weights)
            if self._huber is not None and self._objective.huber is not None:
                self._huber.copy_(self._objective.huber)
            slope = self._objective.on_all(weights, self._dtype)
            self._require_sane(slope.loss)
            reading = gauge.read(weights, slope, self._dtype)
            self._monitor.record(
                weights, slope.loss, problem.survey.rows, self._learning_rate(), reading.gap, self._step
            )

            validation_loss = self._monitor.history[-1]["validation_loss"]
            if settings.patience is None or validation_loss is None or validation_loss < best_loss:
                best, best_loss, best_epoch = (weights, slope.loss, reading), validation_loss or 0.0, epoch
            if reading.gap <= settings.target_gap:
                best = (weights, slope.loss, reading)
                break
            if settings.patience is not None and epoch - best_epoch >= settings.patience:
                stop = "stopped early"
                break
        assert best is not None
        return gauge.conclude(*best, stop, settings.optimizer)

    def _batches(self, random: np.random.Generator) -> Iterator[Rows]:
        """One epoch. Only its last batch may be short."""
        size = self._batch_rows
        left: list[Rows] = []
        for window in shuffled_windows(self._problem.data, random):
            rows = Rows.join([*left, window])
            whole = len(rows) - len(rows) % size
            yield from rows[:whole].split(size)
            left = [rows[whole:]]
        yield from (rows for rows in left if len(rows))

    def _train_on(self, batch: Rows, take_step: Callable[[Rows], tuple[Tensor, Tensor]]) -> None:
        learning_rate = self._learning_rate()
        self._step += 1
        self._step_rate.fill_(self._update.corrected(learning_rate, self._step))
        weights, loss = take_step(batch)
        if self._step >= self._next_record:
            loss = loss * (self._batch_rows / len(batch))
            self._require_sane(loss, 1e6)
            self._monitor.record(weights.clone(), loss, len(batch), learning_rate, step=self._step - 1)
            self._next_record += max(min(self._step // 4, self._steps // RECORDS), 1)

    def _take_step(self, batch: Rows) -> tuple[Tensor, Tensor]:
        """The weights before the step, and their loss. A GPU replays this, so state changes in place."""
        problem, objective, weights = self._problem, self._objective, self._weights()
        sums = objective.kernels.gradient(batch, problem.expand(weights), self._dtype, self._huber)
        slope = objective.slope(sums.mul_(self._to_all_rows), weights)
        gradient = slope.gradient if self._plain else self._factor.to_whitened(slope.gradient)
        self._update.apply(gradient.mul_(self._to_mean), self._step_rate)
        return weights, slope.loss

    def _weights(self) -> Tensor:
        position = self._update.position
        if self._plain:
            return self._start + position
        return torch.add(self._start, self._factor.from_whitened(position), alpha=self._root)

    def _learning_rate(self) -> float:
        if self._settings.schedule == "constant":
            return self._rate
        return self._rate * (1 + math.cos(math.pi * min(self._step / self._steps, 1))) / 2

    def _curvature(self) -> tuple[float, float, float]:
        """In the optimiser's coordinates: the lowest and highest curvature, and the longest squared row."""
        problem, factor = self._problem, self._factor
        sample = self._preconditioner.sample or problem.coverage.sample(8192, self._random)
        scale = float(problem.survey.rows)
        directions = factor.from_whitened(
            torch.from_numpy(self._random.standard_normal((factor.rank, 16))).to(problem.device)
        )
        lengths = (
            self._objective.predict(sample.rows.x, directions).square_().mean(1)
            * sample.rows.weights()
            * scale
        )
        steered = self._settings.precondition == "auto"
        trace = float(lengths @ sample.counts()) / scale  # no less than the highest curvature
        if problem.penalty is not None:
            trace += float((problem.penalty.T @ directions).square().sum()) / directions.shape[1]
        return (1.0, 4.0, float(lengths.max())) if steered else (0.0, trace, float(lengths.max()))

    def _require_sane(self, loss: Tensor, allowance: float = 1.0) -> None:
        """A single batch gets an allowance: one outlying row can make its loss huge."""
        worst = float(loss.max())
        if self._limit == math.inf:
            self._limit = BLOWN_UP * max(worst, float(self._problem.total_squares.max()), 1e-300)
        if not worst <= self._limit * allowance:
            raise DivergedError(
                f"{self._settings.optimizer} diverged at step {self._step}; set learning_rate below "
                f"{self._rate:.3g}, or leave it unset to have it derived from the data"
            )
