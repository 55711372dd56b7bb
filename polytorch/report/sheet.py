"""Rows of panels on one figure, and the look that they share.

Margins are fixed and tick labels are plain text: Matplotlib's layout engines would double the time to draw,
and its parser of mathematics is slow to start and unsafe from threads.
"""

import io
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from polytorch.report.lettering import lettering, write

BLUE, ORANGE, GREEN, RED, GREY, FAINT = "#0072b2", "#d55e00", "#009e73", "#c1121f", "#555555", "#e8e8e8"
DPI = 100
LEFT, RIGHT, ABOVE, BELOW = 0.95, 0.2, 0.3, 0.6  # inches around each panel
HEADING, NOTE = 0.4, 0.2  # inches for a line of each
LETTERS_PER_INCH = 13
LONGEST_NAME = 44

Panel = Callable[[Axes], None]
Looks = Mapping[str, dict[str, Any]]  # from the name of a line to its properties


@dataclass(frozen=True)
class Row:
    panels: Sequence[Panel | None]  # None leaves a place empty
    height: float = 3.2
    indent: float = 0.0  # inches kept free on the left, for long tick labels
    spacing: float = LEFT  # inches to the left of each panel but the first
    key: Looks | None = None  # a legend on the right


class Sheet(Figure):
    """A figure that needs no screen, and shows in a notebook without pyplot."""

    def png(self) -> bytes:
        canvas, file = FigureCanvasAgg(self), io.BytesIO()
        canvas.draw()
        Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(file, "png", compress_level=3)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def compose(title: str, rows: Sequence[Row], notes: Sequence[str] = (), width: float = 10.0) -> Sheet:
    """The rows from top to bottom, under a title and above some lines of small print."""
    height = HEADING + sum(row.height for row in rows) + NOTE * len(notes) + 0.05
    sheet = Sheet((width, height), DPI)
    sheet.set_layout_engine("none")
    heading = sheet.text(0.15 / width, 1 - 0.12 / height, "", size=12, va="top")
    write(heading, title, int(width * 11))
    top = height - HEADING
    for row in rows:
        first, count = row.indent + LEFT, len(row.panels)
        top -= row.height
        end = width - (_key(sheet, row.key, top + row.height - ABOVE) if row.key else 0)
        pitch = (end - first + row.spacing) / count
        for place, panel in enumerate(row.panels):
            if panel is not None:
                box = (
                    first + place * pitch,
                    top + BELOW,
                    pitch - row.spacing - RIGHT,
                    row.height - BELOW - ABOVE,
                )
                panel(_styled(sheet.add_axes(tuple(np.divide(box, (width, height) * 2)))))
    for note in notes:
        top -= NOTE
        write(
            sheet.text(0.15 / width, (top + 0.05) / height, "", size=8.5, color=GREY), note, int(width * 16)
        )
    return sheet


def _key(sheet: Sheet, looks: Looks, top: float) -> float:
    """Draws a legend at the right edge, and returns the inches that it takes."""
    room = name_inches(looks) + 0.8
    lines = [Line2D([], [], ms=5, **look) for look in looks.values()]
    corner = (1 - room / sheet.get_figwidth(), top / sheet.get_figheight())
    # The names go in afterwards, as Matplotlib skips one that starts with an underscore.
    box = sheet.legend(
        lines,
        [""] * len(lines),
        loc="upper left",
        bbox_to_anchor=corner,
        fontsize=9.5,
        frameon=False,
        handlelength=3,
        borderaxespad=0,
    )
    for text, name in zip(box.get_texts(), looks, strict=True):
        write(text, name, LONGEST_NAME)
    return room


def name_inches(names: Iterable[str]) -> float:
    return max((len(lettering(name, LONGEST_NAME)[0]) for name in names), default=0) / LETTERS_PER_INCH


def _styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9, length=0, pad=4, gridOn=True, grid_color=FAINT)
    axes.ticklabel_format(scilimits=(-5, 6), useMathText=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(tick_count(axis), steps=[1, 2, 5, 10]))
        axis.get_offset_text().set_fontsize(8)
    # Fixed places for the labels, which Matplotlib would otherwise find by laying out every tick again.
    axes.xaxis.set_label_coords(0.5, -0.27 / inches(axes.yaxis))
    axes.yaxis.set_label_coords(-0.62 / inches(axes.xaxis), 0.5)
    return axes


def inches(axis: Axis) -> float:
    box = axis.axes.bbox
    return (box.width if axis is axis.axes.xaxis else box.height) / DPI


def tick_count(axis: Axis) -> int:
    return int(np.clip(inches(axis) * (1.9 if axis is axis.axes.xaxis else 3.2), 3, 9))


def name_axis(axis: Axis, name: str) -> None:
    """A long name takes two lines of smaller letters."""
    room = int((inches(axis) + 0.1) * LETTERS_PER_INCH)
    write(axis.label, name, 2 * room)
    if len(axis.label.get_text()) > room:
        axis.label.set(
            text=textwrap.fill(axis.label.get_text(), int(1.2 * room), max_lines=2, placeholder="…"), size=8.5
        )


def entitle(axes: Axes, title: str) -> None:
    write(axes.set_title("", size=10, y=1.0), title, int((inches(axes.xaxis) + 0.6) * LETTERS_PER_INCH))


def legend(axes: Axes) -> None:
    """In one line above the panel, where it hides nothing."""
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, fontsize=9, frameon=False, borderaxespad=0)


def logarithmic(axis: Axis, low: float, high: float) -> None:
    """Give `axis` a logarithmic scale whose ticks suit values from `low` to `high`."""
    (axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale)("log", nonpositive="mask")
    decades, count = np.log10(high) - np.log10(low), tick_count(axis)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 5, 10]))
    else:
        subs = (1, 2, 5) if 3 * decades <= count else (1, 3) if decades <= max(count / 2.5, 2) else (1,)
        axis.set_major_locator(LogLocator(subs=subs, numticks=count + 2))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, 6)))


def scale_to_suit(axis: Axis, values: Sequence[float] | np.ndarray, ratio: float) -> bool:
    """Make `axis` logarithmic if the positive values span more than this ratio, and say whether it is."""
    positive = [value for value in values if 0 < value < np.inf]
    wide = bool(positive) and max(positive) > ratio * min(positive)
    if wide:
        logarithmic(axis, min(positive), max(positive))
    return wide


def number(value: float, digits: int = 3) -> str:
    """Short, as in a config: 0.25, 1200, 1e6, 3e-7."""
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    forms = [
        np.format_float_positional(value, digits, fractional=False, trim="-"),
        f"{float(mantissa):g}e{int(exponent)}",
    ]
    return forms[0] if -3 <= int(exponent) <= 3 else min(forms, key=len)
