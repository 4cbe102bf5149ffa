"""Plain-text tables for terminal output."""

import io
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def format_text_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    right_aligned_headers: Collection[str] = (),
    max_width: int | None = None,
) -> str:
    """Format a table with aligned columns, without borders, colors or a trailing newline.

    Text is literal: Rich markup and emoji codes are not interpreted, and nothing is truncated. A cell with
    non-printable characters is shown as its `repr`.

    Args:
        headers: The column titles.
        rows: The cells of each row, one per header.
        right_aligned_headers: The headers of the columns to align right.
        max_width: The line width at which cells wrap. With None, each row is one line.
    """
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(
            _create_cell(header), justify="right" if header in right_aligned_headers else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(_create_cell, row))
    buffer = io.StringIO()
    # Rich ignores the width on a dumb terminal unless the height is set too.
    console = Console(file=buffer, width=max_width or sys.maxsize, height=1, color_system=None, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _create_cell(text: str) -> Text:
    return Text(text if text.isprintable() else repr(text))
