"""The error for a file without rows, which is valid as one table of a database."""

from collections.abc import Sequence

import pyarrow as pa

from scoehr.common.errors import ScoehrError


class EmptyTableError(ScoehrError):
    """A file or sheet has no rows, and possibly no header."""

    def __init__(self, message: str, column_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.column_names = column_names

    def to_table(self) -> pa.Table:
        """Return a table without rows that has a text column for each name in the header."""
        return pa.table({name: pa.array([], pa.string()) for name in self.column_names if name})
