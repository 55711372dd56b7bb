import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import polytorch
from polytorch.experiment import comparing, workbench
from polytorch.experiment.measuring import measure
from polytorch.experiment.peers import PEERS, Peer
from polytorch.experiment.sweep import load_sweep

DATA = {"synthetic": {"function": "cubic", "rows": 300, "noise": 0.1}, "validation": 0.2}
DRAW = comparing._draw


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparing, "_draw", lambda *_: None)  # the figure takes most of the time


def compare(sweep, **more):
    return polytorch.compare({"data": DATA, "sweep": sweep} | more)


def column(comparison, figure):
    return [trial[figure] for trial in comparison.trials]


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **more: calls.append(args) or function(*args, **more))
    return calls


def write_rows(file, slope=2):
    x = np.linspace(0, 1, 30)
    np.savetxt(file, np.c_[x, slope * x + np.cos(40 * x)], delimiter=",", header="x,y", comments="")


def test_a_grid_with_repeats_in_every_form(monkeypatch):
    monkeypatch.setattr(comparing, "_draw", DRAW)
    comparison = compare({"model.degree": [1, 3]}, repeats=2, seed=5)
    assert column(comparison, "settings") == [{"model.degree": k, "seed": s} for k in (1, 3) for s in (5, 6)]
    assert max(column(comparison, "gap")) < 1e-6
    # The best line misses 2x² + x³ on [-1, 1] by this much, and the cubic misses nothing.
    line = np.sqrt(4 * 4 / 45 + 4 / 175)
    assert column(comparison, "true_rmse") == pytest.approx([line, line, 0, 0], abs=0.03)

    folder, last = comparison.run, comparison.trials[-1]
    assert json.loads((folder / "comparison.json").read_text()) == comparison.to_dict()
    rows = list(csv.DictReader((folder / "comparison.csv").read_text().splitlines()))
    assert [float(row["validation_rmse"]) for row in rows] == column(comparison, "validation_rmse")
    assert (folder / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert polytorch.load(last["run"]).rmse == last["rmse"]

    for shown in (comparison, polytorch.load(last["run"])):  # as a notebook asks
        assert shown._repr_mimebundle_(include=None, exclude=None) == {"text/plain": str(shown)}
    lines = str(comparison).splitlines()
    assert max(map(len, lines)) <= 100
    assert [line[0] for line in lines if "converged" in line] == ["1", "3"]
    assert f"*{np.mean(column(comparison, 'validation_rmse')[2:]):#.4g}" in lines[4]

    assert len(list(folder.rglob("*tfevents*"))) == 4
    events = EventAccumulator(last["run"]).Reload()
    assert events.Scalars("fit/loss")[-1].value == pytest.approx(last["rmse"] ** 2, rel=1e-5)
    assert events.Scalars("fit-end/true_rmse")[0].value == pytest.approx(last["true_rmse"])
    assert b"model.degree" in next(iter(events.PluginTagToContent("hparams").values()))


def test_data_and_closed_forms_are_made_once(monkeypatch):
    monkeypatch.setattr(workbench, "measure", lambda work, _: (work(), None))
    opened, solved = (count_calls(monkeypatch, workbench, name) for name in ("open_data", "closed_form"))
    monkeypatch.setattr("polytorch.training.solve", None)
    sweep = {"model.scaling": ["none", "standard"], "data.synthetic.rows": [50, 60], "model.degree": [1, 2]}
    comparison = compare(sweep | {"solver": ["descent", "closed-form"]})
    assert column(comparison, "status") == ["converged"] * 12  # scaling does not multiply the closed forms
    assert (len(opened), len(solved)) == (2, 4)


def test_peers_are_measured_on_the_same_rows(monkeypatch):
    def shifted(x, y, degree):
        return lambda new: np.polyval(np.polyfit(x[:, 0], y, degree), new[:, 0]) + 0.5

    monkeypatch.setitem(PEERS, "shifted", Peer(shifted, copies=1))
    solvers = ["descent", "closed-form", "numpy", "sklearn", "shifted"]
    *exact, wrong = compare({"solver": solvers}, model={"degree": 3}).trials
    for figure in ("rows", "rmse", "r2", "validation_rmse", "validation_r2", "true_rmse"):
        assert [trial[figure] for trial in exact] == pytest.approx([exact[0][figure]] * 4, rel=1e-6)
    assert max(trial["gap"] for trial in exact) < 1e-6
    assert wrong["gap"] == pytest.approx(0.5 / exact[0]["rmse"])


def test_peers_that_cannot_run_are_rows(monkeypatch):
    monkeypatch.setitem(PEERS, "absent", Peer(None, copies=1, library="no_such_library"))
    monkeypatch.setitem(PEERS, "greedy", Peer(None, copies=10**12))
    monkeypatch.setitem(PEERS, "broken", Peer(lambda *_: 1 / 0, copies=1))
    comparison = compare({"solver": ["absent", "greedy", "broken", "numpy"]})
    assert column(comparison, "status") == ["skipped", "skipped", "failed", "finished"]
    for reason, words in zip(column(comparison, "reason"), ["installed", "memory", "by zero"], strict=False):
        assert words in reason
    assert "`l2`" in compare({"solver": ["numpy"]}, train={"l2": 1}).trials[0]["reason"]


def test_failures_are_rows_and_the_others_go_on():
    sweep = {"train": [{"optimizer": "sgd", "learning_rate": 1e4}, {}], "train.patience": [2, None]}
    comparison = compare(sweep)
    assert column(comparison, "status") == ["diverged", "diverged", "failed", "converged"]
    assert comparison.swept == ["train.optimizer", "train.learning_rate", "train.patience"]
    assert "set learning_rate below" in str(comparison)
    assert "patience applies" in comparison.trials[2]["reason"]


@pytest.fixture
def interrupted(monkeypatch):
    """A config whose comparison was stopped in its second trial."""
    write_rows("rows.csv")
    config = {"data": {"path": "rows.csv", "target": "y"}, "sweep": {"model.degree": [1, 2, 3]}}
    write_json = comparing.write_json

    def write_first(path, record):
        if record["number"] > 1:
            raise KeyboardInterrupt
        write_json(path, record)

    with monkeypatch.context() as patch:
        patch.setattr(comparing, "write_json", write_first)
        with pytest.raises(KeyboardInterrupt):
            polytorch.compare(config)
    return config


def test_an_interrupted_comparison_continues(interrupted, monkeypatch):
    tried = count_calls(monkeypatch, comparing, "_run_trial")
    continued = polytorch.compare(interrupted)
    assert (continued.run.name, [trial.number for trial, *_ in tried]) == ("1", [2, 3])
    assert len(list(continued.run.rglob("*tfevents*"))) == 3
    monkeypatch.chdir("runs")
    again = polytorch.compare("run/1/config.yaml")
    assert (again.run.name, column(again, "rmse")) == ("2", column(continued, "rmse"))


def test_it_starts_afresh_with_other_settings_or_data_or_if_still_running(interrupted):
    assert polytorch.compare(interrupted, "seed=1").run.name == "2"
    with FileLock("runs/run/1/.lock"):
        assert polytorch.compare(interrupted).run.name == "3"
    write_rows("rows.csv", slope=-3)
    assert polytorch.compare(interrupted).run.name == "4"


def test_awkward_names_stay_text(monkeypatch):
    monkeypatch.setattr(comparing, "_draw", DRAW)
    names = ["=1+1", "[bold]a", "$x^$", "../../up"]
    rows = np.random.default_rng(0).normal(size=(20, 5))
    np.savetxt("rows.csv", rows, delimiter=",", header=",".join([*names, "y"]), comments="")
    comparison = compare({"data.inputs": names}, name="../=[a]$", data={"path": "rows.csv", "target": "y"})
    assert column(comparison, "status") == ["converged"] * 4
    assert comparison.run.resolve().parents[1] == Path("runs").resolve()
    assert {Path(run).resolve().parent for run in column(comparison, "run")} == {comparison.run.resolve()}
    assert all(name in str(comparison) for name in names)
    cells = [row["data.inputs"] for row in csv.DictReader(comparison.to_csv().splitlines())]
    assert cells == ["'=1+1", *names[1:]]


def test_swept_files_are_found_beside_the_config():
    Path("study").mkdir()
    write_rows("study/a.csv")
    Path("study/c.yaml").write_text("data: {target: y}\nsweep: {data.path: [a.csv, absent.csv]}")
    assert column(polytorch.compare("study/c.yaml"), "status") == ["converged", "failed"]


def test_overrides_and_nested_keys():
    config = {"data": DATA, "sweep": {"model": {"degree": range(3)}, "seed": np.arange(2)}}
    assert len(load_sweep(config).trials) == 6
    trials = load_sweep(config, ["model.degree=7", "sweep.seed=[4, 9]"]).trials
    assert [(each.config.model.degree, each.config.seed) for each in trials] == [(7, 4), (7, 9)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sweep": {"seed": range(1000), "train.epochs": range(1000)}}, "1,000,000 trials, over the limit"),
        ({"sweep": {"model.degree": [1]}, "repeats": 10**9}, "over the limit of 1,000"),
        ({"sweep": {"model.degre": [1]}}, "did you mean 'model.degree'"),
        ({"sweep": {"model.degree": [1]}, "repeat": 2}, "did you mean 'repeats'"),
        ({"sweep": {"train.optimizer": ["sgd", "adamm"]}}, "not 'adamm'"),
        ({"sweep": {"solver": ["nmpy"]}}, "one of descent, closed-form, numpy"),
        ({"sweep": {"model.degree": []}}, "at least 1 item"),
        ({"sweep": {"model.degree": [1], "model": {"degree": [2]}}}, "given twice"),
        ({"sweep": {"output": ["a"]}}, "cannot be swept"),
        ({"sweep": {"seed": [1]}, "repeats": 2}, "varies the seed too"),
        ({"sweep": {"seed": [1]}, "data": {"path": "absent.csv", "target": "y"}}, "absent.csv"),
        ({"sweep": {"data.synthetic.rows": [9, 10]}, "device": "cuda:99"}, "device is cuda:99"),
        ({}, "nothing to compare"),
    ],
)
def test_mistakes_are_refused_before_any_work(config, message):
    with pytest.raises(polytorch.InputError, match=re.escape(message)):
        polytorch.compare({"data": DATA} | config)
    assert not Path("runs").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a peak that can be reset")
