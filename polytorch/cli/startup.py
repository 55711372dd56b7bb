"""Loading torch and the rest takes a second on one core. Meanwhile another starts on the data."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from polytorch.experiment.config import ConfigSource, load_config
lazy from polytorch.data.files import open_file
lazy from polytorch.data.workers import Workers
lazy from polytorch.experiment.running import Show, lead, run_as_worker

SWITCH_SECONDS = 2e-5  # the parser needs the interpreter often and briefly, and would wait 5 ms each time


def start(source: ConfigSource, overrides: Sequence[str], resume: bool, show: Show) -> None:
    """Train alone, or as one of the workers that torchrun has started."""
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        run_as_worker(source, overrides, resume, show)
        return
    config = load_config(source, overrides)
    with ExitStack() as open_files:
        file = None
        if config.data.path is not None and not resume:  # a finished run needs no rows
            file = open_files.enter_context(open_file(config.data))
            with _quick_switching(), file.reading_ahead() as reading:
                import_module("polytorch.experiment.running")
                if not reading.done():  # so there are rows enough to need the compiled kernels
                    import_module("polytorch.kernels.cpu.launch")
        lead(config, source, resume, Workers(), show, file)


@contextmanager
def _quick_switching() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
