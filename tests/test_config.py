import re
from pathlib import Path

import numpy as np
import pytest

from polytorch import InputError
from polytorch.experiment.config import load_config
from polytorch.experiment.documents import read_document, write_document
from polytorch.experiment.sweep import load_sweep

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
SINE = "data:\n  synthetic: {function: sine}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, encoding="utf-8"):
        (tmp_path / "wave.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "wave.yaml", overrides)

    return read


def test_only_the_data_are_required(read):
    config = read(SINE + "model:\ntrain:\n  # epochs: 3\n")
    assert (config.name, config.output, config.check, config.model.degree) == ("wave", "runs", "auto", 2)


def test_sections_become_the_keywords_of_fit(read):
    text = SINE + "  validation: 0.1\nseed: 4\nmodel: {degree: [2]}\ntrain: {optimizer: adam}"
    settings = read(text).fit_settings()
    assert (settings.validation, settings.seed, settings.degree, settings.optimizer) == (0.1, 4, (2,), "adam")


def test_yaml_is_version_1_2(read):
    config = read("name: 2024-03-01\ndata: {path: a.csv, target: no}\ntrain: {l2: 1e-3, batch_size: 1e3}")
    assert (config.name, config.data.target) == ("2024-03-01", ("no",))
    assert (config.train.l2, config.train.batch_size) == (0.001, 1000)


def test_a_name_that_looks_like_a_number_keeps_its_spelling(read, tmp_path):
    assert read("data: {path: a.csv, target: 007, inputs: [1.10, 1e3]}").data.inputs == ("1.10", "1e3")
    write_document(tmp_path / "copy.yaml", read_document(tmp_path / "wave.yaml"))
    data = load_config(tmp_path / "copy.yaml").data
    assert (data.target, data.inputs) == (("007",), ("1.10", "1e3"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(read, encoding):
    assert read(f"name: größe\n{SINE}".replace("\n", "\r\n"), encoding=encoding).name == "größe"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SINE + "model: {degre: 3}", "'model.degre'; did you mean 'model.degree'"),
        (SINE + "model: {epochs: 3}", "did you mean 'train.epochs'"),
        (SINE + "model:\n  degree: 3\n  degree: 4", 'line 5: found duplicate key "degree"'),
        (SINE + "model: {degree: -1}", "model.degree: should be greater than or equal to 0"),
        (SINE + "model.degree: 3", "`degree` indented under `model:`"),
        (SINE + "model:\n\tdegree: 3", "line 4: YAML allows no tab"),
        (SINE + "model: {degree: 3", "line 3"),
        ("seed:\xa01\n" + SINE, "no-break spaces"),
        (SINE + "model: {interactions: true}", "model.interactions: should be a number, not true"),
        (SINE + "train: {l2: true}", "train.l2: should be a number, not true"),
        (SINE + "train: {patience: 3}", "patience applies to sgd and adam"),
        (SINE + "sweep: {seed: [1]}", "polytorch compare"),
        (SINE + "name: !!python/name:os.getcwd", "line 3"),
        (SINE + "name: &loop [*loop]", "aliases"),
        ("model: {degree: 3}", "data: Field required"),
        ("x,y\n1,2\n", "holds no `key: value` settings"),
        ("", "holds no `key: value` settings"),
        pytest.param("1,2\n" * 100_000, "not a config", id="huge"),
    ],
)
def test_mistakes_get_one_line(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read(text)
    assert "\n" not in str(caught.value)


def test_overrides(read):
    config = read(SINE, "data.synthetic.rows=1e6", "model.degree=[1, 2]", "train.l2=1e-3", "check=false")
    assert (config.data.synthetic.rows, config.model.degree) == (1_000_000, (1, 2))
    assert (config.train.l2, config.check) == (0.001, False)
    with pytest.raises(InputError, match=r"write section\.key=value"):
        read(SINE, "model.degree")


@pytest.mark.parametrize("name", ["a: b", "[bold]x", "=1+1", "a #b", "%d", "*", "007", "1.10", "1e3"])
def test_text_in_an_override_stays_text(read, name):
    assert read(SINE, f"name={name}").name == name


def test_a_file_given_later_replaces_synthetic_data(read):
    data = read(SINE, "data.path=a.csv", "data.target=y").data
    assert (data.synthetic, data.path) == (None, "a.csv")


def test_data_are_sought_beside_the_config_and_then_in_the_current_folder(read, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    text = "data: {path: a.csv, target: y}"
    Path("a.csv").touch()
    assert read(text).resolved()["data"]["path"] == str(tmp_path / "here" / "a.csv")
    (tmp_path / "a.csv").touch()
    assert read(text).resolved()["data"]["path"] == str(tmp_path / "a.csv")
    assert read(text, "data.path=a.csv").resolved()["data"]["path"] == str(tmp_path / "here" / "a.csv")


def test_a_saved_config_means_the_same(read, tmp_path):
    config = read(f"output: {tmp_path}\ndata: {{path: a.csv, target: ['1e3', 'no', =x], separator: tab}}")
    config.save(tmp_path)
    assert load_config(tmp_path / "config.yaml") == config


def test_a_mapping_may_hold_paths_and_numpy_values():
    config = load_config({"data": {"path": Path("a.csv"), "target": "y"}, "model": {"degree": np.int64(3)}})
    assert (config.data.path, config.model.degree) == ("a.csv", 3)
    with pytest.raises(InputError, match="only numbers, text"):
        load_config({"data": object()})


@pytest.mark.parametrize("file", sorted(CONFIGS.rglob("*.yaml")), ids=lambda file: file.stem)
def test_the_ready_configs_are_valid(file):
    if file.parent.name == "compare":
        assert {trial.config.name for trial in load_sweep(file).trials} == {file.stem}
    else:
        assert load_config(file).name == file.stem


def test_null_means_the_default(read):
    assert read(SINE + "name:\nmodel:\n  degree:\n") == read(SINE)
    assert read(SINE + "name: a\nmodel: {degree: 5}", "model.degree=null", "name=null") == read(SINE)
    with pytest.raises(InputError, match="did you mean"):
        read(SINE, "model.degre=null")
