"""The files that a path, a folder or a pattern stands for."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

PARQUET = (".parquet", ".pq")


def files_at(path: Path) -> list[Path]:
    """One file, or the parts of a Parquet set in the order of their names, with part-2 before part-10."""
    if path.is_dir():
        found: Iterator[Path] = (each for each in path.rglob("*") if _is_part(each.relative_to(path)))
    elif path.exists():
        return [path]
    else:
        found = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
    return sorted((each for each in found if each.is_file() and not each.name.startswith("_")), key=_order)


def _order(path: Path) -> tuple[list[str], Path]:
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts], path


def _is_part(path: Path) -> bool:
    """Writers keep their logs and unfinished work under names that start with _ or a dot."""
    return path.suffix.lower() in PARQUET and not any(part.startswith(("_", ".")) for part in path.parts)
