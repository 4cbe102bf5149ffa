"""Notes on how a file was read. They contain sheet names and row counts but no cell values, and are not saved."""

import re
import sys
from collections.abc import Callable, Sequence

type NoteCallback = Callable[[str], None]


def print_note(text: str) -> None:
    """Print the note `text` to standard error."""
    print(text, file=sys.stderr)


def format_row_count(row_count: int) -> str:
    """Format `row_count` with the singular or plural noun, as in `1 row` or `1,200 rows`."""
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def suppress_small_counts(notes: Sequence[str], k: int) -> list[str]:
    """Return `notes`, with each result of `format_row_count` below `k` replaced by that bound."""

    def suppress_count(match: re.Match[str]) -> str:
        return f"fewer than {k} rows" if int(match[1].replace(",", "")) < k else match[0]

    return [re.sub(r"\b(\d[\d,]*) rows?\b", suppress_count, note) for note in notes]
