"""A table of parsed columns with their types, and the row predicates that constraints evaluate on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from scoehr.common.missing_values import is_blank_label, is_false_label, is_missing_label
from scoehr.common.parsed_column import Label, ParsedColumn, ParsedColumns
from scoehr.schema.column_types import CodeListType, DateType, FlagType, ModeledType
from scoehr.schema.column_types.annotated import LabelPredicate, get_missing_predicate
from scoehr.schema.column_types.time_zones import convert_to_local, scale_steps

CellValue = str | bool | int | float | None
"""A cell value in a schema file.

A string matches its exact text, and a number any representation of that number. True matches any label that is neither
missing nor false, false matches any false label, and null matches any missing value.
"""

SECONDS_PER_DAY = 86_400
_EPOCH_WEEKDAY = 3
"""1970-01-01 was a Thursday."""


@dataclass(frozen=True)
class CodeEntries:
    """A code list in long format: one entry for each code of each row, sorted by row and then by list index."""

    vocabulary: list[str]
    """The distinct codes."""
    row_indices: np.ndarray
    """The row of each entry, shape (entry_count,)."""
    list_indices: np.ndarray
    """The index of each entry in its cell, or the index of its column if there are several, shape (entry_count,)."""
    code_indices: np.ndarray
    """The index of each entry's code in `vocabulary`, shape (entry_count,)."""


