"""Times each feature on shapes drawn at random, which nothing was tuned to, beside its peer.

python scripts/benchmark_shapes.py                  # about twenty minutes
python scripts/benchmark_shapes.py fit estimator --seed 1 --count 100
"""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import contests
import numpy as np
import pandas as pd
from benchmark import Workload, machine
from scipy.special import ndtri

MOST_TERMS, MOST_BYTES = 5_000, 4e9
FORMS: dict[str, Callable[[Any], Any]] = {
    "C": np.asarray,
    "Fortran": np.asfortranarray,
    "float32": np.float32,
    "frame": partial(pd.DataFrame, copy=True),
}
QUANTILES = {"normal": ndtri, "lognormal": lambda share: np.exp(ndtri(share))}


class Shape(NamedTuple):
    rows: int
    inputs: int
    degree: int
    targets: int
    kind: str
    form: str

    @property
    def terms(self) -> int:
        return math.comb(self.inputs + self.degree, self.degree)

    def data(self) -> tuple[Any, Any]:
        x, y = Workload(self.rows, self.inputs, self.degree, self.kind == "correlated").data()
        for part in np.array_split(x, 100) if self.kind in QUANTILES else ():
            part[:] = QUANTILES[self.kind]((part + 1) / 2)
        return FORMS[self.form](x), y if self.targets == 1 else y[:, None] ** np.arange(1, self.targets + 1)

    def __str__(self) -> str:
        size = f"{self.rows:>10,} × {self.inputs:<2} degree {self.degree:<2} {self.terms:>4} terms"
        return f"{size} {self.targets} y {self.kind:<10} {self.form:<7}"


class Group(NamedTuple):
    """The shapes of one contest. The limits keep its peer within a few seconds and the memory."""

    count: int
    values: float = 1e8  # the most rows × terms
    work: float = 3e10  # the most rows × terms²
    targets: int = 1  # of one shape in four
    rows: tuple[float, float] = (30, 1e7)
    least_terms: int = 2
    least_degree: int = 1
    most_terms: int = MOST_TERMS
    contest: str | None = None  # if it is not the group's name

    def shapes(self, seed: list[int]) -> Iterator[Shape]:
        random, (fewest, most) = np.random.default_rng(seed), self.rows
        while True:
            rows = int(fewest * (most / fewest) ** random.random())
            inputs, degree = int(51 ** random.random() ** 1.5), int(21 ** random.random())
            kinds = ([1, 1, 1, self.targets], ["uniform", "correlated", *QUANTILES], list(FORMS))
            shape = Shape(rows, inputs, degree, *(random.choice(each).item() for each in kinds))
            terms = min(self.most_terms, rows // 3, self.values / rows, (self.work / rows) ** 0.5)
            fits = 8 * rows * (inputs + shape.targets) <= MOST_BYTES
            fits &= (shape.kind, shape.form) != ("lognormal", "float32") or degree < 16  # or peers overflow
            if fits and self.least_terms <= shape.terms <= terms and degree >= self.least_degree:
                yield shape


GROUPS = {
    "fit": Group(60, targets=8),
    "estimator": Group(30, targets=8),
    "pool": Group(16, math.inf, 1e12, rows=(1e6, 1e8), least_terms=10, least_degree=2),
    # The two places where the margin is thinnest.
    "middling": Group(30, rows=(1e4, 3e4), most_terms=10, contest="fit"),
    "narrow": Group(16, rows=(1e6, 3e6), least_terms=10, least_degree=2, most_terms=21, contest="pool"),
    "predict": Group(20, targets=8),
    "module": Group(20, targets=8),
    "search": Group(12, 1e7, 1e9, least_degree=2),
    "inference": Group(12, 3e7),
    "huber": Group(12, 3e6),
    "adam": Group(12, 3e7, targets=8, rows=(1e4, 3e6)),
    "closed": Group(12),
    "command": Group(12, 5e7),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="group", help=", ".join(GROUPS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="shapes in each group")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(machine())
    for name in options.groups or GROUPS:
        group = GROUPS[name]
        contest = getattr(contests, group.contest or name)
        shapes = islice(group.shapes([options.seed, *name.encode()]), options.count or group.count)
        runs = (contest(*shape.data(), shape.degree).run(str(shape)) for shape in shapes)
        ratios = [ratio for ratio in runs if ratio is not None]
        spread = f"{min(ratios):.2f}× to {max(ratios):.1f}×, median {statistics.median(ratios):.1f}×"
        print(f"{name}: {spread}; {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} are slower\n")
