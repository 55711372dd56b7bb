"""Kernels that are compiled once and kept on disk."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Kernels allocate nothing, so they need no reference counts, which would cost more than their arithmetic.
OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# Numba's cache notices changes to a kernel's own file alone, so the kernel's name covers the rest.
_EDITION = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))


class _Cache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first load its whole library, which trebles the wait. These kernels call none of it."""
        with self._guard_against_spurious_io_errors():
            loaded = self._load_overload(sig, target_context)
            # Two processes that compile different variants at once can give them the same file.
            return loaded if loaded and loaded.signature.args == tuple(sig) else None


def kernel(function: Callable[..., None]) -> Any:
    function.__qualname__ += f"_{_EDITION:08x}"
    dispatcher: Any = numba.njit(function, **OPTIONS)
    with suppress(RuntimeError):  # no folder is writable
        dispatcher._cache = _Cache(function)
    return dispatcher
