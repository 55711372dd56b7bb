"""DuckDB, set up to read local data and do nothing else."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np


def connect(threads: int) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": "",
            "threads": threads,
        }
    )
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def literals(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(literal, texts))}]"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def fetch(database: duckdb.DuckDBPyConnection, expressions: Sequence[str], rest: str) -> list[np.ndarray]:
    """One array for each expression, masked where it is NULL. Any thread may call this."""
    chosen = ", ".join(f'{expression} AS "#{index}"' for index, expression in enumerate(expressions))
    with database.cursor() as cursor:
        cursor.execute("SET enable_progress_bar = false")

        def query() -> list[np.ndarray]:
            return list(map(np.asanyarray, cursor.execute(f"SELECT {chosen} {rest}").fetchnumpy().values()))

        if threading.current_thread() is not threading.main_thread():
            return query()
        # Ctrl-C comes to the main thread, which DuckDB may keep waiting until the query's end.
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(query).result()
            finally:
                cursor.interrupt()
