"""Which columns of a table are the inputs, the targets and the weight."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import numpy as np

from polytorch.data.columns import (
    GARBLED,
    SET_ENCODING,
    describe,
    find,
    find_each,
    fold,
    kind_of,
    search,
    with_logs,
)
from polytorch.data.files.cells import MARKERS, as_number, is_number, is_value
from polytorch.data.files.table import ChosenColumns, Table, is_marked
from polytorch.data.schema import Column, Schema, numbered
from polytorch.data.settings import DataSettings, ReadSettings
from polytorch.errors import InputError

# What pandas and R call the index that they save. Each further round through pandas adds one.
ROW_LABEL = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_0__")


def select_for_training(table: Table, settings: DataSettings) -> ChosenColumns:
    if settings.date_format and not {"date", "time"} & set(map(table.kind, range(table.width))):
        raise InputError(
            f"`date_format` {settings.date_format} fits no column of {table.label}; "
            "it reads text in just that form, with its leading zeros"
        )
    _refuse_unstored_index(table, settings.inputs)
    targets = [position_of(table, name) for name in settings.target]
    weight = [] if settings.weight is None else [position_of(table, settings.weight)]
    inputs = [position_of(table, name) for name in settings.inputs] or _default_inputs(
        table, targets + weight
    )
    positions = inputs + targets + weight
    names = _names(
        table, positions, [*numbered("x", len(inputs)), *numbered("y", len(targets)), Column("weight")]
    )
    if not settings.inputs and len(inputs) > 1:
        _refuse_blank_inputs(table, dict(zip(inputs, names, strict=False)), targets[0])
    columns = []
    for name, position in zip(names, positions, strict=True):
        dated = table.kind(position) in ("date", "time")
        if positions.count(position) > 1:
            raise InputError(
                f"column {name!r} is used twice; name it once in `target`, `inputs` and `weight`"
            )
        if dated and position not in inputs:
            raise InputError(f"column {name!r} holds dates or times, which can only be among the `inputs`")
        sample = table.sample(position)
        for marker in _dates(settings.missing_values) if sample.dtype.kind == "M" else ():
            sample = sample[~is_marked(sample, marker)]  # or it would become the origin
        column = table.spelled(position, describe(name, sample))
        columns.append(column if table.names else replace(column, position=position))

    fitted = len(inputs) + len(targets)
    by_position = {
        str(each - wrap): name
        for each, name in zip(positions, names, strict=True)
        for wrap in (0, table.width)
    }
    logs = [name if name in names else by_position.get(name, name) for name in settings.log]
    columns[:fitted] = with_logs(columns[:fitted], logs)
    unused = [] if settings.inputs else [each for each in range(table.width) if each not in positions]
    schema = Schema(
        tuple(columns[: len(inputs)]),
        tuple(columns[len(inputs) : fitted]),
        named=table.names is not None,
        flat=len(targets) == 1,
        missing_values=settings.missing_values,
        unused=_worth_naming(table, unused),
        weight=columns[fitted] if weight else None,
        sheet=table.sheet,
        width=None if table.names else table.width,
    )
    _refuse_joined_markers(settings.missing_values, columns)
    missing = [_missing(settings.missing_values, column) for column in columns]
    return ChosenColumns(schema, positions, columns, missing, True, list(filter(table.starts_empty, unused)))


def select_for_prediction(
    table: Table, schema: Schema, reading: ReadSettings, weighted: bool
) -> ChosenColumns:
    wanted = [column.name for column in schema.inputs]
    _refuse_unstored_index(table, wanted)
    if table.names and (schema.named or all(search(name, table.names) is not None for name in wanted)):
        positions = find_each(wanted, table.names, table.label)
    else:
        positions = _unnamed_inputs(table, schema, reading)
    columns = list(map(table.spelled, positions, schema.inputs, strict=True))
    if weighted and (weight := schema.weight):
        position = search(weight.name, table.names) if table.names else weight.position
        if position is None or position in positions or position >= table.width:
            raise InputError(
                f"after a weighted fit an interval depends on the row's weight, but {table.label} has no "
                f"column {weight.name!r}; add it, give --sample-weight for all rows, or use --kind confidence"
            )
        positions, columns = [*positions, position], [*columns, table.spelled(position, weight)]
    _refuse_joined_markers(
        [each for each in reading.missing_values if each not in schema.missing_values], columns
    )
    missing = [_missing(reading.missing_values, column) for column in columns]
    return ChosenColumns(schema, positions, columns, missing, training=False)


def _unnamed_inputs(table: Table, schema: Schema, reading: ReadSettings) -> list[int]:
    """The table holds just the inputs, perhaps with a saved index, or is laid out as the training one was."""
    inputs, own = schema.inputs, _besides_index(table, range(table.width))
    for positions in (own, list(range(table.width))):
        if len(positions) == len(inputs):
            return positions
    trained = [column.position for column in inputs if column.position is not None]
    if len(own) < table.width or not _is_as_wide(table, schema, trained):
        raise InputError(
            f"{table.label} has {table.width} columns but the model takes {len(inputs)}; give just "
            f"{', '.join(column.name for column in inputs)} in that order, "
            "or say which they are with a header or `names`"
        )
    undecided = table.separator == "," and not (reading.separator or reading.decimal)
    marks = (table.spelled(position, Column("")).decimal for position in range(table.width))
    if undecided and any(column.decimal == "," for column in inputs) and not any(marks):
        raise InputError(
            f"the commas in {table.label} may be decimal ones, as in training; set `decimal` or `separator`"
        )
    return trained


def _is_as_wide(table: Table, schema: Schema, trained: Sequence[int]) -> bool:
    """As the training table, or short only at its end. A target or weight before an input may have gone."""
    if schema.width is None or not max(trained) < table.width <= schema.width:
        return False
    optional = [each.position or 0 for each in (*schema.targets, schema.weight) if each]
    return table.width + table.blank_columns >= schema.width or min(optional) > max(trained)


def _besides_index(table: Table, positions: Iterable[int]) -> list[int]:
    named = (each for each in positions if not table.names or not ROW_LABEL.fullmatch(table.names[each]))
    return [each for each in named if each not in table.index]


def _missing(markers: Sequence[str], column: Column) -> Sequence[float | np.datetime64]:
    """The markers as values, so that -200 also matches -200.0. The column's own decimal mark comes first."""
    if column.unit is not None:
        return _dates(markers) if kind_of(column) == "date" else []
    marks = ",." if column.decimal == "," else ".,"
    readings = (
        [each for mark in marks if (each := as_number(marker, mark)) is not None] for marker in markers
    )
    return [numbers[0] for numbers in readings if numbers]


