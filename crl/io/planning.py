"""Gives every column its role, before any of a table's rows becomes a recording."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import fields, replace
from itertools import chain

import numpy as np
import pandas as pd

from crl.io.cells import is_text, read_labels
from crl.io.dropouts import find_placeholders
from crl.io.keys import Keys, find_keys
from crl.io.names import fold, listed, matching, natural_order
from crl.io.numbers import read_numbers
from crl.io.plan import Column, Layout, Plan, Reason, Role, Shape
from crl.io.subjects import check_breaks, check_that_trials_are_whole
from crl.io.table import Table
from crl.io.times import unit_of
from crl.validation import Floats

_INPUT = re.compile(r"input ?\d*")
# These describe the model. All other options describe the files, and so may differ from an earlier plan.
_OPTIONS_OF_THE_MODEL = ("columns", "inputs", "objects", "rate", "window", "timed", "resample")


class Planner:
    """An earlier plan, or else the first table, settles what is modelled. Each table has its own keys."""

    def __init__(self, asked: Layout, earlier: Plan | None) -> None:
        if earlier is not None:
            given = [each.name for each in fields(Layout) if getattr(asked, each.name) != each.default]
            own = {name: getattr(asked, name) for name in given if name not in _OPTIONS_OF_THE_MODEL}
            described = (*earlier.layout.labels, *earlier.names(Role.LABEL), *earlier.names(Role.COVARIATE))
            own.setdefault("labels", tuple(dict.fromkeys(described)))
            asked = replace(earlier.layout, window=None, **own)
        self.asked, self.layout, self.earlier = asked, asked, earlier
        self.columns: dict[tuple[str, Role], Column] = {}
        self.units = dict(earlier.units) if earlier else {}
        self.shapes: dict[Shape, None] = {}
        self.first = ""  # The table that settled the layout.
        self.unmatched: dict[str, str] = {}  # Measurements that it lacks, each with a table that has it.

    def plan(self, table: Table) -> tuple[Keys, list[int]]:
        """Returns the table's keys, and the places of its labels and covariates."""
        asked, settles = self.asked, self.earlier is None and not self.first
        if settles:
            _check_names(table, asked)
        keys = find_keys(table, self.layout, self.earlier)
        # Without a trial column, no --trial can say that the table is one recording, so --columns does.
        decided = asked.trial or (not keys.trial and (asked.columns or asked.objects or asked.arrangement))
        if not decided and table.trials is None:
            check_that_trials_are_whole(table, keys, asked)
        check_breaks(table, keys, asked)
        if settles:
            self.first, self.layout = table.source, _choose_columns(table, keys, asked)
        self.shapes[table.shape] = None
        described = []
        for n, column in self._columns(table, keys):
            self.columns.setdefault((column.name, column.role), column)
            self._record_unit(table, n, column)
            described += [n] * (column.role in (Role.LABEL, Role.COVARIATE))
        return keys, described

    def snapshot(self) -> "Planner":
        """A copy to go back to if a file is skipped after all."""
        other = copy(self)
        other.columns, other.unmatched = dict(self.columns), dict(self.unmatched)
        other.units, other.shapes = dict(self.units), dict(self.shapes)
        return other

    def check_that_tables_agree(self) -> None:
        if self.unmatched:
            raise ValueError(
                f"{self.first} has no numbers for {listed(list(self.unmatched), 8)}, which "
                f"{next(iter(self.unmatched.values()))} has. Leave that file out, or choose the columns that "
                "all files have with --columns."
            )

    def drop_constants(self, names: Iterable[str], covariates: Sequence[str], reason: Reason) -> None:
        """`covariates` are those of them that differ between recordings."""
        constant = set(names)
        self.layout = replace(
            self.layout,
            columns=tuple(name for name in self.layout.columns if name not in constant),
            inputs=tuple(name for name in self.layout.inputs if name not in constant),
        )
        for key, column in self.columns.items():
            if column.name in constant and column.role in (Role.VALUE, Role.INPUT):
                role = Role.COVARIATE if column.name in covariates else Role.IGNORED
                self.columns[key] = Column(column.name, role, reason)

    def _columns(self, table: Table, keys: Keys) -> Iterable[tuple[int, Column]]:
        asked, layout = self.asked, self.layout
        chosen = bool(asked.columns or asked.objects)
        for_values = Reason.EARLIER_PLAN if self.earlier else Reason.OPTION if chosen else Reason.NUMBERS
        for_inputs = Reason.EARLIER_PLAN if self.earlier else Reason.OPTION if asked.inputs else Reason.NAME
        modelled = {table.find(name): Column(name, Role.VALUE, for_values) for name in layout.columns}
        modelled |= {table.find(name): Column(name, Role.INPUT, for_inputs) for name in layout.inputs}
        labels, ignored = (matching(patterns, table.names) for patterns in (asked.labels, asked.ignore))
        for n, name in enumerate(table.names):
            if n in keys.columns:
                yield n, keys.columns[n]
            if n in modelled and (n not in keys.columns or modelled[n].role == Role.INPUT):
                yield n, modelled[n]
            elif n in keys.columns:
                continue
            elif name in labels:
                yield (
                    n,
                    Column(
                        name,
                        Role.LABEL if _numbers(table, n, layout) is None else Role.COVARIATE,
                        Reason.OPTION,
                    ),
                )
            elif chosen or name in ignored:
                yield n, Column(name, Role.IGNORED, Reason.NOT_CHOSEN)
            else:
                yield n, Column(name, *self._why_unused(table, keys, n))

    def _why_unused(self, table: Table, keys: Keys, column: int) -> tuple[Role, Reason]:
        values = _numbers(table, column, self.layout)
        if reason := _why_no_measurement(table, column, values):
            labelled = is_text(table.columns[column]) and reason == Reason.NO_NUMBERS
            codes, labels = read_labels(table.columns[column]) if labelled else (np.zeros(0), [])
            return Role.LABEL if any(labels) and not _changes(codes, keys) else Role.IGNORED, reason
        if table.source == self.first:
            return Role.IGNORED, Reason.NOT_CHOSEN
        if _changes(np.asarray(values), keys):
            self.unmatched.setdefault(table.names[column], table.source)
        return Role.COVARIATE, Reason.CONSTANT

    def _record_unit(self, table: Table, place: int, column: Column) -> None:
        if column.role == Role.IGNORED or not (unit := unit_of(table, place, self.asked)):
            return
        known = self.units.setdefault(column.name, unit)
        given = matching([name for name, _ in self.asked.units], [column.name])
        if column.role in (Role.VALUE, Role.INPUT) and not given and fold(known) != fold(unit):
            raise ValueError(
                f"{table.source} has {column.name!r} in {unit}, where the other recordings have it in "
                f"{known}. Convert it. If these are the same unit, name it with --unit."
            )


