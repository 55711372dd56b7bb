"""Run folders, <output>/<name>/<number>. Each belongs to one run, for good."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from polytorch.atomic import write_atomically
from polytorch.experiment.config import data_files
from polytorch.storage import numbered_folders

METRICS_FILE = "metrics.json"
DATA_FILE = "data.json"
STAMP = "stamp"  # its key for the state of the data files
LOCK_FILE = ".lock"
# What a file system would read as something other than a name. So is %, to keep different names apart.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%]|^\.')


def folder_name(name: str) -> str:
    """`name` as one part of a path: `a/b` becomes `a%2Fb`."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)


def home_of(output: str, name: str) -> Path:
    """The folder that holds every run of this name."""
    return Path(output).expanduser() / folder_name(name)


def claim_folder(home: Path) -> Path:
    """A new, empty folder. Of several processes that try the same number, `mkdir` lets one win."""
    home.mkdir(parents=True, exist_ok=True)
    number = max((int(each.name) for each in numbered_folders(home)), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (home / str(number)).mkdir()
            return home / str(number)


def stamp_of(path: str | None) -> list[int]:
    """The size of the data files, and when they were last written to."""
    states = [file.stat() for file in data_files(path)] if path else []
    return [sum(each.st_size for each in states), max((each.st_mtime_ns for each in states), default=0)]


def written_since(run: Path, path: str) -> bool:
    """Whether the data may have changed since the run read them. Its own files' times are lost in a copy."""
    file = run / DATA_FILE
    return not file.is_file() or json.loads(file.read_bytes()).get(STAMP) != stamp_of(path)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
