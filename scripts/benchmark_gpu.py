"""Time polytorch on a GPU against the fastest other ways to the same accuracy. See docs/gpu.md.

python scripts/benchmark_gpu.py                  # the full sizes, for a card with 40 GB or more
python scripts/benchmark_gpu.py --device cpu     # tiny sizes, to try the script itself
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import polytorch
from polytorch.errors import ConvergenceWarning
from polytorch.experiment.peers import fill_monomials
from polytorch.kernels import choose_kernels
from polytorch.kernels.rows import Rows

Predict = Callable[[Tensor], Tensor]
Solver = Callable[[Tensor, Tensor, int], Predict]
Record = dict[str, Any]

GAP = 1e-6
CURVE_SECONDS, ROOFLINE_SHARE, ADAM_SPEED_UP = 0.05, 0.5, 5
ADAM_ROWS, ADAM_BATCH, ADAM_EPOCHS = 10**7, 4096, 3


class Workload(NamedTuple):
    rows: int
    inputs: int
    degree: int
    speed_up: float  # the target, over the fastest accurate peer
    correlated: bool = False
    dtype: torch.dtype = torch.float64


WORKLOADS = {
    "curve": Workload(10**9, 1, 10, 5, dtype=torch.float32),
    "surface": Workload(10**8, 8, 3, 5),
    "surface-correlated": Workload(10**8, 8, 3, 3, correlated=True),
    "wide": Workload(10**7, 10, 5, 20),
    "wide-correlated": Workload(10**7, 10, 5, 10, correlated=True),
}
TINY = {"curve": {"rows": 200_000}, "surface": {"rows": 40_000}, "wide": {"rows": 30_000, "degree": 3}}


def draw(workload: Workload, device: torch.device) -> tuple[Tensor, Tensor]:
    """x by rows, as users hold it, and y."""
    generator = torch.Generator(device).manual_seed(0)
    empty = partial(torch.empty, dtype=workload.dtype, device=device)
    x = empty(workload.rows, workload.inputs).uniform_(-1, 1, generator=generator)
    if workload.correlated:
        x += empty(workload.rows, 1).uniform_(-0.8, 0.8, generator=generator)
    return x, x.sum(1).mul_(2).sin_().add_(empty(workload.rows).normal_(0, 0.1, generator=generator))


def timed(work: Callable[[], Any], device: torch.device, repeats: int) -> tuple[Any, Record]:
    """What `work` returns, and its time: on the first call, and the median and range of the later ones."""
    times = []
    for _ in range(1 + repeats):
        torch.get_device_module(device).synchronize(device)
        started = time.perf_counter()
        outcome = work()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - started)
    first, *later = times
    return outcome, {"seconds": statistics.median(later), "range": [min(later), max(later)], "first": first}


# The peers. Their design matrices are (terms, rows) in float64.


def monomials(x: Tensor, degree: int, spare: int = 0) -> Tensor:
    """With `spare` rows left over at the end."""
    out = x.new_empty(math.comb(x.shape[1] + degree, degree) + spare, len(x), dtype=torch.float64)
    fill_monomials(out, x, degree, torch.mul)
    return out


def gram(augmented: Tensor, pieces: int) -> Tensor:
    """A batch of shorter products fills the card better where there are few terms."""
    batch = augmented.unflatten(1, (pieces, -1)).transpose(0, 1)
    return (batch @ batch.mT).sum(0) if pieces > 1 else augmented @ augmented.T


def eager_products(x: Tensor, y: Tensor, degree: int, pieces: int) -> Tensor:
    augmented = monomials(x, degree, spare=1)
    augmented[-1] = y
    return gram(augmented, pieces)


@torch.compile(dynamic=False)
def compiled_products(x: Tensor, y: Tensor, degree: int, pieces: int) -> Tensor:
    """The same without writes in place, which the compiler fuses badly."""
    columns = x.T.double()
    layer = list(columns.split(1))
    parts = [torch.ones_like(layer[0]), *layer]
    for _ in range(degree - 1):
        layer = [torch.cat(layer[at:]) * columns[at] for at in range(len(columns))]
        parts += layer
    return gram(torch.cat([*parts, y.double()[None]]), pieces)


def normal_equations(
    x: Tensor, y: Tensor, degree: int, chunk: int, pieces: int, products: Callable = eager_products
) -> Predict:
    whole = len(x) - len(x) % chunk
    total = eager_products(x[whole:], y[whole:], degree, 1)
    for start in range(0, whole, chunk):
        total += products(x[start : start + chunk], y[start : start + chunk], degree, pieces)
    weights = torch.linalg.solve(total[:-1, :-1], total[:-1, -1])
    return lambda new: weights @ monomials(new, degree)


def best_chunking(x: Tensor, y: Tensor, degree: int, terms: int) -> tuple[int, int]:
    def seconds_per_row(chunk: int, pieces: int) -> float:
        work = partial(eager_products, x[:chunk], y[:chunk], degree, pieces)
        return timed(work, x.device, 3)[1]["seconds"] / chunk

    sizes = {min(2**power // terms, len(x)) // 256 * 256 for power in (22, 25, 27, 29)}
    choices = product(sizes, (1, 16, 256) if terms < 1000 else (1,))
    return min(choices, key=lambda choice: seconds_per_row(*choice))


def torch_lstsq(x: Tensor, y: Tensor, degree: int) -> Predict:
    weights = torch.linalg.lstsq(monomials(x, degree).T, y.double()[:, None], driver="gels").solution[:, 0]
    return lambda new: weights @ monomials(new, degree)


def cupy_polyfit(x: Tensor, y: Tensor, degree: int) -> Predict:
    import cupy

    with cupy.cuda.Device(x.device.index):
        falling = cupy.polyfit(cupy.from_dlpack(x[:, 0].double()), cupy.from_dlpack(y.double()), degree)
        weights = torch.from_dlpack(falling.copy()).flip(0)
    return lambda new: weights @ monomials(new, degree)


def peers(x: Tensor, y: Tensor, degree: int, terms: int) -> Iterator[tuple[str, Solver, int]]:
    """Each with the number of rows that it can hold."""
    chunk, pieces = best_chunking(x, y, degree, terms)
    chunked = partial(normal_equations, chunk=chunk, pieces=pieces)
    yield "normal equations", chunked, len(x)
    yield "normal equations, compiled", partial(chunked, products=compiled_products), len(x)
    held = len(x)
    if x.is_cuda:  # room for five design matrices, within cuSOLVER's 32-bit sizes
        torch.cuda.empty_cache()
        held = min(held, torch.cuda.mem_get_info(x.device)[0] // (40 * terms), 2**30 // terms)
    yield "torch.linalg.lstsq", torch_lstsq, held
    if x.is_cuda and x.shape[1] == 1 and find_spec("cupy"):
        yield "cupy.polyfit", cupy_polyfit, held


def plain_adam(design: Tensor, y: Tensor) -> torch.nn.Linear:
    """The textbook loop, spared the cost of building its design matrix."""
    model = torch.nn.Linear(design.shape[1], 1, device=design.device, dtype=design.dtype)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(ADAM_EPOCHS):
        for batch in torch.randperm(len(y), device=y.device).split(ADAM_BATCH):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(design[batch])[:, 0], y[batch]).backward()
            optimizer.step()
    return model


# The measurements


def predictor(result: polytorch.Result, device: torch.device) -> Predict:
    """Through the module, in plain torch, so that no kernel judges its own work."""
    model = result.model.to(device)
    return lambda x: model(x.double())


@torch.no_grad()
def measure_gap(predict: Predict, exact: polytorch.Result, x: Tensor, y: Tensor) -> float:
    optimal, size = predictor(exact, x.device), 2**25 // exact.terms
    sums = x.new_zeros(2, dtype=torch.float64)
    for rows, targets in zip(x.split(size), y.split(size), strict=True):
        sums += (torch.stack([predict(rows), targets.double()]) - optimal(rows)).square().sum(1)
    return float(sums[0] / sums[1]) ** 0.5


def measure_roofline(device: torch.device) -> Record:
    """The bytes per second of a plain read, and the operations per second of a large product."""
    values, side = (2**29, 8192) if device.type == "cuda" else (2**24, 1024)
    block = torch.ones(values, dtype=torch.float64, device=device)
    roofline = {"bytes": block.nbytes / min(timed(block.sum, device, 5)[1]["range"])}
    for name in ("float64", "float32"):
        square = torch.rand(side, side, dtype=getattr(torch, name), device=device)
        roofline[name] = 2 * side**3 / min(timed(partial(torch.mm, square, square), device, 3)[1]["range"])
    return roofline


def measure_passes(result: polytorch.Result, rows: Rows, roofline: Record) -> Iterator[Record]:
    """A pass must read the data once, and do four operations per row and term."""
    device, model = rows.x.device, result.model
    kernels = choose_kernels(device, len(rows), result.terms)(model.basis(device))
    weights = model.stacked_weights().to(device)
    for name in ("float64", "float32"):
        _, times = timed(partial(kernels.gradient, rows, weights, getattr(torch, name)), device, 5)
        reading = (rows.x.nbytes + rows.y.nbytes) / roofline["bytes"]
        share = max(reading, 4 * len(rows) * result.terms / roofline[name]) / times["seconds"]
        verdict = judged(share >= ROOFLINE_SHARE, f"{ROOFLINE_SHARE:.0%}")
        yield times | {"what": f"one pass in {name}", "note": f"{share:.0%} of the roofline; {verdict}"}


def measure_workload(
    workload: Workload, device: torch.device, roofline: Record, repeats: int
) -> Iterator[Record]:
    x, y = draw(workload, device)
    settings = {"degree": workload.degree, "device": str(device)}
    fits: dict[int, tuple[polytorch.Result, polytorch.Result, Record]] = {}

    def fit_on(rows: int) -> Record:
        result, times = timed(partial(polytorch.fit, x[:rows], y[:rows], **settings), device, repeats)
        exact = polytorch.closed_form(x[:rows], y[:rows], **settings)
        gap = measure_gap(predictor(result, device), exact, x[:rows], y[:rows])
        note = f"{result.backend}, {result.passes:.1f} passes, first call {times['first']:.1f} s"
        fits[rows] = result, exact, times | {"what": "polytorch.fit", "rows": rows, "gap": gap, "note": note}
        return fits[rows][2]

    yield (ours := fit_on(len(x)))
    result, speed_ups = fits[len(x)][0], []
    yield from measure_passes(result, Rows(x, y[:, None]), roofline)
    for name, solver, rows in peers(x, y, workload.degree, result.terms):
        if rows not in fits:
            yield fit_on(rows)
        _, exact, beside = fits[rows]
        try:
            predict, times = timed(partial(solver, x[:rows], y[:rows], workload.degree), device, repeats)
        except Exception as error:  # the other figures are still worth having
            yield {"what": name, "rows": rows, "note": f"failed: {error!r:.200}"}
            continue
        gap, ratio = measure_gap(predict, exact, x[:rows], y[:rows]), times["seconds"] / beside["seconds"]
        speed_ups += [ratio] * (gap < GAP)
        yield times | {"what": name, "rows": rows, "gap": gap, "note": f"{ratio:.1f}× polytorch's time"}

    accurate = all(record["gap"] < GAP for *_, record in fits.values())
    least = min(speed_ups, default=math.nan)
    verdict = judged(accurate and least >= workload.speed_up, f"{workload.speed_up}×")
    yield {"what": "speed-up", "note": f"{least:.1f}× over the closest peer within the gap; {verdict}"}
    if workload.inputs == 1:
        yield {
            "what": "time",
            "note": judged(accurate and ours["seconds"] < CURVE_SECONDS, f"{CURVE_SECONDS} s"),
        }


def measure_adam(workload: Workload, device: torch.device, repeats: int) -> Iterator[Record]:
    """polytorch's time is that of whole fits, with their scaling and their checks after each epoch."""
    x, y = draw(workload._replace(rows=min(workload.rows, ADAM_ROWS)), device)
    settings = {"degree": workload.degree, "device": str(device)}
    exact = polytorch.closed_form(x, y, **settings)
    settings |= {"optimizer": "adam", "batch_size": ADAM_BATCH, "epochs": ADAM_EPOCHS, "tolerance": 1e-12}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result, ours = timed(partial(polytorch.fit, x, y, **settings), device, repeats)
    gap = measure_gap(predictor(result, device), exact, x, y)
    yield ours | {"what": f"polytorch, {ADAM_EPOCHS} epochs", "rows": len(x), "gap": gap}

    design = monomials(x, workload.degree)[1:].T.contiguous()
    deviation, mean = torch.std_mean(design, dim=0)
    model, plain = timed(partial(plain_adam, design.sub_(mean).div_(deviation), y), device, repeats)
    gap = measure_gap(
        lambda new: model((monomials(new, workload.degree)[1:].T - mean) / deviation)[:, 0], exact, x, y
    )
    ratio = plain["seconds"] / ours["seconds"]
    note = f"{ratio:.1f}× polytorch's time; {judged(ratio >= ADAM_SPEED_UP, f'{ADAM_SPEED_UP}×')}"
    yield plain | {"what": f"plain loop, {ADAM_EPOCHS} epochs", "rows": len(x), "gap": gap, "note": note}


