"""The plain facts of a fit, which are saved beside its model."""

from dataclasses import dataclass, field

from polytorch.analysis.targets import PerTarget
from polytorch.solvers.monitor import Step
from polytorch.solvers.problem import Status


@dataclass(kw_only=True, repr=False, eq=False)
class Figures:
    status: Status
    """Why the solver stopped."""
    method: str
    """`conjugate`, `sgd` or `adam`; for the closed form, `normal` or `qr`."""
    backend: str
    """The kernels that ran: `torch`, `numba` or `triton`."""
    device: str
    rows: int
    """The training rows."""
    dropped_rows: int
    """Rows left out for a missing value."""
    rank: int
    """How many of the terms the data determine."""
    rmse: PerTarget
    r2: PerTarget
    """With no intercept, this compares with predicting zero, not the mean."""
    gap_estimate: float
    """A bound on the gap that needs no closed form. Infinite where float64 cannot give one."""
    passes: float
    """All rows read, scaling and sampling included, over the training rows."""
    preconditioner_rows: int
    seconds: float
    """The fit alone, without the check."""
    input_low: list[float]
    input_high: list[float]
    target_deviation: list[float]
    """What the equation measures its terms against. Under Huber's loss it leaves the outliers out."""
    validation_rows: int = 0
    validation_rmse: PerTarget | None = None
    validation_r2: PerTarget | None = None
    gap: float | None = None
    """The measured distance from the closed form; None without a check."""
    check_method: str | None = None
    check_seconds: float | None = None
    """The closed form's own time."""
    degree_errors: dict[int, float] = field(default_factory=dict)
    """After `degree: auto`: the mean squared error on unseen rows at each degree tried."""
    degree_error_spreads: dict[int, float] = field(default_factory=dict)
    """The standard error of each of those."""
    notes: list[str] = field(default_factory=list)
    """What else a reader should know: powers left out, a skipped check."""
    history: list[Step] = field(default_factory=list)
