"""Reads as much of a database as its layout and its damage allow."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from stepscope.errors import StepscopeError


class Database:
    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._connection, self._name = connection, name
        # Without this, SQLite refuses all of a file that is cut short.
        connection.execute("PRAGMA writable_schema = ON")
        self.tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        self.notes: list[str] = []

    def rows(self, query: str, *tables: str) -> Iterator[Any]:
        """Gives none if one of the tables is missing, which depends on what was recorded."""
        try:
            yield from self._connection.execute(query) if self.tables.issuperset(tables) else ()
        except sqlite3.Error as error:
            table = re.findall(r"FROM (\w+)", query)[0]
            self.notes.append(
                f"{self._name} is damaged, or of an unknown layout, so {table} is not read whole "
                f"({error})."
            )


@contextmanager
def opened(path: Path) -> Iterator[Database]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as file:
            yield Database(file, path.name)
    except (sqlite3.Error, LookupError, TypeError, ValueError, OverflowError) as error:
        raise StepscopeError(f"{path.name} is damaged, or of an unknown layout ({error})") from None