def _dates(markers: Sequence[str]) -> list[np.datetime64]:
    """Those in ISO 8601: in days, or in UTC if they have a time."""
    dates = []
    for marker in markers:
        with suppress(ValueError):
            moment = datetime.fromisoformat(marker.strip())
            local = np.datetime64(moment.replace(tzinfo=None))
            offset = np.timedelta64(moment.utcoffset() or 0, "us")
            dates.append(local - offset if ":" in marker else local.astype("M8[D]"))
    return dates


def _refuse_blank_inputs(table: Table, inputs: Mapping[int, str], target: int) -> None:
    """A small table beside the main one would take most of its rows."""
    for position, name in inputs.items():
        if table.mostly_blank(position, beside=target):
            raise InputError(
                f"column {name!r} of {table.label} is blank in most of the first rows, which would be left "
                "out; fill it in, or list the columns to use in `inputs`"
            )


def _is_list(marker: str) -> bool:
    """Of markers, with a number among them. `Error 5` is a single one, and so is a date."""
    if is_value(marker) and not is_number(marker):
        return False
    if "," in marker and any(is_number(part.strip()) for part in marker.split(",")):
        return True
    parts = [part for part in re.findall(r"[^\s,;\[\]]+", marker) if part.lower() not in MARKERS]
    return parts not in ([], [marker]) and all(map(is_number, parts))


def _refuse_joined_markers(markers: Sequence[str], columns: Sequence[Column]) -> None:
    """A list such as -200,-999 would match no cell, and so do nothing."""
    for marker in markers:
        if _is_list(marker) and all(as_number(marker, each.decimal or ".") is None for each in columns):
            raise InputError(
                f"`missing_values` has {marker!r}, which is not one number as this file writes them; "
                "for several, repeat --missing-values, or in a config write a list such as [-200, -999]"
            )


def _worth_naming(table: Table, unused: Sequence[int]) -> tuple[str, ...]:
    """The names of these columns, or else their positions, without padding."""
    named = ((each, table.names[each] if table.names else "") for each in unused)
    return tuple(name or str(each) for each, name in named if name or not table.starts_empty(each))


def position_of(table: Table, name: str) -> int:
    """A name, or else a position that counts from 0, or back from -1."""
    numeric = re.fullmatch(r"-?\d{1,9}", name)
    if numeric and search(name, table.names or ()) is None and -table.width <= int(name) < table.width:
        return int(name) % table.width
    if table.names is None:
        raise InputError(
            f"there is no column {name!r} in {table.label}, whose {table.width} columns have no names; "
            f"give a position from 0 to {table.width - 1} (or -1 for the last), or set `names`"
        )
    return find(name, table.names, table.label)


def _default_inputs(table: Table, taken: Sequence[int]) -> list[int]:
    """Every other column of numbers or, where there is none, of dates. A saved index comes last."""
    others = [each for each in range(table.width) if each not in taken]
    labelled, numbers, dates = _besides_index(table, others), ("number",), ("date", "time")
    for candidates, kinds in ((labelled, numbers), (labelled, dates), (others, dates), (others, numbers)):
        if inputs := [each for each in candidates if table.kind(each) in kinds]:
            return inputs
    if all(map(table.starts_empty, range(table.width))):
        raise InputError(f"{table.label} has no rows")
    if len(labelled) == 1 and table.starts_empty(labelled[0]):  # its values may start further down
        return labelled
    _refuse_unstored_index(table, [table.unstored_index])
    raise InputError(f"{table.label} has no other column of numbers or dates to predict from; set `inputs`")


def _refuse_unstored_index(table: Table, wanted: Sequence[str]) -> None:
    name = table.unstored_index
    if name and search(name, table.names or ()) is None and fold(name) in map(fold, wanted):
        raise InputError(
            f"pandas saved the index {name!r} of {table.label} as a range, not as a column; "
            "save it again with to_parquet(..., index=True)"
        )


def _names(table: Table, positions: Sequence[int], stand_ins: Sequence[Column]) -> list[str]:
    given = [table.names[each] if table.names else "" for each in positions]
    for name in filter(None, given):
        search(name, table.names or ())  # refuses a name that two columns share
        if GARBLED in name:
            raise InputError(
                f"the name {name!r} in {table.label} has bytes that are not text; {SET_ENCODING}"
            )
    return [name or stand_in.name for name, stand_in in zip(given, stand_ins, strict=False)]
