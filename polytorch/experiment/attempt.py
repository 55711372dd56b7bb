"""One attempt at a run: the folder that it holds, and whether it may take up what is there."""

import errno
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from polytorch.errors import InputError, PolytorchError
from polytorch.experiment.checkpoint import Checkpoint
from polytorch.experiment.config import CONFIG_FILE, Config, ConfigSource, data_files, load_config
from polytorch.experiment.documents import flattened
from polytorch.experiment.folders import (
    DATA_FILE,
    LOCK_FILE,
    STAMP,
    claim_folder,
    home_of,
    stamp_of,
    write_json,
    written_since,
)
from polytorch.job import Job
from polytorch.storage import MODEL_FILE, numbered_folders

CHECKPOINT = "checkpoint"  # a folder that is there until the run has finished
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Attempt:
    folder: Path
    config: Config
    stamp: list[int]  # of the data files, before they are read

    @property
    def finished(self) -> bool:
        return (self.folder / MODEL_FILE).exists() and not (self.folder / CHECKPOINT).exists()

    @property
    def outdated(self) -> bool:
        """Whether a data file has been touched since the run surveyed it."""
        if (path := self.config.data.path) is None:
            return False
        surveyed = (self.folder / DATA_FILE).stat().st_mtime_ns
        touched = any(file.stat().st_ctime_ns >= surveyed for file in data_files(path))
        return touched or written_since(self.folder, path)

    def require_same_rows(self, job: Job, checksums: list[int]) -> None:
        """Refuse rows other than those of the first attempt, or note these if this is the first."""
        schema, file = job.source.schema, self.folder / DATA_FILE
        facts = {
            "the number of rows": job.source.span,
            "the list of inputs": [column.name for column in schema.inputs],
            "the list of targets": [column.name for column in schema.targets],
            "the origin of the dates": [
                f"{each.origin} ({each.unit}s)" for each in schema.inputs if each.unit
            ],
            "the number of workers": len(checksums),
            "the device": job.selection.training.data.device.type,
            "the checksum of the data's values": "-".join(f"{each:08x}" for each in checksums),
        }
        if file.exists():
            _refuse_changes(self.folder, json.loads(file.read_bytes()) | {STAMP: None}, facts)
        else:
            write_json(file, facts | {STAMP: self.stamp})

    def attach_checkpoint(self, job: Job) -> None:
        """Give the job this run's checkpoint. The fit will tell its history again, so old events go."""
        (self.folder / CHECKPOINT).mkdir(exist_ok=True)
        for pattern in ("*tfevents*", "**/.*.draft"):
            for file in self.folder.glob(pattern):
                file.unlink()
        checkpoint = Checkpoint(self.folder / CHECKPOINT, job.selection.training.data.device)
        for part in filter(None, (job.selection.training, job.selection.validation)):
            part.data.journal = checkpoint

    def finish(self) -> None:
        shutil.rmtree(self.folder / CHECKPOINT)


@contextmanager
def attempting(config: Config, source: ConfigSource, resume: bool) -> Iterator[Attempt]:
    """Hold a new folder or, to resume, that of the latest run of this name if there is one."""
    home = home_of(config.output, config.name)
    earlier = _run_to_resume(home, source) if resume else None
    folder = earlier or claim_folder(home)
    attempt = Attempt(folder, config, stamp_of(config.data.path))
    try:
        with FileLock(folder / LOCK_FILE, timeout=0):
            if earlier:
                _refuse_changes(folder, _settings(load_config(folder / CONFIG_FILE)), _settings(config))
            else:
                config.save(folder)
            yield attempt
    except Timeout:
        raise InputError(f"another process is at work in {folder}; wait for it, or stop it first") from None
    except InputError:
        if not earlier and not any(folder.glob("**/*.safetensors")):
            shutil.rmtree(folder)
        raise
    except OSError as error:
        if error.errno not in NO_ROOM or attempt.finished:
            raise
        raise PolytorchError(
            f"cannot write to {folder}: {error.strerror}; free some space, then continue with --resume"
        ) from None


def _run_to_resume(home: Path, source: ConfigSource) -> Path | None:
    """A run's own copy of its config stands for that run, however many came after."""
    if not isinstance(source, Mapping):
        file = Path(source).expanduser()
        if file.name == CONFIG_FILE and file.resolve().parent.parent == home.resolve():
            return file.parent
    return next((each for each in reversed(numbered_folders(home)) if (each / CONFIG_FILE).exists()), None)


def _settings(config: Config) -> dict[str, Any]:
    values = flattened(config.resolved() | {"name": None, "output": None})
    return values | {"data.path": config.data.path and str(Path(config.data.path).expanduser().resolve())}


def _refuse_changes(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    for key in before | now:
        if before.get(key) != now.get(key):
            was, given = ("unset" if each.get(key) is None else each[key] for each in (before, now))
            raise InputError(
                f"cannot resume {folder}: {key} was {was} and is now {given}; "
                "change it back, or leave out --resume to start a new run"
            )
