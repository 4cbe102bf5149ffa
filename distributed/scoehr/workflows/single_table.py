"""The check of the commands that do not support a database."""

from scoehr.common.errors import ScoehrError
from scoehr.io.database import is_database
from scoehr.io.loading import ReadOptions


def require_single_table(source: object, read_options: ReadOptions, command_name: str) -> None:
    """Raise `ScoehrError` about `command_name` if `source`, read with `read_options`, has several tables."""
    if is_database(source, read_options):
        raise ScoehrError(
            f"`scoehr {command_name}` takes a single table, but the data is a database of several. Pass one of its"
            " tables, with --sheet for a workbook. `run`, `tune` and `evaluate` take a whole database."
        )
