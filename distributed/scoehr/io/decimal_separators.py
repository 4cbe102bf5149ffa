"""Convert numeric text between locale formats (decimal commas, thousands separators) and plain decimal points."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.io.string_columns import (
    has_any_match,
    has_only_matches,
    map_distinct_values,
    match_regex,
    may_contain_bytes,
    replace_in_matching_values,
)

DecimalSeparator = Literal[",", "."]

_NUMBER_PREFIX_PATTERN = r"^([<>≤≥]=? ?)?[-+]?[$€£]?"
_NUMBER_SUFFIX_PATTERN = r"([eE][-+]?\d+)?( ?[%€]| [a-zA-Zµ°/]+)?$"
_FORMATTED_NUMBER_PATTERN = rf"{_NUMBER_PREFIX_PATTERN}\d([\d., ]*\d)?{_NUMBER_SUFFIX_PATTERN}"
_SPACE_CHARACTERS = " \u00a0\u202f"
_SPACE_GROUPED_INTEGER_PATTERN = rf"^[-+]?(0|[1-9]\d{{0,2}}([{_SPACE_CHARACTERS}]\d{{3}})*)$"
_MIN_NUMERIC_FRACTION = 0.9
"""The fraction of the distinct values with a digit that must be formatted numbers for a column to be numeric."""
_NUMBER_PATTERNS_BY_SEPARATOR: dict[DecimalSeparator, str] = {
    ",": rf"{_NUMBER_PREFIX_PATTERN}(\d+|[1-9]\d{{0,2}}([. ]\d{{3}})+)(,\d+)?{_NUMBER_SUFFIX_PATTERN}",
    ".": rf"{_NUMBER_PREFIX_PATTERN}(\d+|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d+)?{_NUMBER_SUFFIX_PATTERN}",
}


def normalize_number_separators(table: pa.Table, delimiter: str | None) -> tuple[pa.Table, set[str]]:
    """Remove thousands separators and convert decimal commas to decimal points.

    Args:
        table: A table of string columns.
        delimiter: The file's delimiter, which resolves ambiguous columns, or None for a workbook.

    Returns:
        The normalized table, and the names of the columns that had decimal commas.

    Raises:
        ScoehrError: If the decimal separator of a column cannot be determined.
    """
    columns = {name: _remove_thousands_spaces(table[name]) for name in table.column_names}
    candidates_by_column = {
        name: _infer_decimal_separators(column) for name, column in columns.items() if may_contain_bytes(column, b",")
    }
    candidates_by_column = {name: candidates for name, candidates in candidates_by_column.items() if candidates}
    if not candidates_by_column:
        return pa.table(columns), set()
    candidates_by_column |= {
        name: _infer_decimal_separators(column)
        for name, column in columns.items()
        if name not in candidates_by_column and may_contain_bytes(column, b".")
    }
    default_separator = _select_default_separator(candidates_by_column.values(), delimiter)
    decimal_comma_columns = set()
    for name, candidates in candidates_by_column.items():
        if not candidates:
            continue
        separator = candidates[0] if len(candidates) == 1 else default_separator
        if separator is None:
            raise ScoehrError(
                f"in column {name!r}, a comma before three digits could separate decimals or thousands. "
                "Save the file with decimal points and without thousands separators"
            )
        if separator == "," and may_contain_bytes(columns[name], b","):
            decimal_comma_columns.add(name)
        columns[name] = _normalize_column_separators(columns[name], separator)
    return pa.table(columns), decimal_comma_columns


def _select_default_separator(
    column_candidates: Iterable[list[DecimalSeparator]], delimiter: str | None
) -> DecimalSeparator | None:
    """Return the decimal separator for ambiguous values such as `1,234`, from the delimiter and the other columns."""
    if delimiter == ",":
        return "."
    unambiguous_separators = {candidates[0] for candidates in column_candidates if len(candidates) == 1}
    if len(unambiguous_separators) == 1:
        return unambiguous_separators.pop()
    return "," if delimiter == ";" else None


def _remove_thousands_spaces(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `1 521` to `1521`, unless all values have one length, as identifiers and phone numbers do."""
    if not any(may_contain_bytes(column, space.encode()) for space in _SPACE_CHARACTERS):
        return column
    values = column.unique().drop_null()
    numeric_values = values.filter(match_regex(values, r"\d"))
    if (
        not has_only_matches(numeric_values, _SPACE_GROUPED_INTEGER_PATTERN)
        or pc.count_distinct(pc.utf8_length(numeric_values)).as_py() < 2
    ):
        return column
    return map_distinct_values(
        column,
        lambda cells: replace_in_matching_values(cells, _SPACE_GROUPED_INTEGER_PATTERN, f"[{_SPACE_CHARACTERS}]", ""),
    )


def _infer_decimal_separators(column: pa.ChunkedArray) -> list[DecimalSeparator]:
    """Return the decimal separators with which all numbers in `column` parse. A non-numeric column has none."""
    values = column.unique().drop_null()
    numeric_values = values.filter(match_regex(values, _FORMATTED_NUMBER_PATTERN))
    if not has_any_match(numeric_values, "[.,]"):
        return []
    if len(numeric_values) < pc.sum(match_regex(values, r"\d")).as_py() * _MIN_NUMERIC_FRACTION:
        return []
    return [
        separator
        for separator, pattern in _NUMBER_PATTERNS_BY_SEPARATOR.items()
        if has_only_matches(numeric_values, pattern)
    ]


def _normalize_column_separators(column: pa.ChunkedArray, separator: DecimalSeparator) -> pa.ChunkedArray:
    """Rewrite the numbers in `column`, whose decimal separator is `separator`, in plain notation."""
    digit_group_pattern = r"[. ](\d{3})" if separator == "," else r",(\d{3})"

    def normalize_values(values: pa.Array) -> pa.Array:
        values = replace_in_matching_values(values, _FORMATTED_NUMBER_PATTERN, digit_group_pattern, r"\1")
        return replace_in_matching_values(values, _FORMATTED_NUMBER_PATTERN, ",", ".")

    return map_distinct_values(column, normalize_values)


def parse_column_numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Parse the string `column` as floats, ignoring currency symbols, percent signs and thousands separators.

    Returns:
        The numbers, shape (row_count,), with NaN for each cell that is not a number.
    """
    separators = _infer_decimal_separators(column) if may_contain_bytes(column, b",") else []
    normalized_column = _normalize_column_separators(column, separators[-1]) if separators else column
    dictionary_array = normalized_column.combine_chunks().dictionary_encode(null_encoding="encode")
    return coerce_to_floats(pc.replace_substring_regex(dictionary_array.dictionary, "[$€£%]", ""))[
        dictionary_array.indices.to_numpy()
    ]


def parse_number_candidates(cell: str) -> list[float]:
    """Return the value of `cell` under each valid decimal separator, the point first, or [NaN] if it is no number."""
    candidates = []
    for separator, pattern in reversed(_NUMBER_PATTERNS_BY_SEPARATOR.items()):
        if re.match(pattern, cell):
            grouping_separator = "," if separator == "." else "."
            with suppress(ValueError):
                candidates.append(float(re.sub(f"[{grouping_separator} $€£%]", "", cell).replace(",", ".")))
    return candidates or [np.nan]


def convert_to_decimal_commas(values: pa.Array) -> pa.Array:
    """Replace the decimal point with a comma in each of `values` that is a number."""
    return replace_in_matching_values(values, _FORMATTED_NUMBER_PATTERN, r"\.", ",")
