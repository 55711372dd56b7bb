"""A progress bar for long work."""

import sys
import threading
import time
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text
from torch import Tensor
lazy from IPython.display import display

from polytorch.solvers.monitor import Logger, Step

DELAY_SECONDS = 0.7
REFRESHES_PER_SECOND = 5
BAR_WIDTH = 16


class ProgressBar(Logger):
    """One line on a terminal or in a notebook, from when work has lasted a moment until `close`.

    The fit only stores numbers here. Another thread draws them, so the clock runs during a long step.
    """

    def __init__(self) -> None:
        self._activity, self._positions, self._done = "", 0, 0
        self._latest: Step | None = None
        self._started = 0.0
        self._timer: threading.Timer | None = None
        self._live: Live | None = None
        self._closing = threading.Event()
        self._in_notebook = Console().is_jupyter

    def begin(self, activity: str, positions: int) -> None:
        self._activity, self._positions, self._done = activity, positions, 0
        if self._timer is None and (self._in_notebook or (sys.stderr is not None and sys.stderr.isatty())):
            self._closing.clear()
            self._started = time.monotonic()
            self._timer = threading.Timer(DELAY_SECONDS, self._display if self._in_notebook else self._show)
            self._timer.daemon = True
            self._timer.start()

    def advance(self, positions: int) -> None:
        self._done += positions

    def step(self, step: Step, weights: Tensor) -> None:
        self._latest = step

    def close(self) -> None:
        if self._timer is not None:
            self._closing.set()
            self._timer.cancel()
            self._timer.join()
        if self._live is not None:
            self._live.stop()
        self._timer = self._live = self._latest = None

    def _show(self) -> None:
        console = Console(stderr=True)
        if console.is_interactive:
            # Standard output carries results, so it must not be rerouted above the bar as warnings are.
            self._live = Live(
                console=console,
                get_renderable=self._line,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=REFRESHES_PER_SECOND,
            )
            self._live.start(refresh=True)

    def _display(self) -> None:
        """Rich's own live display would need ipywidgets in a notebook."""
        output = display(self._line(), display_id=True)
        while not self._closing.wait(1 / REFRESHES_PER_SECOND):
            output.update(self._line())
        output.update({"text/plain": ""}, raw=True)

    def _line(self) -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(
            Text(f"{self._activity:<11}", "bold", no_wrap=True),
            Bar(self._positions, self._done, BAR_WIDTH),
            Text(str(timedelta(seconds=int(time.monotonic() - self._started))), "dim", no_wrap=True),
            Text(_figures(self._latest), no_wrap=True),
        )
        return line


def _figures(step: Step | None) -> str:
    if step is None:
        return ""
    text = f"pass {step['passes']:.1f}  loss {step['loss']:.5g}"
    if step["gap"] is not None:
        return f"{text}  gap {step['gap']:.1e}"
    return text if step["gap_estimate"] is None else f"{text}  gap < {step['gap_estimate']:.1e}"
