"""The plan of a reading, as plain data: what was decided, why, and what did not reach the model."""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from crl.io.notes import Kind

# The values of these enumerations and the fields of Layout are saved in run.json. Add to them, and keep them.


class Role(StrEnum):
    TIME = "time"
    FRAME = "frame"  # Counts the frames of a table that has no time.
    TRIAL = "trial"
    VALUE = "value"
    INPUT = "input"
    LABEL = "label"  # Text that describes a whole recording.
    COVARIATE = "covariate"  # A number that does.
    IGNORED = "ignored"


class Reason(StrEnum):
    OPTION = "option"
    EARLIER_PLAN = "earlier_plan"
    NAME = "name"
    DATES = "dates"
    EVEN_STEPS = "even_steps"
    TIME_RESTARTS = "time_restarts"
    NUMBERS = "numbers"
    SIGNAL = "signal"
    ROW_NUMBERS = "row_numbers"
    SECOND_CLOCK = "second_clock"
    NO_NUMBERS = "no_numbers"
    CONSTANT = "constant"
    ROUNDING = "rounding"
    NOT_CHOSEN = "not_chosen"
    CONFIDENCE = "confidence"
    MARGIN = "margin"
    SHARED = "shared"


class Column(NamedTuple):
    name: str
    role: Role
    reason: Reason


class Shape(NamedTuple):
    """How one table was laid out. The fields are spelt as their options are."""

    header: str | None = None  # None for a format that has no lines.
    separator: str | None = None
    arrangement: str = "long"
    up: str | None = None  # The vertical axis of a skeleton.


@dataclass(frozen=True)
class Layout:
    """The options of a reading, which `read` documents. In a plan, the columns and the rate are filled in."""

    time: str | None = None
    trial: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    objects: tuple[tuple[str, tuple[str, ...]], ...] = ()
    rate: float | None = None
    file_rate: float | None = None
    window: int | None = None
    array: str | None = None
    decimal: str | None = None
    timed: bool = True  # False if no file says how far apart its rows are. A row then counts as a second.
    missing: tuple[float, ...] | None = None
    clock: str | None = None
    missing_words: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    units: tuple[tuple[str, str], ...] = ()
    header: str | None = None
    separator: str | None = None
    sheet: str | None = None
    arrangement: str | None = None  # The option `layout`.
    dates: str | None = None
    empty_rows: str | None = None
    resample: bool = True
    up: str | None = None

    @property
    def modelled(self) -> tuple[str, ...]:
        """The names or patterns of the values, the inputs and the objects' features."""
        return (*self.columns, *self.inputs, *chain(*(members for _, members in self.objects)))


@dataclass(frozen=True)
class Plan:
    """How recordings were read. It names columns, but no file and no recording.

    Attributes
    ----------
    layout : Layout
        The options, with the columns in the model's order and the model's rate.
    columns : tuple of (name, role, reason)
        Every column of the files. One that has different roles in different files comes once for each.
    rate_reason : Reason or None
    recorded_rates : tuple of float
        The lowest and the highest rate in the files.
    counts : dict from kinds to int
        How much was left out, repaired or found suspect.
    units : dict from columns to str
    shapes : tuple of (header, separator, arrangement, up)
        Each way in which a table was laid out.
    rows_read, rows_used : int
        Their difference is the sum of the counts of rows that were skipped or left out.
    """

    layout: Layout
    columns: tuple[Column, ...] = ()
    rate_reason: Reason | None = None
    recorded_rates: tuple[float, ...] = ()
    counts: dict[Kind, int] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = ()
    rows_read: int = 0
    rows_used: int = 0

    def names(self, role: Role) -> list[str]:
        return [column.name for column in self.columns if column.role == role]
