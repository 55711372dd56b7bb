"""The types that Parquet stores as bare whole numbers. Only the schema from Arrow tells them apart."""

from functools import lru_cache

import nanoarrow

PERIOD = "pandas' periods"
# By the name of the type.
MICROSECONDS = {"DURATION(SECOND)": 1e6, "DURATION(MILLI)": 1e3, "DURATION(MICRO)": 1, "DURATION(NANO)": 1e-3}


@lru_cache(maxsize=4)
def hidden_types(schema: bytes) -> dict[str, str]:
    """By the name of the column."""
    try:
        fields = nanoarrow.ArrayStream.from_readable(schema).schema.fields
    except RuntimeError:  # for a rare type, such as Polars' Int128, in a column that may not even be used
        return {}
    return {field.name: found for field in fields if (found := _hidden_type(field))}


def _hidden_type(field: nanoarrow.Schema) -> str | None:
    if field.type == nanoarrow.Type.DICTIONARY:
        return _hidden_type(field.value_type)
    if field.type == nanoarrow.Type.DURATION:
        return f"DURATION({field.unit.name})"
    return PERIOD if field.extension and field.extension.name == "pandas.period" else None
