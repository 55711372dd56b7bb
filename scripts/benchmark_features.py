"""Times each feature beside its usual peer.

python scripts/benchmark_features.py              # every feature, about five minutes
python scripts/benchmark_features.py module predict
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import statsmodels.api as sm
import torch
from benchmark import WORKLOADS, Workload, machine, timed
from sklearn.linear_model import HuberRegressor, LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import polytorch
from polytorch.experiment.peers import PEERS, fill_monomials, fit_normal_equations, monomials


def race(
    title: str,
    ours: Callable[[], Any],
    peer: str,
    theirs: Callable[[], Any],
    agreement: Callable[[Any, Any], str],
) -> None:
    (mine, answer), (other, reference) = timed(ours), timed(theirs, 5)
    a, b = statistics.median(mine), statistics.median(other)
    print(
        f"{title:<46}{a:9.5f} s  {peer:<22}{b:9.5f} s {b / a:7.1f}×  {agreement(answer, reference)}",
        flush=True,
    )


def differ(a: Any, b: Any) -> str:
    return f"differ by {np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b):.0e}"


def pipeline(degree: int, linear: Any = None) -> Any:
    return make_pipeline(
        PolynomialFeatures(degree, include_bias=False, order="F"), linear or LinearRegression()
    )


def predict() -> None:
    for name, peer in (("curve", "numpy"), ("surface", "sklearn")):
        x, y = WORKLOADS[name].data()
        result, theirs = (
            polytorch.fit(x, y, degree=WORKLOADS[name].degree),
            PEERS[peer].fit(x, y, WORKLOADS[name].degree),
        )
        race(f"predict, {name}", partial(result.predict, x), peer, partial(theirs, x), differ)


def degree() -> None:
    for inputs, highest in ((1, 10), (3, 6)):
        x, y = Workload(10**6, inputs, highest).data()
        y = y - np.sin(2 * x.sum(1)) + x[:, 0] ** 4 - x[:, -1]
        search = GridSearchCV(pipeline(1), {"polynomialfeatures__degree": range(1, highest + 1)})
        auto = partial(polytorch.fit, x, y, degree="auto", max_degree=highest)
        title = f"degree auto to {highest}, 1e6 rows, {inputs} inputs"
        race(
            title,
            auto,
            "GridSearchCV",
            partial(search.fit, x, y),
            lambda a, b: f"degrees {a.degree} and {b.best_index_ + 1}, planted 4",
        )
        race(
            title,
            auto,
            f"one fit at degree {highest}",
            partial(polytorch.fit, x, y, degree=highest),
            lambda a, b: differ(a.rmse, b.rmse),
        )


def inference() -> None:
    x, y = WORKLOADS["surface"].data()
    race(
        "standard errors, surface",
        lambda: list(polytorch.fit(x, y, degree=3, inference=True).standard_errors().values()),
        "statsmodels",
        lambda: sm.OLS(y, monomials(x, 3).T, hasconst=True).fit(method="qr").bse,
        differ,
    )


def huber() -> None:
    for inputs, order in ((1, 5), (4, 3)):
        x, y = Workload(10**6, inputs, order).data()
        y[::20] += 5
        race(
            f"Huber, 1e6 rows, {inputs} inputs, degree {order}",
            partial(polytorch.fit, x, y, degree=order, loss="huber"),
            "HuberRegressor",
            partial(pipeline(order, HuberRegressor(alpha=0, max_iter=1000)).fit, x, y),
            lambda a, b, x=x: differ(a.predict(x), b.predict(x)),
        )


def adam() -> None:
    for name in ("curve", "surface"):
        workload = WORKLOADS[name]._replace(rows=10**6)
        x, y = workload.data()
        design, targets = (
            torch.from_numpy(monomials(x, workload.degree)[1:].T.copy()),
            torch.from_numpy(y)[:, None],
        )

        def loop(design: torch.Tensor = design, targets: torch.Tensor = targets) -> float:
            layer = torch.nn.Linear(design.shape[1], 1, dtype=torch.float64)
            optimizer = torch.optim.Adam(layer.parameters(), lr=0.01, fused=True)
            for batch in torch.randperm(len(design)).split(1024):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(
                    layer(design.index_select(0, batch)), targets.index_select(0, batch)
                ).backward()
                optimizer.step()
            return float((layer(design).detach() - targets).square().mean().sqrt())

        ours = partial(
            polytorch.fit, x, y, degree=workload.degree, optimizer="adam", batch_size=1024, epochs=1
        )
        race(
            f"one Adam epoch, {name}, 1e6 rows",
            ours,
            "plain torch loop",
            loop,
            lambda a, b: f"RMSE {a.rmse:.4f} and {b:.4f}",
        )


def closed() -> None:
    for name in ("curve", "surface", "wide"):
        (x, y), order = WORKLOADS[name].data(), WORKLOADS[name].degree
        ours, theirs = (
            partial(polytorch.closed_form, x, y, degree=order),
            partial(fit_normal_equations, x, y, order),
        )
        race(
            f"closed_form, {name}",
            ours,
            "normal equations",
            theirs,
            lambda a, b, x=x: differ(a.predict(x), b(x)),
        )


def module() -> None:
    """One step's loss and gradient under autograd. The peer expands plain powers for a linear layer."""
    for workload in (
        Workload(1024, 1, 10),
        Workload(1024, 8, 3),
        Workload(10**6, 1, 10),
        WORKLOADS["surface"],
    ):
        x, y = map(torch.from_numpy, workload.data())
        result = polytorch.fit(x, y, degree=workload.degree)
        ours, coefficients = (
            result.model,
            torch.tensor(list(result.coefficients().values()), dtype=torch.float64),
        )
        layer = torch.nn.Linear(len(ours.terms) - 1, 1, dtype=torch.float64)
        layer.load_state_dict({"bias": coefficients[:1], "weight": coefficients[None, 1:]})

        def plain(x: torch.Tensor, layer: Any = layer, order: int = workload.degree) -> torch.Tensor:
            design = x.new_empty(layer.in_features + 1, len(x))
            fill_monomials(design, x, order, torch.mul)
            return layer(design[1:].T)[:, 0]

        def step(model: Callable[..., torch.Tensor], x: torch.Tensor = x, y: torch.Tensor = y) -> float:
            (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
            return loss.item()

        title = f"autograd, {workload.rows:,} × {workload.inputs}, degree {workload.degree}"
        race(title, partial(step, ours), "plain torch", partial(step, plain), differ)


FEATURES = {each.__name__: each for each in (predict, degree, inference, huber, adam, closed, module)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="feature", help=", ".join(FEATURES))
    warnings.simplefilter("ignore")
    print(machine())
    for feature in parser.parse_args().features or FEATURES:
        FEATURES[feature]()
