"""`sgd` and `adam`: shuffled mini-batches, a schedule, and early stopping."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.data.shuffle import Bookmark, Importance, shuffled_batches
from polytorch.errors import DivergedError
from polytorch.host import Nimble, nimble, to_device
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.settings import TrainSettings
from polytorch.solvers.draws import plan_draws
from polytorch.solvers.gauge import Gauge, Reading
from polytorch.solvers.monitor import Monitor, Step
from polytorch.solvers.objective import Objective
from polytorch.solvers.preconditioner import Preconditioning
from polytorch.solvers.problem import Problem, Solution, Status
from polytorch.solvers.replay import Replayed
from polytorch.solvers.updates import UPDATES

DEFAULT_STEPS = 2_000
LEAST_BATCH, LARGEST_BATCH = 8, 65_536
RECORDS = 200  # history entries over a whole run, besides the first steps and each epoch's end
BLOWN_UP = 1e6  # times the first loss


class _Best(NamedTuple):
    epoch: int
    weights: Tensor
    loss: Tensor
    reading: Reading


class MiniBatch:
    """Steps are taken on the mean squared error of the scaled targets, as a `torch.optim` loop would.

    The optimiser's position is the change from the first weights, in coordinates where the preconditioner
    makes the curvature nearly the identity; with `precondition: none`, in the weights themselves.
    """

    def __init__(self, objective: Objective, settings: TrainSettings, monitor: Monitor, seed: int) -> None:
        self._objective, self._problem = objective, objective.problem
        self._settings, self._monitor, self._random = settings, monitor, np.random.default_rng(seed)
        builder = Preconditioning(objective, self._random)
        self._preconditioner = builder.first()
        drawn = None if self._preconditioner.exact else self._preconditioner.sample
        if drawn is not None and drawn.rows.weight is not None:  # it may lack the few rows that weigh most
            self._preconditioner = builder.redrawn(self._preconditioner)
        self._factor = self._preconditioner.factor if settings.precondition == "auto" else builder.identity
        self._root = math.sqrt(self._problem.survey.total_weight)
        self._plain = self._factor is builder.identity
        self._dtype = objective.final_dtype

        rows = self._problem.survey.rows
        even_batch = min(max(rows * settings.max_epochs // DEFAULT_STEPS, LEAST_BATCH), LARGEST_BATCH)
        self._batch_rows = min(settings.batch_size or even_batch, rows)
        self._per_epoch = per_epoch = -(-rows // self._batch_rows)
        self._epochs = settings.epochs or max(settings.max_epochs, DEFAULT_STEPS // per_epoch)
        self._steps = self._epochs * per_epoch
        # Every row counts the same, so a short last batch takes a shorter step.
        factors = [rows / self._batch_rows, 2 / self._root**2 if self._plain else 2 / self._root]
        self._to_all_rows, self._to_mean = nimble(to_device(np.array(factors), self._problem.device))

    def descend(self, weights: Tensor) -> Solution:
        problem, settings = self._problem, self._settings
        gauge = Gauge(self._objective, self._preconditioner, settings.target_gap)
        self._start = weights
        self._objective.update_threshold(weights)
        self._huber, self._step_rate = self._objective.huber, nimble(weights.new_zeros(()))
        alone_on_gpu = weights.is_cuda and problem.data.workers.count == 1
        take_step = Replayed(self._take_step) if alone_on_gpu else self._take_step
        self._update = UPDATES[settings.optimizer](
            self._factor.to_whitened(weights).zero_(), settings.momentum
        )
        sample = self._preconditioner.sample or problem.coverage.sample(8192, self._random)
        self._importance, curvature = plan_draws(
            self._objective, self._factor, sample, self._batch_rows, self._random
        )
        self._rate = settings.learning_rate or self._update.default_rate(
            self._steps, self._batch_rows, curvature
        )
        self._step, self._next_record, self._limit = 0, 1, math.inf
        self._best: _Best | None = None
        self._saved_step, self._saved_time = 0, 0.0
        self._unsaved: list[tuple[Step, Tensor]] = []
        shuffle_seed = int(self._random.integers(2**63))
        bookmark = self._restore()

        stop: Status = "out of epochs"
        for epoch in range(self._step // self._per_epoch, self._epochs):
            for batch in self._batches((shuffle_seed, epoch), bookmark):
                self._train_on(batch, take_step)
            bookmark = None

            weights = self._weights()
            self._objective.update_threshold(weights)
            if self._huber is not None and self._objective.huber is not None:
                self._huber.copy_(self._objective.huber)
            slope = self._objective.on_all(nimble(weights), self._dtype)
            self._require_sane(loss := to_device(slope.loss, problem.device))
            reading = gauge.read(nimble(weights), slope, self._dtype)
            self._record(weights, loss, problem.survey.rows, self._learning_rate(), reading.gap, self._step)

            if self._best is None or not settings.patience or self._improves_on(self._best):
                self._best = _Best(epoch, weights, loss, reading)
            waited = epoch - self._best.epoch
            if reading.gap <= settings.target_gap or waited == settings.patience:
                stop = "stopped early"  # unless the best epoch is within the tolerance
                break
        best = self._best
        assert best is not None
        return gauge.conclude(best.weights, best.loss, best.reading, stop, settings.optimizer)

    def _improves_on(self, best: _Best) -> bool:
        """The best epoch is measured again, as Huber's threshold may have moved since."""
        now, then = self._monitor.history[-1]["validation_loss"], self._monitor.validation_loss(best.weights)
        return now is not None and then is not None and now < then

    def _batches(self, seed: tuple[int, int], start: Bookmark | None) -> Iterator[Rows]:
        """The first worker's part of one epoch. Only its last batch may be short."""
        problem, plan = self._problem, (self._batch_rows, seed, self._importance, start)
        problem.data.workers.order(_follow, problem, self._objective.kernels, self._dtype, self._huber, *plan)
        return shuffled_batches(problem.data, problem.survey, *plan, self._save)

    def _train_on(self, batch: Rows, take_step: Callable[[Rows], tuple[Tensor, Nimble]]) -> None:
        problem, learning_rate = self._problem, self._learning_rate()
        rows = min(self._batch_rows, problem.survey.rows - self._step % self._per_epoch * self._batch_rows)
        problem.data.rows_read += rows
        self._step += 1
        self._step_rate[...] = self._update.corrected(learning_rate, self._step)
        weights, loss = take_step(batch)
        if self._step >= self._next_record:
            loss = loss * (self._batch_rows / rows)
            self._require_sane(loss, 1e6)
            self._record(weights.clone(), loss, rows, learning_rate, None, self._step - 1)
            self._next_record += max(min(self._step // 4, self._steps // RECORDS), 1)

    def _record(
        self, weights: Tensor, loss: Nimble, rows: int, rate: float, gap: float | None, step: int
    ) -> None:
        self._monitor.record(weights, loss, rows, rate, gap, step)
        if self._problem.data.journal.keeps:
            self._unsaved.append((self._monitor.history[-1], weights))

    def _save(self, bookmark: Bookmark) -> None:
        """Checkpoint the optimiser. Its key is the previous save's step, so the saves form a chain."""
        data = self._problem.data
        if data.journal.due and self._step > self._saved_step:
            counters = self._step, self._next_record, self._limit, data.rows_read
            state = counters, self._changing(), self._best, bookmark, self._unsaved
            data.journal.keep(self._checkpoint_key(), state, data.journal.clock() - self._saved_time)
            self._unsaved, self._saved_step, self._saved_time = [], self._step, data.journal.clock()

    def _restore(self) -> Bookmark | None:
        """Follow what `_save` kept in earlier attempts, if anything, to its end."""
        data, bookmark = self._problem.data, None
        while data.journal.keeps and (state := data.journal.recall(self._checkpoint_key())):
            (self._step, self._next_record, self._limit, data.rows_read), tensors, best, place, records = (
                state
            )
            for tensor, saved in zip(self._changing(), tensors, strict=True):
                tensor.copy_(saved)
            self._best = best and _Best(*best)._replace(reading=Reading(*best[-1]))
            self._saved_step, bookmark = self._step, Bookmark(*place)
            for entry, weights in records:
                self._monitor.repeat(entry, weights)
        self._saved_time = data.journal.clock()
        return bookmark

    def _checkpoint_key(self) -> tuple[object, ...]:
        """A saved position means nothing under a factor that another processor has rounded otherwise."""
        coordinates = self._factor.to_whitened(torch.ones_like(self._start))
        return "steps", self._saved_step, self._problem, coordinates

    def _changing(self) -> list[Tensor]:
        return self._update.state + ([] if self._huber is None else [self._huber])

    def _take_step(self, batch: Rows) -> tuple[Tensor, Nimble]:
        """The weights before the step, and their loss. A GPU replays this, so state changes in place."""
        problem, objective, weights = self._problem, self._objective, self._weights()
        sums = _sums(problem, objective.kernels, batch, problem.expand(weights), self._dtype, self._huber)
        gradient, loss = objective.slope(nimble(sums) * self._to_all_rows, nimble(weights))
        if not self._plain:
            gradient = nimble(self._factor.to_whitened(to_device(gradient, problem.device)))
        self._update.apply(gradient * self._to_mean, self._step_rate)
        return weights, loss

    def _weights(self) -> Tensor:
        position = self._update.position
        move = nimble(position) if self._plain else nimble(self._factor.from_whitened(position)) * self._root
        return to_device(nimble(self._start) + move, self._problem.device)

    def _learning_rate(self) -> float:
        if self._settings.schedule == "constant":
            return self._rate
        return self._rate * (1 + math.cos(math.pi * min(self._step / self._steps, 1))) / 2

    def _require_sane(self, loss: Nimble, allowance: float = 1.0) -> None:
        """A single batch gets an allowance: one outlying row can make its loss huge."""
        worst = float(loss.max())
        if self._limit == math.inf:
            self._limit = BLOWN_UP * max(worst, float(self._problem.total_squares.max()), 1e-300)
        if not worst <= self._limit * allowance:
            other = "use optimizer: conjugate"
            if self._settings.learning_rate is not None:
                other = "leave it unset to have it derived from the data"
            raise DivergedError(
                f"{self._settings.optimizer} diverged at step {self._step}; set learning_rate below "
                f"{self._rate:.3g}, or {other}"
            )


def _sums(
    problem: Problem, kernels: Kernels, part: Rows, weights: Tensor, dtype: torch.dtype, huber: Tensor | None
) -> Tensor:
    """Over all workers' parts of a batch, at the first one's weights."""
    workers = problem.data.workers
    return workers.sum(kernels.gradient(part, workers.first(weights), dtype, huber))


def _follow(
    problem: Problem,
    kernels: Kernels,
    dtype: torch.dtype,
    huber: Tensor | None,
    size: int,
    seed: tuple[int, int],
    importance: Importance | None,
    start: Bookmark | None,
) -> None:
    """One epoch, for the workers after the first."""
    weights = problem.zeros(len(problem.basis.terms), problem.targets)
    for part in shuffled_batches(problem.data, problem.survey, size, seed, importance, start):
        _sums(problem, kernels, part, weights, dtype, huber)
