"""Times whole commands on large data, each with its accuracy and its peak resident memory (Linux).

python scripts/benchmark_large.py             # all of them: about twenty minutes, and 4 GB in TMPDIR
python scripts/benchmark_large.py csv workers --scale 0.1
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

REPEATS = 5
CSV_SHAPES = [(1, 10), (2, 4), (4, 3)]  # inputs and degree
POLYTORCH = ["-m", "polytorch"]
PEER = """
import json, sys
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

table = pd.read_csv(sys.argv[1])
y = table.pop("y")
design = PolynomialFeatures(int(sys.argv[2]), include_bias=False).fit_transform(table)
model = LinearRegression().fit(design, y)
rmse = (model.predict(design) - y).std(ddof=0)
print(json.dumps({"coefficients": model.coef_.tolist(), "rmse": rmse}), flush=True)
"""


class Timing(NamedTuple):
    seconds: float  # until the fit is printed
    until_exit: float
    megabytes: float  # of the largest process
    printed: dict[str, Any]

    def __str__(self) -> str:
        text = f"{self.seconds:7.2f} s, exit {self.until_exit:.2f} s {self.megabytes:6.0f} MB"
        text += f"   RMSE {self.printed['rmse']:.12f}"
        if "passes" not in self.printed:
            return text
        gap = self.printed["gap"]
        accuracy = f"at most {self.printed['gap_estimate']:.0e}" if gap is None else f"{gap:.0e}"
        return (
            f"{text}, gap {accuracy}, {self.printed['passes']:.1f} passes in {self.printed['seconds']:.2f} s"
        )


def timed(*arguments: object, **environment: str) -> Timing:
    """Python with these arguments, timed from its start."""
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # a checkout gets the bytecode that installed packages have
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        printed, seconds = process.stdout.readline(), time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return Timing(seconds, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, json.loads(printed))


def race(repeats: int, **commands: Callable[[], Timing]) -> None:
    """The median of each command, run in turns, and how many times faster it is than the last."""
    rounds = [[command() for command in commands.values()] for _ in range(repeats)]
    slowest = statistics.median_low(timings[-1].seconds for timings in rounds)
    for name, timings in zip(commands, zip(*rounds, strict=True), strict=True):
        median = statistics.median_low(timings)
        spread = f"{min(timings).seconds:.2f} to {max(timings).seconds:.2f} s"
        print(f"  {name:<10}{slowest / median.seconds:5.2f}× {median} ({spread})")


def write_rows(path: Path, rows: int, inputs: int, options: str) -> None:
    """Uniform inputs, and y = sin(2 Σx) plus normal noise. Another process, as peak memory is inherited."""
    names = [f"x{index}" for index in range(inputs)]
    draws = ", ".join(f"2 * random() - 1 AS {name}" for name in names)
    noise = "0.1 * sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random())"
    table = (
        f"SELECT *, sin(2 * ({' + '.join(names)})) + {noise} AS y FROM (SELECT {draws} FROM range({rows}))"
    )
    script = f"SET enable_progress_bar = false; SELECT setseed(0); COPY ({table}) TO '{path}' ({options})"
    subprocess.run([sys.executable, "-c", f"import duckdb; duckdb.execute({script!r})"], check=True)


def synthetic(folder: Path, rows: float, inputs: int, degree: int) -> list[object]:
    print(f"{int(rows):,} synthetic rows, {inputs} inputs, degree {degree}")
    data = {"synthetic": {"rows": int(rows), "inputs": inputs}}
    config = folder / "large.yaml"
    config.write_text(json.dumps({"output": str(folder), "data": data, "model": {"degree": degree}}))
    command = [*POLYTORCH, "train", config, "device=cpu", "--json"]
    timed(*command, "data.synthetic.rows=1e6")  # compiles, if the cache is cold
    return command


def fit(file: Path, degree: int, *options: str) -> Timing:
    settings = f"--target y --degree {degree} --device cpu --json".split()
    return timed(*POLYTORCH, "fit", file, "--output", file.parent, *settings, *options)


def billion(folder: Path, scale: float) -> None:
    print(" ", timed(*synthetic(folder, 1e9 * scale, 1, 10), "check=true"))


def parquet(folder: Path, scale: float) -> None:
    rows, parts = int(4.5e7 * scale), folder / "parts"
    write_rows(parts, rows, 8, "FORMAT parquet, FILE_SIZE_BYTES '500MB'")
    gigabytes = sum(file.stat().st_size for file in parts.iterdir()) / 1e9
    print(f"{rows:,} rows in {gigabytes:.1f} GB of Parquet, 8 inputs, degree 3\n ", fit(parts, 3, "--check"))


def workers(folder: Path, scale: float) -> None:
    rows = int(1e8 * scale)
    command = [*synthetic(folder, rows, 8, 4), "check=false"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    single = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    race(
        1,
        two=lambda: timed(*torchrun.split(), *command, **single),
        one=lambda: timed(*command, **single),
    )


def csv(folder: Path, scale: float) -> None:
    rows, file = int(1e7 * scale), folder / "rows.csv"
    for inputs, degree in CSV_SHAPES:
        write_rows(file, rows, inputs, "HEADER")
        print(f"{rows:,} rows in {file.stat().st_size / 1e6:.0f} MB of CSV, {inputs} inputs, degree {degree}")
        fit(file, degree)  # compiles, if the cache is cold
        race(
            REPEATS,
            checked=partial(fit, file, degree),
            unchecked=partial(fit, file, degree, "--no-check"),
            sklearn=partial(timed, "-c", PEER, file, degree),
        )


BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (billion, parquet, workers, csv)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", metavar="benchmark", help=", ".join(BENCHMARKS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    options = parser.parse_args()
    if unknown := set(options.benchmarks) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    for name in options.benchmarks or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder), options.scale)


if __name__ == "__main__":
    main()
