"""Rows drawn from a known function, a fixed chunk at a time, so that any range can be read again."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from polytorch.data.schema import Schema, numbered
from polytorch.data.settings import SyntheticSettings
from polytorch.data.source import Source
from polytorch.errors import InputError
from polytorch.host import CPU, Nimble, empty, nimble
from polytorch.kernels.rows import Rows
from polytorch.threads import in_parallel

MAX_TERMS = 50_000
CHUNK_VALUES = {"cpu": 2**17, "cuda": 2**22}
GPU_VALUES = 10**8  # smaller sets are drawn on the CPU, so that every device fits the same rows

Coefficients = dict[tuple[int, ...], float]


def _sin(x: Nimble) -> Nimble:
    return x.sin() if isinstance(x, Tensor) else np.sin(x)


# These take one input per row of x.
FUNCTIONS: dict[str, Callable[[Nimble], Nimble]] = {
    "sine": lambda x: _sin(2 * sum(x)),
    "runge": lambda x: 1 / (1 + 25 * sum(x * x)),
    "friedman": lambda x: 10 * _sin(math.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
    "ishigami": lambda x: _sin(x[0]) * (1 + 0.1 * (x[2] ** 2) ** 2) + 7 * _sin(x[1]) ** 2,
}
DOMAINS = {"friedman": (0.0, 1.0), "ishigami": (-math.pi, math.pi)}


@dataclass
class Nested:
    """A polynomial in Horner's form: a constant, plus inputs times other polynomials."""

    constant: float = 0.0
    factors: dict[int, Nested] = field(default_factory=dict)

    def __call__(self, x: Nimble) -> Nimble:
        total = 0 * x[0] + self.constant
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
        coefficients = planted(settings)
        self._function = _nest(coefficients) if coefficients else FUNCTIONS[settings.function]

    def truth(self, x: Tensor) -> Tensor:
        """The noiseless target (rows, 1) at `x` (rows, inputs), in float64."""
        return self._function(x.double().reshape(len(x), self.settings.width).T)[:, None]

    @property
    def batch_rows(self) -> int:
        return super().batch_rows // self._chunk_rows * self._chunk_rows

    def read(self, start: int, stop: int) -> Rows:
        size, stop = self._chunk_rows, max(min(stop, self.span), start)
        dtype = getattr(torch, self.settings.dtype)
        columns = empty((1 + self.settings.width, stop - start), dtype, self.device)
        out = nimble(columns)  # on a CPU, torch's threads would fight ours

        def fill(first: int) -> None:
            taken = slice(max(start - first, 0), stop - first)
            out[:, max(first - start, 0) : first + size - start] = self._chunk(first)[:, taken]

        list((map if columns.is_cuda else in_parallel)(fill, range(start // size * size, stop, size)))
        return Rows(columns[1:].T, columns[:1].T)

    def _chunk(self, first: int) -> Nimble:
        """The target and then the inputs of the chunk that starts at row `first`."""
        settings = self.settings
        draws = self._draw(np.random.SeedSequence(settings.seed, spawn_key=(first,)))
        target, inputs = draws[0], draws[1:]
        if settings.distribution == "lognormal":
            inputs[:] = inputs.exp() if isinstance(inputs, Tensor) else np.exp(inputs)
        elif settings.distribution != "normal":
            low, high = DOMAINS.get(settings.function, (-1.0, 1.0))
            inputs *= high - low
            inputs += low
        if settings.distribution == "correlated":
            inputs[:-1] += 0.8 * inputs[-1]
        target *= settings.noise
        target += self._function(inputs[: settings.width])
        return draws[: 1 + settings.width]

    def _draw(self, seed: np.random.SeedSequence) -> Nimble:
        """Standard normal noise, then standard normal or uniform values for the inputs."""
        distribution = self.settings.distribution
        shape = (1 + self.settings.width + (distribution == "correlated"), self._chunk_rows)
        normal = shape[0] if distribution in ("normal", "lognormal") else 1
        if self.device.type == "cuda":
            generator = torch.Generator(self.device).manual_seed(int(seed.generate_state(1, np.uint64)[0]))
            tensor = torch.rand(shape, generator=generator, dtype=torch.float64, device=self.device)
            tensor[:normal].normal_(generator=generator)
            return tensor
        random, draws = np.random.Generator(np.random.SFC64(seed)), np.empty(shape)
        random.standard_normal(out=draws[:normal])
        random.random(out=draws[normal:])
        return draws


def planted(settings: SyntheticSettings) -> Coefficients | None:
    """The true coefficients by powers, or None where the function is not a polynomial."""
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
