"""The definition of the features: how raw inputs become terms, in plain differentiable torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.kernels.terms import Terms

MANY_ROWS = 1_024


class Scales(NamedTuple):
    """The float64 numbers that scale inputs and targets. Every kind of scaling is a choice of these.

        u      = mixing @ ((x - center) * scale)
        ψ[0]   = 1,  ψ[k + 1] = (u - shift[k]) * ψ[k] - coupling[k] * ψ[k - 1]
        φ[k]   = gain[k] * ψ[k]
        y      = target_center + target_scale * Σ weight * Π φ[power of the input]

    Both subtractions must round on their own, never inside a multiply-add: on far tails the features are
    accurate only because `u - shift` is exactly zero at a data point.
    """

    center: Tensor  # (inputs,)
    scale: Tensor  # (inputs,)
    mixing: Tensor  # (inputs, inputs), lower triangular; (0, 0) when the inputs are not whitened
    shift: Tensor  # (highest power, inputs)
    coupling: Tensor  # (highest power, inputs)
    gain: Tensor  # (highest power + 1, inputs)
    target_center: Tensor  # (targets,)
    target_scale: Tensor  # (targets,)

    def to(self, device: torch.device) -> "Scales":
        return Scales(*(values.to(device) for values in self))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but on a CPU from NumPy, whose huge pages are several times quicker to touch."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))
    return torch.empty(shape, dtype=dtype, device=device)


def standardise(x: Tensor, scales: Scales, dtype: torch.dtype) -> Tensor:
    """(rows, inputs) raw values to (inputs, rows) values of `u`. Centring happens before any cast."""
    u = (x.T.contiguous() - scales.center[:, None]).mul_(scales.scale[:, None]).to(dtype)
    return scales.mixing.to(dtype) @ u if scales.mixing.numel() else u


def monic_polynomials(u: Tensor, scales: Scales) -> list[Tensor]:
    """ψ at each power from 0 up, as (inputs, rows)."""
    shifts, couplings = (values.to(u.dtype)[..., None].unbind() for values in (scales.shift, scales.coupling))
    values = [torch.ones_like(u)]
    for power, (a, b) in enumerate(zip(shifts, couplings, strict=True)):
        values.append((u - a).mul_(values[-1]).addcmul_(b, values[-2], value=-1) if power else u - a)
    return values


def features(x: Tensor, scales: Scales, pairs: Tensor, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """(terms, rows): the transposed design matrix of a chunk. `pairs` and `sizes` are `Terms.stages`."""
    table = torch.cat(monic_polynomials(standardise(x, scales, dtype), scales))
    table = table.mul_(scales.gain.to(dtype).reshape(-1, 1))
    first, *rest = pairs.split_with_sizes(sizes, dim=1)
    products = table.index_select(0, first[1])
    for stage in rest:
        products = products.index_select(0, stage[0]).mul_(table.index_select(0, stage[1]))
    return products


class Basis:
    """A plan of terms with its scales, on one device."""

    def __init__(self, terms: Terms, scales: Scales) -> None:
        self.terms = terms
        self.scales = scales
        self.device = scales.center.device
        self._pairs = torch.from_numpy(terms.stages[0]).to(self.device)

    def features(self, x: Tensor, dtype: torch.dtype = torch.float64, spare: int = 0) -> Tensor:
        """(terms + spare, rows), without gradients. The spare rows are the caller's to fill."""
        terms, scales = self.terms, self.scales
        if len(x) < MANY_ROWS:
            values = features(x, scales, self._pairs, terms.stages[1], dtype)
            return torch.cat([values, values.new_empty(spare, len(x))]) if spare else values
        # With many rows, more calls that copy nothing beat fewer that gather.
        out = empty((len(terms) + spare, len(x)), dtype, x.device)
        monic, gain = monic_polynomials(standardise(x, scales, dtype), scales), scales.gain.to(dtype)
        out[0] = 1
        for term, column, power in terms.pure_powers:
            torch.mul(monic[power][column], gain[power, column], out=out[term])
        for start, stop, first, rest in terms.runs:
            torch.mul(out[first], out[rest : rest + stop - start], out=out[start:stop])
        return out

    def scaled_targets(self, y: Tensor) -> Tensor:
        """Targets in the units that weights, losses and gradients use, in float64."""
        return (y - self.scales.target_center) / self.scales.target_scale

    def term_gains(self) -> Tensor:
        """(terms,): the product of each term's gains, for kernels that fold them into the weights."""
        powers = torch.from_numpy(self.terms.powers).to(self.device, torch.int64)
        return self.scales.gain.gather(0, powers).prod(1)

    def chunk_rows(self) -> int:
        """How many rows' features to hold at once: within the cache on a CPU, enough to fill a GPU."""
        elements = 2**25 if self.device.type == "cuda" else 2**18
        return max(elements // len(self.terms), MANY_ROWS)
