"""Operations on Arrow string columns. For speed, they skip unaffected columns and process each distinct value once."""

from collections.abc import Callable
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

_NORMALIZATION_TRIGGER_BYTES = bytes([*range(33), *range(128, 256)])
"""Control characters, the space, and all non-ASCII bytes."""
_FULL_WIDTH_NUMBER_PATTERN = r"^[-－]?[０-９][０-９．，.,]*$"
_PLAIN_NUMBER_PATTERN = r"^-?(0|[1-9]\d{0,14})(\.\d+)?$"


@cache
def _get_byte_complement(byte_values: bytes) -> bytes:
    return bytes(range(256)).translate(None, byte_values)


def may_contain_bytes(column: pa.ChunkedArray, byte_values: bytes) -> bool:
    """Return whether the string `column` may contain any of `byte_values`, in one pass over its data buffers.

    False positives are possible, because a buffer can extend beyond a sliced column. False negatives are not.
    """
    buffers = (chunk.buffers()[2] for chunk in column.chunks)
    return any(buffer and buffer.to_pybytes().translate(None, _get_byte_complement(byte_values)) for buffer in buffers)


def map_distinct_values(column: pa.ChunkedArray, transform: Callable[[pa.Array], pa.Array]) -> pa.ChunkedArray:
    """Apply the elementwise `transform` to `column`, evaluating it once per distinct value."""
    chunks = column.dictionary_encode().chunks
    if not chunks:
        return column
    values = chunks[-1].dictionary  # all chunks share one dictionary
    transformed_values = transform(values)
    return (
        column
        if transformed_values.equals(values)
        else pa.chunked_array([transformed_values.take(chunk.indices) for chunk in chunks])
    )


def match_regex(values: pa.Array, pattern: str) -> pa.Array:
    """Return a mask of the `values` that contain a match of the RE2 `pattern`."""
    return pc.match_substring_regex(values, pattern)


def has_any_match(values: pa.Array, pattern: str) -> bool:
    """Return whether any of `values` contains a match of `pattern`."""
    return bool(pc.any(match_regex(values, pattern)).as_py())


def has_only_matches(values: pa.Array, pattern: str) -> bool:
    """Return whether all non-null `values` contain a match of `pattern`. True if there are none."""
    return bool(pc.all(match_regex(values, pattern), min_count=0).as_py())


def replace_in_matching_values(values: pa.Array, pattern: str, search_pattern: str, replacement: str) -> pa.Array:
    """Replace `search_pattern` with `replacement` in those `values` that match `pattern`."""
    return pc.if_else(
        match_regex(values, pattern), pc.replace_substring_regex(values, search_pattern, replacement), values
    )


def normalize_text_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Normalize invisible differences in `column`, and convert empty strings to null.

    This removes surrounding whitespace, NUL padding and a byte order mark, applies Unicode NFC, and converts no-break
    spaces, the Unicode minus sign and full-width digits to ASCII.
    """

    def normalize_values(values: pa.Array) -> pa.Array:
        values = pc.utf8_trim_whitespace(pc.replace_substring_regex(values, r"\x00+$|^\x{feff}", ""))
        if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
            values = pc.replace_substring_regex(pc.utf8_normalize(values, "NFC"), r"[\x{a0}\x{202f}]", " ")
            values = pc.replace_substring_regex(values, r"^\x{2212}([\d., ]+)$", r"-\1")
            values = pc.if_else(
                match_regex(values, _FULL_WIDTH_NUMBER_PATTERN), pc.utf8_normalize(values, "NFKC"), values
            )
        return pc.if_else(pc.equal(values, ""), None, values)

    return (
        map_distinct_values(column, normalize_values)
        if may_contain_bytes(column, _NORMALIZATION_TRIGGER_BYTES)
        else column
    )


def has_significant_trailing_zeros(values: pa.Array) -> bool:
    """Return whether `values` are codes, in which `250.00` differs from `250.0`, instead of fixed-point numbers."""
    return has_any_match(values, r"\.\d+0$") and has_any_match(values, r"^\d+(\.\d)?$")


def is_mixed_numeric_text(values: pa.Array) -> bool:
    """Return whether `values` are plain numbers among words or censored results, such as `not done` or `<0.01`."""
    numeric_values = values.filter(match_regex(values, r"^[^<>≤≥]*\d"))
    return (
        len(numeric_values) > 0
        and has_only_matches(numeric_values, _PLAIN_NUMBER_PATTERN)
        and not has_significant_trailing_zeros(numeric_values)
    )


def cast_numeric_text_columns(table: pa.Table) -> pa.Table:
    """Cast each string column of `table` that contains only plain numbers to a numeric type, for typed formats."""

    def cast_values(values: pa.Array) -> pa.Array:
        if (
            not len(values)
            or not has_only_matches(values, _PLAIN_NUMBER_PATTERN)
            or has_significant_trailing_zeros(values)
        ):
            return values
        return values.cast(pa.float64() if has_any_match(values, r"\.") else pa.int64())

    columns = [
        map_distinct_values(column, cast_values) if column.type == pa.string() else column for column in table.columns
    ]
    return pa.table(columns, names=table.column_names, metadata=table.schema.metadata)
