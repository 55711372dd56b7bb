"""Rows drawn from a known function, a fixed chunk at a time, so that any range can be read again."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from polytorch.data.schema import Schema, numbered
from polytorch.data.settings import SyntheticSettings
from polytorch.data.source import CPU, Source
from polytorch.errors import InputError
from polytorch.kernels.rows import Rows

MAX_TERMS = 50_000
CHUNK_VALUES = {"cpu": 2**18, "cuda": 2**22}
GPU_VALUES = 10**8  # smaller sets are drawn on the CPU, so that every device fits the same rows

Coefficients = dict[tuple[int, ...], float]

# These take one input per row of x, and work value by value: a row's bits never depend on its neighbours.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sine": lambda x: torch.sin(2 * reduce(torch.add, x)),
    "runge": lambda x: 1 / (1 + 25 * reduce(torch.add, x * x)),
    "friedman": lambda x: (
        10 * torch.sin(math.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    ),
    "ishigami": lambda x: torch.sin(x[0]) * (1 + 0.1 * (x[2] ** 2) ** 2) + 7 * torch.sin(x[1]) ** 2,
}
DOMAINS = {"friedman": (0.0, 1.0), "ishigami": (-math.pi, math.pi)}


@dataclass
class Nested:
    """A polynomial in Horner's form: a constant, plus inputs times other polynomials."""

    constant: float = 0.0
    factors: dict[int, "Nested"] = field(default_factory=dict)

    def __call__(self, x: Tensor) -> Tensor:
        total = torch.full_like(x[0], self.constant)
        for index, inner in self.factors.items():
            total += x[index] * (inner(x) if inner.factors else inner.constant)
        return total


class Synthetic(Source):
    """The same seed gives the same rows, whichever ranges are read and by however many threads."""

    def __init__(self, settings: SyntheticSettings, device: torch.device = CPU) -> None:
        self.settings, self.span = settings, settings.rows
        self.schema = Schema(numbered("x", settings.width), numbered("y", 1), flat=True)
        self.device = device if settings.rows * settings.width > GPU_VALUES else CPU
        self._chunk_rows = 2 ** int(math.log2(CHUNK_VALUES[self.device.type] / (settings.width + 1)))
        self._coefficients = _plant(settings)
        self._function = _nest(self._coefficients) if self._coefficients else FUNCTIONS[settings.function]

    def coefficients(self) -> Coefficients | None:
        """The true coefficients by powers, or None where the function is not a polynomial."""
        return self._coefficients and dict(self._coefficients)

    def truth(self, x: Tensor) -> Tensor:
        """The noiseless target (rows, 1) at `x` (rows, inputs), in float64."""
        return self._function(x.double().reshape(len(x), self.settings.width).T)[:, None]

    @property
    def batch_rows(self) -> int:
        return super().batch_rows // self._chunk_rows * self._chunk_rows

    def read(self, start: int, stop: int) -> Rows:
        size, stop = self._chunk_rows, max(min(stop, self.span), start)
        dtype = getattr(torch, self.settings.dtype)
        x = torch.empty(self.settings.width, stop - start, dtype=dtype, device=self.device).T
        y = x.new_empty(stop - start, 1)

        firsts = range(start // size * size, stop, size)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for first, draws in zip(firsts, pool.map(self._draw, firsts), strict=True):
                draws = draws[:, max(start - first, 0) : stop - first]
                place = slice(max(first - start, 0), first + size - start)
                x[place] = self._inputs(draws[1:]).T
                y[place] = self.truth(x[place]) + self.settings.noise * draws[0, :, None]
        return Rows(x, y)

    def _draw(self, first: int) -> Tensor:
        """The chunk that starts at row `first`: standard normal noise, then standard draws for the inputs."""
        settings = self.settings
        seed = np.random.SeedSequence(settings.seed, spawn_key=(first,))
        count = 1 + settings.width + (settings.distribution == "correlated")
        draws = torch.empty(count, self._chunk_rows, dtype=torch.float64, device=self.device)
        normal = count if settings.distribution in ("normal", "lognormal") else 1
        if draws.is_cuda:
            generator = torch.Generator(self.device).manual_seed(int(seed.generate_state(1, np.uint64)[0]))
            draws[:normal].normal_(generator=generator)
            draws[normal:].uniform_(generator=generator)
        else:  # NumPy's generators are several times faster than torch's, and release the interpreter
            random = np.random.Generator(np.random.SFC64(seed))
            random.standard_normal(out=draws[:normal].numpy())
            random.random(out=draws[normal:].numpy())
        return draws

    def _inputs(self, draws: Tensor) -> Tensor:
        if self.settings.distribution == "normal":
            return draws
        if self.settings.distribution == "lognormal":
            return draws.exp_()
        low, high = DOMAINS.get(self.settings.function, (-1.0, 1.0))
        draws.mul_(high - low).add_(low)
        return draws if self.settings.distribution == "uniform" else draws[:-1].add_(0.8 * draws[-1])


def _plant(settings: SyntheticSettings) -> Coefficients | None:
    width, degree = settings.width, settings.degree
    if settings.function == "cubic":
        return {(power, *[0] * (width - 1)): value for power, value in enumerate((5.0, -3.0, 2.0, 1.0))}
    if settings.function != "polynomial":
        return None
    if (terms := math.comb(width + degree, degree)) > MAX_TERMS:
        raise InputError(
            f"a random polynomial of degree {degree} in {width} inputs has {terms:,} terms, over the limit "
            f"of {MAX_TERMS:,}; lower data.synthetic.degree or data.synthetic.inputs"
        )
    products = itertools.combinations_with_replacement(
        range(-1, width), degree
    )  # -1 stands for a factor of 1
    values = np.random.default_rng(settings.seed).standard_normal(terms).tolist()
    return {
        tuple(factors.count(index) for index in range(width)): value
        for factors, value in zip(products, values, strict=True)
    }


def _nest(coefficients: Coefficients) -> Nested:
    root = Nested()
    for powers, value in coefficients.items():
        node = root
        for index, power in enumerate(powers):
            for _ in range(power):
                node = node.factors.setdefault(index, Nested())
        node.constant = value
    return root
