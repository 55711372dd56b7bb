"""The plan of terms and the back ends that evaluate it."""

from functools import cache

import torch

from polytorch.errors import warn
from polytorch.kernels.reference import Kernels
lazy from polytorch.kernels.cpu.launch import NumbaKernels
lazy from polytorch.kernels.cpu.narrow import NarrowKernels
lazy from polytorch.kernels.cuda.launch import TritonKernels

# Below this many rows × terms, plain torch is done before a compiled kernel has loaded.
SMALL_WORK = 1_000_000
SMALL_ROWS = 10_000
UNROLLED_ROWS = 1_000_000
TARGET_TERMS = 3  # what each further target costs it


def choose_kernels(
    device: torch.device, rows: int, terms: int, targets: int = 1, robust: bool = False
) -> type[Kernels]:
    """The back end for a job of this size. It depends on no clock, so a seed always gives one fit."""
    if rows <= SMALL_ROWS or rows * (terms + TARGET_TERMS * (targets - 1)) <= SMALL_WORK:
        return Kernels
    if device.type == "cpu":
        return NarrowKernels if rows >= UNROLLED_ROWS and not robust else NumbaKernels
    if device.type != "cuda":
        return Kernels
    if (obstacle := _triton_obstacle(device)) is not None:
        warn(f"the GPU runs plain torch operations, which are slower than the Triton kernels: {obstacle}")
        return Kernels
    return TritonKernels


@cache
def _triton_obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; it comes with torch's CUDA builds for Linux"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a card of compute capability 8.0 or later"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's link to the driver
    except Exception as error:
        cause = str(error).partition("\n")[0]
        return f"Triton cannot start ({cause}); it needs a C compiler and Python's headers"
    return None
