"""Runs the trials of a comparison, on rows and closed forms that are made once and shared."""

import json
import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.markers import check_for_markers
from polytorch.data.selection import select_rows
from polytorch.data.source import Resident, Source
from polytorch.data.synthetic import Synthetic
from polytorch.experiment.config import Config
from polytorch.experiment.measuring import measure, memory_bytes
from polytorch.experiment.peer_trials import try_peer
from polytorch.experiment.running import open_data
from polytorch.experiment.sweep import CLOSED_FORM, DESCENT, PATH_ONLY, TrialConfig
from polytorch.experiment.tape import Tape
from polytorch.fitting import closed_form, fit_source
from polytorch.host import CPU
from polytorch.job import choose_device
from polytorch.kernels.reference import Kernels
from polytorch.model.planning import asked_count
from polytorch.report.loggers import Loggers
from polytorch.report.progress import ProgressBar
from polytorch.result import Result
from polytorch.settings import FitSettings
from polytorch.training import why_not_check

FRESH_ROWS = 32_768  # on which the error against the true function is measured


class Solved(NamedTuple):
    """A closed form, with the warnings that only a trial of its own is to show."""

    result: Result
    megabytes: float | None
    caught: list[warnings.WarningMessage]


def data_key(config: Config) -> str:
    """Equal for trials that read the same rows."""
    return config.data.model_dump_json(exclude={"validation", "missing"})


class Workbench:
    """It holds one data set at a time, so trials with the same `data_key` should come together."""

    def __init__(self, device: str) -> None:
        choose_device(device, CPU, 0)  # a GPU that is not there is refused before any trial
        self._device = device  # where large synthetic sets are made
        self._key: str | None = None
        self._source: Source | None = None
        self._truth: tuple[Tensor, Tensor] | None = None
        self._solved: dict[str, Solved] = {}
        self._warm: set[tuple[str, str]] = set()

    def rows(self, config: Config) -> Source:
        if self._source is not None and self._key == data_key(config):
            return self._source
        self._source, self._truth, self._solved = None, None, {}
        source = open_data(config.data, self._device)
        if isinstance(source, Synthetic):
            self._truth = _fresh_rows(source)
            if source.span * source.row_bytes < memory_bytes(source.device) / 4:
                source = Resident(source.read(0, source.span), source.schema)
        self._key, self._source = data_key(config), source
        return source

    def check(self, config: Config) -> None:
        """Refuse data that cannot be read, or that hold a marker such as -999."""
        source = self.rows(config)
        if source.may_hold_markers:
            with warnings.catch_warnings(action="ignore"):  # each trial records its own
                check_for_markers(select_rows(Dataset.of(source, CPU), Kernels), source.schema)

    def attempt(self, config: TrialConfig, tape: Tape) -> tuple[dict[str, Any], Result | None]:
        """A trial's figures, and its result unless the solver is a peer."""
        solver, source, settings, result = config.solver, self.rows(config), config.fit_settings(), None
        if solver == DESCENT:
            result, megabytes = self._descend(source, settings, tape)
        elif solver == CLOSED_FORM:
            result, megabytes, caught = self._solve(source, settings)
            for each in caught:
                warnings.warn(each.message, stacklevel=1)
        else:
            exact = partial(self._reference, source, settings)
            figures, predict = try_peer(solver, source, settings, exact, self._first(solver, ""))
        if result is not None:
            figures, predict = result.to_dict() | {"peak_memory_mb": megabytes}, result.predict
        if solver == CLOSED_FORM:
            figures["gap"] = 0.0
        if self._truth is not None:
            x, y = (values.numpy() for values in self._truth)
            with warnings.catch_warnings(action="ignore"):  # fresh rows reach a little past the training rows
                figures["true_rmse"] = math.sqrt(np.mean(np.square(predict(x) - y[:, 0])))
        return figures, result

    def _descend(self, source: Source, settings: FitSettings, tape: Tape) -> tuple[Result, float | None]:
        exact = self._reference(source, settings)

        def descend() -> Result:
            tape.steps.clear()
            return fit_source(source, settings, Loggers(tape, ProgressBar()), exact=exact)

        return measure(descend, self._first(DESCENT, settings.optimizer))

    def _solve(self, source: Source, settings: FitSettings) -> Solved:
        problem = settings.model_dump(exclude=PATH_ONLY)
        key = json.dumps(problem | {"seed": settings.seed if settings.validation else None})
        if key not in self._solved:
            with warnings.catch_warnings(record=True, action="always") as caught:
                measured = measure(lambda: closed_form(source, **problem), self._first(CLOSED_FORM, ""))
            self._solved[key] = Solved(*measured, caught)
        return self._solved[key]

    def _reference(self, source: Source, settings: FitSettings) -> Result | None:
        """The closed form to measure the gap from. With `degree: auto` the fit has to make its own."""
        if not settings.check or settings.degree == "auto":
            return None
        if settings.check == "auto":
            terms = asked_count(settings, len(source.schema.inputs))
            device = choose_device(settings.device, source.device, source.span * terms)
            if why_not_check(source.span, terms, len(source.schema.targets), device, settings):
                return None
        return self._solve(source, settings).result

    def _first(self, solver: str, optimizer: str) -> bool:
        first = (solver, optimizer) not in self._warm
        self._warm.add((solver, optimizer))
        return first


def _fresh_rows(source: Synthetic) -> tuple[Tensor, Tensor]:
    """The inputs that would follow the data's own, and the true function there."""
    longer = Synthetic(source.settings.model_copy(update={"rows": source.span + FRESH_ROWS}))
    x = longer.read(source.span, longer.span).x.double()
    return x, longer.truth(x)