@dataclass(frozen=True)
class ParsedTable:
    """Parsed columns of equal length. Every per-row result has shape (row_count,)."""

    columns: ParsedColumns
    column_types: dict[str, ModeledType]
    reference_table: "ParsedTable | None" = None
    """The table from which the mappings of functional dependencies are read. The default is this table."""
    previous_visit_bounds: dict[str, np.ndarray] = field(default_factory=dict)
    """For each non-decreasing column, the lower bound that the patient's previous visit imposes on each row."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take_rows(self, row_indices: np.ndarray) -> "ParsedTable":
        """Return the rows at `row_indices`, without `reference_table` and `previous_visit_bounds`."""
        columns = {name: column.take_rows(row_indices) for name, column in self.columns.items()}
        return ParsedTable(columns, self.column_types)

    def _map_distinct_values(
        self, name: str, number_results: np.ndarray, label_results: Sequence[object]
    ) -> np.ndarray:
        """Expand one result per dictionary entry of column `name` to one result per row."""
        results = np.concatenate([number_results, np.array(label_results, number_results.dtype)])
        value_indices = self.columns[name].value_indices
        # If at most one entry differs from the majority, a comparison is many times faster than a gather.
        if results.dtype == bool and (len(results) <= 3 or results.all()):
            majority_result = 2 * results.sum() > len(results)
            minority_indices = np.flatnonzero(results != majority_result).tolist()
            if not minority_indices:
                return np.full(len(value_indices), majority_result)
            return (value_indices == minority_indices[0]) != majority_result
        return results.take(value_indices)

    def _get_label_truth(self, name: str) -> list[float]:
        """Return, for each label of column `name`, NaN if it is missing, 0 if it is false and 1 otherwise."""
        is_missing = get_missing_predicate(self.column_types.get(name))
        return [
            np.nan if is_missing(label) else float(not is_false_label(label))
            for label in self.columns[name].distinct_labels
        ]

    def get_truthy_labels(self, name: str) -> list[Label]:
        """Return the labels of column `name` that are neither missing nor false."""
        truths = self._get_label_truth(name)
        return [label for label, truth in zip(self.columns[name].distinct_labels, truths, strict=True) if truth == 1]

    def is_present(self, name: str) -> np.ndarray:
        """Return the mask of the rows in which column `name` is not missing."""
        is_number_present = np.ones(len(self.columns[name].distinct_numbers), bool)
        is_label_present = [not math.isnan(truth) for truth in self._get_label_truth(name)]
        return self._map_distinct_values(name, is_number_present, is_label_present)

    def is_truthy(self, name: str) -> np.ndarray:
        """Return the mask of the rows in which column `name` is neither missing, zero nor a false label."""
        is_label_truthy = [truth == 1 for truth in self._get_label_truth(name)]
        return self._map_distinct_values(name, self.columns[name].distinct_numbers != 0, is_label_truthy)

    def match_values(self, name: str, values: Sequence[CellValue]) -> np.ndarray:
        """Return the mask of the rows in which column `name` matches one of `values`."""
        column = self.columns[name]
        is_missing = get_missing_predicate(self.column_types.get(name))
        is_match = match_distinct_values(column.distinct_numbers, column.distinct_labels, values, is_missing)
        return self._map_distinct_values(name, is_match, [])

    def get_numbers(self, name: str) -> np.ndarray:
        """Return column `name` as numbers or NaN. A flag is 0 or 1, and a date is seconds since 1970."""
        column = self.columns[name]
        column_type = self.column_types[name]
        if isinstance(column_type, FlagType):
            return self._map_distinct_values(name, column.distinct_numbers, self._get_label_truth(name))
        scale = column_type.unit_seconds if isinstance(column_type, DateType) else 1
        numbers = scale_steps(column.distinct_numbers, scale)
        return self._map_distinct_values(name, numbers, [np.nan] * len(column.distinct_labels))

    def get_zone(self, name: str) -> str | None:
        """Return the time zone of column `name`. If it has one, `get_numbers` returns UTC."""
        column_type = self.column_types[name]
        return column_type.zone if isinstance(column_type, DateType) else None

    def get_local_numbers(self, name: str) -> np.ndarray:
        """Return `get_numbers` for column `name`, converted to local time if the column has a time zone."""
        return convert_to_local(self.get_numbers(name), self.get_zone(name))

    def get_comparable_numbers(self, *names: str) -> list[np.ndarray]:
        """Return the numbers of the columns `names`: in UTC if all have a time zone, and otherwise in local time."""
        if all(self.get_zone(name) for name in names):
            return [self.get_numbers(name) for name in names]
        return [self.get_local_numbers(name) for name in names]

    def get_previous_visit_bound(self, name: str) -> np.ndarray:
        """Return the lower bound that the previous visit imposes on column `name`, or NaN where there is none."""
        return self.previous_visit_bounds[name] if name in self.previous_visit_bounds else np.full(len(self), np.nan)

    def get_code_entries(self, names: Sequence[str]) -> CodeEntries:
        """Return the codes in `names`, which are one `code_list` column or several columns with one code per cell."""
        column_type = self.column_types[names[0]]
        if isinstance(column_type, CodeListType):
            return _parse_delimited_codes(self.columns[names[0]], column_type)
        return _stack_code_columns([self.columns[name] for name in names])


def _parse_delimited_codes(column: ParsedColumn, column_type: CodeListType) -> CodeEntries:
    code_lists = [
        [] if is_blank_label(label) else column_type.split_codes(str(label)) for label in column.distinct_labels
    ]
    index_by_code: dict[str, int] = {}
    flat_code_indices = np.array(
        [index_by_code.setdefault(code, len(index_by_code)) for codes in code_lists for code in codes], np.int64
    )
    list_lengths = np.array([len(codes) for codes in code_lists], np.int64)
    list_offsets = np.cumsum(list_lengths) - list_lengths
    row_indices = np.repeat(np.arange(len(column)), list_lengths[column.value_indices])
    list_indices = compute_within_group_indices(row_indices)
    code_indices = flat_code_indices[list_offsets[column.value_indices][row_indices] + list_indices]
    return CodeEntries(list(index_by_code), row_indices, list_indices, code_indices)


def _stack_code_columns(columns: Sequence[ParsedColumn]) -> CodeEntries:
    index_by_code: dict[str, int] = {}
    code_matrix = np.empty((len(columns[0]), len(columns)), np.int32)
    for column_index, column in enumerate(columns):
        label_code_indices = [
            -1 if is_blank_label(label) else index_by_code.setdefault(str(label), len(index_by_code))
            for label in column.distinct_labels
        ]
        code_matrix[:, column_index] = np.array(label_code_indices)[column.value_indices]
    row_indices, list_indices = np.nonzero(code_matrix >= 0)
    code_indices = code_matrix[row_indices, list_indices].astype(np.int64)
    return CodeEntries(list(index_by_code), row_indices, list_indices, code_indices)


def match_distinct_values(
    numbers: np.ndarray,
    labels: Sequence[Label],
    values: Sequence[CellValue],
    is_missing: LabelPredicate = is_missing_label,
) -> np.ndarray:
    """Match the dictionary of a column against values from a schema file.

    Args:
        numbers: The distinct numbers, shape (number_count,).
        labels: The distinct labels.
        values: The values to match. See `CellValue`.
        is_missing: The predicate that recognizes missing labels.

    Returns:
        The mask of the entries that match any value, with the numbers first, shape (number_count + label_count,).
    """
    texts = {value for value in values if isinstance(value, str)}
    is_label_match = np.array([label in texts for label in labels], bool)
    for value in values:
        if isinstance(value, str):
            continue
        if value is None:
            matches = [is_missing(label) for label in labels]
        elif isinstance(value, bool):  # YAML parses an unquoted yes or no as a boolean
            matches = [not is_missing(label) and is_false_label(label) != value for label in labels]
        else:
            matches = [_parse_float(label) == value for label in labels]
        is_label_match |= np.array(matches, bool)
    if not len(numbers):
        return is_label_match
    return np.concatenate([np.isin(numbers, [_parse_float(value) for value in values]), is_label_match])


def _parse_float(value: CellValue) -> float:
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return np.nan


def compute_within_group_indices(group_ids: np.ndarray) -> np.ndarray:
    """Return the zero-based index of each element within its run of equal `group_ids`, shape (element_count,)."""
    indices = np.arange(len(group_ids))
    is_run_start = np.diff(group_ids, prepend=-1) != 0
    return indices - np.maximum.accumulate(np.where(is_run_start, indices, 0))


def is_elementwise_equal(first: ParsedColumn, second: ParsedColumn) -> np.ndarray:
    """Return the mask of the rows in which `first` and `second` have the same value. Two nulls are equal."""
    first_numbers, first_labels = first.get_distinct_values()
    second_numbers, second_labels = second.get_distinct_values()
    labels = first_labels + second_labels
    merged = ParsedColumn.from_values(np.concatenate([first_numbers, second_numbers]), labels, np.arange(len(labels)))
    first_indices = merged.value_indices[: len(first_labels)]
    second_indices = merged.value_indices[len(first_labels) :]
    return first_indices[first.value_indices] == second_indices[second.value_indices]


def extract_date_part(seconds: np.ndarray, part: str) -> np.ndarray:
    """Return one calendar field of each time, or NaN where the time is NaN.

    Args:
        seconds: Seconds since 1970.
        part: `year`, `month` (from 1), `day` (from 1), `weekday` (Monday is 0) or `hour`.
    """
    timestamps = np.nan_to_num(seconds).astype(np.int64).astype("datetime64[s]")
    months = timestamps.astype("datetime64[M]")
    days = timestamps.astype("datetime64[D]")
    extractors = {
        "year": lambda: months.astype(np.int64) // 12 + 1970,
        "month": lambda: months.astype(np.int64) % 12 + 1,
        "day": lambda: (days - months).astype(np.int64) + 1,
        "weekday": lambda: (days.astype(np.int64) + _EPOCH_WEEKDAY) % 7,
        "hour": lambda: (timestamps - days).astype(np.int64) // 3600,
    }
    return np.where(np.isnan(seconds), np.nan, extractors[part]())
