"""Tables in a temporary file, so that a million rows take no more memory than ten."""

import sqlite3


class ScratchTables(sqlite3.Connection):
    """The file goes when this is closed, or is no longer referred to."""

    def __init__(self, *tables: str) -> None:
        super().__init__("", check_same_thread=False)
        self.execute("PRAGMA journal_mode = OFF")
        for table in tables:
            self.execute(f"CREATE TABLE {table}")

    def __del__(self) -> None:
        self.close()
