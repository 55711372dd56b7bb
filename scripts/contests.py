"""Each feature beside its usual peer, on any data. The benchmarks choose the data."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import benchmark_large
import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from benchmark import LONG_SECONDS, timed, tuned_normal_equations
from sklearn.linear_model import HuberRegressor, LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import polytorch
from polytorch.experiment.peers import fill_monomials, fit_numpy, monomials
from polytorch.sklearn import PolynomialRegressor

ROUNDS, QUICK_ROUNDS, QUICK_SECONDS = 3, 7, 0.03
CHECKED_ROWS = 100_000


class Contest(NamedTuple):
    ours: Callable[[], Any]
    peer: str
    theirs: Callable[[], Any]
    accuracy: Callable[[Any, Any], str]  # from the two answers

    def run(self, title: str) -> float | None:
        """Print the medians, and return how many times faster polytorch is, unless the peer fails."""
        self.ours()  # compiles, if the cache is cold
        mine, other, repeats = [], [], 3
        for done in range(1, QUICK_ROUNDS + 1):  # in turns, as the machine's speed drifts
            a, answer = timed(self.ours, repeats)
            try:
                b, reference = timed(self.theirs, repeats)
            except ValueError as error:
                print(f"{title}  {self.peer} failed: {str(error).splitlines()[0]}", flush=True)
                return None
            quick = max(map(statistics.median, (a, b))) < QUICK_SECONDS
            mine, other, repeats = mine + a, other + b, 15 if quick else 3
            if max(a + b) > LONG_SECONDS or (done >= ROUNDS and not quick):
                break
        a, b = statistics.median(mine), statistics.median(other)
        times = f"{1e3 * a:10.3f} ms  {self.peer:<17}{1e3 * b:10.3f} ms {b / a:7.2f}×"
        print(f"{title}{times}  {self.accuracy(answer, reference)}", flush=True)
        return b / a


def differ(a: Any, b: Any) -> str:
    return f"differ by {np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b):.0e}"


def errors(x: Any, y: Any, *models: Any) -> str:
    """Of the first rows, for models or their prediction functions."""
    predictions = (getattr(model, "predict", model)(x[:CHECKED_ROWS]) for model in models)
    return "MSE " + " and ".join(f"{np.mean((each - y[:CHECKED_ROWS]) ** 2):.6g}" for each in predictions)


def pipeline(degree: int, linear: Any = None) -> Any:
    return make_pipeline(
        PolynomialFeatures(degree, include_bias=False, order="F"), linear or LinearRegression()
    )


def fit(x: Any, y: Any, degree: int) -> Contest:
    ours = partial(polytorch.fit, x, y, degree=degree)
    return Contest(ours, "scikit-learn", lambda: pipeline(degree).fit(x, y), partial(errors, x, y))


def estimator(x: Any, y: Any, degree: int) -> Contest:
    return fit(x, y, degree)._replace(ours=lambda: PolynomialRegressor(degree=degree).fit(x, y))


def pool(x: Any, y: Any, degree: int, threads: int | None = None) -> Contest:
    """`fit`, against the normal equations on a thread pool."""
    solve = tuned_normal_equations(np.asarray(x), y, degree, threads or torch.get_num_threads())
    accuracy = partial(errors, np.asarray(x), y)
    return fit(x, y, degree)._replace(peer="normal equations", theirs=solve, accuracy=accuracy)


def incomplete(x: Any, y: Any, degree: int) -> Contest:
    """One row in 1,000 lacks its target. The peer copies the others first."""
    solve, holed = tuned_normal_equations(x, y, degree, torch.get_num_threads()), y.copy()
    holed[::1000] = np.nan

    def theirs() -> Any:
        kept = np.flatnonzero(~np.isnan(x @ np.ones(x.shape[1]) + holed))
        return solve.func(x.take(kept, 0), holed.take(kept), **solve.keywords)

    ours = partial(polytorch.fit, x, holed, degree=degree, missing="drop")
    return Contest(ours, "normal equations", theirs, partial(errors, x, y))


def held_out(x: Any, y: Any, degree: int) -> Contest:
    """A fifth of the rows are for validation. The peer is given a mask, and copies both parts."""
    solve = tuned_normal_equations(x, y, degree, torch.get_num_threads())
    held = np.random.default_rng(0).random(len(x)) < 0.2

    def theirs() -> float:
        kept, others = np.flatnonzero(~held), np.flatnonzero(held)
        model = solve.func(x.take(kept, 0), y.take(kept), **solve.keywords)
        return np.mean((model(x.take(others, 0)) - y.take(others)) ** 2)

    ours = partial(polytorch.fit, x, y, degree=degree, validation=0.2)
    return Contest(
        ours, "normal equations", theirs, lambda a, b: f"MSE {a.validation_rmse**2:.3g} and {b:.3g}"
    )


def mixed(x: Any, y: Any, degree: int) -> Contest:
    """A frame whose first column is in float32, so that it is no single array."""
    frame = pd.DataFrame(x, copy=True).astype({0: np.float32})
    solve = tuned_normal_equations(np.asfortranarray(x), y, degree, torch.get_num_threads())
    return fit(frame, y, degree)._replace(
        peer="normal equations",
        theirs=lambda: solve.func(frame.to_numpy(np.float64), y, **solve.keywords),
        accuracy=partial(errors, x, y),
    )


def closed(x: Any, y: Any, degree: int) -> Contest:
    """`closed_form`, against the normal equations on the threads of BLAS."""
    return pool(x, y, degree, threads=1)._replace(ours=partial(polytorch.closed_form, x, y, degree=degree))


def predict(x: Any, y: Any, degree: int) -> Contest:
    ours, rows = partial(polytorch.fit(x, y, degree=degree).predict, x), np.asarray(x)
    if rows.shape[1] == y.ndim == 1:
        return Contest(ours, "NumPy", partial(fit_numpy(rows.astype(float), y, degree), rows), differ)
    return Contest(ours, "scikit-learn", partial(pipeline(degree).fit(x, y).predict, x), differ)


def search(x: Any, y: Any, degree: int) -> Contest:
    grid = GridSearchCV(pipeline(1), {"polynomialfeatures__degree": range(1, degree + 1)})
    return Contest(
        partial(polytorch.fit, x, y, degree="auto", max_degree=degree),
        "GridSearchCV",
        partial(grid.fit, x, y),
        lambda a, b: f"degrees {a.degree} and {b.best_index_ + 1}",
    )


def inference(x: Any, y: Any, degree: int) -> Contest:
    return Contest(
        lambda: list(polytorch.fit(x, y, degree=degree, inference=True).standard_errors().values()),
        "statsmodels",
        lambda: sm.OLS(y, monomials(np.asarray(x), degree).T, hasconst=True).fit(method="qr").bse,
        differ,
    )


def interval(x: Any, y: Any, degree: int) -> Contest:
    fitted = sm.OLS(y, monomials(x, degree).T, hasconst=True).fit(method="qr")
    return Contest(
        partial(polytorch.fit(x, y, degree=degree, inference=True).interval, x),
        "statsmodels",
        lambda: fitted.get_prediction(monomials(x, degree).T).conf_int(obs=True).T,
        differ,
    )


def huber(x: Any, y: Any, degree: int) -> Contest:
    """One row in 20 is an outlier. The errors are those without them."""
    spoiled = y + 5 * (np.arange(len(y)) % 20 == 0)
    return Contest(
        partial(polytorch.fit, x, spoiled, degree=degree, loss="huber"),
        "HuberRegressor",
        partial(pipeline(degree, HuberRegressor(alpha=0, max_iter=1000)).fit, x, spoiled),
        partial(errors, x, y),
    )


def adam(x: Any, y: Any, degree: int) -> Contest:
    """One epoch in batches of 1,024. The peer's features are expanded beforehand."""
    design = torch.from_numpy(monomials(np.asarray(x), degree)[1:].T.copy())
    targets = torch.from_numpy(y.reshape(len(y), -1))

    def loop() -> float:
        layer = torch.nn.Linear(design.shape[1], targets.shape[1], dtype=torch.float64)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.01, fused=True)
        for batch in torch.randperm(len(design)).split(1024):
            optimizer.zero_grad()
            predictions = layer(design.index_select(0, batch))
            torch.nn.functional.mse_loss(predictions, targets.index_select(0, batch)).backward()
            optimizer.step()
        return float((layer(design).detach() - targets).square().mean())

    return Contest(
        partial(polytorch.fit, x, y, degree=degree, optimizer="adam", batch_size=1024, epochs=1),
        "plain torch",
        loop,
        lambda a, b: f"MSE {np.mean(np.square(a.rmse)):.4g} and {b:.4g}",
    )


