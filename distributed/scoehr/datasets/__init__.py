"""Build training tables from long tables of codes, from public datasets and by simulation."""

from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class PreparedDataset:
    """A training table and the notes on its preparation."""

    table: pa.Table
    notes: list[str]
    """Messages for the user about assumptions and dropped data."""
