import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata

import polytorch
from polytorch.data.arrays import as_source
from polytorch.errors import DivergedError, InputError
from polytorch.fitting import fit_source
from polytorch.report.tensorboard import TensorBoardLogger
from polytorch.settings import FitSettings

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, 20_000)
Y = np.sin(3 * X) + 0.1 * RANDOM.normal(size=len(X))


def read(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def values(events, tag):
    return [event.value for event in events.Scalars(tag)]


def hyperparameters(events):
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in hparams.items()}


@pytest.fixture(scope="module", params=["conjugate", "adam"])
def logged(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    settings = FitSettings.parse({"degree": 5, "validation": 0.2, "check": True, "optimizer": request.param})
    logger = TensorBoardLogger(folder, {"model.degree": 5, "data.inputs": ["a"], "data.path": Path("a.csv")})
    return fit_source(as_source(X, Y), settings, logger), read(folder)


def test_every_step_is_there_against_rows_seen(logged):
    result, events = logged
    tags = {
        "fit/loss": "loss",
        "fit/loss_validation": "validation_loss",
        "steps/gap": "gap",
        "steps/step_size": "step_size",
    }
    for tag, key in tags.items():
        assert values(events, tag) == pytest.approx([step[key] for step in result.history], rel=1e-6)
    assert values(events, "fit/log10_gap") == pytest.approx(np.log10(values(events, "steps/gap")), abs=1e-5)
    steps = [event.step for event in events.Scalars("fit/loss")]
    assert steps == pytest.approx([step["rows_seen"] for step in result.history], abs=len(steps))
    assert np.diff(steps).min() > 0  # TensorBoard would drop a repeated step
    assert min(values(events, "steps/rows_per_second")) > 0


def test_the_closed_form_is_a_level_line_in_the_chart_of_losses(tmp_path):
    result = polytorch.fit(X, Y, 5, check=True, log_dir=tmp_path)
    events, optimum = read(tmp_path), np.mean((np.polyval(np.polyfit(X, Y, 5), X) - Y) ** 2)
    assert values(events, "fit/loss_closed_form") == pytest.approx([optimum] * len(result.history))
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    (pattern,) = layout.category[0].chart[0].multiline.tag
    assert {tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)} == {
        "fit/loss",
        "fit/loss_closed_form",
    }


def test_histograms_count_every_weight(logged):
    _, events = logged
    histograms = [event.histogram_value for event in events.Histograms("weights")]
    assert {sum(each.bucket) for each in histograms} == {6}
    assert histograms[0].sum_squares == 0
    assert histograms[-1].sum_squares == pytest.approx(1, abs=0.1)  # orthonormal features, a scaled target


def test_one_entry_has_the_hyperparameters_figures_and_pictures(logged):
    result, events = logged
    assert [path.is_file() for path in Path(events.path).iterdir()] == [True]
    expected = {"model.degree": 5, "optimizer": result.method, "data.path": "a.csv", "status": "converged"}
    assert expected.items() <= hyperparameters(events).items()
    assert "degree" not in hyperparameters(events)
    for name in ("rmse", "validation_rmse", "r2", "gap", "passes", "seconds"):
        assert values(events, f"fit-end/{name}") == pytest.approx([getattr(result, name)], rel=1e-6)
    for name in ("fit", "residuals", "learning"):
        (image,) = events.Images(f"pictures/{name}")
        assert Image.open(io.BytesIO(image.encoded_image_string)).size == (image.width, image.height)


def test_a_second_fit_gets_an_entry_of_its_own(tmp_path):
    results = [polytorch.fit(X[:100], Y[:100], degree, log_dir=tmp_path) for degree in (1, 3)]
    for folder, result in zip((tmp_path, tmp_path / "fit-2"), results, strict=True):
        assert values(read(folder), "fit/loss") == pytest.approx([step["loss"] for step in result.history])


def test_a_diverged_fit_keeps_its_curves_and_its_row(tmp_path):
    settings = FitSettings.parse({"degree": 5, "optimizer": "sgd", "learning_rate": 100})
    with pytest.raises(DivergedError):
        fit_source(as_source(X, Y), settings, TensorBoardLogger(tmp_path, {"train.learning_rate": 100}))
    events = read(tmp_path)
    assert values(events, "fit/loss")[-1] > 100
    assert hyperparameters(events) == {"train.learning_rate": 100, "status": "failed"}


def test_bad_input_leaves_nothing_on_disk(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        polytorch.fit([1, 2, np.nan], [1, 2, 3], 1, log_dir=tmp_path / "events")
    assert not list(tmp_path.iterdir())


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "taken").write_text("kept")
    with pytest.raises(InputError, match=r"cannot write events to .*taken"):
        polytorch.fit(X[:100], Y[:100], 1, log_dir=tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "kept"


def test_the_folder_may_start_with_a_tilde(tmp_path, monkeypatch, no_pictures):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    polytorch.fit(X[:100], Y[:100], 1, log_dir="~/events")
    assert list(tmp_path.glob("home/events/*tfevents*"))
