"""Times fits on shapes drawn at random, which nothing was tuned to, beside their peers.

python scripts/benchmark_shapes.py                  # about five minutes
python scripts/benchmark_shapes.py small --seed 1 --count 100
"""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from benchmark import Workload, machine, timed, tuned_normal_equations
from benchmark_features import pipeline

import polytorch
from polytorch.sklearn import PolynomialRegressor

MOST_TERMS, MOST_BYTES = 5_000, 4e9
CHECKED_ROWS = 100_000
FORMS: dict[str, Callable[[Any], Any]] = {
    "C": np.asarray,
    "Fortran": np.asfortranarray,
    "float32": np.float32,
    "frame": partial(pd.DataFrame, copy=True),
}


class Shape(NamedTuple):
    rows: int
    inputs: int
    degree: int
    targets: int
    kind: str
    form: str
    caller: str

    @property
    def terms(self) -> int:
        return math.comb(self.inputs + self.degree, self.degree)

    def data(self) -> tuple[Any, Any]:
        x, y = Workload(self.rows, self.inputs, self.degree, self.kind == "correlated").data()
        if self.kind == "skewed":
            np.exp(np.multiply(x, 2, out=x), out=x)
        return FORMS[self.form](x), y if self.targets == 1 else y[:, None] ** np.arange(1, self.targets + 1)

    def fit(self, x: Any, y: Any) -> Any:
        if self.caller == "estimator":
            return PolynomialRegressor(degree=self.degree).fit(x, y)
        return polytorch.fit(x, y, degree=self.degree)

    def __str__(self) -> str:
        size = f"{self.rows:>10,} × {self.inputs:<2} degree {self.degree:<2} {self.terms:>4} terms"
        return f"{size} {self.targets} y {self.kind:<10} {self.form:<7} {self.caller:<9}"


def drawn(seed: int, fewest: float, most: float) -> Iterator[Shape]:
    random = np.random.default_rng(seed)
    while True:
        rows = int(fewest * (most / fewest) ** random.random())
        inputs, degree = int(51 ** random.random() ** 1.5), int(21 ** random.random())
        kinds = ([1, 1, 1, 8], ["uniform", "correlated", "skewed"], list(FORMS), ["fit", "fit", "estimator"])
        shape = Shape(rows, inputs, degree, *(random.choice(each).item() for each in kinds))
        if shape.terms <= min(MOST_TERMS, rows // 3) and 8 * rows * (inputs + shape.targets) <= MOST_BYTES:
            yield shape


def compare(shape: Shape, peer: Callable[[Any, Any], Callable[[], Any]]) -> float:
    """How many times faster polytorch is. The errors are those of the first rows."""
    x, y = shape.data()
    shape.fit(x, y)  # compiles, if the cache is cold
    repeats = 51 if shape.rows * shape.terms < 1e6 else 5
    (ours, model), (theirs, predict) = timed(partial(shape.fit, x, y), repeats), timed(peer(x, y), repeats)
    a, b = statistics.median(ours), statistics.median(theirs)
    x, y = x[:CHECKED_ROWS], y[:CHECKED_ROWS]
    errors = " and ".join(f"{np.mean((each(x) - y) ** 2):.6g}" for each in (model.predict, predict))
    print(f"{shape}{1e3 * a:9.2f} ms {1e3 * b:9.2f} ms {b / a:7.2f}×  MSE {errors}", flush=True)
    return b / a


def small(seed: int) -> Iterator[float]:
    """Against scikit-learn's pipeline, on what it can fit within a few seconds."""
    for shape in drawn(seed, 30, 1e7):
        if shape.rows * shape.terms <= 1e8 and shape.rows * shape.terms**2 <= 3e10:
            yield compare(shape, lambda x, y, k=shape.degree: lambda: pipeline(k).fit(x, y).predict)


def large(seed: int) -> Iterator[float]:
    """From 1e6 rows, 10 terms and degree 2 up, against the normal equations on a thread pool."""

    def peer(degree: int, x: Any, y: Any) -> Callable[[], Any]:
        solve = tuned_normal_equations(np.asarray(x), y, degree, torch.get_num_threads())
        return lambda: partial(lambda predict, new: predict(np.asarray(new)), solve())

    for shape in drawn(seed, 1e6, 1e8):
        if shape.terms >= 10 and shape.degree >= 2 and shape.rows * shape.terms**2 <= 1e12:
            yield compare(shape._replace(targets=1), partial(peer, shape.degree))


GROUPS = {"small": (small, 60), "large": (large, 16)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="group", help=", ".join(GROUPS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="shapes in each group")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(machine())
    for name in options.groups or GROUPS:
        group, count = GROUPS[name]
        ratios = list(islice(group(options.seed), options.count or count))
        spread = f"{min(ratios):.2f}× to {max(ratios):.0f}×, median {statistics.median(ratios):.1f}×"
        print(f"{name}: {spread}; {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} are slower\n")
