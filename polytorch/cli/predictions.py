"""From a saved run and a file to CSV on standard output, a batch at a time."""

import csv
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic_core import to_json
from torch import Tensor

from polytorch import prediction
from polytorch.data.columns import fold
from polytorch.data.files import open_inputs
from polytorch.data.settings import ReadSettings
from polytorch.data.source import Source
from polytorch.errors import InputError
from polytorch.experiment.config import CONFIG_FILE, load_config
from polytorch.experiment.folders import METRICS_FILE, written_since
from polytorch.result import Result

WRITTEN_ROWS = 65_536


def open_rows(result: Result, file: str, flags: dict[str, Any], as_trained: bool, weighted: bool) -> Source:
    """The run's reading options hold for its own table. In another, `skip` or `footer` could lose rows."""
    if result.run is not None and all((result.run / each).is_file() for each in (CONFIG_FILE, METRICS_FILE)):
        data, kept = load_config(result.run / CONFIG_FILE).data, set(ReadSettings.model_fields)
        same = data.path and Path(data.path).resolve() == Path(file).resolve() and not Path(file).is_fifo()
        rewritten = same and Path(file).is_file() and written_since(result.run, file)
        if same and (sheet := result.schema.sheet) is not None:
            same = fold(flags.get("sheet", sheet)) == fold(sheet)
            flags = flags if rewritten else {"sheet": sheet} | flags
        if same and rewritten and not as_trained:
            kept.remove("footer")  # rows may have been added since
            if data.skip and "skip" not in flags:
                raise InputError(
                    f"{file} has been written to since the fit, which skipped its first lines; "
                    f"add --skip {data.skip} if they are still there, or else --skip 0"
                )
        if as_trained or same:
            flags = data.model_dump(include=kept) | flags
    elif as_trained:
        raise InputError(f"--as-trained needs a run's folder, with its {CONFIG_FILE} and {METRICS_FILE}")
    return open_inputs(file, result.schema, ReadSettings.parse(flags), weighted)


def write_predictions(result: Result, source: Source) -> None:
    _write(result, ["prediction"], prediction.predict_batches(result, source))


def write_intervals(
    result: Result,
    source: Source,
    level: float,
    kind: Literal["prediction", "confidence"],
    weight: float | None,
) -> None:
    batches = prediction.interval_batches(result, source, level, kind, weight)
    _write(result, ["prediction", "lower", "upper"], (torch.stack(each, 2).flatten(1) for each in batches))


def _write(result: Result, figures: Sequence[str], batches: Iterable[Tensor]) -> None:
    """With several targets the columns are `prediction_<target>`, which is never a formula."""
    targets = result.schema.targets
    suffixes = [f"_{column.name}" for column in targets] if len(targets) > 1 else [""]
    for index, batch in enumerate(batches):
        if index == 0:  # not sooner, so that a refusal prints nothing
            header = [figure + suffix for suffix in suffixes for figure in figures]
            csv.writer(sys.stdout, lineterminator="\n").writerow(header)
        for start in range(0, len(batch), WRITTEN_ROWS):
            print(_lines(batch[start : start + WRITTEN_ROWS]))


def _lines(rows: Tensor) -> str:
    """JSON's numbers are the shortest that read back exactly, and its writer is far faster than `repr`."""
    if rows.shape[1] == 1:
        return to_json(rows[:, 0].tolist()).decode()[1:-1].replace(",", "\n")
    return to_json(rows.tolist()).decode()[2:-2].replace("],[", "\n")