def judged(met: bool, target: str) -> str:
    return f"target of {target} {'met' if met else 'MISSED'}"


def show(record: Record) -> None:
    low, high = record.get("range", (0, 0))
    cells = [
        record["workload"],
        record["what"],
        f"{record['rows']:,}" if "rows" in record else "",
        f"{1e3 * record['seconds']:,.1f} ({1e3 * low:,.1f} to {1e3 * high:,.1f})" if high else "",
        f"{record['gap']:.0e}" if "gap" in record else "",
        record.get("note", ""),
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    names = [*WORKLOADS, "adam"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the rows, for a smaller card")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file for the same figures")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU here; --device cpu tries the script on tiny sizes")
    device = torch.empty(0, device=options.device).device
    on_gpu = device.type == "cuda"

    card = torch.cuda.get_device_name(device) if on_gpu else "CPU (tiny sizes; the targets are a GPU's)"
    roofline = measure_roofline(device)
    report = {"card": card, "torch": torch.__version__, "roofline": roofline, "records": []}
    print(
        f"{card}, torch {torch.__version__}: reads {roofline['bytes'] / 1e9:,.0f} GB/s, and multiplies at "
        f"{roofline['float64'] / 1e9:,.0f} GFLOP/s in float64 and "
        f"{roofline['float32'] / 1e9:,.0f} in float32\n\n"
        "| workload | what | rows | ms: median (range) | gap | |\n| --- | --- | --- | --- | --- | --- |"
    )
    for name in options.only:
        sized = "surface" if name == "adam" else name
        workload = WORKLOADS[sized]._replace(**({} if on_gpu else TINY[sized.removesuffix("-correlated")]))
        workload = workload._replace(rows=int(workload.rows * options.scale))
        if name == "adam":
            records = measure_adam(workload, device, options.repeats)
        else:
            records = measure_workload(workload, device, roofline, options.repeats)
        for record in records:
            report["records"].append({"workload": name} | record)
            show(report["records"][-1])
            if options.json:
                options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # empty, so that first calls include their compilation
        os.environ["TRITON_CACHE_DIR"] = cache
        main()