def test_peak_memory_is_that_of_the_work_alone():
    peaks = [measure(lambda size=size: np.ones(size).sum(), False)[1] for size in (25_000_000, 2_500_000)]
    assert peaks == pytest.approx([200, 20], abs=8)


@pytest.mark.parametrize(
    ("sweep", "stars"),
    [
        ({"data.log": [[], "y"]}, 0),
        ({"data.target": ["y", "z"]}, 0),
        ({"data.weight": [None, "z"]}, 0),
        ({"data.validation": [0.2, 0.5]}, 0),
        ({"seed": [0, 1]}, 0),
        ({"data.inputs": ["x", "gaps"]}, 0),
        ({"data.inputs": ["x", "z"]}, 1),
        ({"data.log": [[], "x"]}, 1),
        ({"data.log": [[], "y"], "model.degree": [0, 1]}, 2),
        ({"data.log": [[], "y"], "model.degree": [0, 1], "solver": ["descent", "numpy"]}, 4),
    ],
    ids=str,
)
def test_only_errors_on_the_same_targets_and_rows_are_ranked(sweep, stars):
    x, z = np.random.default_rng(0).uniform(1, 2, (2, 40))
    rows = np.c_[x, x**2 + z / 10, z, np.where(z > 1.8, np.nan, x)]
    np.savetxt("rows.csv", rows, delimiter=",", header="x,y,z,gaps", comments="")
    text = str(compare(sweep, data={"path": "rows.csv", "inputs": "x", "target": "y", "validation": 0.3}))
    assert len(re.findall(r"\*\d", text)) == stars
    assert ("lowest" in text, "same targets" in text) == (stars > 0, stars > 1)


