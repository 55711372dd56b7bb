"""The torch module."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from polytorch.data.arrays import as_source
from polytorch.data.dataset import Dataset
from polytorch.data.selection import select_rows
from polytorch.data.strays import cover
from polytorch.errors import InputError
from polytorch.host import CPU, Array, as_array, to_device
from polytorch.kernels import choose_kernels
from polytorch.kernels.basis import Basis, Scales, features
from polytorch.kernels.terms import Terms, plan_terms
from polytorch.model.autograd import are_plain_values, predictions
from polytorch.model.planning import asked_limits, asked_terms, fit_basis
from polytorch.model.scaling import power_scales
from polytorch.settings import ModelSettings, Scaling
from polytorch.threads import calculating

BUFFERS = (*Scales._fields, "limits", "scaled")
STATE = ("weight", "bias", *BUFFERS)


def _shapes(terms: Terms, targets: int) -> tuple[tuple[int, ...], ...]:
    """Of `weight` and `bias`."""
    return (targets, len(terms) - 1), (targets,)


def _settings(degree: object, scaling: Scaling, interactions: int | None, intercept: bool) -> ModelSettings:
    return ModelSettings.of(degree=degree, scaling=scaling, interactions=interactions, intercept=intercept)


def _exportable(values: Tensor) -> Tensor:
    """`torch.export` cannot save an empty tensor that came from NumPy."""
    return values if values.numel() else values.new_empty(values.shape)


class Polynomial(nn.Module):
    """A polynomial in any number of inputs, with all interactions up to `degree`.

    It takes raw inputs and returns values in the targets' units. `weight` (targets, terms - 1) and `bias`
    apply to scaled features; call `fit_scaling` once before training. The scaling stays in float64 under
    `.float()`, so inputs with large offsets keep their resolution.

    After a fit with `log` or dates, its values are logarithms and counts of time; `Result.predict` converts.
    """

    inputs: int
    degree: int
    targets: int
    settings: ModelSettings
    weight: nn.Parameter
    bias: nn.Parameter
    terms: Terms
    _stages: Tensor  # no buffer, as tools that average or cast buffers would spoil its whole numbers
    _sizes: tuple[int, ...]
    center: Tensor
    limits: Tensor  # float64 for the same reason, like `scaled`
    scaled: Tensor
    target_center: Tensor
    target_scale: Tensor

    def __init__(
        self,
        inputs: int = 1,
        degree: int | Sequence[int] = 2,
        targets: int = 1,
        scaling: Scaling = "orthonormal",
        interactions: int | None = None,
        intercept: bool = True,
    ) -> None:
        super().__init__()
        if inputs < 1 or targets < 1:
            raise InputError(f"inputs and targets must be at least 1, not {inputs} and {targets}")
        settings = _settings(degree, scaling, interactions, intercept)
        terms = asked_terms(settings, inputs)
        weight, bias = (torch.zeros(shape, dtype=torch.float64) for shape in _shapes(terms, targets))
        self._set_up(settings, terms, weight, bias)
        plain = power_scales(terms, np.zeros(inputs), np.ones(inputs), targets)
        self._hold(terms, plain, flat=False, scaled=False)

    @classmethod
    def trained(cls, settings: ModelSettings, basis: Basis, weights: Array, flat: bool) -> Self:
        """A module on the CPU, with the scaling of `basis` and weights in the form of `stacked_weights`."""
        model = cls.__new__(cls)
        nn.Module.__init__(model)
        own = _settings(settings.degree, settings.scaling, settings.interactions, settings.intercept)
        weight, bias = torch.from_numpy(weights[1:].T.copy()), torch.from_numpy(weights[0].copy())
        model._set_up(own, basis.terms, weight, bias)
        model._hold(basis.terms, basis.scales.to(CPU), flat, scaled=True)
        return model

    @calculating()
    def fit_scaling(self, x: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the scaling to the data, leave out the powers that they cannot carry, and zero the weights.

        If `y` is (rows,), the module's output is too, so a loss never broadcasts to (rows, rows).
        """
        source = as_source(x, y, sample_weight)
        self.require_trainable(len(source.schema.inputs), len(source.schema.targets))
        kernels = choose_kernels(source.device, source.span, self.inputs)
        part = select_rows(Dataset.of(source, source.device), kernels).training
        self.install(
            *fit_basis(self.settings, part.survey, cover(part, kernels, self.degree, 0)), source.schema.flat
        )
        return self

    def forward(self, x: Tensor) -> Tensor:
        """(..., inputs) to (..., targets); one input may be (rows,) or (). Floats keep their dtype."""
        try:
            axes = x.dim()
        except AttributeError:
            raise InputError(
                f"the module takes a tensor, not {type(x).__name__}; convert it, or use result.predict(x)"
            ) from None
        if axes <= 1 and self.inputs == 1:
            x = x[..., None]
        elif axes == 0 or x.shape[-1] != self.inputs:
            raise InputError(f"the model has {self.inputs} inputs, but x has shape {tuple(x.shape)}")
        rows, scales, weight = x if x.dim() == 2 else x.reshape(-1, self.inputs), self.scales, self.weight
        if are_plain_values(rows, (weight, self.bias), scales):
            y = predictions(Basis(self.terms, scales), rows, weight, self.bias)
        else:
            design = features(rows, scales, self._stages.to(rows.device), self._sizes, weight.dtype)
            scaled = nn.functional.linear(design[1:].T, weight, self.bias)
            y = torch.addcmul(scales.target_center, scaled, scales.target_scale)
        if y.shape != (shape := x.shape[:-1] + self.target_center.shape):
            y = y.reshape(shape)
        return y.to(x.dtype) if x.is_floating_point() and x.dtype != y.dtype else y

    @property
    def scales(self) -> Scales:
        buffers: Mapping[str, Any] = self._buffers
        *inputs, center, scale = [buffers[name] for name in Scales._fields]
        return Scales._make([*inputs, center.reshape(-1), scale])

    def basis(self, device: torch.device) -> Basis:
        return Basis(self.terms, self.scales.to(device))

    def stacked_weights(self) -> Tensor:
        """(terms, targets) in float64, the bias first: the form that kernels and solvers use."""
        return torch.cat([self.bias.detach()[None], self.weight.detach().T]).double()

    def set_weights(self, stacked: Tensor) -> None:
        self.bias.detach().copy_(stacked[0])
        self.weight.detach().copy_(stacked[1:].T)

    def require_trainable(self, inputs: int, targets: int) -> None:
        if not all(isinstance(each, nn.Parameter) for each in (self.weight, self.bias)):
            raise InputError(
                "the model is pruned or parametrised; remove that first, or train it in your own loop"
            )
        if (inputs, targets) != (self.inputs, self.targets):
            raise InputError(
                f"the model has {self.inputs} inputs and {self.targets} targets, but the data have "
                f"{inputs} and {targets}"
            )

    def extra_repr(self) -> str:
        return (
            f"inputs={self.inputs}, degree={self.settings.degree}, targets={self.targets}, "
            f"scaling={self.settings.scaling!r}, terms={len(self.terms)}"
        )

    def install(self, terms: Terms, scales: Scales, flat: bool) -> None:
        """Take over fitted scales, with weights of zero. An optimiser's parameters stay the same."""
        self._hold(terms, scales, flat, scaled=True)
        for parameter, shape in zip((self.weight, self.bias), _shapes(terms, self.targets), strict=True):
            parameter.data, parameter.grad = parameter.new_zeros(shape), None

    def _set_up(self, settings: ModelSettings, terms: Terms, weight: Tensor, bias: Tensor) -> None:
        vars(self).update(settings=settings, inputs=terms.inputs, degree=terms.degree, targets=bias.shape[0])
        self._parameters.update(weight=nn.Parameter(_exportable(weight)), bias=nn.Parameter(bias))

    def _hold(self, terms: Terms, scales: Scales, flat: bool, scaled: bool) -> None:
        buffers, device = scales._asdict(), self.weight.device
        for name in ("mixing", "shift", "coupling"):
            buffers[name] = _exportable(buffers[name])
        for name, values in (("limits", terms.limits), ("scaled", scaled)):
            buffers[name] = torch.from_numpy(np.array(values, np.float64))
        if flat:
            buffers["target_center"] = torch.from_numpy(as_array(scales.target_center).reshape(()))
        if not device == scales.center.device == CPU:
            buffers = {name: values.to(device) for name, values in buffers.items()}
        self._buffers.update(buffers)
        self._take_terms(terms)

    def _take_terms(self, terms: Terms) -> None:
        stages, sizes = terms.stages
        device = self.center.device if self.center.is_cuda else CPU
        vars(self).update(terms=terms, _stages=to_device(stages, device), _sizes=sizes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {name: getattr(self, name) for name in BUFFERS}
        super()._apply(fn, recurse)
        for name, values in exact.items():
            if (moved := getattr(self, name)).dtype != torch.float64:
                setattr(self, name, values.to(moved.device))
        with torch.inference_mode(False):
            self._take_terms(self.terms)
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        saved = {name: state_dict.get(prefix + name) for name in STATE}
        if all(saved[name] is not None for name in BUFFERS) and not self._take_shapes(saved):
            errors = args[-1]
            errors.append(f"size mismatch: the state of {prefix or 'the model'} has other terms or targets")
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.inference_mode(False)
    def _take_shapes(self, saved: Mapping[str, Any]) -> bool:
        """Fitting the scaling changes shapes. Saved ones that cannot be this model's change nothing."""
        limits, asked = tuple(map(int, saved["limits"].tolist())), asked_limits(self.settings, self.inputs)
        if len(limits) != self.inputs or any(map(operator.gt, limits, asked, strict=True)):
            return False
        terms = plan_terms(limits, self.degree, self.settings.interactions)
        shape, _ = _shapes(terms, self.targets)
        if saved["weight"] is not None and saved["weight"].shape != shape:
            return False
        if self.weight.shape != shape:
            self.weight.data, self.weight.grad = self.weight.new_zeros(shape), None
        for name in BUFFERS:
            if (values := getattr(self, name)).shape != saved[name].shape:
                setattr(self, name, values.new_empty(saved[name].shape))
        self._take_terms(terms)
        return True