def _check_names(table: Table, asked: Layout) -> None:
    options = {
        "--time": [asked.time] if asked.time not in (None, "none") else [],
        "--trial": asked.trial if table.shape.arrangement == "long" else (),
        "--unit": [name for name, _ in asked.units],
        "--labels": [name for name in asked.labels if not matching([name], table.names)],
    }
    for option, names in options.items():
        for name in names:
            table.require(str(name), f"Check {option}.")


def _changes(values: np.ndarray, keys: Keys) -> bool:
    """Within a trial."""
    trials = pd.Series(values).groupby(keys.trials.codes, sort=False)
    return bool((trials.max() > trials.min()).any())


def _why_no_measurement(table: Table, column: int, values: Floats | None) -> Reason | None:
    name = table.names[column]
    point, _, last = name.rpartition(".")
    if values is None:
        return Reason.NO_NUMBERS
    if name in table.shared:
        return Reason.SHARED
    if last in ("likelihood", "score") and table.find(f"{point}.x") is not None:
        return Reason.CONFIDENCE
    if (
        table.named
        and table.lines is not None
        and name.startswith("column_")
        and np.isnan(values).mean() > 0.5
    ):
        return Reason.MARGIN
    return None


def _choose_columns(table: Table, keys: Keys, layout: Layout) -> Layout:
    """Turns the patterns into names, in an order that does not depend on the file's."""
    reserved = keys.reserved | set(map(table.find, matching(layout.ignore + layout.labels, table.names)))
    places = {name: n for n, name in enumerate(table.names) if n not in reserved}
    free = sorted(places, key=natural_order)

    def expand(patterns: Sequence[str], option: str) -> tuple[str, ...]:
        names = []
        for pattern in patterns:
            found = matching([pattern], free) if table.find(pattern) is None else []
            names += found or [table.names[table.require(pattern, f"Check {option}.")]]
        return tuple(dict.fromkeys(names))

    inputs = expand(layout.inputs, "--inputs") or tuple(name for name in free if _INPUT.fullmatch(fold(name)))
    objects = tuple((name, expand(members, "--object")) for name, members in layout.objects)
    if not (objects or layout.columns or layout.inputs or layout.ignore):
        objects = tuple(
            (members[0].rpartition(".")[0] or members[0], tuple(members)) for members in table.objects
        )
    if len({len(members) for _, members in objects}) > 1:
        sizes = [f"{name} has {len(members)}" for name, members in objects]
        raise ValueError(f"Every object needs as many columns as the others, but {listed(sizes, 8)}.")
    columns = tuple(chain(*(members for _, members in objects))) or expand(layout.columns, "--columns")
    if not columns:
        columns = tuple(
            name
            for name in free
            if not _why_no_measurement(table, places[name], _numbers(table, places[name], layout))
        )
    if objects and len({*columns, *inputs}) < len(columns) + len(inputs):
        raise ValueError("A column belongs to two objects, or is an input as well. Give each one role.")
    if not (columns := tuple(name for name in columns if name not in inputs)):
        raise ValueError(f"{table.source} has no column of measurements. It has {listed(table.names, 12)}.")
    return replace(layout, columns=columns, inputs=inputs, objects=objects)


def _numbers(table: Table, column: int, layout: Layout) -> Floats | None:
    values = read_numbers(table, column, layout)
    if values is not None:
        values[find_placeholders(values, layout.missing)] = np.nan
    return None if values is None or np.isnan(values).all() else values
