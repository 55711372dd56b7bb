"""Every setting of a fit, declared once for Python, YAML and the command line."""

import difflib
from collections.abc import Iterator, Mapping, Set
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from polytorch.errors import InputError

MAX_DEGREE = 100
EXACT_GAP = 1e-6  # what counts as the exact answer
PLAIN = {int, float, bool, str, type(None)}
# What other libraries call things, where the spelling is no guide.
OTHER_NAMES = {"lr": "learning_rate", "alpha": "l2", "deg": "degree", "order": "degree"} | dict.fromkeys(
    ["w", "weight", "weights", "sample_weights"], "sample_weight"
)


def _no_switch(value: Any) -> Any:
    """`interactions: true` would count as 1, which allows none."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _in_order(value: Any) -> Any:
    """A series would be read by position whatever its labels, and a set in any order."""
    if hasattr(value, "keys") or isinstance(value, Set):
        raise ValueError("should be a number, or a list in the order of the inputs")
    return value


NoSwitch = BeforeValidator(_no_switch)
Degree = Annotated[int, Field(ge=0, le=MAX_DEGREE)]
Scaling = Literal["orthonormal", "standard", "none"]
Missing = Literal["error", "drop"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """A validated, immutable group of settings. A field's docstring is its explanation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise one line that names the full key at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(cls._explain(error)) from None

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """`parse`, remembered for plain values: it is a twentieth of a small fit, and those come in loops."""
        return (
            cls._remembered(**values) if PLAIN.issuperset(map(type, values.values())) else cls.parse(values)
        )

    @classmethod
    @lru_cache(maxsize=64, typed=True)
    def _remembered(cls, /, **values: Any) -> Self:
        return cls.parse(values)

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        """Every key below this group, sections included."""
        for name, field in cls.model_fields.items():
            yield name
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Settings):
                    yield from (f"{name}.{key}" for key in kind.dotted_keys())

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        known = list(cls.dotted_keys())
        faults = error.errors()
        fault = next((each for each in faults if each["type"] == "extra_forbidden"), None)
        # Of a union's members, the one that got furthest explains best.
        fault = fault or max(faults, key=lambda each: len(each["loc"]))
        path = [str(part) for part in fault["loc"]]
        if fault["type"] == "extra_forbidden":
            return f"unknown setting {'.'.join(path)!r}; did you mean {_nearest(path, known)!r}?"
        while path and ".".join(path) not in known:  # pydantic appends the member of a union
            path.pop()
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "string_pattern_mismatch" and path[-1:] == ["device"]:
            reason = "should be auto, cpu, cuda or cuda:N"
        if fault["type"] not in ("missing", "value_error"):
            reason = f"{reason.replace('Input should', 'should')}, not {fault['input']!r}"
        return f"{'.'.join(path)}: {reason}" if path else reason


def _nearest(path: list[str], known: list[str]) -> str:
    """The known key most like `path`. Its last part counts most, so a key in the wrong section is found."""

    if path[-1] in OTHER_NAMES and len(path) == 1 and "optimizer" in known:
        return OTHER_NAMES[path[-1]]
    path = [*path[:-1], OTHER_NAMES.get(path[-1], path[-1])]

    def likeness(key: str) -> float:
        last = difflib.SequenceMatcher(None, path[-1].lower(), key.rpartition(".")[2]).ratio()
        return 2 * last + difflib.SequenceMatcher(None, ".".join(path), key).ratio() - key.count(".") / 4

    return max(known, key=likeness)


