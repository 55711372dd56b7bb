import numpy as np
import pytest
import torch

import polytorch
from polytorch.data import shuffle
from polytorch.data.arrays import as_source
from polytorch.data.dataset import Dataset
from tests import problems

each_optimizer = pytest.mark.parametrize("optimizer", ["sgd", "adam"])


@each_optimizer
@pytest.mark.parametrize(
    ("kind", "inputs", "degree"),
    [
        (problems.uniform, 1, 10),
        (problems.uniform, 8, 3),
        (problems.correlated, 3, 3),
        (problems.in_order, 2, 4),
        (problems.lognormal, 2, 3),
    ],
)
def test_defaults_end_within_one_percent_in_ten_epochs(optimizer, kind, inputs, degree):
    x, y = problems.make(kind, 0, 120_000, inputs)
    result = polytorch.fit(x, y, degree=degree, optimizer=optimizer, check=True)
    assert result.gap <= result.gap_estimate <= 0.1
    assert result.rmse**2 < 1.01 * polytorch.closed_form(x, y, degree=degree).rmse ** 2
    assert sum(step["gap_estimate"] is not None for step in result.history) <= 10


@each_optimizer
def test_the_seed_decides_the_shuffle(optimizer):
    x, y = problems.make(problems.uniform, 1, 300, 1)
    first, again, other = (
        polytorch.fit(x, y, degree=4, optimizer=optimizer, seed=seed) for seed in (1, 1, 2)
    )
    assert first.converged
    assert first.coefficients() == again.coefficients() != other.coefficients()


@each_optimizer
def test_steps_are_those_of_torch_optim(optimizer):
    x, y = (torch.tensor(values) for values in problems.make(problems.normal, 2, 200, 2))
    model = polytorch.Polynomial(2, 3, scaling="standard").fit_scaling(x, y)
    if optimizer == "sgd":
        theirs = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    else:
        theirs = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 12)
    for _ in range(12):
        theirs.zero_grad()
        (torch.nn.functional.mse_loss(model(x), y) / y.var(correction=0)).backward()
        theirs.step()
        schedule.step()
    recipe = {
        "scaling": "standard",
        "precondition": "none",
        "learning_rate": 0.01,
        "batch_size": 200,
        "epochs": 12,
    }
    with pytest.warns(polytorch.ConvergenceWarning):
        ours = polytorch.fit(x, y, degree=3, optimizer=optimizer, **recipe).model
    torch.testing.assert_close(ours.weight, model.weight, rtol=0, atol=1e-5)


def test_early_stopping_keeps_the_best_epoch():
    x, y = problems.make(problems.uniform, 3, 60, 2, noise=1.0)
    result = polytorch.fit(x, y, degree=6, optimizer="adam", validation=0.3, patience=3, epochs=300)
    losses = [step["validation_loss"] for step in result.history if step["gap_estimate"] is not None]
    assert result.status == "stopped early"
    assert np.argmin(losses) == len(losses) - 4
    assert result.validation_rmse**2 == pytest.approx(min(losses))


def test_patience_keeps_the_best_epoch_when_a_later_one_converges():
    random = np.random.default_rng(4)
    x = random.uniform(-1, 1, 60)
    y = np.sin(3 * x) + 0.3 * random.normal(size=60)
    result = polytorch.fit(x, y, degree=12, optimizer="adam", validation=0.5, patience=50, epochs=300)
    epochs = [step for step in result.history if step["gap_estimate"] is not None]
    assert epochs[-1]["gap_estimate"] <= 0.1
    assert result.status == "stopped early"
    assert result.validation_rmse**2 == pytest.approx(min(step["validation_loss"] for step in epochs))


@pytest.mark.parametrize("optimizer", ["conjugate", "sgd"])
@pytest.mark.filterwarnings("ignore::polytorch.ConvergenceWarning")
def test_both_learning_curves_are_of_hubers_loss(optimizer):
    x, y = problems.make(problems.uniform, 0, 6_000, 1)
    y[::30] += 30
    last = polytorch.fit(x, y, degree=5, loss="huber", validation=0.5, optimizer=optimizer).history[-1]
    assert last["validation_loss"] == pytest.approx(last["loss"], rel=0.4)


@each_optimizer
def test_divergence_stops_at_once_and_names_the_setting(optimizer):
    x, y = problems.make(problems.uniform, 4, 5_000, 2)
    with pytest.raises(polytorch.DivergedError, match=r"at step \d{1,3};.*learning_rate"):
        polytorch.fit(x, y, degree=3, optimizer=optimizer, learning_rate=1e6)


def test_a_shuffle_in_windows_yields_each_row_once_and_mixes_sorted_rows(monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_BYTES", 16_000)
    numbers = np.arange(10_007.0)
    data = Dataset.of(as_source(numbers, numbers), torch.device("cpu"))
    windows = [rows.x[:, 0] for rows in shuffle.shuffled_windows(data, np.random.default_rng(0))]
    assert len(windows) == 11
    assert torch.cat(windows).sort().values.tolist() == numbers.tolist()
    assert all(abs(window[:200].mean() - 5_000) < 1_000 for window in windows)


def test_drawn_rows_come_by_their_importance_and_are_weighted_back():
    numbers = np.arange(1_000.0)
    data = Dataset.of(as_source(numbers, numbers), torch.device("cpu"))
    (rows,) = shuffle.shuffled_windows(
        data, np.random.default_rng(0), importance=lambda rows: 1 + 500.0 * (rows.x[:, 0] == 7).double()
    )
    drawn, weight = rows.x[:, 0], rows.weight
    assert (len(rows), int((drawn == 7).sum())) == (1_000, 334)
    assert float(weight[drawn == 7].sum()) == pytest.approx(1)
    assert float(weight @ drawn) == pytest.approx(numbers.sum(), rel=0.01)
    assert 130 < (drawn[:500] == 7).sum() < 200


@each_optimizer
@pytest.mark.filterwarnings("ignore::polytorch.ConvergenceWarning")  # the bound is three times the gap
@pytest.mark.parametrize("heavy", ["weights", "inputs"])
def test_a_few_heavy_rows_are_spread_over_the_batches(optimizer, heavy):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(30_000, 4)), np.ones(30_000)
    y = np.sin(x[:, 0]) + np.tanh(x[:, 1]) + 0.2 * random.normal(size=len(x))
    if heavy == "weights":
        weight[random.choice(len(x), 10)] = 1e4
    else:
        x[:2] *= 30
    assert polytorch.fit(x, y, 3, optimizer=optimizer, sample_weight=weight, check=True).gap < 0.05
