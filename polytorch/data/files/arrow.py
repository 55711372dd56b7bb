"""The types that Parquet stores as bare whole numbers. Only the schema from Arrow tells them apart."""

import nanoarrow

from polytorch.errors import InputError

PERIOD = "pandas' periods"
# By the name of the type.
MICROSECONDS = {"DURATION(SECOND)": 1e6, "DURATION(MILLI)": 1e3, "DURATION(MICRO)": 1, "DURATION(NANO)": 1e-3}


def hidden_types(schemas: list[bytes], label: str) -> dict[str, str]:
    """By the name of the column, from the schemas of all the files."""
    types: dict[str, str] = {}
    for schema in schemas:
        try:
            fields = nanoarrow.ArrayStream.from_readable(schema).schema.fields
        except RuntimeError as error:
            raise InputError(f"cannot read {label} as Parquet: {error}") from None
        for field in fields:
            if (found := _hidden_type(field)) and types.setdefault(field.name, found) != found:
                raise InputError(
                    f"the files of {label} count {field.name!r} in different units; save them alike"
                )
    return types


def _hidden_type(field: nanoarrow.Schema) -> str | None:
    if field.type == nanoarrow.Type.DURATION:
        return f"DURATION({field.unit.name})"
    return PERIOD if field.extension and field.extension.name == "pandas.period" else None
