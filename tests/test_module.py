"""`Polynomial` as an ordinary torch module."""

import copy
import pickle

import pandas as pd
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.optim import swa_utils
from torch.testing import assert_close

import polytorch
from polytorch import InputError, Polynomial
from tests import problems


@pytest.fixture
def data():
    x, y = problems.make(problems.correlated, 0, 400, 2)
    return torch.tensor(x) + torch.tensor([1000, -5]), torch.tensor(y + 50)


@pytest.fixture
def trained(data):
    return polytorch.fit(*data, degree=3).model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_plain_optimiser_loop_reaches_the_optimum(dtype, shape):
    x, y = (torch.tensor(values, dtype=dtype) for values in problems.make(problems.uniform, 1, 500, 2))
    y = y.reshape(shape)
    model = Polynomial(inputs=2, degree=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    model.fit_scaling(x, y)
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    assert loss.item() == pytest.approx(polytorch.closed_form(x, y, degree=4).rmse ** 2, rel=1e-5)


def test_the_module_predicts_what_its_result_does(data):
    result = polytorch.fit(*data, degree=3)
    assert_close(result.model(data[0]), result.predict(data[0]), rtol=1e-13, atol=0)
    assert result.model(data[0].reshape(4, 100, 2)).shape == (4, 100)
    with pytest.raises(InputError, match="2 inputs"):
        result.model(data[0][:, :1])


def test_gradients_reach_the_inputs(data, trained):
    assert torch.autograd.gradcheck(trained, data[0][:5].clone().requires_grad_(), eps=1e-7, atol=1e-3)


@pytest.mark.parametrize("rows", [300, 6_000, 120_000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_kernels_give_the_gradients_of_plain_autograd(rows, dtype):
    x, y = map(torch.tensor, problems.make(problems.correlated, 1, rows, 2))
    y = torch.column_stack([y, y**2])
    model = Polynomial(2, 3, targets=2).fit_scaling(x, y).to(dtype)
    torch.nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(0))

    def derivatives(inputs):
        output, parameters = model(inputs), list(model.parameters())
        loss = (output - y).pow(4).mean()
        first = torch.autograd.grad(loss, parameters, retain_graph=True)
        again = torch.autograd.grad(loss, model.weight, create_graph=True)[0]
        second = torch.autograd.grad(again.square().sum(), parameters, retain_graph=True)
        pulls = torch.stack([y, 1 - y]).to(output.dtype)
        return output, *first, *second, *torch.autograd.grad(output, parameters, pulls, is_grads_batched=True)

    for inputs in {x, x.to(dtype)}:
        for ours, plain in zip(
            derivatives(inputs), derivatives(inputs.clone().requires_grad_()), strict=True
        ):
            assert ours.dtype == plain.dtype
            assert (ours - plain).norm() <= 1e4 * torch.finfo(dtype).eps * plain.norm()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # forward mode uses it itself
def test_function_transforms_and_forward_mode_reach_the_inputs(data, trained):
    x = data[0][:6]
    expected = torch.autograd.functional.jacobian(lambda rows: trained(rows).sum(), x)
    assert_close(torch.func.vmap(torch.func.grad(trained))(x), expected)
    with forward_ad.dual_level():
        dual = trained(forward_ad.make_dual(x, torch.ones_like(x)))
        assert_close(forward_ad.unpack_dual(dual).tangent, expected.sum(1))


def test_with_no_scaling_the_weights_are_the_coefficients():
    x = torch.linspace(-2, 3, 20, dtype=torch.float64)
    model = polytorch.fit(x, x**3 + 2 * x**2 - 3 * x + 5, degree=3, scaling="none").model
    assert model.bias.tolist() + model.weight[0].tolist() == pytest.approx([5, -3, 2, 1])


@pytest.mark.parametrize("scaling", ["orthonormal", "standard"])
def test_what_each_scaling_means(scaling):
    x = torch.tensor(problems.make(problems.lognormal, 2, 900, 1)[0])
    features = Polynomial(1, 4, scaling=scaling).fit_scaling(x, x).basis(x.device).features(x)
    if scaling == "standard":
        assert_close(features.T, ((x - x.mean()) / x.std(correction=0)) ** torch.arange(5))
    else:
        assert_close(features @ features.T / len(x), torch.eye(5, dtype=x.dtype))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_keeps_the_targets_units_out_of_half_precision(half):
    x = torch.rand(9_000, 2, generator=torch.Generator().manual_seed(0))
    y = 3e8 + 1e6 * x[:, 0] * x[:, 1]
    model = polytorch.fit(x, y, degree=2).model.float()
    with torch.autocast("cpu", dtype=half):
        assert (model(x) - y).abs().max() < 2e4


def test_float_keeps_the_centres():
    x = 1.7e9 + torch.arange(100, dtype=torch.float64)
    y = (x - x[50]) ** 2
    model = polytorch.fit(x, y, degree=2).model.float()
    assert model.weight.dtype == torch.float32
    assert_close(model(x), y, rtol=0, atol=1e-2)


def test_state_loads_into_a_new_module_whatever_the_scaling_left_out(data):
    x = torch.column_stack([data[0], data[0][:, 0] > 1000])
    model = polytorch.fit(x, data[1], degree=3).model
    fresh = Polynomial(inputs=3, degree=3)
    assert fresh.weight.shape != model.weight.shape
    torch.nn.Sequential(fresh).load_state_dict(torch.nn.Sequential(model).state_dict())
    for twin in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        Polynomial(inputs=3, degree=2).load_state_dict(model.state_dict())


def test_a_module_loads_its_own_state(data, trained):
    before = trained(data[0])
    trained.load_state_dict(trained.state_dict())
    assert torch.equal(trained(data[0]), before)


def test_a_new_module_is_on_the_default_device():
    with torch.device("meta"):
        model = Polynomial(3, 4)
    assert {each.device.type for each in model.state_dict().values()} == {"meta"}


def test_compile_and_export(data, trained):
    x = data[0]
    assert_close(make_fx(trained)(x[:7])(x[7:14]), trained(x[7:14]))
    assert_close(torch.compile(trained, fullgraph=True, backend="aot_eager")(x), trained(x))
    program = torch.export.export(trained, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert_close(program.module()(x[:7]), trained(x[:7]))


def test_fit_trains_a_given_module_in_place(data):
    model = Polynomial(inputs=2, degree=3).fit_scaling(data[0][:100], data[1][:100])
    center = model.center.clone()
    result = polytorch.fit(*data, model=model, check=True)
    assert result.model is model
    assert torch.equal(model.center, center)
    assert result.gap < 1e-6
    with pytest.raises(InputError, match="degree is 2, but the model has 3"):
        polytorch.fit(*data, model=model, degree=2)
    with pytest.raises(InputError, match="2 inputs"):
        polytorch.fit(data[0][:, 0], data[1], model=model)


def test_a_module_scaled_on_narrower_data_is_refused(data):
    model = Polynomial(inputs=2, degree=3).fit_scaling(data[0] * torch.tensor([1, 0]), data[1])
    with pytest.raises(InputError, match="call fit_scaling"):
        polytorch.fit(*data, model=model)


def test_an_array_is_pointed_to_predict(trained, data):
    with pytest.raises(InputError, match=r"not ndarray.*predict"):
        trained(data[0].numpy())


def test_a_fits_module_works_on_logarithms_and_counts_of_time():
    days, sides = torch.arange(8.0).double(), torch.tensor([3.0, 1, 4, 1, 5, 9, 2, 6]).double()
    x = pd.DataFrame({"day": pd.date_range("2024-03-01", periods=8), "side": sides.numpy()})
    result = polytorch.fit(x, sides**2 * days.exp(), 1, log=["side", "y"])
    assert_close(result.model(torch.stack([days, sides.log()], 1)).exp(), torch.tensor(result.predict(x)))


@pytest.mark.filterwarnings("ignore:No complete tensor")  # torch says so of any empty buffer
@pytest.mark.parametrize("degree", [0, 3])
def test_an_exported_program_can_be_saved(degree, data, tmp_path):
    x = data[0][:, :1].contiguous()
    result = polytorch.fit(x, data[1], degree=degree)
    for model in (result.model, polytorch.load(result.save(tmp_path)).model, Polynomial(1, degree)):
        torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
        assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def test_a_state_of_other_terms_is_refused_and_changes_nothing():
    x, y = map(torch.tensor, problems.make(problems.uniform, 0, 200, 3))
    model = polytorch.fit(x, y, degree=2).model
    before = model(x)
    for other in ({"degree": 3}, {"degree": 3, "interactions": 1}, {"degree": 2, "interactions": 1}):
        with pytest.raises(RuntimeError, match="size mismatch"):
            model.load_state_dict(polytorch.fit(2 * x, y, **other).model.state_dict())
    model.load_state_dict(model.state_dict(keep_vars=True))
    model.load_state_dict({name: each for name, each in model.state_dict().items() if name != "bias"}, False)
    assert torch.equal(model(x), before)


def test_a_curve_takes_single_values_under_function_transforms():
    x = torch.linspace(0, 1, 50, dtype=torch.float64)
    model = polytorch.fit(x, x**2, degree=2).model
    with torch.inference_mode():
        model.to("cpu")
    assert_close(torch.func.vmap(torch.func.grad(model))(x), 2 * x)
    assert_close(torch.autograd.functional.jacobian(model, x[7]), 2 * x[7])
    assert_close(model(x[7]), x[7] ** 2)


def test_a_state_loads_in_inference_mode_and_onto_the_meta_device(data, trained):
    x = data[0].clone().requires_grad_()
    with torch.device("meta"):
        assigned = Polynomial(2, 3)
    assigned.load_state_dict(trained.state_dict(), assign=True)
    loaded = Polynomial(2, 3)
    with torch.inference_mode():
        loaded.load_state_dict(trained.state_dict())
    for model in (assigned, loaded):
        model(x).sum().backward()
        assert_close(model(x), trained(x))


@pytest.mark.parametrize("averaging", [None, swa_utils.get_ema_multi_avg_fn(0.9)])
def test_buffers_survive_averaging_and_casts(averaging, data, trained):
    averaged = swa_utils.AveragedModel(trained, multi_avg_fn=averaging, use_buffers=True)
    for _ in range(20):
        averaged.update_parameters(trained)
    x, fresh = data[0].clone().requires_grad_(), Polynomial(2, 3)
    fresh.load_state_dict(averaged.module.state_dict())
    for model in (averaged, fresh, copy.deepcopy(trained).type(torch.float32)):
        assert_close(model(x), trained(x), rtol=1e-6, atol=0)


def test_a_pruned_module_is_saved_as_it_predicts_and_is_not_fitted(data, tmp_path):
    result = polytorch.fit(*data, degree=3)
    prune.l1_unstructured(result.model, "weight", 2)
    assert torch.equal(polytorch.load(result.save(tmp_path)).predict(data[0]), result.predict(data[0]))
    with pytest.raises(InputError, match="pruned or parametrised"):
        polytorch.fit(*data, model=result.model)


def test_further_training_shows_in_the_equation_and_hides_the_figures(tmp_path):
    x = torch.linspace(0, 2, 50).double()
    result = polytorch.fit(x, x**2, degree=2, intercept=False)
    assert "RMSE" in str(result)
    assert not result.changed
    result.model.bias.data += 3 / result.model.target_scale
    for each in (result, polytorch.load(result.save(tmp_path))):
        assert each.equation() == "y = 3 + 1*x^2"
        assert "RMSE" not in str(each)
        assert each.to_dict()["changed"]


@pytest.mark.parametrize(("shift", "factor"), [(0, 1.8), (100, 1)])
def test_another_scaling_is_a_change_and_float32_is_none(shift, factor):
    x = 1.7e9 + torch.arange(50).double()
    result, other = (polytorch.fit(x + a, b * (x / 9).sin(), 2) for a, b in ((0, 1), (shift, factor)))
    result.model.float()
    assert not result.changed
    result.model.load_state_dict(other.model.state_dict())
    assert result.changed


def test_a_scaling_from_other_data_is_named_as_the_cause():
    x = torch.linspace(0, 1, 1_000).double()
    model = polytorch.fit(x, x.sin(), degree=9).model
    with pytest.warns(polytorch.RankWarning), pytest.warns(polytorch.ConvergenceWarning, match="fit_scaling"):
        polytorch.fit(x + 100, x.sin(), model=model)
