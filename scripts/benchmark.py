"""Times whole `polytorch.fit` calls beside other solvers, in one run, with the accuracy of each.

python scripts/benchmark.py                   # every workload, about ten minutes
python scripts/benchmark.py curve --scale 0.1
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_info

import polytorch
from polytorch.experiment.peers import PEERS, Array, Predict, fit_normal_equations

TOLERANCE = 1e-6
PEER_BYTES = 16e9
LONG_SECONDS = 2.0  # a solver slower than this is timed once
COLD_SECONDS = 15.0  # and past this with no warm-up; a virtual machine takes seconds over fresh memory
REST_SECONDS = 0.2  # lets the previous solver's idle threads stop spinning


class Workload(NamedTuple):
    rows: int
    inputs: int
    degree: int
    correlated: bool = False

    def data(self) -> tuple[Array, Array]:
        random = np.random.default_rng(0)
        x, y = np.empty((self.rows, self.inputs)), np.empty(self.rows)
        for start in range(0, self.rows, 100_000):  # in pieces, so that the peak memory is the data's
            part = x[start : start + 100_000]
            part[:] = random.uniform(-1, 1, part.shape)
            if self.correlated:
                part += 0.8 * random.uniform(-1, 1, (len(part), 1))
            y[start : start + 100_000] = np.sin(2 * part.sum(1)) + 0.1 * random.standard_normal(len(part))
        return x, y


WORKLOADS = {
    "curve": Workload(10**7, 1, 10),
    "surface": Workload(10**6, 8, 3),
    "surface-correlated": Workload(10**6, 8, 3, True),
    "wide": Workload(200_000, 10, 5),
    "wide-correlated": Workload(200_000, 10, 5, True),
}


def timed(call: Callable[[], Any], repeats: int = 9) -> tuple[list[float], Any]:
    """The seconds of each run after one to warm up, and the last answer."""
    seconds: list[float] = []
    time.sleep(REST_SECONDS)
    while len(seconds) <= repeats and sum(seconds[1:]) < 3 * LONG_SECONDS:
        started = time.perf_counter()
        answer = call()
        seconds.append(time.perf_counter() - started)
        if seconds[0] > COLD_SECONDS or min(seconds[1:], default=0) > LONG_SECONDS:
            return seconds[-1:], answer
    return seconds[1:], answer


def tuned_normal_equations(x: Array, y: Array, degree: int, threads: int) -> partial[Predict]:
    """With the chunk size that is quickest on the first rows."""
    head = max(len(x) // 10, 16_384)
    solve = partial(fit_normal_equations, degree=degree, threads=threads)
    sizes = (
        [4096, 8192]
        if math.comb(x.shape[1] + degree, degree) > 1000
        else [512, 1024, 2048, 4096, 8192, 16_384, 32_768]
    )
    best = min(sizes, key=lambda size: min(timed(partial(solve, x[:head], y[:head], chunk=size), 2)[0]))
    return partial(solve, x, y, chunk=best)


def compare(workload: Workload) -> list[dict[str, Any]]:
    x, y = workload.data()
    degree, threads = workload.degree, torch.get_num_threads()
    polytorch.fit(x, y, degree=degree)  # compiles, if the cache is cold
    seconds, exact = timed(partial(polytorch.closed_form, x, y, degree=degree), 3)
    optimal = exact.predict(x)

    def row(name: str, seconds: list[float], predict: Predict) -> dict[str, Any]:
        gap = float(np.linalg.norm(predict(x) - optimal) / np.linalg.norm(y - optimal))
        return {
            "solver": name,
            "seconds": statistics.median(seconds),
            "fastest": min(seconds),
            "slowest": max(seconds),
            "gap": gap,
        }

    rows = [row("polytorch.closed_form", seconds, exact.predict)]
    seconds, result = timed(partial(polytorch.fit, x, y, degree=degree))
    rows.insert(0, row("polytorch.fit", seconds, result.predict) | {"passes": result.passes})
    peers = {
        name: partial(peer.fit, x, y, degree)
        for name, peer in PEERS.items()
        if peer.available() and peer.bytes_needed(*workload[:3]) <= PEER_BYTES
    }
    peers["normal-equations"] = tuned_normal_equations(x, y, degree, 1)
    peers["normal-equations, thread pool"] = tuned_normal_equations(x, y, degree, threads)
    with warnings.catch_warnings(action="ignore"):
        rows += [row(name, *timed(call)) for name, call in peers.items()]
    return rows


def in_new_process(*arguments: str, **environment: str) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, check=True
    )
    return time.perf_counter() - started, done.stdout


def first_call(workload: Workload) -> dict[str, float]:
    """For a new process: the first fit's seconds and peak memory beyond the data, and later fits' seconds."""
    x, y = workload.data()
    fit = partial(polytorch.fit, x, y, degree=workload.degree)
    Path("/proc/self/clear_refs").write_text("5")
    before, started = peak_megabytes(), time.perf_counter()
    passes = fit().passes
    first = {"seconds": time.perf_counter() - started, "megabytes": peak_megabytes() - before}
    return first | {"passes": passes, "warm": statistics.median(timed(fit)[0])}


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def costs(name: str, scale: float) -> dict[str, float]:
    """What a warm call does not show: compiling, loading, memory, and the whole command with its check."""
    workload = scaled(name, scale)

    def child(factor: float, **environment: str) -> dict[str, float]:
        return json.loads(
            in_new_process(__file__, name, "--first-call", f"--scale={factor}", **environment)[1]
        )

    with tempfile.TemporaryDirectory() as folder:
        cold, cached = child(scale, NUMBA_CACHE_DIR=folder), child(scale, NUMBA_CACHE_DIR=folder)
        table = Path(folder) / "data.npy"
        np.save(table, np.column_stack(workload.data()))
        command = [
            "-m",
            "polytorch",
            "fit",
            str(table),
            "--target=-1",
            f"--degree={workload.degree}",
            "--check",
        ]
        seconds = min(in_new_process(*command, f"--output={folder}")[0] for _ in range(2))
    larger = child(10 * scale)
    return {
        "first call, compiling (s)": cold["seconds"],
        "first call, cached (s)": cached["seconds"],
        "whole command with check (s)": seconds,
        "memory (MB)": cached["megabytes"],
        "memory at ten times the rows (MB)": larger["megabytes"],
        "time at ten times the rows (×)": larger["warm"] / cached["warm"],
        "passes at ten times the rows": larger["passes"],
    }


def scaled(name: str, scale: float) -> Workload:
    return WORKLOADS[name]._replace(rows=int(WORKLOADS[name].rows * scale))


def machine() -> str:
    blas = {f"{each['internal_api']} {each.get('architecture', '')}".strip() for each in threadpool_info()}
    return (
        f"{platform.machine()}, {torch.get_num_threads()} threads, Python {platform.python_version()}, "
        f"torch {torch.__version__}, NumPy {np.__version__}, {', '.join(sorted(blas))}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    parser.add_argument(
        "--costs", action="store_true", help="compile time, memory and whole commands (Linux)"
    )
    parser.add_argument("--first-call", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        return print(json.dumps(first_call(scaled(options.workloads[0], options.scale))))

    print(machine())
    for name in options.workloads or WORKLOADS:
        workload = scaled(name, options.scale)
        print(
            f"\n{name}: {workload.rows:,} rows, {workload.inputs} inputs, degree {workload.degree}",
            flush=True,
        )
        if options.costs:
            print(
                "\n".join(f"  {label:<36}{value:8.2f}" for label, value in costs(name, options.scale).items())
            )
            continue
        ours, *others = compare(workload)
        for row in (ours, *others):
            spread = f"({row['fastest']:.4f} to {row['slowest']:.4f})"
            ratio = f"{row['seconds'] / ours['seconds']:7.1f}×" if row["gap"] < TOLERANCE else "  inexact"
            note = f"{ours['passes']:7.1f} passes" if row is ours else ratio
            print(f"  {row['solver']:<31}{row['seconds']:9.4f} s {spread:<22} gap {row['gap']:.0e} {note}")


if __name__ == "__main__":
    main()
