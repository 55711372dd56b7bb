"""A fit's preparation: its device, its rows, its scaled model and the problem that they make."""

import time
from dataclasses import dataclass, replace

import torch

from polytorch.analysis.degree import DegreeSearch, highest_degree, search_degrees
from polytorch.data.coverage import Coverage
from polytorch.data.dataset import Dataset, Progress
from polytorch.data.guessing import guess
from polytorch.data.markers import check_for_markers
from polytorch.data.selection import SAMPLE_ROWS, Selection, select_rows
from polytorch.data.source import Source
from polytorch.data.strays import cover
from polytorch.data.workers import Workers
from polytorch.errors import InputError
from polytorch.host import CPU
from polytorch.kernels import choose_kernels
from polytorch.kernels.basis import Basis
from polytorch.kernels.reference import Kernels
from polytorch.model.planning import asked_count, asked_limits, carried_terms, fit_basis
from polytorch.model.polynomial import Polynomial
from polytorch.settings import FitSettings
from polytorch.solvers.excerpts import takes_stripes
from polytorch.solvers.preconditioner import all_rows_limit
from polytorch.solvers.problem import Problem

# These settings need all of the true survey, or need it early. A guess is made only where they are as here.
GUESSABLE = {"optimizer": "conjugate", "loss": "mse", "l2": 0, "precision": "auto", "scaling": "orthonormal"}
GUESSABLE |= {"intercept": True, "validation": 0, "check": False}
COPY_TERMS, USUAL_PASSES = 50, 4  # copying a value takes as long as a pass takes over this many terms
GPU_WORK = 2e8  # rows × terms from which a GPU repays the copy to it


def choose_device(name: str, source_device: torch.device, work: float) -> torch.device:
    if name == "auto":
        if source_device.type == "cuda":
            return source_device
        name = "cuda" if work >= GPU_WORK and torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return CPU
    device = torch.device(name)
    if not torch.cuda.is_available():
        raise InputError(f"device is {name}, but torch finds no CUDA GPU here; use device: auto or cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name}, but there are only {torch.cuda.device_count()} GPUs")
    if device.index is not None:
        return device
    return (
        source_device if source_device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    )


def _guessable(data: Dataset, settings: FitSettings, kernels: type[Kernels], terms: int) -> bool:
    plain = takes_stripes(data, kernels, terms) and data.read(0, 1).weight is None
    return plain and all(getattr(settings, name) == value for name, value in GUESSABLE.items())


def _skippable(data: Dataset, settings: FitSettings, terms: int) -> float:
    """How many rows the compiled kernels can skip, over a fit, in the time that copying one would take."""
    schema = data.source.schema
    rows = COPY_TERMS * (len(schema.inputs) + len(schema.targets)) / (terms * len(schema.targets))
    if not data.fits_cache:
        return rows
    # One copy then serves every pass, and these would need it anyway.
    copying = (
        settings.optimizer != "conjugate",
        settings.loss == "huber",
        settings.check,
        settings.inference is True,
    )
    return 0 if any(copying) else rows / USUAL_PASSES