def test_an_override_of_a_whole_section_counts():
    config = {"data": DATA, "sweep": {"model.degree": [4, 5, 6]}}
    for override, degrees in ("sweep={model.degree: [1, 2]}", [1, 2]), ("model={degree: 3}", [3]):
        assert [each.config.model.degree for each in load_sweep(config, [override]).trials] == degrees


def test_a_sweep_that_changes_nothing_says_so():
    with pytest.warns(polytorch.PolytorchWarning, match="train.batch_size changes nothing"):
        load_sweep({"data": DATA, "sweep": {"train.batch_size": [4, 16]}})


def test_an_override_pins_a_key_that_is_swept_in_a_group():
    sweep = {"train": [{"optimizer": "sgd", "epochs": 2}, {"optimizer": "adam", "epochs": 3}]}
    trials = load_sweep({"data": {"synthetic": {}}, "sweep": sweep}, ["train.epochs=50"]).trials
    assert [(each.config.train.optimizer, each.config.train.epochs) for each in trials] == [
        ("sgd", 50),
        ("adam", 50),
    ]


@pytest.mark.parametrize("solvers", [["descent", "closed-form"], ["closed-form", "descent"]])
def test_a_shared_closed_form_keeps_its_warnings(solvers):
    a = np.linspace(0, 1, 30)
    np.savetxt("rows.csv", np.c_[a, 2 * a, np.cos(a)], delimiter=",", header="a,b,y", comments="")
    comparison = compare({"solver": solvers}, data={"path": "rows.csv", "target": "y"})
    assert [len(each) for each in column(comparison, "warnings")] == [1, 1]


def test_a_trial_has_a_file_or_synthetic_rows():
    with pytest.raises(polytorch.InputError, match="sweep only one"):
        compare({"data.synthetic.rows": [100, 200], "data.path": ["rows.csv"]}, data={"target": "y"})


def test_an_undeclared_marker_is_refused_once(save):
    path = save("x,y\n" + "".join(f"{x},{x % 7}\n" for x in range(40)) + "3,-999\n1,1\n")
    with pytest.raises(polytorch.InputError, match=r"'y' holds -999.*`missing_values`"):
        compare({"model.degree": [1, 2]}, data={"path": str(path), "target": "y"})
    assert not Path("runs").exists()
