"""What a comparison returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polytorch.report.comparison.tables import comparison_csv, comparison_table
from polytorch.report.comparison.trials import Record
from polytorch.report.text import ShownInFull


@dataclass(frozen=True, repr=False)
class Comparison(ShownInFull):
    run: Path
    """The folder with the summary figure, the CSV file and a run for each trial."""
    swept: list[str]
    trials: list[Record]
    """Each has its `settings`, its `status`, the figures of its result, and the `reason` if it has none."""

    def to_dict(self) -> dict[str, Any]:
        return {"run": str(self.run), "swept": self.swept, "trials": self.trials}

    def to_csv(self) -> str:
        """One row for each trial."""
        return comparison_csv(self.trials, self.swept)

    def __str__(self) -> str:
        return comparison_table(self.trials, self.swept, self.run)

    def __repr__(self) -> str:
        return f"<Comparison: {len(self.trials)} trials over {', '.join(self.swept)}>"
