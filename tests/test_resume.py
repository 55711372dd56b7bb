import errno
import os
import resource
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import polytorch
from polytorch.data.dataset import Dataset
from polytorch.experiment import checkpoint
from polytorch.experiment.attempt import Attempt
from polytorch.solvers.minibatch import MiniBatch
from tests.processes import fill_disk, launch, on_call, signal_in_write, weights

CONFIG = """
name: job
data: {synthetic: {rows: 16000, inputs: 2, distribution: lognormal}, validation: 0.1}
model: {degree: 3}
"""
STEPS = "train.epochs=3 train.batch_size=300 train.tolerance=1e-9"
FILE = "data.path=rows.npy", "data.target=-1"


@pytest.fixture(autouse=True)
def _beside_a_config(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(CONFIG)
    np.save("rows.npy", np.random.default_rng(0).normal(size=(60_000, 2)))


def history(run):
    return [step | {"seconds": None} for step in polytorch.load(run).history]


def curve(run):
    (events,) = Path(run).rglob("*tfevents*")
    return [(each.step, each.value) for each in EventAccumulator(str(events)).Reload().Scalars("fit/loss")]


def interrupt():
    raise KeyboardInterrupt


def interrupted_run(monkeypatch, *overrides, where=(Attempt, "finish", 1), save_seconds=0):
    """By default at the last moment, with every pass in the checkpoint."""
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "SAVE_SECONDS", save_seconds)
        patch.setattr(checkpoint, "SAVE_SHARE", 0)
        patch.setattr(*where[:2], getattr(*where[:2]))  # so that the hook is undone
        on_call(*where, interrupt)
        with pytest.raises(KeyboardInterrupt):
            polytorch.run("job.yaml", *overrides)


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        ("model.degree=auto model.max_degree=4 data.synthetic.rows=1e5", 1),
        (f"train.optimizer=sgd {STEPS} train.loss=huber check=false", 1),
        (f"train.optimizer=adam {STEPS} train.patience=5", 1),
        ("train.loss=huber", 2),
        (f"train.optimizer=adam {STEPS}", 2),
    ],
)
def test_signals_change_nothing(settings, workers):
    command, others = f"train job.yaml {settings} --resume", [None] * (workers - 1)
    assert launch(f"{command} output=unbroken", None, *others)[0].status == 0
    for number, write in ((signal.SIGINT, 5), (signal.SIGTERM, 4), (signal.SIGKILL, 6)):
        broken = launch(command, partial(signal_in_write, number, write), *others)[0]
        said = (130, "", "error: interrupted; the same command with --resume continues\n")
        assert broken == ((-number, "", "") if number == signal.SIGKILL else said)
    assert launch(command, None, *others)[0].status == 0

    assert weights("runs/job/1") == weights("unbroken/job/1")
    assert history("runs/job/1") == history("unbroken/job/1")
    assert curve("runs/job/1") == curve("unbroken/job/1")
    left = [
        {file.name.partition(".out.")[0] for file in Path(top).rglob("*")} for top in ("runs", "unbroken")
    ]
    assert left[0] == left[1]


def test_passes_are_not_repeated(monkeypatch):
    interrupted_run(monkeypatch, *FILE)
    first, activities, stretches = polytorch.load("runs/job"), set(), Dataset._stretches
    monkeypatch.setattr(
        Dataset,
        "_stretches",
        lambda data, activity, *rest: activities.add(activity) or stretches(data, activity, *rest),
    )
    second = polytorch.run("job.yaml", *FILE, resume=True)
    assert activities == {"scaling"}
    assert (second.coefficients(), second.gap, second.passes) == (
        first.coefficients(),
        first.gap,
        first.passes,
    )
    assert not Path("runs/job/1/checkpoint").exists()


def test_an_epoch_is_taken_up_in_the_middle(monkeypatch):
    monkeypatch.setattr("polytorch.data.shuffle.WINDOW_BYTES", 50_000)
    settings = "train={optimizer: adam, epochs: 1, batch_size: 40, tolerance: 100}"
    interrupted_run(monkeypatch, settings, where=(MiniBatch, "_take_step", 350))
    unbroken, steps = polytorch.run("job.yaml", settings, "output=unbroken"), []
    monkeypatch.setattr(MiniBatch, "_take_step", MiniBatch._take_step)
    on_call(MiniBatch, "_take_step", 1, lambda: steps.append(1))
    assert polytorch.run("job.yaml", settings, resume=True).coefficients() == unbroken.coefficients()
    assert len(steps) == unbroken.history[-1]["step"] - 300


