"""The module's forward pass where only its weights need gradients, which is so in most training loops."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from polytorch.host import filled
from polytorch.kernels import choose_kernels
from polytorch.kernels.basis import Basis
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows

FLOATS = (torch.float64, torch.float32)


def are_plain_values(x: Tensor, weight: Tensor) -> bool:
    """Whether kernels may read `x`, as nothing traces it or differentiates with respect to it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return (
        type(x) is Tensor
        and type(weight) is nn.Parameter
        and not x.requires_grad
        and x.dtype in FLOATS
        and weight.dtype in FLOATS
        and x.device == weight.device
        and (x.is_cpu or x.is_cuda)
        and forward_ad.unpack_dual(x).tangent is None
    )


def scaled_predictions(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(rows, targets). Many rows go through the fused kernels, and no design is held for the way back."""
    kernels = choose_kernels(x.device, len(x), len(basis.terms))
    if kernels is Kernels:
        return nn.functional.linear(basis.features(x, weight.dtype)[1:].T, weight, bias)
    zeros, ones = (filled(bias.shape, value, x.device) for value in (0, 1))
    unscaled = Basis(basis.terms, basis.scales._replace(target_center=zeros, target_scale=ones))
    return _Fused.apply(kernels(unscaled), x, torch.cat([bias[None], weight.T]))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernels: Kernels, x: Tensor, weights: Tensor) -> Tensor:
        context.kernels = kernels
        context.save_for_backward(x)
        return kernels.evaluate(x, weights.detach().double(), weights.dtype).to(weights.dtype)

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[None, None, Tensor]:
        kernels, (x,) = context.kernels, context.saved_tensors
        if torch.is_grad_enabled() or not torch._C._has_storage(pull):  # for higher or batched derivatives
            return None, None, kernels.basis.features(x, pull.dtype) @ pull
        # At weights of zero each residual is minus its target.
        zero = filled((len(kernels.basis.terms), pull.shape[1]), 0, x.device)
        return None, None, -kernels.gradient(Rows(x, pull.detach()), zero, pull.dtype)[:-1].to(pull.dtype)
