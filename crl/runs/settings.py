"""run.json: what a run keeps besides its model."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from crl.io.notes import Kind
from crl.io.plan import Column, Layout, Plan, Reason, Role, Shape
from crl.storage import archive
from crl.validation import check_integer, check_positive

_FIELDS = {"version", "command", "layout", "active"}
_SEALS = {"problem", "model", "sha256"}  # A file of version 1 has all of them, or none. "plan" needs them.


class Settings(NamedTuple):
    command: str
    plan: Plan
    active: list[str]  # The regimes, in the order of the table's columns.
    problem: str | None = None  # A fingerprint of the recordings and the options.
    model: str | None = None  # The checksum of the model that these settings belong to.

    @property
    def layout(self) -> Layout:
        return self.plan.layout


def write(path: Path, settings: Settings) -> None:
    fields = {
        "version": archive.VERSION,
        "command": settings.command,
        "layout": dataclasses.asdict(settings.layout),
        "active": settings.active,
        "problem": settings.problem,
        "model": settings.model,
        "plan": _plan_fields(settings.plan),
    }
    path.write_text(json.dumps({**fields, "sha256": archive.fingerprint(fields)}, indent=1), encoding="utf-8")


def read(path: Path) -> Settings:
    try:
        fields = json.loads(path.read_bytes())
        if (version := int(fields["version"])) <= archive.VERSION:
            return _checked(fields)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise archive.damaged(path, error) from None
    raise archive.newer(path, version)


def _checked(fields: dict[str, Any]) -> Settings:
    if set(fields) not in (_FIELDS, _FIELDS | _SEALS, _FIELDS | _SEALS | {"plan"}):
        raise ValueError("it has other fields than a run's")
    if "sha256" in fields and fields.pop("sha256") != archive.fingerprint(fields):
        raise ValueError("its checksum does not match")
    layout = Layout(**{name: _tuples(value) for name, value in fields["layout"].items()})
    # Without a checksum, only impossible values give damage away.
    if layout.resample:
        check_positive("rate", fields["layout"]["rate"])
    if layout.file_rate is not None:
        check_positive("file_rate", layout.file_rate)
    if layout.window is not None:
        check_integer("window", layout.window, minimum=1)
    lists = (layout.trial, layout.columns, layout.inputs, _tuples(fields["active"]))
    if not layout.columns or not all(isinstance(x, tuple) and set(map(type, x)) <= {str} for x in lists):
        raise ValueError("a list of names is missing or holds something else")
    if "plan" in fields:
        plan = _plan(layout, fields["plan"])
    else:
        plan = Plan(layout, rate_reason=Reason.OPTION if " --rate " in fields["command"] else Reason.SIGNAL)
    return Settings(
        str(fields["command"]), plan, fields["active"], fields.get("problem"), fields.get("model")
    )


def _plan_fields(plan: Plan) -> dict[str, Any]:
    """A run's folder gets shared, so the columns that the user kept out of the run are only counted."""
    named = [column._asdict() for column in plan.columns if column.reason != Reason.NOT_CHOSEN]
    return {
        "columns": named,
        "columns_not_chosen": len(plan.columns) - len(named),
        "rate_reason": plan.rate_reason,
        "recorded_rates": plan.recorded_rates,
        "counts": plan.counts,
        "units": plan.units,
        "shapes": [shape._asdict() for shape in plan.shapes],
        "rows_read": plan.rows_read,
        "rows_used": plan.rows_used,
    }


def _plan(layout: Layout, fields: dict[str, Any]) -> Plan:
    return Plan(
        layout,
        tuple(Column(each["name"], Role(each["role"]), Reason(each["reason"])) for each in fields["columns"]),
        fields["rate_reason"] and Reason(fields["rate_reason"]),
        tuple(fields["recorded_rates"]),
        {Kind(kind): count for kind, count in fields["counts"].items()},
        dict(fields.get("units", {})),
        tuple(Shape(**shape) for shape in fields.get("shapes", ())),
        fields.get("rows_read", 0),
        fields.get("rows_used", 0),
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
