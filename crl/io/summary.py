"""Puts a plan and its notes into words. The rest of the reader writes no sentence but its errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from crl.io.names import listed
from crl.io.notes import Kind, Note
from crl.io.options import SEPARATORS
from crl.io.plan import Column, Plan, Reason, Role, Shape
from crl.io.sampling import Piece

_MOST_SUBJECTS, _MOST_COLUMNS_OF_A_KIND, _MOST_SHAPES = 30, 40, 4


class _Wording(NamedTuple):
    remark: str
    unit: str  # What the note's amount counts.
    subject: str = "{subject}"  # Filled in from the note's details.
    expected: bool = False  # If so, it is counted in the plan, but gets no note.


_NOTES = {
    Kind.OTHER_FILES: _Wording("Skipped files that are no recordings", "file"),
    Kind.BACKUPS: _Wording("Skipped backups and temporary files", "file"),
    Kind.SUBFOLDERS: _Wording("Skipped subfolders", "folder"),
    Kind.UNLIKE_FILES: _Wording("Skipped a file that is unlike the others in its folder", "file", "{error}"),
    Kind.UNUSED_SHEETS: _Wording(
        "Skipped sheets that are hidden, not chosen or without a table", "sheet", "{subject} ({sheet})"
    ),
    Kind.UNUSED_ARRAYS: _Wording("Left out arrays", "array"),
    Kind.PYTHON_OBJECTS: _Wording(
        "Skipped Python objects, which could run code", "array", "{subject} ({array})"
    ),
    Kind.HIDDEN_FILES: _Wording("Skipped hidden files", "file", expected=True),
    Kind.HEADERS: _Wording("Read as the header", "row", expected=True),
    Kind.EMPTY_ROWS: _Wording("Skipped empty rows", "row", expected=True),
    Kind.TITLES: _Wording("Skipped titles and settings", "row", "{subject}, from line {line}"),
    Kind.COMMENTS: _Wording("Skipped comments", "row", "{subject}, from line {line}"),
    Kind.FOOTER: _Wording("Skipped text below the table", "row", "{subject}, from line {line}"),
    Kind.ROWS_WITHOUT_TIME: _Wording("Skipped rows without a time", "row"),
    Kind.REPEATED_ROWS: _Wording("Skipped rows that come twice", "row"),
    Kind.PLACEHOLDERS: _Wording("Read placeholders as missing", "cell", "{subject} ({value:g} in {column})"),
    Kind.POSSIBLE_DROPOUTS: _Wording(
        "Possible dropouts, kept as they are", "cell", "{subject} ({column} is {value:g} at frame {frame})"
    ),
    Kind.EMPTY_RECORDINGS: _Wording("Left out recordings of which too little is usable", "recording"),
    Kind.INCOMPLETE_ENDS: _Wording("Cut off incomplete rows at an end", "row"),
    Kind.LONG_GAPS: _Wording("Split at long gaps", "gap"),
    Kind.ABSENT_COLUMNS: _Wording(
        "Went on without columns where they are missing", "cell", "{subject} ({column})"
    ),
    Kind.SHORT_GAPS: _Wording("Filled short gaps", "row"),
    Kind.UNEVEN_TIMES: _Wording("Resampled uneven times", "row"),
    Kind.UPSAMPLED: _Wording("Interpolated to a higher rate than was recorded", "row"),
    Kind.SHORT_PIECES: _Wording("Left out stretches of under {least} frames", "row"),
    Kind.ROWS_IN_GAPS: _Wording("Left out rows in which a column has a long gap", "row"),
    Kind.LAST_ROWS: _Wording("Left out last rows that fill no whole frame", "row"),
    Kind.SHARED_STAMPS: _Wording("Spaced out evenly the rows that share a rounded time", "row"),
    Kind.WRAPPED_ANGLES: _Wording("Kept angles that wrap, with their jumps", "column", "{column}"),
    Kind.BROKEN_TRACKS: _Wording("Left out boxes apart from a track's longest stretch", "line"),
}
_REASONS = {
    Reason.OPTION: "given by an option",
    Reason.EARLIER_PLAN: "as in the recordings that were fitted",
    Reason.NAME: "known by its name",
    Reason.DATES: "holds dates or clock times",
    Reason.EVEN_STEPS: "comes first, and rises in even steps",
    Reason.TIME_RESTARTS: "changes wherever time starts again",
    Reason.NUMBERS: "holds numbers",
    Reason.SIGNAL: "chosen from the signal",
    Reason.ROW_NUMBERS: "only counts the rows",
    Reason.SECOND_CLOCK: "another column gives the time",
    Reason.NO_NUMBERS: "holds no numbers",
    Reason.CONSTANT: "never changes within a recording",
    Reason.ROUNDING: "is zero but for rounding errors",
    Reason.NOT_CHOSEN: "not among the chosen columns",
    Reason.CONFIDENCE: "says how sure a tracker was of a point",
    Reason.MARGIN: "has no name, and is mostly empty",
    Reason.SHARED: "is the same for all recordings of a wide table",
}
# The decisions that a user may not expect. Notes reach the report, so none names an unchosen column.
_NOTED_COLUMNS = {
    Reason.TIME_RESTARTS: "Time starts again wherever this column changes, so it marks the trials",
    Reason.NO_NUMBERS: "Left out columns without numbers",
    Reason.CONSTANT: "Left out constant columns",
    Reason.ROUNDING: "Left out columns of rounding errors, which --columns '*' would keep",
    Reason.ROW_NUMBERS: "Left out columns that count the rows",
    Reason.SECOND_CLOCK: "Left out spare clocks",
    Reason.CONFIDENCE: "Left out a tracker's confidences",
    Reason.MARGIN: "Left out numbers in the margin",
    Reason.SHARED: "Left out columns that all recordings share, and which may be --inputs",
}
_ARRANGEMENTS = {
    "long": "a frame in each row",
    "columns": "a recording in each column",
    "rows": "a recording in each row",
    "transposed": "a variable in each row",
    "blocks": "recordings one below the other",
}


def sentences(columns: Iterable[Column], notes: Iterable[Note]) -> list[str]:
    """Each kind of remark comes once, with all that it concerns."""
    subjects: dict[str, dict[str, None]] = {}
    for column in columns:
        if column.reason in _NOTED_COLUMNS:
            subjects.setdefault(_NOTED_COLUMNS[column.reason], {})[column.name] = None
    for note in (note for note in notes if not _NOTES[note.kind].expected):
        subject = _NOTES[note.kind].subject.format(subject=note.subject, **note.details)
        subjects.setdefault(_remark(note), {})[subject] = None
    return [f"{remark}: {listed(list(named), _MOST_SUBJECTS)}" for remark, named in subjects.items()]


def overview(plan: Plan, pieces: Iterable[Piece]) -> list[str]:
    layout, lengths = plan.layout, Counter[str]()
    for piece in pieces:
        lengths[piece.recording] += len(piece.values)
    recorded = f"{_span(plan.recorded_rates, '.4g')} in the files"
    if not layout.timed:
        rate = "not stated" + f", and {1 / (layout.rate or 1):.4g} rows make a frame" * (
            layout.rate not in (1, None)
        )
    else:
        rate = (
            f"{layout.rate:.4g} frames a second, from {recorded}"
            if layout.rate
            else f"{recorded}, as recorded"
        )
    wide = dict.fromkeys(
        _ARRANGEMENTS[shape.arrangement] for shape in plan.shapes if shape.arrangement != "long"
    )
    lines = {
        "Recordings": f"{len(lengths):,} ({listed(list(lengths), 8)})",
        "Frames": f"{_span([*lengths.values()], ',')} a recording",
        "Layout": ", ".join(wide),
        "Rate": rate,
        "Columns": f"{len(layout.columns)} ({listed(layout.columns, 16)})",
        "Objects": listed([name for name, _ in layout.objects], 16),
        "Inputs": listed(layout.inputs, 16),
    }
    if plan.rate_reason != Reason.EARLIER_PLAN:  # The report of `crl apply` names only the model's columns.
        lines["Time column"] = listed(plan.names(Role.TIME), 4)
        lines["Trial column"] = listed(plan.names(Role.TRIAL), 4)
    return [f"{label}: {text}" for label, text in lines.items() if text]


def explanation(plan: Plan, notes: Sequence[Note]) -> list[str]:
    """Every decision with its reason, and the counts."""
    alike: dict[tuple[Role, Reason], list[str]] = {}
    for name, role, reason in sorted(plan.columns, key=lambda column: list(Role).index(column.role)):
        unit = plan.units.get(name, "")
        alike.setdefault((role, reason), []).append(name if unit in name else f"{name} [{unit}]")
    lines = [_describe(shape) for shape in plan.shapes[:_MOST_SHAPES]]
    lines += [
        f"Other tables are laid out in {more:,} more ways."
        for more in [len(plan.shapes) - _MOST_SHAPES]
        if more > 0
    ]
    lines.append("The role of each column, and why:")
    for (role, reason), names in alike.items():
        lines.append(f"  {role:<9} {listed(names, _MOST_COLUMNS_OF_A_KIND)} ({_REASONS[reason]})")
    if plan.rate_reason is not None:
        lines.append(f"The rate is {_REASONS[plan.rate_reason]}.")
    lines.append(f"Of {plan.rows_read:,} rows, {plan.rows_used:,} reach the model.")
    if plan.counts:
        lines.append("What was left out, repaired or found suspect:")
    remarks = {note.kind: _remark(note) for note in notes}
    for kind, count in plan.counts.items():
        lines.append(f"  {remarks[kind]}: {count:,} {_NOTES[kind].unit}{'s' * (count != 1)}")
    return lines


def _describe(shape: Shape) -> str:
    parts = [f"The layout is {shape.arrangement}: {_ARRANGEMENTS[shape.arrangement]}."]
    if shape.header is not None:
        lines = "lines" if "-" in shape.header else "line"
        parts.append(
            "There is no header." if shape.header == "none" else f"The header is in {lines} {shape.header}."
        )
    if shape.separator is not None:
        parts.append(f"The separator is {SEPARATORS.get(shape.separator, repr(shape.separator))}.")
    if shape.up is not None:
        parts.append(f"The vertical axis is {shape.up}.")
    return " ".join(parts)


def _remark(note: Note) -> str:
    return _NOTES[note.kind].remark.format(**note.details)


def _span(values: Sequence[float], spelling: str) -> str:
    return " to ".join(dict.fromkeys(format(value, spelling) for value in (min(values), max(values))))
