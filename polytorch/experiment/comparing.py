"""`compare`: every trial of a sweep, each in a folder of its own, continued after an interruption."""

import hashlib
import json
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import to_json

from polytorch.analysis.targets import pooled
from polytorch.atomic import write_atomically
from polytorch.errors import ConvergenceWarning, DivergedError, InputError, PolytorchError, warn
from polytorch.experiment.comparison import Comparison
from polytorch.experiment.config import CONFIG_FILE, Config, ConfigSource
from polytorch.experiment.documents import flattened, write_document
from polytorch.experiment.folders import (
    LOCK_FILE,
    METRICS_FILE,
    claim_folder,
    folder_name,
    stamp_of,
    write_json,
)
from polytorch.experiment.measuring import quick_collections
from polytorch.experiment.peer_trials import Skipped
from polytorch.experiment.sweep import Sweep, Trial, TrialConfig, load_sweep
from polytorch.experiment.tape import Tape
from polytorch.experiment.workbench import Workbench, data_key
from polytorch.report.comparison.figure import comparison_figure
from polytorch.report.comparison.trials import FIGURES, MEASURES, Record, as_text, short_name
from polytorch.report.tensorboard import TensorBoardLogger
from polytorch.storage import numbered_folders

FAILURES: dict[type[Exception], str] = {DivergedError: "diverged", Skipped: "skipped"}
LONGEST_LABEL = 60  # characters, which take up to 4 bytes each of a file name's 255


def compare(config: ConfigSource, *overrides: str) -> Comparison:
    """Run every combination in the config's `sweep` section, as `polytorch compare` does.

    If the same comparison was interrupted, and its data are unchanged, it continues in the same folder.

    Args:
        config: the path of a YAML file, or a mapping with the same keys.
        overrides: changes to it, such as "repeats=5" or "sweep.model.degree=[2, 4]".
    """
    sweep = load_sweep(config, overrides)
    configs = [trial.config for trial in sweep.trials if isinstance(trial.config, Config)]
    devices = {each.device for each in configs}
    bench = Workbench(devices.pop() if len(devices) == 1 else "cpu")
    if len(set(map(data_key, configs))) == 1:
        bench.check(configs[0])  # data that no trial can read are an error, not a table of failures
    with _held_folder(sweep, _fingerprint(sweep, configs)) as folder:
        with quick_collections():
            records = _run_trials(sweep, bench, folder)
        trials = [{key: value for key, value in record.items() if key != "history"} for record in records]
        comparison = Comparison(folder, sweep.swept, trials)
        write_atomically(folder / "comparison.csv", comparison.to_csv().encode())
        write_json(folder / "comparison.json", comparison.to_dict())
        try:
            _draw(records, sweep.swept, folder / "comparison.png")
        except Exception as error:
            warn(f"the comparison is saved in {folder}, but its figure failed: {error}")
    return comparison


def _fingerprint(sweep: Sweep, configs: list[TrialConfig]) -> str:
    """Changes with any setting of any trial, and with any data file."""
    paths = sorted({config.data.path for config in configs if config.data.path})
    files = list(map(stamp_of, paths))
    settings = [(config.solver, config.model_dump(exclude={"output"})) for config in configs]
    return hashlib.sha256(to_json([[trial.settings for trial in sweep.trials], settings, files])).hexdigest()


@contextmanager
def _held_folder(sweep: Sweep, fingerprint: str) -> Iterator[Path]:
    """The folder of this same comparison, if it is unfinished and nobody is at work in it; else a new one."""
    marker = f".unfinished-{fingerprint}"
    with ExitStack() as locks:
        for folder in reversed(numbered_folders(sweep.home)):
            if (folder / marker).exists():
                with suppress(Timeout):
                    locks.enter_context(FileLock(folder / LOCK_FILE, timeout=0))
                    if (folder / marker).exists():  # its owner may have finished just now
                        break
        else:
            folder = claim_folder(sweep.home)
            locks.enter_context(FileLock(folder / LOCK_FILE))
            write_document(folder / CONFIG_FILE, sweep.document)
            (folder / marker).touch()
        yield folder
        (folder / marker).unlink()


def _run_trials(sweep: Sweep, bench: Workbench, folder: Path) -> list[Record]:
    by_data: dict[str | None, list[Trial]] = {}
    for trial in sweep.trials:
        key = data_key(trial.config) if isinstance(trial.config, Config) else None
        by_data.setdefault(key, []).append(trial)
    records: list[Record] = []
    count = len(sweep.trials)
    for trial in (trial for trials in by_data.values() for trial in trials):
        label = _label(trial, sweep)
        place = folder / f"{trial.number:0{len(str(count))}}_{folder_name(label)[:LONGEST_LABEL].rstrip()}"
        if not (place / METRICS_FILE).exists():
            if sys.stderr.isatty():
                print(f"trial {len(records) + 1} of {count}: {folder_name(label)}", file=sys.stderr)
            _run_trial(trial, bench, place)
        records.append(json.loads((place / METRICS_FILE).read_bytes()) | {"run": str(place)})
    return sorted(records, key=lambda record: record["number"])


def _label(trial: Trial, sweep: Sweep) -> str:
    keys = [key for key in trial.settings if key in sweep.swept or sweep.repeats > 1]
    values = {key: trial.settings[key] for key in keys}
    if "data.path" in values:
        values["data.path"] = Path(str(values["data.path"])).name
    return ",".join(f"{short_name(key, keys)}={as_text(value)}" for key, value in values.items())


def _run_trial(trial: Trial, bench: Workbench, place: Path) -> None:
    """Its metrics are written last, so a trial that has them is whole."""
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir()
    tape, result = Tape(), None
    record: Record = {"number": trial.number, "settings": trial.settings, "seed": trial.settings["seed"]}
    record |= {"status": None, "reason": None, "converged": False} | dict.fromkeys(FIGURES)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            if isinstance(trial.config, InputError):
                raise trial.config
            figures, result = bench.attempt(trial.config, tape)
            record |= figures
        except Exception as error:  # whatever a peer or a device raises, the other trials go on
            record |= _failure(error)
    # The status already tells of a missed tolerance.
    heeded = [each for each in caught if each.category not in (ConvergenceWarning, DeprecationWarning)]
    record |= {"warnings": list(dict.fromkeys(str(each.message) for each in heeded)), "run": str(place)}
    record = json.loads(to_json(record | {"history": [step for step, _ in tape.steps]}, inf_nan_mode="null"))

    if result is not None and isinstance(trial.config, Config):
        trial.config.save(place)
        replace(result, run=place).save(place)
    with closing(TensorBoardLogger(place, flattened(trial.settings))) as logger:
        tape.replay(logger)
        settings = trial.config.fit_settings().model_dump() if isinstance(trial.config, Config) else {}
        logger.conclude(settings, record["status"], {name: pooled(name, record[name]) for name in MEASURES})
    write_json(place / METRICS_FILE, record)


def _failure(error: Exception) -> Record:
    status = FAILURES.get(type(error), "failed")
    reason = str(error) if isinstance(error, PolytorchError) else f"{type(error).__name__}: {error}"
    return {"status": status, "reason": reason.partition("\n")[0]}


def _draw(records: list[Record], swept: list[str], file: Path) -> None:
    write_atomically(file, comparison_figure(records, swept).png())
