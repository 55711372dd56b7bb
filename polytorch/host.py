"""Between tensors and arrays.

Rows and factors stay on their device, but the figures that a fit decides on are arrays on the host. A NumPy
call on a few values takes a third of the time of torch's, and a GPU is spared a launch for each.

Code that serves both devices takes `nimble(tensor)`, works on it with operators and with the functions of its
`library`, and hands the result to `to_device`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
type Nimble = Any  # an array on a CPU, and a tensor elsewhere
CPU = torch.device("cpu")
CACHED_VALUES = 2**15  # a few arrays of this size fit in the cache of one core


def to_host(*tensors: Nimble) -> Sequence[Array]:
    """Arrays with these values, all of one kind: views on a CPU, and copies for one wait on a GPU."""
    if isinstance(first := tensors[0], np.ndarray):
        return tensors
    if not first.is_cpu:
        tensors = tuple(map(on_its_way, tensors))
        torch.cuda.current_stream(first.device).synchronize()
    return list(map(Tensor.numpy, tensors))


def on_its_way(values: Nimble) -> Nimble:
    """A copy on the host that has these values after the next wait for the device."""
    return values if isinstance(values, np.ndarray) else values.to("cpu", non_blocking=True)


def to_device(values: Any, device: torch.device) -> Tensor:
    """A tensor from an array, or from what `nimble` gave."""
    if not isinstance(values, np.ndarray):
        return values
    return torch.from_numpy(values) if device == CPU else torch.from_numpy(values).to(device)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but on a CPU from NumPy, whose huge pages are several times quicker to touch."""
    if device == CPU:
        return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))
    return torch.empty(shape, dtype=dtype, device=device)


def filled(
    shape: tuple[int, ...], value: float, device: torch.device, dtype: torch.dtype = torch.float64
) -> Tensor:
    """`torch.full`, likewise."""
    values = empty(shape, dtype, device)
    nimble(values)[...] = value
    return values


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, likewise. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return torch.from_numpy(np.concatenate(to_host(*parts))) if parts[0].is_cpu else torch.cat(list(parts))


def nimble(values: Tensor) -> Nimble:
    """An array on a CPU and the tensor itself elsewhere, for code that NumPy and torch spell alike."""
    return values.numpy() if values.is_cpu else values


def library(values: Any) -> ModuleType:
    return np if isinstance(values, np.ndarray) else torch


def beside(like: Any, values: NDArray[Any]) -> Any:
    """`values` in the library of `like`, and on its device."""
    return values if isinstance(like, np.ndarray) else to_device(values, like.device)


def alike(like: Nimble, values: Tensor) -> Nimble:
    """The same for a tensor that is on that device already."""
    return values.numpy() if isinstance(like, np.ndarray) else values


def dots(a: Any, b: Any) -> Any:
    """The products of matching rows."""
    return np.vecdot(a, b) if isinstance(a, np.ndarray) else (a * b).sum(-1)


def largest(values: Array) -> float:
    """`values.max()` for one axis, which takes ten times as long on the usual single target."""
    return values.item() if len(values) == 1 else float(values.max())


def stack(parts: list[Nimble]) -> Nimble:
    return torch.stack(parts) if isinstance(parts[0], Tensor) else np.array(parts)


def as_array(values: Any) -> Array:
    return values if isinstance(values, np.ndarray) else (values if values.is_cpu else values.cpu()).numpy()
