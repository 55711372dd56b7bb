"""Run folders, <output>/<name>/<number>. Each belongs to one run, for good."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from polytorch.atomic import write_atomically
from polytorch.storage import numbered_folders

METRICS_FILE = "metrics.json"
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


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