def test_a_short_run_writes_no_checkpoint_and_starts_again(monkeypatch):
    interrupted_run(monkeypatch, save_seconds=3600)
    assert not list(Path("runs/job/1/checkpoint").iterdir())
    assert polytorch.run("job.yaml", resume=True).run == Path("runs/job/1")


def test_a_finished_run_is_returned_unless_its_data_have_changed():
    first = polytorch.run("job.yaml", *FILE)
    for _ in range(2):
        with pytest.warns(polytorch.PolytorchWarning, match="has finished already"):
            assert polytorch.run("job.yaml", *FILE, resume=True).to_dict() == first.to_dict()
        Path("rows.npy").touch()
    np.save("rows.npy", -np.load("rows.npy"))
    with pytest.raises(polytorch.InputError, match="checksum"):
        polytorch.run("job.yaml", *FILE, resume=True)


def test_other_data_or_another_model_is_refused_and_nothing_is_lost(monkeypatch):
    interrupted_run(monkeypatch, *FILE)
    kept, rows = sorted(Path("runs").rglob("*")), np.load("rows.npy")
    swapped = rows.copy()
    swapped[[7, 8], 1] = rows[[8, 7], 1]
    for table, overrides, message in [
        (rows, ["model.degree=4"], "model.degree was 3 and is now 4"),
        (rows, ["train.epochs=9"], "train.epochs was unset and is now 9"),
        (rows[1:], [], "the number of rows was 60000 and is now 59999"),
        (swapped, [], "the checksum of the data's values was"),
    ]:
        np.save("rows.npy", table)
        with pytest.raises(polytorch.InputError, match=message):
            polytorch.run("job.yaml", *FILE, *overrides, resume=True)
    assert sorted(Path("runs").rglob("*")) == kept


def test_dates_that_have_all_moved_are_other_data():
    job = {"data": {"path": "days.csv", "target": "y"}, "model": {"degree": 1}}
    Path("days.csv").write_text("day,y\n2023-03-01,1\n2023-03-02,2\n2023-03-05,4\n")
    polytorch.run(job)
    Path("days.csv").write_text(Path("days.csv").read_text().replace("2023", "2024"))
    with pytest.raises(polytorch.InputError, match=r"the origin of the dates was .*2023-03-01"):
        polytorch.run(job, resume=True)


def test_a_runs_own_config_resumes_it_after_later_runs(monkeypatch):
    interrupted_run(monkeypatch)
    polytorch.run("job.yaml", "model.degree=1")
    assert polytorch.run("runs/job/1/config.yaml", resume=True).run == Path("runs/job/1")


def test_a_folder_in_use_is_refused(monkeypatch):
    interrupted_run(monkeypatch)
    with (
        FileLock("runs/job/1/.lock"),
        pytest.raises(polytorch.InputError, match="another process is at work"),
    ):
        polytorch.run("job.yaml", resume=True)


def test_a_damaged_or_foreign_checkpoint_is_refused(monkeypatch):
    interrupted_run(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", "2")
        with pytest.raises(polytorch.InputError, match="another version"):
            polytorch.run("job.yaml", resume=True)
    file = min(Path("runs/job/1/checkpoint").iterdir())
    content = file.read_bytes()
    for damaged in (content[:-9], content[:-1] + bytes([content[-1] ^ 1])):
        file.write_bytes(damaged)
        with pytest.raises(polytorch.InputError, match=f"{file} is damaged"):
            polytorch.run("job.yaml", resume=True)
    file.unlink()
    assert polytorch.run("job.yaml", resume=True).converged


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (partial(fill_disk, 6), errno.ENOSPC),
        (partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2_000, 2_000)), errno.EFBIG),
    ],
)
def test_a_full_disk_is_one_line_and_loses_nothing(setup, cause):
    advice = "free some space, then continue with --resume"
    assert launch("train job.yaml", setup) == [
        (1, "", f"error: cannot write to runs/job/1: {os.strerror(cause)}; {advice}\n")
    ]
    assert list(Path("runs/job/1/checkpoint").glob("*.safetensors"))
    assert polytorch.run("job.yaml", resume=True).coefficients() == polytorch.run("job.yaml").coefficients()