def module(x: Any, y: Any, degree: int) -> Contest:
    """One step's loss and gradient under autograd. The peer expands plain powers for a linear layer."""
    x, y = torch.tensor(np.asarray(x)), torch.from_numpy(y.reshape(len(y), -1))
    result = polytorch.fit(x, y, degree=degree)
    coefficients = torch.tensor(result.expansion.coefficients)
    layer = torch.nn.Linear(len(coefficients) - 1, y.shape[1], dtype=x.dtype)
    layer.load_state_dict({"bias": coefficients[0], "weight": coefficients[1:].T})

    def plain(x: torch.Tensor) -> torch.Tensor:
        design = x.new_empty(len(coefficients), len(x))
        fill_monomials(design, x, degree, torch.mul)
        return layer(design[1:].T)

    targets = y.to(x.dtype)

    def step(model: Callable[..., torch.Tensor]) -> float:
        (loss := torch.nn.functional.mse_loss(model(x), targets)).backward()
        return loss.item()

    return Contest(partial(step, result.model.to(x.dtype)), "plain torch", partial(step, plain), differ)


def command(x: Any, y: Any, degree: int) -> Contest:
    """From a CSV file to the program's exit, with the check and the run's folder."""
    folder = tempfile.TemporaryDirectory()  # it goes when the contest does
    pd.DataFrame(np.asarray(x)).add_prefix("x").assign(y=y).to_csv(Path(folder.name, "rows.csv"), index=False)
    return Contest(
        lambda: benchmark_large.fit(Path(folder.name, "rows.csv"), degree),
        "pandas, sklearn",
        lambda: benchmark_large.timed("-c", benchmark_large.PEER, Path(folder.name, "rows.csv"), degree),
        lambda *both: " and ".join(
            f"RMSE {each.printed['rmse']:.6g} printed at {each.seconds:.2f} s" for each in both
        ),
    )
