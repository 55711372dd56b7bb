"""The CPU back end: Numba kernels on explicit vectors, run on an ordinary thread pool."""