@dataclass(frozen=True)
class Job:
    """Checked and surveyed rows, ready for any model within the degree of the settings."""

    source: Source
    settings: FitSettings
    kernels: type[Kernels]
    selection: Selection
    coverage: Coverage
    searching: bool = False  # for `degree: auto`, up to the degree that the settings now give
    search: DegreeSearch | None = None  # once that is done
    seconds: float = 0.0  # spent so far

    @classmethod
    def prepare(cls, source: Source, settings: FitSettings, progress: Progress | None = None) -> Job:
        return cls.survey(source, settings, progress).with_degree()

    @classmethod
    def survey(
        cls,
        source: Source,
        settings: FitSettings,
        progress: Progress | None = None,
        workers: Workers | None = None,
        guessing: bool = False,
    ) -> Job:
        """Every worker runs this, so none of its branches may depend on how a processor rounds.

        With `guessing`, the survey may be a guess, and training may then raise `WrongGuess`.
        """
        started = time.perf_counter()
        inputs, search = len(source.schema.inputs), settings.degree == "auto"
        rows = int(source.span * (1 - settings.validation))
        if search:
            settings = settings.model_copy(update={"degree": highest_degree(settings, inputs, rows)})
        limits, terms = asked_limits(settings, inputs), asked_count(settings, inputs)
        device = choose_device(settings.device, source.device, source.span * terms)
        kernels = choose_kernels(
            device, source.span, terms, len(source.schema.targets), settings.loss == "huber"
        )
        data = Dataset.of(source, device, workers, progress)
        small = rows <= all_rows_limit(terms)
        kept = kernels.can_keep(source.span, terms + len(source.schema.targets))
        if small or kept:
            sample_size = source.span
        else:
            stride = min(max(1_536 // terms, 16), 128)  # the dearer a pass, the more a larger sample saves
            sample_size = max(SAMPLE_ROWS, 10 * terms, min(source.span // stride, 2 * SAMPLE_ROWS))
        if kernels.name == "numba" and 2 * sample_size < source.span:  # a sample of all rows would be no copy
            data = data.viewed()
        if guessing and not search and min(limits) and _guessable(data, settings, kernels, terms):
            selection, coverage = guess(data, kernels, max(limits), settings.seed)
        else:
            skippable = _skippable(data, settings, terms) if kernels.name == "numba" else 0
            selection = select_rows(
                data, kernels, sample_size, settings.seed, settings.validation, settings.missing, skippable
            )
            if source.may_hold_markers:
                check_for_markers(selection, source.schema)
            coverage = cover(selection.training, kernels, max(limits), settings.seed)
        return cls(
            source, settings, kernels, selection, coverage, search, seconds=time.perf_counter() - started
        )

    def with_degree(self) -> Job:
        """This job at the best degree up to its own, if it is searching for one."""
        if not self.searching:
            return self
        clock = self.selection.training.data.journal.clock
        started = clock()

        def problem_at(degree: int) -> Problem:
            return self.problem(scaling="orthonormal", degree=degree)

        assert isinstance(self.settings.degree, int)
        inputs, rows = len(self.source.schema.inputs), self.selection.training.survey.rows
        highest = min(self.settings.degree, highest_degree(self.settings, inputs, rows, self.coverage))
        search = search_degrees(problem_at, highest, self.kernels, self.settings.seed)
        settings, seconds = self._changed({"degree": search.degree}), self.seconds + clock() - started
        return replace(self, settings=settings, searching=False, search=search, seconds=seconds)

    def problem(self, model: Polynomial | None = None, descending: bool = True, **changes: object) -> Problem:
        """The objective, with these changes to the settings. A model keeps its scaling, or gets one here."""
        data, survey = self.selection.training.data, self.selection.training.survey
        settings = self._changed(changes)
        if model is not None and model.scaled:
            if len(model.terms) < len(carried_terms(model.settings, model.inputs, self.coverage)):
                raise InputError(
                    "the model's scaling left out powers that these data can carry; call fit_scaling on them"
                )
            coverage = replace(self.coverage, ranked=None)  # which this scaling was not fitted on
            return Problem(data, survey, coverage, model.basis(data.device), settings)
        preconditioned = descending and settings.precondition == "auto" and settings.precision != "float32"
        terms, scales = fit_basis(
            settings,
            survey,
            self.coverage,
            settings.seed,
            settings.loss == "huber",
            preconditioned and model is None,
        )
        if model is not None:
            model.install(terms, scales, self.source.schema.flat)
        return Problem(
            data, survey, self.coverage, Basis(terms, scales.to(data.device)), settings, self.searching
        )

    def _changed(self, changes: dict[str, object]) -> FitSettings:
        return self.settings.model_copy(update=changes) if changes else self.settings
