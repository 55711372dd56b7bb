"""One axis of a picture of data: which values it spans, and how they read in the user's units."""

from dataclasses import dataclass

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from polytorch.data.columns import kind_of, unit_length
from polytorch.data.schema import Column
from polytorch.report.sheet import BLUE, GREY, logarithmic, name_axis, tick_count

FAR = 5  # times the span of the middle 90%, beyond which a value would squash the rest
MARGIN = 0.04
LARGEST_LOG = 300.0
CALENDAR_DAYS = 365_000  # either side of 1970


@dataclass(frozen=True)
class Ruler:
    """`low` and `high`, and all arguments, are as the model sees them."""

    column: Column
    low: float
    high: float

    @classmethod
    def around(cls, column: Column, *groups: np.ndarray) -> Ruler:
        """Spans each group of values, but for its far outliers."""
        kept = np.concatenate([_bulk(values[np.isfinite(values)]) for values in groups])
        low, high = (float(kept.min()), float(kept.max())) if len(kept) else (0.0, 0.0)
        if high - low <= 1e-14 * abs(high):
            room = max(1.0, 1e-3 * abs(high))
            low, high = low - room, high + room
        return cls(column, low, high)

    @property
    def edges(self) -> np.ndarray:
        return np.array([self.low, self.high]) + np.array([-MARGIN, MARGIN]) * (self.high - self.low)

    def holds(self, values: np.ndarray) -> np.ndarray:
        low, high = self.edges
        return (low <= values) & (values <= high)

    def grid(self, points: int) -> np.ndarray:
        return np.linspace(self.low, self.high, points)

    def place(self, values: np.ndarray) -> np.ndarray:
        """Where these values lie on the axis."""
        if self.column.log:
            return np.exp(values.clip(-LARGEST_LOG, LARGEST_LOG))
        return self._days(values) if self._dated else values

    def mark(self, axis: Axis, named: bool = True) -> None:
        """Give `axis` its limits, ticks and name."""
        column, (low, high) = self.column, self.place(self.edges)
        if column.log:
            logarithmic(axis, low, high)
        elif self._dated:
            locator = dates.AutoDateLocator(
                minticks=max(tick_count(axis) // 3, 2), maxticks=tick_count(axis) + 1
            )
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator, usetex=False))
        axis.axes.set(**{"xlim" if axis is axis.axes.xaxis else "ylim": (low, high)})
        if named:
            counted = column.unit is not None and not self._dated
            name_axis(axis, column.name + f" ({column.unit}s from {column.since})" * counted)

    @property
    def _dated(self) -> bool:
        """Whether the ticks are dates. Matplotlib's calendar ends at the years 1 and 9999."""
        return kind_of(self.column) == "date" and np.abs(self._days(self.edges)).max() < CALENDAR_DAYS

    def _days(self, values: np.ndarray) -> np.ndarray:
        unit = unit_length(self.column) / np.timedelta64(1, "D")
        return dates.date2num(np.datetime64(self.column.origin)) + values * unit


def scatter(axes: Axes, across: Ruler, up: Ruler, x: np.ndarray, y: np.ndarray) -> None:
    """Dots that fade as they grow many. Those beyond the rulers are crosses on the frame."""
    inside = across.holds(x) & up.holds(y)
    size, alpha = np.interp(np.log10(len(x)), [1.3, 3.6], [5.5, 2.6]), min(12 / np.sqrt(len(x)), 0.85)
    axes.plot(across.place(x[inside]), up.place(y[inside]), "o", color=BLUE, ms=size, mew=0, alpha=alpha)
    if not inside.all():
        x, y = across.place(x[~inside].clip(*across.edges)), up.place(y[~inside].clip(*up.edges))
        axes.plot(x, y, "x", color=GREY, ms=5, clip_on=False)
        axes.text(
            0.99,
            0.97,
            f"× {len(x):,} off the scale",
            transform=axes.transAxes,
            size=8,
            color=GREY,
            ha="right",
            va="top",
            backgroundcolor="white",
        )


def _bulk(values: np.ndarray) -> np.ndarray:
    if len(values) < 10:
        return values
    trimmed = len(values) // 20 + 1
    low, high = np.sort(values)[[trimmed, -1 - trimmed]]
    reach = FAR * (high - low) or np.inf
    return values[(low - reach <= values) & (values <= high + reach)]
