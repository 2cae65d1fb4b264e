"""Apache Parquet files."""

from collections.abc import Iterator
from pathlib import Path

from crl.io.formats.base import Format
from crl.io.formats.dataframe import from_frame
from crl.io.notes import Notes
from crl.io.table import Table, check_size


def read_parquet(path: Path, key: str | None, notes: Notes) -> Iterator[Table]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        check_size(str(path), file.metadata.num_rows, file.metadata.num_columns)
        frame = file.read().to_pandas(ignore_metadata=True)
    yield from_frame(str(path), frame.loc[:, ~frame.columns.str.startswith("__index_level")])


PARQUET = Format((".parquet", ".pq"), lambda head: head.content.startswith(b"PAR1"), read_parquet)
