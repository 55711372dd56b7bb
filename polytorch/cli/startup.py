"""Loading torch and the rest takes a second on one core. Meanwhile another starts on the data."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from polytorch.experiment.config import ConfigSource, load_config

if TYPE_CHECKING:
    from polytorch.data.files import TrainingFile

SWITCH_SECONDS = 2e-5  # the parser needs the interpreter often and briefly, and would wait 5 ms each time


@contextmanager
def head_start(
    config: ConfigSource, overrides: Sequence[str], resume: bool
) -> Iterator["TrainingFile | None"]:
    """The config's file, partly read, unless the run is resumed and so may need no rows."""
    shared = os.environ.get("WORLD_SIZE", "1") != "1"  # workers must meet before any can report an error
    piped = isinstance(config, Path) and not config.is_file()  # the run has to read it again
    if resume or shared or piped or (data := load_config(config, overrides).data).path is None:
        yield None
        return
    from polytorch.data.files import open_file

    with open_file(data) as file:
        with _quick_switching(), file.reading_ahead() as reading:
            import_module("polytorch.experiment.running")
            if not reading.done():  # so there are rows enough to need the compiled kernels
                _load_numba()
        yield file


def _load_numba() -> None:
    import_module("polytorch.kernels.cpu.launch")
    from numba.core.registry import cpu_target

    # Numba loads SciPy's BLAS only to see if it is there, and no kernel here calls it.
    hidden = "scipy.linalg" not in sys.modules
    if hidden:
        sys.modules["scipy.linalg"] = None  # type: ignore[assignment]
    try:
        cpu_target.target_context.refresh()  # most of its start-up, which it puts off until the first kernel
    finally:
        if hidden:
            del sys.modules["scipy.linalg"]


@contextmanager
def _quick_switching() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
