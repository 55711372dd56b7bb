"""Loading torch and the rest takes a second on one core. Meanwhile another starts on the data."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from polytorch.experiment.config import ConfigSource, load_config

if TYPE_CHECKING:
    from polytorch.experiment.running import Show

SWITCH_SECONDS = 2e-5  # the parser needs the interpreter often and briefly, and would wait 5 ms each time


def start(source: ConfigSource, overrides: Sequence[str], resume: bool, show: "Show") -> None:
    """Train alone, or as one of the workers that torchrun has started."""
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        from polytorch.experiment.running import run_as_worker

        run_as_worker(source, overrides, resume, show)
        return
    config = load_config(source, overrides)
    with ExitStack() as open_files:
        file = None
        if config.data.path is not None and not resume:  # a finished run needs no rows
            from polytorch.data.files import open_file

            file = open_files.enter_context(open_file(config.data))
            with _quick_switching(), file.reading_ahead() as reading:
                import_module("polytorch.experiment.running")
                if not reading.done():  # so there are rows enough to need the compiled kernels
                    _load_numba()
        from polytorch.data.workers import Workers
        from polytorch.experiment.running import lead

        lead(config, source, resume, Workers(), show, file)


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
