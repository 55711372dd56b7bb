import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import polytorch
from polytorch.experiment.folders import claim_folder, folder_name

ROOT = Path(__file__).resolve().parents[1]
CUBIC = {"name": "cubic", "data": {"synthetic": {"function": "cubic", "rows": 200, "noise": 0}}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_holds_everything():
    result = polytorch.run(CUBIC, "model.degree=3")
    assert result.run == Path("runs/cubic/1")
    assert list(result.coefficients().values()) == pytest.approx([5, -3, 2, 1])
    assert result.gap < 1e-6
    assert json.loads((result.run / "metrics.json").read_text()) == result.to_dict()
    assert (result.run / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(result.run.rglob("*tfevents*"))) == 1
    assert polytorch.load("runs/cubic").to_dict() == result.to_dict()


@pytest.mark.usefixtures("no_pictures")
def test_the_saved_config_reruns_from_anywhere_into_a_new_folder(tmp_path, monkeypatch):
    np.save("rows.npy", np.random.default_rng(0).normal(size=(50, 2)))
    first = polytorch.run({"data": {"path": "rows.npy", "target": -1, "validation": 0.2}, "seed": 3})
    monkeypatch.chdir(first.run)
    second = polytorch.run("config.yaml")
    assert second.run == tmp_path / "runs" / "run" / "2"
    assert second.coefficients() == first.coefficients()


def test_runs_started_at_once_get_their_own_folders():
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(claim_folder, [Path("runs")] * 64))
    assert sorted(int(folder.name) for folder in folders) == list(range(1, 65))


def test_names_stay_one_folder_each():
    names = ["a/b", "a_b", "a%2Fb", "..", ".", "../up", "/root", "a\\b", "a\nb", "[x]$y", "=1"]
    folders = [Path("runs", folder_name(name)).resolve() for name in names]
    assert {folder.parent for folder in folders} == {Path("runs").resolve()}
    assert len(set(folders)) == len(names)
    assert folder_name("=[x]$y") == "=[x]$y"


@pytest.mark.parametrize("mistake", ["model.degree=[1, 2]", "train={optimizer: sgd, patience: 2}"])
def test_bad_input_leaves_no_run(mistake):
    with pytest.raises(polytorch.InputError):
        polytorch.run(CUBIC, mistake)
    assert not list(Path("runs").glob("*/*"))


@pytest.mark.usefixtures("no_pictures")
def test_the_model_is_saved_when_a_warning_is_raised():
    with pytest.raises(polytorch.ConvergenceWarning):  # warnings are errors here
        polytorch.run(CUBIC, "train={optimizer: sgd, epochs: 1, tolerance: 1e-8}")
    assert not polytorch.load("runs/cubic/1").converged


def test_the_model_is_saved_when_a_picture_fails(monkeypatch):
    monkeypatch.setattr("polytorch.report.tensorboard.pictures", lambda *_: 1 / 0)
    with pytest.warns(polytorch.PolytorchWarning, match="pictures failed"):
        polytorch.run(CUBIC)
    assert polytorch.load("runs/cubic/1").converged


@pytest.mark.usefixtures("no_pictures")
def test_the_training_script_and_the_textbook_recipe(capsys):
    runpy.run_path(ROOT / "scripts" / "train.py")["main"]([str(ROOT / "configs" / "textbook.yaml")])
    assert "polytorch.load('runs/textbook/1')" in capsys.readouterr().out
    result = polytorch.load("runs/textbook")
    assert (result.method, result.converged) == ("sgd", True)
    assert list(result.coefficients().values()) == pytest.approx([5, -3, 2, 1], abs=0.2)


@pytest.mark.usefixtures("no_pictures")
def test_the_script_takes_dates_and_logarithms(save):
    save("day,y\n2024-01-01,1\n2024-01-02,2\n2024-01-04,8\n")
    config = save("data: {path: data.csv, target: y, log: y}\nmodel: {degree: 1}", "growth.yaml")
    runpy.run_path(ROOT / "scripts" / "train.py")["main"]([str(config)])
    assert polytorch.load("runs/growth").coefficients()[(1,)] == pytest.approx(np.log(2))
