import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import polytorch
from polytorch.data.files import streams
from polytorch.data.files.parser import Parser
from polytorch.data.files.source import FileSource
from polytorch.kernels.reference import Kernels
from polytorch.solvers import preconditioner
from tests.processes import LOOPBACK, free_port, launch, on_call

ROOT = Path(__file__).resolve().parents[1]
ROWS = 24_000


@pytest.fixture(scope="module")
def table():
    """Sorted and skewed, with outliers and gaps. The last third has no target, which empties a share."""
    random = np.random.default_rng(0)
    a, b = np.sort(random.lognormal(size=ROWS)), random.normal(size=ROWS)
    y = np.sqrt(a) * b + random.standard_t(3, ROWS)
    y[2 * ROWS // 3 :] = y[:4_000:3] = np.nan
    return pd.DataFrame({"a": a, "b": b, "w": random.uniform(size=ROWS), "y": y})


@pytest.fixture(autouse=True)
def _beside_the_data(tmp_path, monkeypatch, no_pictures, table):
    monkeypatch.chdir(tmp_path)
    table.to_parquet("rows.parquet")
    Path("job.yaml").write_text("data: {path: rows.parquet, target: y, inputs: [a, b]}\nmodel: {degree: 3}")


def without_own_opinions():
    """A worker that decided anything by its own linear algebra could round its way into another branch."""
    torch.linalg.cholesky = torch.linalg.svd = torch.linalg.eigvalsh = torch.linalg.solve_triangular = None


def with_scans():
    preconditioner.MANY_TERMS = 5


def with_small_blocks():
    streams.HEAD_CHARACTERS = streams.BLOCK_CHARACTERS = 50_000


def note_what_is_read():
    with_small_blocks()
    parse, read = Parser.parse, FileSource.read
    Parser.parse = lambda parser, block: print("lines", block.lines, file=sys.stderr) or parse(parser, block)
    FileSource.read = lambda source, *ends: print("rows", *ends, file=sys.stderr) or read(source, *ends)


def on_gradient(action):
    on_call(Kernels, "gradient", 2, action)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def break_down():
    raise OSError("the disk has gone")


def succeed(settings, first=None):
    lead, *others = launch(f"train job.yaml {settings}", first, without_own_opinions, without_own_opinions)
    assert (lead.status, lead.err) == (0, "")
    assert others == [(0, "", "")] * 2
    assert list(Path("runs/job").iterdir()) == [Path("runs/job/1")]
    return polytorch.load("runs/job"), polytorch.run("job.yaml", *settings.split())


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ("data.validation=0.2 data.weight=w inference=true check=false", None),
        ("train.loss=huber", None),
        ("train.l2=0.01 model.intercept=false", with_scans),
        ("model.degree=auto model.max_degree=5", None),
        ("data=null data.synthetic.rows=2 model.degree=1", None),
    ],
)
def test_three_workers_fit_as_one_does(settings, first):
    shared, alone = succeed(settings, first)
    assert shared.converged
    assert shared.gap is None or shared.gap < 1e-6
    for figure in ("rows", "validation_rows", "dropped_rows", "rank"):
        assert getattr(shared, figure) == getattr(alone, figure)
    assert shared.validation_rmse == pytest.approx(alone.validation_rmse)
    if "auto" in settings:  # which rows are held out to choose the degree depends on the shares
        alone = polytorch.run("job.yaml", f"model.degree={shared.degree}")
    assert shared.coefficients() == pytest.approx(alone.coefficients(), rel=1e-4, abs=1e-6)
    if "inference" in settings:
        assert shared.standard_errors() == pytest.approx(alone.standard_errors(), rel=1e-6)
        assert shared.aic() == pytest.approx(alone.aic(), rel=1e-9)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_full_batch_steps_are_those_of_one_worker(optimizer):
    recipe = "model.scaling=standard model.degree=1 train.precondition=none train.learning_rate=0.05"
    shared, alone = succeed(f"{recipe} train.optimizer={optimizer} train.batch_size={ROWS} train.epochs=99")
    assert len(shared.history) > 5
    assert [step["loss"] for step in shared.history] == pytest.approx(
        [step["loss"] for step in alone.history], rel=1e-5
    )


def test_mini_batches_on_uneven_shares_reach_the_optimum():
    shared, _ = succeed("train.optimizer=adam train.batch_size=333 train.epochs=8")
    assert shared.gap <= shared.gap_estimate <= 0.1


