"""The definition of the features: how raw inputs become terms."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.host import CACHED_VALUES, CPU, Array, Nimble, beside, library, nimble, to_device, to_host
from polytorch.kernels.terms import Terms

LEAST_CHUNK_ROWS = 1_024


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

    def to(self, device: torch.device) -> Scales:
        if self.center.device == device:
            return self
        if device == CPU:  # one wait for them all
            return Scales._make(map(torch.from_numpy, to_host(*map(Tensor.detach, self))))
        return Scales._make(each.to(device) for each in self)


def standardise(x: Any, center: Any, scale: Any, mixing: Any) -> Any:
    """(rows, inputs) raw values to (inputs, rows) values of `u`, in float64, for tensors or for arrays."""
    u = x.T.contiguous() - center[:, None] if isinstance(x, Tensor) else _centred_columns(x, center[:, None])
    if len(mixing):
        return (mixing * scale) @ u
    u *= scale[:, None]
    return u


def _centred_columns(x: NDArray[Any], center: Array) -> Array:
    if len(spans := _stretches(*x.shape)) == 1:
        return np.subtract(x.T, center, order="C")
    columns = np.empty(x.T.shape)
    for span in spans:  # each column takes a sweep over the rows
        np.subtract(x[span].T, center, out=columns[:, span])
    return columns


def _stretches(rows: int, columns: int) -> list[slice]:
    """Of so few rows that what is made from them stays in a CPU's cache, and needs no fresh memory."""
    size = max(2 * CACHED_VALUES // max(columns, 1), LEAST_CHUNK_ROWS)
    return [slice(None)] if rows < 1.5 * size else [slice(at, at + size) for at in range(0, rows, size)]


def features(x: Tensor, scales: Scales, pairs: Tensor, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """(terms, rows): the transposed design matrix, with gradients. `pairs` and `sizes` are `Terms.stages`."""
    u = standardise(x, *scales[:3]).to(dtype)
    monic = [torch.ones_like(u)]
    steps = (each.to(dtype)[..., None] for each in (scales.shift, scales.coupling))
    for a, b in zip(*steps, strict=True) if len(scales.shift) else ():  # `torch.export` cannot load no rows
        monic.append(u - a if len(monic) == 1 else torch.addcmul((u - a) * monic[-1], -b, monic[-2]))
    table = torch.cat(monic)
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
        self.numbers: Any = Scales._make(map(nimble, scales))  # the same, as arrays on a CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return Basis, (self.terms, self.scales)

    @np.errstate(all="ignore")
    def features(self, x: Tensor, dtype: torch.dtype = torch.float64, spare: int = 0) -> Tensor:
        """(terms + spare, rows), without gradients or copies. The spare rows are the caller's to fill."""
        xp = library(values := nimble(x))
        kind = xp.float64 if dtype == torch.float64 else xp.float32
        out = xp.empty((len(self.terms) + spare, len(values)), dtype=kind, device=values.device)
        for span in _stretches(*values.shape) if xp is np else [slice(None)]:
            self._fill(out[:, span], values[span])
        return to_device(out, self.device)

    def _fill(self, out: Nimble, x: Nimble) -> None:
        terms, numbers, xp = self.terms, self.numbers, library(x)
        u, (shift, coupling, gain) = standardise(x, *numbers[:3]), numbers[3:6]
        if out.dtype != u.dtype:
            u, shift, coupling, gain = (
                xp.asarray(each, dtype=xp.float32) for each in (u, shift, coupling, gain)
            )
        out[0] = 1
        # [power - 1, input]: ψ. With no products these may be the terms, in their order, so none is copied.
        in_place = not terms.runs and len(terms) == 1 + len(shift) * len(u)
        room = out[1 : len(terms)].reshape(len(shift), *u.shape) if in_place else None
        monic = xp.subtract(u, shift[..., None], out=room)
        couplings = coupling[:, 0] if len(u) == 1 else coupling[..., None]  # NumPy is quicker with scalars
        for power in range(1, len(monic)):
            value = monic[power]
            value *= monic[power - 1]
            value -= couplings[power] if power == 1 else couplings[power] * monic[power - 2]
        if in_place:
            monic *= gain[1:, :, None]
        for start, stop, power, column in () if in_place else terms.pure_powers:
            inputs = slice(column, column + stop - start)
            xp.multiply(monic[power - 1, inputs], gain[power, inputs, None], out=out[start:stop])
        for start, stop, first, rest in terms.runs:
            xp.multiply(out[first], out[rest : rest + stop - start], out=out[start:stop])

    def scaled_targets(self, y: Tensor) -> Tensor:
        """Targets in the units that weights, losses and gradients use, in float64."""
        return to_device(self.target_rows(y).T, self.device)

    def target_rows(self, y: Tensor) -> Any:
        """The same as (targets, rows), and an array on a CPU."""
        numbers = self.numbers
        return standardise(nimble(y), numbers.target_center, 1 / numbers.target_scale, ())

    def term_gains(self) -> Tensor:
        """(terms,): the product of each term's gains, for kernels that fold them into the weights."""
        gain = self.numbers.gain
        powers, inputs = (
            beside(gain, each) for each in (self.terms.powers.astype(int), np.arange(gain.shape[1]))
        )
        return to_device(gain[powers, inputs].prod(1), self.device)

    def chunk_rows(self) -> int:
        """How many rows' features to hold at once: within the cache on a CPU, enough to fill a GPU."""
        elements = 2**25 if self.device.type == "cuda" else 2**17
        return max(elements // len(self.terms), LEAST_CHUNK_ROWS)
