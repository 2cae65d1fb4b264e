"""A pandas DataFrame as a table."""

import pandas as pd

from crl.io.names import made_up_names
from crl.io.table import Table


def from_frame(source: str, frame: pd.DataFrame) -> Table:
    if isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex) or any(frame.index.names):
        frame = frame.reset_index()
    named = list(frame.columns) != list(range(frame.shape[1]))
    names = list(map(str, frame.columns)) if named else made_up_names(frame.shape[1])
    if frame.empty or len(set(names)) < len(names):
        raise ValueError(f"{source} is empty, or has two columns of one name.")
    return Table(source, names, [column.to_numpy() for _, column in frame.items()], named=named)
