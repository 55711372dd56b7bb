import csv
import io
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import polytorch
from polytorch.cli import main

ROOT = Path(__file__).resolve().parents[1]
X = np.linspace(-2, 3, 40)
Y = 1 + X - X**2 + np.random.default_rng(0).normal(size=40) / 3
FIT = "fit rows.csv --target y --degree 2"


@pytest.fixture(autouse=True)
def _beside_a_file(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", np.c_[X, Y], delimiter=",", header="x,y", comments="")


@pytest.fixture
def call(capsys):
    def call(command, status=0):
        """Standard output of a command that succeeds, or the one line of one that fails."""
        assert main(command.split() if isinstance(command, str) else command) == status
        out, err = capsys.readouterr()
        if status:
            assert (out, err.count("\n"), err[:7]) == ("", 1, "error: ")
        return err if status else out

    return call


def table(text):
    header, *rows = csv.reader(io.StringIO(text))
    return dict(zip(header, np.array(rows, float).T, strict=True))


def test_fit_prints_one_strict_json_object(call):
    printed = json.loads(call(f"{FIT} --output out --json"), parse_constant=pytest.fail)
    assert [each["value"] for each in printed["coefficients"]] == pytest.approx(np.polyfit(X, Y, 2)[::-1])
    assert (printed["run"], printed["rows"], printed["terms"]) == ("out/rows/1", 40, 3)
    assert printed["converged"]
    assert printed["gap"] < 1e-6


def test_flags_and_overrides_reach_the_fit(call):
    options = "--no-check --validation 0.25 --device cpu --footer 4 --missing-values -2 model.degree=1 --json"
    printed = json.loads(call(f"{FIT} {options}"))
    assert (printed["gap"], printed["degree"], printed["dropped_rows"]) == (None, 1, 1)
    assert printed["rows"] + printed["validation_rows"] == 35
    assert printed["validation_rows"] in (8, 9)


def test_summary(call):
    printed = call(f"{FIT} --summary")
    assert str(polytorch.load("runs/rows").summary()) in printed


def test_the_power_plant(call, shared):
    file = shared / "real" / "Folds5x2_pp.csv"
    printed = json.loads(call(["fit", str(file), "--target", "PE", "--degree", "4", "--json"]))
    predictions = table(call(["predict", printed["run"], str(file)]))["prediction"]
    power = np.loadtxt(file, delimiter=",", skiprows=1)[:, -1]
    assert printed["gap"] < 1e-6
    assert np.sqrt(np.mean((predictions - power) ** 2)) == pytest.approx(printed["rmse"], rel=1e-10)


def test_predict_gives_every_digit_and_one_row_for_each(call):
    call(FIT)
    Path("new.csv").write_text("note,X\na,0.1\nb,\nc,1e-7\n")
    expected = polytorch.load("runs/rows").predict([0.1, np.nan, 1e-7])
    np.testing.assert_array_equal(table(call("predict runs/rows new.csv"))["prediction"], expected)
    Path("none.csv").write_text("x,y\n")
    assert call("predict runs/rows none.csv") == "prediction\n"


@pytest.mark.parametrize(
    ("options", "alpha", "side"),
    [("--interval", 0.05, "obs"), ("--level 0.8 --kind confidence", 0.2, "mean")],
)
def test_intervals_match_statsmodels(call, options, alpha, side):
    call(FIT)
    printed = table(call(f"predict runs/rows rows.csv {options}"))
    expected = sm.OLS(Y, np.vander(X, 3)).fit().get_prediction().summary_frame(alpha)
    np.testing.assert_allclose(printed["lower"], expected[f"{side}_ci_lower"], rtol=1e-8)
    np.testing.assert_allclose(printed["upper"], expected[f"{side}_ci_upper"], rtol=1e-8)


def test_several_targets_with_awkward_names(call):
    np.savetxt("odd.csv", np.c_[X, 2 * X, X**2], delimiter=",", header='[bold]$x,=a,"b,c"', comments="")
    assert "[bold]$x" in call("fit odd.csv --target =a --target b,c")
    printed = table(call("predict runs/odd odd.csv --interval"))
    np.testing.assert_allclose([printed["prediction_=a"], printed["upper_b,c"]], [2 * X, X**2], atol=1e-9)


def test_reading_options_are_reused_for_the_same_file_or_when_asked(call):
    for name in ("old.csv", "new.csv"):
        Path(name).write_text("x:y\n1:2\n2:4\n3:6\n")
    call("fit old.csv --target y --degree 1 --separator :")
    assert "no column 'x'" in call("predict runs/old new.csv", 1)
    for command in ("old.csv", "new.csv --as-trained", "new.csv --separator :"):
        assert table(call(f"predict runs/old {command}"))["prediction"] == pytest.approx([2, 4, 6])


def test_a_footer_takes_no_row_that_was_added_after_training(call):
    Path("old.csv").write_text("n,x,y\na,1,2\nb,2,4\nTotal,3,6\n")
    call("fit old.csv --target y --degree 1 --footer 1")
    assert table(call("predict runs/old old.csv"))["prediction"] == pytest.approx([2, 4])
    Path("old.csv").write_text("n,x,y\na,1,2\nb,2,4\nc,1.5,3\n")
    assert table(call("predict runs/old old.csv"))["prediction"] == pytest.approx([2, 4, 3])


def test_a_footer_takes_no_row_of_the_next_pipe(call):
    def piped(command, text):
        with ThreadPoolExecutor() as pool:
            pool.submit(Path("pipe").write_text, text)
            return call(command)

    os.mkfifo("pipe")
    piped("fit pipe --target y --degree 1 --footer 1", "n,x,y\na,1,2\nb,2,4\nTotal,3,6\n")
    assert table(piped("predict runs/pipe pipe", "x\n1\n2\n"))["prediction"] == pytest.approx([2, 4])


def test_another_programs_config_beside_a_model_is_not_read(call):
    call(FIT)
    shutil.copy("runs/rows/1/model.safetensors", ".")
    Path("config.yaml").write_text("port: 80")
    assert call("predict model.safetensors rows.csv") == call("predict runs/rows rows.csv")


def test_skip_takes_no_row_that_has_replaced_a_title(call):
    Path("old.csv").write_text("7,7\n1,2\n2,4\n")
    call("fit old.csv --target y --degree 1 --skip 1 --names x,y")
    Path("old.csv").write_text("1.5,3\n1,2\n2,4\n")
    assert "add --skip 1 if" in call("predict runs/old old.csv", status=1)
    assert table(call("predict runs/old old.csv --skip 0"))["prediction"] == pytest.approx([3, 2, 4])


def test_export(call):
    call(FIT)
    exec(call("export runs/rows --format python"), names := {})
    assert names["predict"](0.5) == pytest.approx(np.polyval(np.polyfit(X, Y, 2), 0.5))
    assert "double" in call("export runs/rows --format c")


def test_init_writes_a_config_that_trains_and_never_overwrites(call):
    call("init")
    assert json.loads(call("train config.yaml data.synthetic.rows=100 --json"))["rows"] == 80
    Path("config.yaml").write_text("mine")
    assert "exists already" in call("init", 1)
    assert Path("config.yaml").read_text() == "mine"


def test_compare(call):
    Path("c.yaml").write_text("data: {path: rows.csv, target: y}\nsweep: {model.degree: [1, 2]}")
    trials = json.loads(call("compare c.yaml --json"), parse_constant=pytest.fail)["trials"]
    assert [(each["settings"]["model.degree"], each["terms"]) for each in trials] == [(1, 2), (2, 3)]
    assert main(["compare", "c.yaml", "train={optimizer: sgd, learning_rate: 1e4}"]) == 1


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("fit rows.csv --target z", 1, "no column 'z'"),
        ("fit absent.csv --target y", 1, "absent.csv"),
        ("fit rows.csv --target y --degree -1", 1, "model.degree"),
        (f"{FIT} --device cuda:99", 1, "device is cuda:99"),
        (f"{FIT} --output rows.csv", 1, "rows.csv"),
        (f"{FIT} train.optimizer=sgd train.learning_rate=1e4", 1, "learning_rate"),
        ("train absent.yaml", 1, "cannot read absent.yaml"),
        ("predict runs/absent rows.csv", 1, "no saved model"),
        ("predict rows.csv rows.csv", 1, "damaged"),
        ("fit rows.csv", 2, "--target"),
        ("export runs --format rust", 2, "rust"),
        ("trian", 2, "trian"),
    ],
)
def test_errors_are_one_line(call, command, status, message):
    assert message in call(command, status)


