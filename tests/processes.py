"""The command line in real processes, forked from one that has done the imports."""

import errno
import faulthandler
import itertools
import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

import polytorch
from polytorch.cli import main
from polytorch.data import shuffle
from polytorch.experiment import checkpoint
from polytorch.report import pictures

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["polytorch.cli", "polytorch.experiment.running", "polytorch.data.files", "scipy.stats", "pytest"]
)
PATIENCE = 60  # seconds
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def launch(command, *setups):
    """Run a command with a worker for each setup, which is a function for it to call first, or None."""
    environment = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(setups))}
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(len(setups))]
        processes = [
            FORKS.Process(target=_work, args=(command, environment | {"RANK": log.name}, log, setup))
            for log, setup in zip(logs, setups, strict=True)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, [log.with_suffix(".err").read_text() for log in logs]
        return [
            Outcome(process.exitcode, *(log.with_suffix(end).read_text() for end in (".out", ".err")))
            for process, log in zip(processes, logs, strict=True)
        ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _work(command, environment, log, setup):
    os.environ.update(environment)
    for descriptor, end in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(end), os.O_WRONLY | os.O_CREAT), descriptor)
    faulthandler.dump_traceback_later(PATIENCE - 5, file=2)  # shows where a worker hangs
    torch.set_num_threads(1)
    pictures.pictures = lambda *_: {}
    checkpoint.SAVE_SECONDS = checkpoint.SAVE_SHARE = 0
    shuffle.WINDOW_BYTES, shuffle.MARK_BATCHES = 50_000, 7
    if setup is not None:
        setup()
    sys.exit(main(command.split()))


def on_call(owner, name, count, action):
    """From that call of a function on, do something before it."""
    function, calls = getattr(owner, name), itertools.count(1)

    def hooked(*arguments, **options):
        if next(calls) >= count:
            action()
        return function(*arguments, **options)

    setattr(owner, name, hooked)


def signal_in_write(number, count):
    """Signal this process while that file is written but not yet in place."""
    on_call(os, "fsync", count, lambda: os.kill(os.getpid(), number))


def fill_disk(count):
    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    on_call(os, "fsync", count, refuse)


def weights(run):
    return {name: values.tolist() for name, values in polytorch.load(run).model.state_dict().items()}
