"""Gives every column its role, before any of a table's rows becomes a recording."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain

import numpy as np
import pandas as pd

from crl.io.dropouts import find_placeholders
from crl.io.keys import Keys, find_keys
from crl.io.names import fold, listed, natural_order
from crl.io.numbers import read_numbers
from crl.io.plan import Column, Layout, Plan, Reason, Role
from crl.io.subjects import check_that_trials_are_whole
from crl.io.table import Table
from crl.validation import Floats

_INPUT = re.compile(r"input ?\d*")
# What describes the files and not the model, and so may differ from an earlier plan.
_OPTIONS_OF_THE_FILES = ("time", "trial", "file_rate", "array", "decimal", "clock")


class Planner:
    """An earlier plan, or else the first table, settles what is modelled. Each table has its own keys."""

    def __init__(self, asked: Layout, earlier: Plan | None) -> None:
        if earlier is not None:
            own = {name: value for name in _OPTIONS_OF_THE_FILES if (value := getattr(asked, name))}
            own |= {} if asked.missing is None else {"missing": asked.missing}  # It may be empty.
            asked = replace(earlier.layout, window=None, **own)
        self.asked, self.layout, self.earlier = asked, asked, earlier
        self.columns: dict[tuple[str, Role], Column] = {}
        self.first = ""  # The table that settled the layout.
        self.unmatched: dict[str, str] = {}  # Measurements that it lacks, each with a table that has it.

    def plan(self, table: Table) -> Keys:
        settles = self.earlier is None and not self.first
        if settles:
            if self.asked.time is not None:
                table.require(self.asked.time, "Check --time.")
            for name in self.asked.trial:
                table.require(name, "Check --trial.")
        keys = find_keys(table, self.layout, self.earlier)
        # Without a trial column, no --trial can say that the table is one recording, so --columns does.
        decided = self.layout.trial or (not keys.trial and (self.asked.columns or self.asked.objects))
        if not decided and table.trials is None:
            check_that_trials_are_whole(table, keys)
        if settles:
            self.first, self.layout = table.source, _choose_columns(table, keys, self.asked)
        for column in self._columns(table, keys):
            self.columns.setdefault((column.name, column.role), column)
        return keys

    def snapshot(self) -> "Planner":
        """A copy to go back to if a file is skipped after all."""
        other = copy(self)
        other.columns, other.unmatched = dict(self.columns), dict(self.unmatched)
        return other

    def check_that_tables_agree(self) -> None:
        if self.unmatched:
            raise ValueError(
                f"{self.first} has no numbers for {listed(list(self.unmatched), 8)}, which "
                f"{next(iter(self.unmatched.values()))} has. Leave that file out, or choose the columns that "
                "all files have with --columns."
            )

    def drop_constants(self, names: Iterable[str]) -> None:
        constant = set(names)
        self.layout = replace(
            self.layout,
            columns=tuple(name for name in self.layout.columns if name not in constant),
            inputs=tuple(name for name in self.layout.inputs if name not in constant),
        )
        for key, column in self.columns.items():
            if column.name in constant and column.role in (Role.VALUE, Role.INPUT):
                self.columns[key] = Column(column.name, Role.IGNORED, Reason.CONSTANT)

    def _columns(self, table: Table, keys: Keys) -> Iterable[Column]:
        asked, layout = self.asked, self.layout
        chosen = bool(asked.columns or asked.objects)
        for_values = Reason.EARLIER_PLAN if self.earlier else Reason.OPTION if chosen else Reason.NUMBERS
        for_inputs = Reason.EARLIER_PLAN if self.earlier else Reason.OPTION if asked.inputs else Reason.NAME
        modelled = {table.find(name): Column(name, Role.VALUE, for_values) for name in layout.columns}
        modelled |= {table.find(name): Column(name, Role.INPUT, for_inputs) for name in layout.inputs}
        for n, name in enumerate(table.names):
            if n in keys.columns:
                yield keys.columns[n]
            if n in modelled and (n not in keys.columns or modelled[n].role == Role.INPUT):
                yield modelled[n]
            elif n not in keys.columns:
                yield Column(
                    name, Role.IGNORED, Reason.NOT_CHOSEN if chosen else self._why_unused(table, keys, n)
                )

    def _why_unused(self, table: Table, keys: Keys, column: int) -> Reason:
        if (values := _numbers(table, column, self.layout)) is None:
            return Reason.NO_NUMBERS
        if table.source == self.first:
            return Reason.NOT_CHOSEN
        trials = pd.Series(values).groupby(
            keys.labels(table) or np.zeros(len(values)), sort=False, dropna=False
        )
        if (trials.max() > trials.min()).any():
            self.unmatched.setdefault(table.names[column], table.source)
        return Reason.CONSTANT


def _choose_columns(table: Table, keys: Keys, layout: Layout) -> Layout:
    """Turns the patterns into names, in an order that does not depend on the file's."""
    reserved = keys.reserved
    free = sorted((name for n, name in enumerate(table.names) if n not in reserved), key=natural_order)

    def expand(patterns: Sequence[str], option: str) -> tuple[str, ...]:
        names = []
        for pattern in patterns:
            matches = [name for name in free if fnmatchcase(fold(name), fold(pattern))]
            if table.find(pattern) is not None or not matches:
                matches = [table.names[table.require(pattern, f"Check {option}.")]]
            names += matches
        return tuple(dict.fromkeys(names))

    inputs = expand(layout.inputs, "--inputs") or tuple(name for name in free if _INPUT.fullmatch(fold(name)))
    objects = tuple((name, expand(members, "--object")) for name, members in layout.objects)
    if not (objects or layout.columns or layout.inputs):
        objects = tuple(
            (members[0].rpartition(".")[0] or members[0], tuple(members)) for members in table.objects
        )
    if len({len(members) for _, members in objects}) > 1:
        sizes = [f"{name} has {len(members)}" for name, members in objects]
        raise ValueError(f"Every object needs as many columns as the others, but {listed(sizes, 8)}.")
    columns = tuple(chain(*(members for _, members in objects))) or expand(layout.columns, "--columns")
    if not columns:
        columns = tuple(name for name in free if _numbers(table, table.names.index(name), layout) is not None)
    if objects and len({*columns, *inputs}) < len(columns) + len(inputs):
        raise ValueError("A column belongs to two objects, or is an input as well. Give each one role.")
    if not (columns := tuple(name for name in columns if name not in inputs)):
        raise ValueError(f"{table.source} has no column of measurements. It has {listed(table.names, 12)}.")
    return replace(layout, columns=columns, inputs=inputs, objects=objects)


def _numbers(table: Table, column: int, layout: Layout) -> Floats | None:
    values = read_numbers(table, column, layout.decimal)
    if values is not None:
        values[find_placeholders(values, layout.missing)] = np.nan
    return None if values is None or np.isnan(values).all() else values