class ModelSettings(Settings):
    """Which polynomial to fit: the YAML section `model`."""

    degree: Annotated[Degree | Literal["auto"] | tuple[Degree, ...], BeforeValidator(_in_order)] = 2
    """The highest total degree. A list limits each input, and the total to its largest entry."""
    max_degree: Degree | None = None
    """The highest degree that `degree: auto` tries. Any other `degree` overrules it."""
    interactions: Annotated[int, Field(ge=1), NoSwitch] | None = None
    """The most inputs in one term. 1 gives an additive model."""
    intercept: bool = True
    """False makes the prediction zero where every input is zero."""
    scaling: Scaling = "orthonormal"
    """How inputs become features. It changes the path of descent, not the optimum."""

    @model_validator(mode="after")
    def _require_search(self) -> Self:
        # A stated degree may stand beside it, as in a sweep or a grid search over both kinds.
        if self.max_degree is not None and "degree" not in self.model_fields_set:
            raise ValueError(
                f"max_degree only limits a search; add degree: auto, or use degree: {self.max_degree} instead"
            )
        return self


class TrainSettings(Settings):
    """What to minimise and how: the YAML section `train`."""

    optimizer: Literal["conjugate", "sgd", "adam"] = "conjugate"
    """`conjugate` reaches the exact answer with no tuning; `sgd` and `adam` take shuffled mini-batches."""
    loss: Literal["mse", "huber"] = "mse"
    """`huber` limits the pull of outlying targets."""
    l2: Annotated[float, NoSwitch] = Field(default=0.0, ge=0)
    """A ridge penalty on the coefficients of the standardised inputs' powers, added to the mean loss."""
    tolerance: float | None = Field(default=None, gt=0)
    """The gap to stop at: 1e-6 for `conjugate`, 0.1 for `sgd` and `adam`."""
    epochs: int | None = Field(default=None, ge=1)
    """The most training passes: 200 for `conjugate` (2,000 with `huber`), else 10, or more on few rows."""
    batch_size: int | None = Field(default=None, ge=1)
    """Rows per mini-batch, by default enough for about 2,000 steps. `conjugate` sizes its own."""
    learning_rate: float | None = Field(default=None, gt=0)
    """The first step size of `sgd` and `adam`, by default derived from the data."""
    momentum: Share = 0.9
    """The momentum of `sgd`, and the first-moment decay of `adam`."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """How the step size of `sgd` and `adam` falls over the epochs."""
    patience: Annotated[int, Field(ge=1), NoSwitch] | None = None
    """Stop `sgd` and `adam` after this many epochs with no better validation loss, and keep the best."""
    precondition: Literal["auto", "none"] = "auto"
    """`none` descends on the scaled features as they are."""
    precision: Literal["auto", "float64", "float32"] = "auto"
    """The arithmetic of a pass. `auto` takes float32 wherever it costs no accuracy."""

    @property
    def target_gap(self) -> float:
        return self.tolerance or (EXACT_GAP if self.optimizer == "conjugate" else 0.1)

    @property
    def max_epochs(self) -> int:
        if self.optimizer != "conjugate":
            return self.epochs or 10
        return self.epochs or (2_000 if self.loss == "huber" else 200)


class RunSettings(Settings):
    """The top-level keys of a YAML config that `fit` takes too."""

    device: Device = "auto"
    """`auto` takes a GPU where there is one and the problem is large enough to gain."""
    seed: Seed = 0
    """Decides the samples, the shuffles and the validation rows."""
    check: bool | Literal["auto"] = False
    """Measure the gap to the closed form. `auto` does unless that would take minutes."""
    inference: bool | Literal["auto"] = "auto"
    """Compute the covariance of the coefficients. `auto` does when it is cheap or the check has run."""


class RowSettings(Settings):
    """Which rows to train on: the keys of the YAML section `data` that `fit` takes too."""

    validation: Share = 0.0
    """The share of rows held out from training."""
    missing: Missing | None = None
    """What a missing value means. By default files drop the row and arrays raise an error."""


class FitSettings(ModelSettings, TrainSettings, RunSettings, RowSettings):
    """All of the above side by side: the keywords of `fit`."""

    @model_validator(mode="after")
    def _reject_unused(self) -> Self:
        if self.optimizer == "conjugate" and self.patience is not None:
            raise ValueError("patience applies to sgd and adam; conjugate stops at the optimum")
        if self.patience is not None and not self.validation:
            raise ValueError("patience needs held-out rows; set validation, for example to 0.2")
        return self
