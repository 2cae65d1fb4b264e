"""A pandas DataFrame as a table."""

import pandas as pd

from crl.io.names import made_up_names
from crl.io.table import Table


def from_frame(source: str, frame: pd.DataFrame) -> Table:
    """The index is a column too, unless it only numbers the rows."""
    named = list(frame.columns) != list(range(frame.shape[1]))
    names = list(map(_name, frame.columns)) if named else made_up_names(frame.shape[1])
    columns = [column.to_numpy() for _, column in frame.items()]
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        numbers_rows = index.name is None and index.dtype.kind in "iu" and level == frame.index.nlevels - 1
        name = _name(index.name) if index.name is not None else "index" + f"_{level}" * (level > 0)
        if not numbers_rows and name not in names:
            names, columns = [name, *names], [index.to_numpy(), *columns]
    if frame.empty or len(set(names)) < len(names):
        raise ValueError(f"{source} is empty, or has two columns of one name.")
    return Table(source, names, columns, named=named or len(names) > frame.shape[1])


def _name(label: object) -> str:
    if not isinstance(label, tuple):
        return str(label)
    return ".".join(part for part in map(str, label) if part and not part.startswith("Unnamed: "))
