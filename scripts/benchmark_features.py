"""Times each feature beside its usual peer, on the headline workloads.

python scripts/benchmark_features.py              # every feature, about ten minutes
python scripts/benchmark_features.py module predict
"""

import argparse
import warnings

import contests
import numpy as np
from benchmark import WORKLOADS, Workload, machine

CURVE, SURFACE, WIDE = (WORKLOADS[name] for name in ("curve", "surface", "wide"))
SHORT_CURVE = CURVE._replace(rows=10**6)
LONG = Workload(4 * 10**7, 2, 3)  # too large for a converted copy to be kept
FEATURES = {
    "predict": [CURVE, SURFACE],
    "search": [SHORT_CURVE, Workload(10**6, 3, 6)],
    "inference": [SURFACE],
    "interval": [SHORT_CURVE, Workload(10**6, 4, 3)],
    "incomplete": [CURVE, SURFACE, LONG],
    "held_out": [CURVE, SURFACE, LONG],
    "mixed": [CURVE, SURFACE, LONG],
    "huber": [Workload(10**6, 1, 5), Workload(10**6, 4, 3)],
    "adam": [SHORT_CURVE, SURFACE],
    "closed": [CURVE, SURFACE, WIDE],
    "module": [CURVE._replace(rows=1024), SURFACE._replace(rows=1024), SHORT_CURVE, SURFACE],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="feature", help=", ".join(FEATURES))
    warnings.simplefilter("ignore")
    print(machine())
    for name in parser.parse_args().features or FEATURES:
        for workload in FEATURES[name]:
            x, y = workload.data()
            if name == "search":  # plants degree 4
                y += x[:, 0] ** 4 - x[:, -1] - np.sin(2 * x.sum(1))
            title = f"{name:<11}{workload.rows:>10,} × {workload.inputs:<2} degree {workload.degree:<2}"
            getattr(contests, name)(x, y, workload.degree).run(title)