def test_an_interruption_is_one_line(call, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("polytorch.experiment.running.train", interrupt)
    assert call(FIT, 130) == "error: interrupted; the same command with --resume continues\n"


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line_on_standard_error(capsys):
    assert main(f"{FIT} train.optimizer=sgd train.epochs=1 train.tolerance=1e-8 --json".split()) == 0
    out, err = capsys.readouterr()
    assert not json.loads(out)["converged"]
    assert (err.count("\n"), err[:23]) == (1, "warning: the fit missed")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "polytorch", "fit", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--date-format" in done.stdout
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_text_is_parsed_without_torch():
    script = """if True:
        import sys
        from polytorch.cli import startup
        from polytorch.data.files import open_file
        from polytorch.data.settings import DataSettings

        with open_file(DataSettings(path="rows.csv", target="y")) as file, file.reading_ahead() as reading:
            reading.result()
        print(file.table.intake.spill.rows, "torch" in sys.modules)"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "40 False\n"


@pytest.mark.parametrize(("option", "status", "printed"), [("--version", 0, "polytorch"), ("--wrong", 2, "")])
def test_the_process_ends_with_its_status_and_all_its_output(option, status, printed):
    command, buffered = [sys.executable, "-m", "polytorch", option], os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, cwd=ROOT, env=buffered, capture_output=True, text=True)
    assert (done.returncode, done.stdout.partition(" ")[0]) == (status, printed)


def test_a_closed_pipe_is_quiet(call, tmp_path):
    call(FIT)
    np.save("many.npy", np.zeros(100_000))
    command = [sys.executable, "-m", "polytorch", "predict", tmp_path / "runs/rows", tmp_path / "many.npy"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"prediction\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("degree", ["1,2", "[1,2]"])
def test_lists_with_commas(degree, call):
    np.savetxt("three.csv", np.c_[X, np.cos(3 * X), Y], delimiter=",")
    printed = json.loads(call(f"fit three.csv --names a,b,c --target c --degree {degree} --json"))
    assert {each["term"] for each in printed["coefficients"]} == {"1", "a", "b", "a*b", "b^2"}


WEIGHTS = np.linspace(0.01, 50, 40)


@pytest.mark.parametrize(
    ("header", "columns"), [("x,w,y", "--target y --weight w"), ("", "--target 2 --weight 1")]
)
def test_intervals_after_a_weighted_fit_match_statsmodels(call, header, columns):
    np.savetxt("w.csv", np.c_[X, WEIGHTS, Y], delimiter=",", header=header, comments="")
    np.savetxt("new.csv", X, header=header[:1], comments="")
    call(f"fit w.csv {columns}")
    polytorch.load("runs/w").save("model")
    exact = sm.WLS(Y, np.vander(X, 3), WEIGHTS).fit()
    for options, weights, side in (
        ("w.csv --interval", WEIGHTS, "obs"),
        ("w.csv --sample-weight 4", 4, "obs"),
        ("new.csv --interval --sample-weight 4", 4, "obs"),
        ("new.csv --kind confidence", 1, "mean"),
    ):
        expected = exact.get_prediction(np.vander(X, 3), weights=weights).summary_frame()[f"{side}_ci_upper"]
        np.testing.assert_allclose(table(call(f"predict model {options}"))["upper"], expected, rtol=1e-8)
    assert "--sample-weight" in call("predict model new.csv --interval", 1)
    assert len(table(call("predict model new.csv"))["prediction"]) == 40


def test_weights_that_are_missing_zero_or_negative(call):
    polytorch.fit(X, Y, sample_weight=1 / pd.Series(WEIGHTS, name="variance")).save("model")
    Path("new.csv").write_text("x,sample_weight\n1,\n1,0\n")
    printed = table(call("predict model new.csv --interval"))
    np.testing.assert_equal(printed["upper"], [np.nan, np.inf])
    assert np.isfinite(printed["prediction"]).all()
    Path("new.csv").write_text("x,sample_weight\n1,1\n1,-2\n")
    assert "line 3 of new.csv has a negative weight" in call("predict model new.csv --interval", 1)


def test_a_copied_run_knows_whether_its_file_has_changed(call):
    Path("old.csv").write_text("n,x,y\na,1,2\nb,2,4\nTotal,3,6\n")
    call("fit old.csv --target y --degree 1 --footer 1")
    shutil.copytree("runs", "before", copy_function=shutil.copyfile)
    assert table(call("predict before/old old.csv"))["prediction"] == pytest.approx([2, 4])
    Path("old.csv").write_text("n,x,y\na,1,2\nb,2,5\nc,1.5,3\n")
    shutil.copytree("runs", "after", copy_function=shutil.copyfile)
    for file in Path("after/old/1").iterdir():
        os.utime(file, (time.time() + 1,) * 2)  # past the clock's tick
    assert table(call("predict after/old old.csv"))["prediction"] == pytest.approx([2, 4, 3])
    assert "checksum" in call("fit old.csv --target y --degree 1 --footer 1 --output after --resume", 1)


def test_predict_refuses_local_times_after_zoned_ones(call):
    rows = "t,y\n" + "".join(f"2024-03-01T0{hour}:00+09:00,{hour}\n" for hour in range(6))
    Path("zoned.csv").write_text(rows)
    Path("local.csv").write_text(rows.replace("+09:00", ""))
    call("fit zoned.csv --target y --degree 1")
    assert table(call("predict runs/zoned zoned.csv"))["prediction"] == pytest.approx(range(6))
    assert "has no time zone" in call("predict runs/zoned local.csv", 1)
