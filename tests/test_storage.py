import copy
import gc
import pickle
import warnings
import weakref
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import polytorch
from polytorch import InputError
from polytorch.figures import Figures
from tests import problems

random = np.random.default_rng(4)
X = pd.DataFrame(
    {"when": pd.date_range("2024-01-01", periods=60), "größe": random.uniform(1, 2, 60), "flag": [0, 1] * 30}
)
Y = pd.DataFrame(random.uniform(1, 2, (60, 2)), columns=["a", "b"])


@pytest.fixture
def result():
    return polytorch.fit(X, Y, [2, 2, 1], log=["größe", "b"], sample_weight=Y["a"], check=True)


def assert_same(one, other):
    for name in [each.name for each in fields(Figures)] + ["schema", "settings"]:
        assert getattr(one, name) == getattr(other, name), name
    assert str(one.summary()) == str(other.summary())
    assert str(one) == str(other)
    np.testing.assert_array_equal(one.predict(X), other.predict(X), strict=True)
    np.testing.assert_allclose(one.interval(X), other.interval(X), rtol=1e-13)


def one_line(caught):
    return "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["folder/below", "file.safetensors", "2024"])
def test_round_trip(result, tmp_path, name):
    result.degree_errors, result.degree_error_spreads = {1: 0.5, 10: 0.25}, {1: 0.1, 10: float("inf")}
    result.schema = replace(result.schema, missing_values=("-200",))
    result.save(tmp_path / name)
    assert result.history
    assert_same(polytorch.load(tmp_path / name), result)


def test_round_trip_of_an_unsure_float32_model_with_no_inference(tmp_path):
    result = polytorch.fit(X["größe"], Y["a"], 2, inference=False, intercept=False)
    result.gap_estimate = float("inf")
    result.model.float()
    loaded = polytorch.load(result.save(tmp_path))
    assert (loaded.gap_estimate, loaded.evidence) == (float("inf"), None)
    assert loaded.model.weight.dtype == torch.float32
    np.testing.assert_array_equal(loaded.predict(X), result.predict(X), strict=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies_are_equal_and_independent(result, duplicate):
    before = result.standard_errors(), result.coefficients()
    other = duplicate(result)
    assert_same(other, result)
    other.model.bias.detach().add_(1)
    assert (result.standard_errors(), result.coefficients()) == before
    assert other.coefficients() != before[1]


@pytest.mark.parametrize("solver", [polytorch.fit, polytorch.closed_form])
@pytest.mark.parametrize("rows", [100, 30_000])
def test_a_result_keeps_no_reference_to_the_data(solver, rows):
    arrays = [random.uniform(1, 2, rows) for _ in range(3)]
    result = solver(arrays[0], arrays[1], 2, sample_weight=arrays[2], inference=True)
    result.summary()
    watchers = [weakref.ref(array) for array in arrays]
    del arrays
    gc.collect()
    assert [watcher() for watcher in watchers] == [None] * 3
    assert len(pickle.dumps(result)) < 30_000


def test_a_cut_off_or_changed_file_is_refused(result, tmp_path):
    file = result.save(tmp_path)
    whole = file.read_bytes()
    variants = [whole[:length] for length in (0, 4, 100, len(whole) - 1)] + [whole + b"\0"]
    for at in range(0, len(whole), 61):
        variants.append(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
    for content in variants:
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"damaged|newer") as caught:
            polytorch.load(tmp_path)
        assert one_line(caught)


def test_foreign_newer_and_absent_files_are_named(result, tmp_path):
    torch.save(result.model.state_dict(), tmp_path / "pickled.pt")
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "other.safetensors")
    file = result.save(tmp_path / "new")
    file.write_bytes(file.read_bytes().replace(b'"format_version":"1"', b'"format_version":"2"'))
    expected = {
        "pickled.pt": "not saved by polytorch",
        "other.safetensors": "not saved by polytorch",
        "new": "version 2.*upgrade",
        "nothing": "no saved model",
    }
    for name, message in expected.items():
        with pytest.raises(InputError, match=message) as caught:
            polytorch.load(tmp_path / name)
        assert one_line(caught)


def test_a_save_replaces_an_earlier_save_but_no_other_file(result, tmp_path):
    polytorch.fit([1, 2, 3], [1, 2, 4], 1).save(tmp_path)
    assert polytorch.load(result.save(tmp_path)).terms == result.terms
    for name, path in [("model.safetensors", tmp_path), ("notes.txt", tmp_path / "notes.txt")]:
        (tmp_path / name).write_text("precious")
        with pytest.raises(InputError, match=name):
            result.save(path)
        assert (tmp_path / name).read_text() == "precious"


def test_a_runs_model_is_neither_replaced_nor_hidden(result, tmp_path):
    for number in ("9", "10"):
        result.run = tmp_path / number
        result.save(result.run)
    loaded = polytorch.load(tmp_path)
    assert loaded.run == tmp_path / "10"
    loaded.save(loaded.run)  # unchanged, so nothing is lost

    loaded.model.bias.detach().add_(1)
    for path in (loaded.run, tmp_path / "9" / "model.safetensors", tmp_path):
        with pytest.raises(InputError, match="overwrite=True"):
            loaded.save(path)
    assert_same(polytorch.load(tmp_path), result)
    assert polytorch.load(loaded.save(tmp_path / "copy")).run is None
    loaded.save(loaded.run, overwrite=True)
    assert polytorch.load(tmp_path).coefficients() == loaded.coefficients()


@pytest.mark.filterwarnings("ignore::polytorch.RankWarning")
@pytest.mark.parametrize("kind", problems.KINDS)
@pytest.mark.parametrize("solver", [polytorch.fit, polytorch.closed_form])
def test_a_fit_of_any_kind_of_input_is_saved_with_its_figures(kind, solver, tmp_path):
    x, y = problems.make(kind, 0, 300, 3)
    x = np.column_stack([x, x[:, 0] + 1e-3 * x[:, 1] ** 2])  # whitened, and of lower rank
    with warnings.catch_warnings(action="ignore", category=polytorch.ConvergenceWarning):
        result = solver(x, y, degree=2)
    result.save(tmp_path / "model")
    assert polytorch.load(tmp_path / "model").to_dict() == result.to_dict()
