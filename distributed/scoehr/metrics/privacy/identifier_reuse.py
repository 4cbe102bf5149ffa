"""Exact matching of the values of withheld columns, such as identifiers and free text, in the synthetic table."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.parsed_column import get_value_dtype
from scoehr.metrics.data.blocks import RowBlock

_PADDING_PATTERN = r"^[ \t]+|[ \t\x00]+$"
_INTEGER_PATTERN = r"^0*(\d+?)(\.0+)?$"
"""Captures an integer without its leading zeros and its zero fraction."""


def convert_to_bytes(column: pa.ChunkedArray) -> pa.Array | None:
    """Return the values of `column` as normalized bytes, or None if its type cannot be compared.

    Empty cells become null. Case, padding, leading zeros and the storage type of a number are normalized.
    """
    values = column.cast(get_value_dtype(column.type)).combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    with suppress(pa.ArrowInvalid):
        if pa.types.is_floating(values.type):  # A large float would be formatted with an exponent.
            values = pc.if_else(pc.is_nan(values), None, values).cast(pa.int64())
    try:
        if "binary" not in str(values.type):
            values = values.cast(pa.large_string())
        values = values.cast(pa.large_binary())
    except pa.ArrowException:
        return None
    values = pc.ascii_lower(values.view(pa.large_string())).view(pa.large_binary())
    values = pc.replace_substring_regex(values, _PADDING_PATTERN, "")
    values = pc.replace_substring_regex(values, _INTEGER_PATTERN, r"\1")
    return pc.if_else(pc.match_substring_regex(values, PLACEHOLDER_PATTERN), None, values)


def find_reused_values(real_values_by_column: dict[str, pa.Array], block: RowBlock) -> np.ndarray:
    """Return whether each real value occurs in the same synthetic column, shape (column_count, real_row_count).

    Args:
        real_values_by_column: The result of `convert_to_bytes` for each withheld column.
        block: The synthetic rows to search.
    """
    reuse_masks = [
        pc.is_in(real_values, convert_to_bytes(block.table[name]), skip_nulls=True)
        for name, real_values in real_values_by_column.items()
    ]
    return np.array([mask.to_numpy(zero_copy_only=False) for mask in reuse_masks], bool)
