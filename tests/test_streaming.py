import os
import signal
import tempfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import polytorch
from polytorch.data.files import table
from polytorch.data.files.database import connect, fetch
from polytorch.data.files.source import FileSource
from polytorch.data.files.spill import Spill
from tests import problems
from tests.processes import launch, on_call

ROWS = 200_000


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("file", ["rows.npy", "rows.parquet", "rows.csv"])
def test_streamed_rows_fit_as_they_do_in_memory(file, monkeypatch):
    x, y = problems.make(problems.in_order, 0, ROWS, 2)
    frame = pd.DataFrame(np.c_[x, y], columns=list("aby"))
    save = {
        ".npy": partial(np.save, arr=frame),
        ".parquet": frame.to_parquet,
        ".csv": partial(frame.to_csv, index=False),
    }
    save[Path(file).suffix](file)
    for limit in (
        "files.table.RESIDENT_BYTES",
        "dataset.CACHE_BYTES",
        "source.BATCH_BYTES",
        "files.source.BATCH_BYTES",
    ):
        monkeypatch.setattr(f"polytorch.data.{limit}", 500_000)
    lengths, read = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda source, a, b: lengths.append(b - a) or read(source, a, b))

    streamed = polytorch.run(
        {"data": {"path": file, "target": -1, "validation": 0.25}, "model": {"degree": 3}}
    )
    held = polytorch.closed_form(x, y, degree=3, validation=0.25)
    assert max(lengths) < ROWS / 9
    assert streamed.gap < 1e-6
    assert streamed.rows == held.rows
    assert (streamed.rmse, streamed.validation_rmse) == pytest.approx((held.rmse, held.validation_rmse))


def test_mini_batches_count_their_rows_one_batch_at_a_time():
    x, y = problems.make(problems.uniform, 0, 5_000, 1)
    history = polytorch.fit(x, y, degree=2, optimizer="sgd", batch_size=50, epochs=2).history
    steps, rows = np.array([(each["step"], each["rows_seen"]) for each in history if each["step"] < 100]).T
    assert len(steps) > 20
    assert np.diff(rows).tolist() == (50 * np.diff(steps)).tolist()


def die_while_spilled():
    def die():
        links = [each.resolve() for each in Path("/proc/self/fd").iterdir()]
        print(sum(link.parent == Path("spill").resolve() for link in links), flush=True)
        signal.raise_signal(signal.SIGKILL)

    table.RESIDENT_BYTES, tempfile.tempdir = 1_000, "spill"
    on_call(Spill, "read", 1, die)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_parsed_rows_leave_no_file_after_a_kill():
    Path("spill").mkdir()
    np.savetxt("rows.csv", np.random.default_rng(0).normal(size=(500, 2)), delimiter=",")
    assert launch("fit rows.csv --target -1", die_while_spilled) == [(-signal.SIGKILL, "1\n", "")]
    assert not list(Path("spill").iterdir())


def test_ctrl_c_during_a_query_is_an_interruption():
    database = connect(threads=2)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fetch(database, ["sum(sin(range))"], "FROM range(10_000_000_000)")
    finally:
        signal.signal(signal.SIGINT, inherited)


def test_an_output_folder_stands_for_its_only_name():
    config = {"output": "out", "data": {"synthetic": {"rows": 50}}}
    for _ in range(2):
        polytorch.run(config, "name=one")
    assert polytorch.load("out").run == Path("out/one/2")
    polytorch.run(config, "name=two")
    with pytest.raises(polytorch.InputError, match="out holds runs named one, two; add one, as in out/one"):
        polytorch.load("out")
