"""From a config with a `sweep` section to its list of trials."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from polytorch.errors import InputError, warn
from polytorch.experiment.config import Config, ConfigSource, absolute, changed, find_data, read_values
from polytorch.experiment.documents import flattened, parse_override
from polytorch.experiment.folders import home_of
from polytorch.experiment.peers import PEERS
from polytorch.settings import Settings, TrainSettings

MAX_TRIALS = 1_000
DESCENT, CLOSED_FORM = "descent", "closed-form"
# The settings that change the path of descent, but not the optimum.
PATH_ONLY = {"scaling", "check", *TrainSettings.model_fields} - {"loss", "l2"}
MINI_BATCH_ONLY = {"train.batch_size", "train.learning_rate", "train.momentum", "train.schedule"}


class Grid(Settings):
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]]
    """From dotted keys to the values to try. Every combination is a trial."""
    repeats: int = Field(default=1, ge=1)
    """How many seeds each combination gets, counting up from `seed`."""


class TrialConfig(Config):
    """One combination. Saved, it is an ordinary config."""

    solver: str = Field(default=DESCENT, exclude=True)
    """`descent`, `closed-form`, or the name of a peer."""
    repeats: int = Field(default=1, exclude=True)

    @field_validator("solver")
    @classmethod
    def _check_solver(cls, solver: str) -> str:
        if solver not in (known := [DESCENT, CLOSED_FORM, *PEERS]):
            raise ValueError(f"should be one of {', '.join(known)}, not {solver!r}")
        return solver

    def heeds(self, key: str) -> bool:
        if self.solver in PEERS and key == "device":
            return False
        return self.solver == DESCENT or key.rpartition(".")[2] not in PATH_ONLY


@dataclass(frozen=True)
class Trial:
    number: int
    settings: dict[str, Any]  # the swept keys that its solver heeds, and the seed
    config: TrialConfig | InputError  # an error where the values do not go together


@dataclass(frozen=True)
class Sweep:
    home: Path  # where its numbered folders go
    swept: list[str]
    repeats: int
    trials: list[Trial]
    document: dict[str, Any]  # a config that gives the same trials from any folder


def load_sweep(source: ConfigSource, overrides: Iterable[str] = ()) -> Sweep:
    values = _read(source, overrides)
    grid = Grid.parse({key: values[key] for key in Grid.model_fields if key in values})
    count = math.prod(map(len, grid.sweep.values())) * grid.repeats
    if count > MAX_TRIALS:
        raise InputError(f"the sweep has {count:,} trials, over the limit of {MAX_TRIALS:,}; shorten it")
    if fixed := grid.sweep.keys() & {"name", "output", "repeats"}:
        raise InputError(f"`{min(fixed)}` cannot be swept; set it once, outside `sweep`")
    if "seed" in grid.sweep and grid.repeats > 1:
        raise InputError("`repeats` varies the seed too; leave it out, or take `seed` out of the sweep")

    base = {key: value for key, value in values.items() if key != "sweep"}
    points = [
        flattened(dict(zip(grid.sweep, choice, strict=True)))
        for choice in itertools.product(*grid.sweep.values())
    ]
    configs = [_combine(base, point) for point in points]
    _refuse_unusable(points, configs)
    optimizers = {config.train.optimizer for config in configs if isinstance(config, Config)}
    idle = [key for key in MINI_BATCH_ONLY if any(point.get(key) != points[0].get(key) for point in points)]
    if idle and optimizers == {"conjugate"}:
        warn(f"sweeping {min(idle)} changes nothing, as only sgd and adam use it; set train.optimizer")

    trials: dict[str, Trial] = {}
    for (point, config), repeat in itertools.product(zip(points, configs, strict=True), range(grid.repeats)):
        trial = _trial(len(trials) + 1, point, config, repeat)
        trials.setdefault(repr(trial.settings), trial)
    first = next(config for config in configs if isinstance(config, Config))
    return Sweep(
        home=home_of(first.output, first.name),
        swept=list(dict.fromkeys(key for point in sorted(points, key=len, reverse=True) for key in point)),
        repeats=grid.repeats,
        trials=list(trials.values()),
        document=values | {"name": first.name, "output": absolute(first.output)},
    )


def _read(source: ConfigSource, overrides: Iterable[str]) -> dict[str, Any]:
    """The values after the overrides, with absolute paths to the data. Overriding a swept key pins it."""
    values = read_values(source)
    section = values.get("sweep") or {}
    sweep = _lists(section) if isinstance(section, Mapping) else {}
    if not isinstance(source, Mapping):
        sweep = _relocated(sweep, partial(find_data, folder=Path(source).expanduser().parent))
    for key, value in map(parse_override, overrides):
        if key == "sweep":
            sweep = _lists(value) if isinstance(value, Mapping) else {}
        elif key.startswith("sweep.") or key in sweep:
            sweep |= _lists({key.removeprefix("sweep."): value})
        else:
            values = changed(values, key, value)
            for pinned, choice in flattened({key: value}).items():
                sweep = {name: [_without(pinned, name, each) for each in sweep[name]] for name in sweep}
                sweep |= {pinned: [choice]} if pinned in sweep else {}
    if not sweep:
        raise InputError("there is nothing to compare; add a section such as `sweep: {model.degree: [1, 3]}`")
    return _relocated(values, absolute) | {"sweep": _relocated(sweep, absolute)}


def _without(key: str, section: str, choice: Any) -> Any:
    """A choice may be a group of keys within a section."""
    if not isinstance(choice, Mapping) or not key.startswith(f"{section}."):
        return choice
    return {name: value for name, value in flattened(choice).items() if f"{section}.{name}" != key}


def _lists(sweep: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {key: value if isinstance(value, list) else [value] for key, value in flattened(sweep).items()}


def _relocated(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A copy with every `data.path` changed, however the keys are nested."""
    if isinstance(value, dict):
        return {name: _relocated(each, change, f"{key}.{name}") for name, each in value.items()}
    if isinstance(value, list):
        return [_relocated(each, change, key) for each in value]
    return change(value) if key == ".data.path" and isinstance(value, str) else value


def _combine(values: dict[str, Any], point: dict[str, Any]) -> TrialConfig | InputError:
    if point.get("data.path") and any(key.startswith("data.synthetic.") for key in point):
        return InputError("a trial cannot have both data.path and data.synthetic; sweep only one of them")
    for key, value in point.items():
        values = changed(values, key, value)
    try:
        return TrialConfig.parse(values)
    except InputError as error:
        return error


def _refuse_unusable(points: list[dict[str, Any]], configs: list[TrialConfig | InputError]) -> None:
    """A value that works in no trial is a mistake in the config. One bad combination is only a failed row."""
    pairs = [(set(map(repr, point.items())), config) for point, config in zip(points, configs, strict=True)]
    usable = set().union(*(values for values, config in pairs if isinstance(config, Config)))
    for values, config in pairs:
        if isinstance(config, InputError) and not (values and values <= usable):
            raise config


def _trial(number: int, point: dict[str, Any], config: TrialConfig | InputError, repeat: int) -> Trial:
    if isinstance(config, InputError):
        return Trial(number, point | {"seed": point.get("seed")}, config)
    config = config.model_copy(update={"seed": config.seed + repeat})
    values: Any = config.model_dump(mode="json") | {"solver": config.solver}
    keys = filter(config.heeds, [*point, "seed"])
    return Trial(number, {key: reduce(getitem, key.split("."), values) for key in keys}, config)
