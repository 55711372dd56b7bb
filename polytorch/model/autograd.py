"""The module's forward pass where only its weights need gradients, which is so in most training loops."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from polytorch.host import filled
from polytorch.kernels import choose_kernels
from polytorch.kernels.basis import Basis, Scales
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.threads import calculating_on

FOLDED_VALUES = 8_192  # on more outputs than this, it is cheaper to scale the weights
FLOATS = (torch.float64, torch.float32)


def are_plain_values(x: Tensor, parameters: tuple[Tensor, Tensor], scales: Scales) -> bool:
    """Whether kernels may compute the features, as nothing traces them or needs their derivatives."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return (
        type(x) is Tensor
        and (x.is_cpu or x.is_cuda)
        and x.dtype in FLOATS
        and forward_ad.unpack_dual(x).tangent is None
        and not any(each.requires_grad for each in (x, *scales))
        and all(
            type(each) is nn.Parameter and each.dtype in FLOATS and each.device == x.device
            for each in parameters
        )
    )


def predictions(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(rows, targets), in the targets' units."""
    center, scale = basis.scales.target_center, basis.scales.target_scale
    many = x.shape[0] * bias.shape[0] > FOLDED_VALUES
    if not many or x.dtype != weight.dtype or torch.is_autocast_enabled(x.device.type):
        return torch.addcmul(center, _linear(basis, x, weight, bias), scale)
    weight, bias = (weight * scale[:, None]).to(x.dtype), (bias * scale).to(x.dtype)
    return _linear(basis, x, weight, bias) + center.to(x.dtype)


def _linear(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Many rows go through the fused kernels, and no design is held for the way back."""
    kernels = choose_kernels(x.device, len(x), len(basis.terms))
    # Setting kernels up copies from the host, which a CUDA graph cannot record.
    if kernels is Kernels or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        with calculating_on(x.numel()):  # whitening may wake the threads of BLAS, which would fight torch's
            design = basis.features(x, weight.dtype)
        return nn.functional.linear(design[1:].T, weight, bias)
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
