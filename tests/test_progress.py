import io
import sys
import threading
import time
from unittest.mock import Mock

import pytest
import torch

from polytorch.report import progress
from polytorch.report.loggers import Loggers
from polytorch.report.progress import ProgressBar
from polytorch.solvers.monitor import Logger

STEP = {"passes": 2.5, "loss": 0.125, "gap": None, "gap_estimate": 3e-4}
SHOW_CURSOR, ERASE_LINE = "\x1b[?25h", "\x1b[2K"


def stderr(monkeypatch, terminal, delay):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "80")
    return stream


def wait_for(text, stream):
    deadline = time.monotonic() + 20
    while text not in stream.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_long_work_shows_a_line_that_is_then_erased(monkeypatch):
    stream, stdout, bar = stderr(monkeypatch, terminal=True, delay=0), sys.stdout, ProgressBar()
    threads = set(threading.enumerate())
    for activity in ("scaling", "[training]"):  # a closed bar can be used again
        bar.begin(activity, 100)
        wait_for(activity, stream)
        bar.advance(50)
        bar.step(STEP, torch.zeros(1))
        wait_for("pass 2.5  loss 0.125  gap < 3.0e-04", stream)
        assert sys.stdout is stdout
        bar.close()
        assert sys.stderr is stream
        assert stream.getvalue().endswith(ERASE_LINE)
        assert SHOW_CURSOR in stream.getvalue()
    for thread in set(threading.enumerate()) - threads:
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.parametrize(("terminal", "delay"), [(True, 600), (False, 0)])
def test_short_work_and_pipes_get_nothing(monkeypatch, terminal, delay):
    stream, bar = stderr(monkeypatch, terminal, delay), ProgressBar()
    bar.begin("training", 100)
    time.sleep(0.1)
    bar.close()
    assert stream.getvalue() == ""


@pytest.mark.parametrize("method", [name for name in dir(Logger) if not name.startswith("_")])
def test_loggers_pass_everything_on(method):
    first, second = Mock(Logger), Mock(Logger)
    arguments = range(getattr(Logger, method).__code__.co_argcount - 1)
    getattr(Loggers(first, second), method)(*arguments)
    for logger in (first, second):
        getattr(logger, method).assert_called_once_with(*arguments)


def test_a_logger_that_fails_to_close_does_not_keep_the_others_open():
    first, second = Mock(Logger), Mock(Logger)
    first.close.side_effect = OSError("disk full")
    with pytest.raises(OSError, match="disk full"):
        Loggers(first, second).close()
    second.close.assert_called_once()
