"""A GPU made of the CPU: it computes real values, and holds the code to CUDA's rules about devices.

Tensors "on the GPU" are CPU tensors whose storage carries a mark. Mixing them with others, reading them from
NumPy and drawing them from a CPU generator all raise, and each wait for the device is counted.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
WAITS = {"nonzero", "unique", "linalg_svd", "linalg_eigh", "linalg_eigvalsh", "linalg_cholesky", "equal"}
MOVES = {"to", "cpu", "cuda"}


def on_gpu(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "on_gpu")


def _names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = _names_gpu(device)
        return generator

    def __init__(self, device="cpu"):
        pass


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by file and line
        self.free_bytes = 2**36
        self.uploaded_bytes = self.replays = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and on_gpu(args[0]):
            facts = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in facts:
                return facts[func.__self__.__name__]
        if name in MOVES:
            return self._move(name, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        there = any(map(on_gpu, tensors))
        if there:
            self._check(name, args, tensors)
        if kwargs.get("device") is not None:
            there, kwargs = _names_gpu(kwargs["device"]), kwargs | {"device": "cpu"}
        if there and name in ("tensor", "new_tensor", "as_tensor"):
            self._wait()
        if (generator := kwargs.get("generator")) and getattr(generator, "on_gpu", False) != there:
            raise RuntimeError(f"{name} has a generator on another device")
        kwargs = {key: value for key, value in kwargs.items() if key not in ("pin_memory", "driver")}
        result = func(*args, **kwargs)
        return tree_map(self._mark, result) if there and name not in ("copy_", "__get__") else result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the GPU cannot become an array")
        here = [tensor for tensor in tensors if not on_gpu(tensor) and tensor.dim()]
        if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
            indices = tree_leaves(args[1], lambda index: isinstance(index, list))
            masked = any(getattr(index, "dtype", None) == torch.bool for index in indices)
            if here or masked or any(isinstance(index, list) for index in indices):
                self._wait()
        elif name in READS | WAITS or (name == "copy_" and here):
            self._wait()
        elif here and name not in ("__set__", "_has_compatible_shallow_copy_type"):
            raise RuntimeError(f"{name} mixes tensors on the GPU and on the CPU")

    def _move(self, name, args, kwargs):
        tensor, *options = [*args, kwargs.get("device"), kwargs.get("dtype")]
        there, dtype = {"cpu": False, "cuda": True}.get(name, on_gpu(tensor)), tensor.dtype
        for option in options:
            if isinstance(option, Tensor):
                there, dtype = on_gpu(option), option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, str | torch.device):
                there = _names_gpu(option)
        moves = there != on_gpu(tensor)
        if moves and not kwargs.get("non_blocking"):
            self._wait()
        self.uploaded_bytes += tensor.nbytes * (moves and there)
        result = tensor.to(dtype, copy=moves or kwargs.get("copy", False))
        return self._mark(result) if there else result

    def _mark(self, value):
        if isinstance(value, Tensor):
            value.untyped_storage().on_gpu = True
        return value

    def _wait(self):
        frame = sys._getframe()
        while frame and not frame.f_globals["__name__"].startswith("polytorch"):
            frame = frame.f_back
        if frame:
            self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


class Graph(TorchDispatchMode):
    """As in a CUDA graph, recording changes no tensor, and a replay has no Python in it."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._calls, self._before = gpu, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            written = kwargs["out"] if "out" in kwargs else args[0]
            self._before.append((written, written.clone()))
        result = func(*args, **kwargs)
        if not func.is_view:
            self._calls.append((partial(func, *args, **kwargs), result))
        return result

    @contextmanager
    def capture(self, **_options):
        waits = self._gpu.waits.total()
        with self:
            yield
        assert self._gpu.waits.total() == waits, "the host waited during a recording"
        for tensor, before in reversed(self._before):
            tensor.copy_(before)

    def replay(self):
        self._gpu.replays += 1
        with torch._C.DisableTorchFunction():
            for call, result in self._calls:
                tree_map(Tensor.copy_, result, call())


@contextmanager
def pretend_gpu():
    """Within it `cuda` is a device. The kernels are the reference's."""
    gpu = PretendGpu()
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "mem_get_info": lambda _device: (gpu.free_bytes, 2**36),
        "memory_reserved": lambda _device: 0,
        "memory_allocated": lambda _device: 0,
        "device": nullcontext,
        "stream": nullcontext,
        "Stream": lambda _device: None,
        "current_stream": lambda _device: Mock(torch.cuda.streams.Stream, synchronize=gpu._wait),
        "CUDAGraph": lambda: Graph(gpu),
        "graph": Graph.capture,
    }
    with pytest.MonkeyPatch.context() as patch, gpu:
        for name, value in stand_ins.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(Tensor, "record_stream", lambda *_: None)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr("polytorch.kernels.SMALL_ROWS", 2**62)
        patch.setattr("polytorch.data.transfer._copy_stream", lambda _device: None)
        yield gpu