@pytest.mark.parametrize("file", ["rows.parquet", "rows.csv", "rows.csv.gz"])
def test_each_worker_reads_only_its_share(file, table):
    if "csv" in file:
        table.to_csv(file, index=False)
    settings = [f"data.path={file}", "data.validation=0.3"]
    outcomes = launch(f"train job.yaml {' '.join(settings)} --json", note_what_is_read, note_what_is_read)
    notes = [[line.split() for line in outcome.err.splitlines()] for outcome in outcomes]
    first, second = ([int(end) for kind, *ends in own if kind == "rows" for end in ends] for own in notes)
    assert (min(first), max(first), max(second)) == (0, min(second), ROWS)
    assert 0.35 < max(first) / ROWS < 0.65
    if "csv" in file:
        parsed = [sum(int(note[1]) for note in own if note[0] == "lines") for own in notes]
        assert parsed == [max(first), ROWS - max(first)]
    alone = polytorch.run("job.yaml", *settings)
    assert json.loads(outcomes[0].out)["validation_rmse"] == pytest.approx(alone.validation_rmse, rel=1e-6)


@pytest.mark.parametrize(
    ("last_line", "settings", "message"),
    [
        ("1,oops,1,1", "", f"line {ROWS + 2} of rows.csv, column 'b': 'oops' is not a number"),
        ("1,inf,1,1", "", f"line {ROWS + 2} of rows.csv: 'b' is infinite"),
        ("{a},{b},{w},{y}", "", f"line {ROWS + 2} of rows.csv looks like a row of totals"),
        ("", "train.optimizer=sgd train.learning_rate=1e5", "sgd diverged"),
        ("", "device=cuda:0", "each worker takes a GPU of its own"),
    ],
)
def test_an_error_on_any_worker_is_one_line_from_the_first(table, last_line, settings, message):
    Path("rows.csv").write_text(table.to_csv(index=False) + last_line.format(**table.sum()))
    lead, other = launch(
        f"train job.yaml data.path=rows.csv {settings}", with_small_blocks, with_small_blocks
    )
    assert (lead.status, lead.out, lead.err.count("\n"), other) == (1, "", 1, (1, "", ""))
    assert message in lead.err


@pytest.mark.parametrize("optimizer", ["conjugate", "sgd"])
def test_a_lost_worker_ends_the_job(optimizer):
    command = f"train job.yaml train.optimizer={optimizer}"
    lead, lost, other = launch(command, None, partial(on_gradient, die), None)
    assert lead == (
        1,
        "",
        "error: a worker has died or stopped answering; start the job again with --resume\n",
    )
    assert (lost.status, other) == (-signal.SIGKILL, (1, "", ""))
    assert "the number of workers was 3 and is now 1" in launch(f"{command} --resume", None)[0].err


def terminate_while_joining():
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM))
    on_call(torch.distributed, "init_process_group", 1, timer.start)


def test_a_worker_that_waits_for_the_others_can_be_ended():
    waiting, _ = launch("train job.yaml", terminate_while_joining, die)
    assert waiting.status == -signal.SIGTERM


def test_an_unforeseen_error_names_its_worker():
    lead, _ = launch("train job.yaml", None, partial(on_gradient, break_down))
    assert lead == (1, "", "error: worker 1 failed: OSError('the disk has gone')\n")


def test_workers_with_other_data_are_refused(table):
    Path("elsewhere").mkdir()
    Path("elsewhere/job.yaml").write_text(Path("job.yaml").read_text())
    table[1:].to_parquet("elsewhere/rows.parquet")
    lead, _ = launch("train job.yaml", None, partial(os.chdir, "elsewhere"))
    assert "the number of rows is different on worker 1" in lead.err


def test_python_calls_never_shard(monkeypatch):
    for name, value in (LOOPBACK | {"RANK": "1", "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert polytorch.fit(range(9), range(9), degree=1).rows == 9
    assert polytorch.run({"data": {"synthetic": {"rows": 99}}}).rows == 99


def test_torchrun():
    launcher = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            *launcher.split(),
            "-m",
            "polytorch",
            "train",
            "job.yaml",
            "model.degree=9",
            "--json",
        ],
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        check=True,
        timeout=300,
    )
    printed = json.loads(done.stdout)
    assert (printed["backend"], printed["converged"]) == ("numba", True)
    assert printed["gap"] < 1e-6
    assert printed["rmse"] == pytest.approx(polytorch.run("job.yaml", "model.degree=9").rmse, rel=1e-9)
