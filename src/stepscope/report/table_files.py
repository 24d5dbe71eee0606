"""Tables as CSV or Parquet files."""

import csv
import io
from pathlib import Path

from stepscope.analysis.tables import Row
from stepscope.base.stderr import printable
from stepscope.report.extras import require
from stepscope.store.files import atomic_file, write_atomically


def write_csv(tables: dict[str, list[Row]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        text = io.StringIO()
        csv.writer(text).writerows([*rows[:1], *(map(_inert, row.values()) for row in rows)])
        write_atomically(folder / f"{name}.csv", text.getvalue().encode())


def _inert(value: object) -> object:
    """A spreadsheet would run a name such as `=cmd|...` as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_parquet(tables: dict[str, list[Row]], folder: Path) -> None:
    arrow, parquet = require("pyarrow", "pyarrow"), require("pyarrow.parquet", "pyarrow")
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with atomic_file(folder / f"{name}.parquet", replace=True) as file:
            parquet.write_table(arrow.Table.from_pylist(rows), file)
