"""Plain text for terminals and notebooks."""

import io
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

lazy from rich.box import Box
lazy from rich.console import Console
lazy from rich.table import Table

UNLIMITED = 10**6  # columns of text, so that no cell is ever wrapped or cut
RULE_UNDER_HEADINGS = "    \n    \n -- \n" + "    \n" * 5


class ShownInFull:
    """As the value of a notebook's cell, it shows what `print` would. In a list it keeps its short `repr`."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self)}


class TextColumn(NamedTuple):
    heading: str
    cells: Sequence[str]
    justify: Literal["left", "right"] = "right"


def table(columns: Sequence[TextColumn]) -> str:
    """Headings may take several lines, and cells one. Neither is read as markup."""
    grid = Table(box=Box(RULE_UNDER_HEADINGS), show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        grid.add_column(column.heading, justify=column.justify, no_wrap=True)
    grid.add_row(*("\n".join(column.cells) for column in columns))  # three times as fast as a row per line
    text = io.StringIO()
    Console(
        file=text, width=UNLIMITED, color_system=None, force_jupyter=False, markup=False, emoji=False
    ).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
