"""Inputs of the kinds that break polynomial solvers."""

import numpy as np


def uniform(random, rows, inputs):
    return random.uniform(-1, 1, (rows, inputs))


def normal(random, rows, inputs):
    return random.standard_normal((rows, inputs))


def lognormal(random, rows, inputs):
    return random.lognormal(size=(rows, inputs))


def correlated(random, rows, inputs):
    return normal(random, rows, 1) + 0.01 * normal(random, rows, inputs)


def collinear(random, rows, inputs):
    x = np.round(uniform(random, rows, inputs) * 2**20) / 2**20  # so that the dependence is exact
    return np.column_stack([x, x[:, 0] - 2 * x[:, -1]])


def curved(random, rows, inputs):
    x = uniform(random, rows, inputs)
    return np.column_stack([x, x[:, -1] ** 2 + 1e-3 * random.standard_normal(rows)])


def clustered(random, rows, inputs):
    return uniform(random, 4, inputs)[random.integers(4, size=rows)] + 0.02 * normal(random, rows, inputs)


def in_order(random, rows, inputs):
    x = normal(random, rows, inputs)
    return x[np.argsort(x[:, 0])]


def rare_flags(random, rows, inputs):
    """Two flags: each on a few rows, and both at once on only one."""
    flags = np.zeros((rows, 2))
    chosen = random.permutation(rows)[:25]
    flags[chosen[:4], 0] = flags[chosen[3:], 1] = 1
    return np.column_stack([uniform(random, rows, inputs), flags])


def rare_overlap(random, rows, inputs):
    """Two common flags that are almost never both set."""
    first = random.random(rows) < 0.5
    second = ~first & (random.random(rows) < 0.5)
    second[random.choice(np.flatnonzero(first), 2)] = True
    return np.column_stack([uniform(random, rows, inputs), first, second])


def miscounted(random, rows, inputs):
    """Counts and their total, which is off by one in two rows."""
    counts = random.integers(0, 20, (rows, inputs)).astype(float)
    total = counts.sum(1)
    total[random.choice(rows, 2)] += 1
    return np.column_stack([counts, total])


def mostly_zero(random, rows, inputs):
    return lognormal(random, rows, inputs) * (random.random((rows, inputs)) < 0.03)


def outliers(random, rows, inputs):
    x = uniform(random, rows, inputs)
    x[random.permutation(rows)[:3]] *= 300
    return x


def periods(random, rows):
    """Starts within a year, ends, and the few seconds between them."""
    start, length = 1.7e9 + random.integers(3e7, size=rows), random.exponential(10, rows).round()
    return np.column_stack([start, start + length, length])


def grid(random, rows, inputs):
    """Row by row, with a width that the stripes fall in step with."""
    return np.column_stack([np.arange(rows) // 527**axis % 527 / 527 for axis in range(inputs)])


def burst(random, rows, inputs):
    """A short run of larger values, between two stripes."""
    x = uniform(random, rows, inputs)
    x[400:600] *= 5
    return x


def marked(random, rows, inputs):
    """A far value that marks a tenth of the rows, and one row half way to it."""
    x = normal(random, rows, inputs).round(2)
    x[: rows // 10], x[rows // 10] = 999, 500
    return x


def switching(random, rows, inputs):
    """Two narrow states, and three rows that are caught between them."""
    x = random.choice([-1.0, 1.0], (rows, inputs)) + 1e-4 * normal(random, rows, inputs).round(2)
    x[:3] = uniform(random, 3, inputs)
    return x


KINDS = [
    uniform,
    normal,
    lognormal,
    correlated,
    collinear,
    curved,
    clustered,
    in_order,
    rare_flags,
    rare_overlap,
    miscounted,
    mostly_zero,
    outliers,
]


def make(kind, seed, rows, inputs, noise=0.1, rescaled=False):
    random = np.random.default_rng(seed)
    x = kind(random, rows, inputs)
    y = np.sin(2 * x.sum(1)) + noise * random.standard_normal(rows)
    if rescaled:  # by powers of two and whole offsets, which keep exact dependencies exact
        shape = x.shape[1]
        x = (x + random.choice([0, 1e3, 1e6], shape)) * 2.0 ** random.integers(-30, 31, shape)
        y = (y + random.choice([0, 1e6])) * 10.0 ** random.integers(-9, 10)
    return x, y
