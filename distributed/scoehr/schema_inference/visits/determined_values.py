"""Find the values that a visit's position determines: first-visit constants, and copies from the previous visit."""

import numpy as np

from scoehr.common.rounding import compute_rounded_sum
from scoehr.schema.column_types import CategoryType, DateType, FlagType
from scoehr.schema.parsed_table import CellValue, ParsedTable
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema.visit_spec import Continuation, convert_integer_labels, get_value_domain
from scoehr.schema_inference.constraints.structural_zeros import find_structural_zeros

MIN_EXPECTED_VIOLATION_COUNT = 20
"""The number of violations that the null hypothesis must predict. None then has the probability exp(-20)."""
MAX_EXCEPTION_RATIO = 0.05
"""The maximum ratio of observed violations to those that the null hypothesis predicts."""
_MAX_PAIR_COUNT = 20_000
_SCREENING_PAIR_COUNT = 64
_MIN_SCREENING_MATCH_FRACTION = 0.75
_MIN_LIMIT_FRACTION = 0.05
"""The fraction of histories that must end at the same maximum for it to be the end of a fixed follow-up period."""


def _is_significant(violation_count: float, expected_count: float, max_ratio: float = MAX_EXCEPTION_RATIO) -> bool:
    max_count = max_ratio * expected_count
    return bool(
        find_structural_zeros(
            np.array(violation_count), np.array(expected_count), MIN_EXPECTED_VIOLATION_COUNT, max_count
        )
    )


def _convert_to_cell_value(number: float) -> int | float:
    return int(number) if number.is_integer() else float(number)


def find_first_values(table: ParsedTable, ordering: VisitOrdering, column_names: list[str]) -> dict[str, CellValue]:
    """Return the value of each column that is constant at first visits, and significantly rarer at later ones.

    Args:
        table: All visits.
        ordering: The order of the rows of `table`.
        column_names: The columns to test.
    """
    first_rows = ordering.row_indices[ordering.visit_indices == 0]
    later_rows = ordering.row_indices[ordering.visit_indices > 0]
    first_values: dict[str, CellValue] = {}
    for name in column_names:
        column = table.columns[name]
        is_mode = column.value_indices == np.bincount(column.value_indices[first_rows]).argmax()
        mode_row = int(is_mode.argmax())
        if (
            not len(later_rows)
            or not get_value_domain(table.column_types[name])
            or not table.is_present(name)[mode_row]
        ):
            continue
        # Missing values are no evidence: on a baseline form, a rare flag is 0 at first and missing later.
        later_rate = float(np.mean((~is_mode & table.is_present(name))[later_rows]))
        expected_count = later_rate * min(len(first_rows), len(later_rows))
        # If the mode is also common later, as survival is, its exceptions are outcomes and not errors.
        if not _is_significant(np.sum(~is_mode[first_rows]), expected_count, MAX_EXCEPTION_RATIO * later_rate**2):
            continue
        numbers, labels = column.get_distinct_values()
        value_index = column.value_indices[mode_row]
        if np.isnan(numbers[value_index]):
            first_values[name] = labels[value_index]
        elif isinstance(table.column_types[name], DateType):
            timestamp = np.datetime64(int(table.get_local_numbers(name)[mode_row]), "s")
            first_values[name] = str(np.datetime_as_string(timestamp, unit="auto"))
        else:
            first_values[name] = _convert_to_cell_value(numbers[value_index])
    return first_values


def find_continuations(table: ParsedTable, ordering: VisitOrdering, column_names: list[str]) -> dict[str, Continuation]:
    """Return the columns that equal another column of the previous visit, plus a constant offset.

    Args:
        table: All visits.
        ordering: The order of the rows of `table`.
        column_names: The columns to test. Each is compared with all other columns that have its value domain.
    """
    previous_rows, next_rows = (rows[:_MAX_PAIR_COUNT] for rows in ordering.consecutive_row_pairs)
    names_by_domain: dict[str, list[str]] = {"label": [], "number": []}
    for name, column_type in table.column_types.items():
        if domain := get_value_domain(column_type):
            names_by_domain.setdefault(domain, []).append(name)
    # Type inference can make a category of one column of small integers, and a count of another.
    integer_categories = [name for name in names_by_domain["label"] if _has_integer_labels(table, name)]
    names_by_domain["number"] += integer_categories
    continuations: dict[str, Continuation] = {}
    for domain, names in names_by_domain.items():
        target_indices = [
            index for index, name in enumerate(names) if name in column_names and name not in continuations
        ]
        if not target_indices:
            continue
        values = _encode_comparable_values(table, names, np.concatenate([previous_rows, next_rows]), domain)
        previous_values, next_values = np.split(values, 2, axis=1)
        for index in target_indices:
            allows_offset = not isinstance(table.column_types[names[index]], CategoryType)
            if match := _find_source_column(index, previous_values, next_values, allows_offset):
                source_index, offset = match
                continuations[names[index]] = Continuation(
                    previous=names[source_index], plus=_convert_to_cell_value(offset)
                )
    return continuations


def _has_integer_labels(table: ParsedTable, name: str) -> bool:
    if isinstance(table.column_types[name], FlagType):
        return False
    return np.array_equal(~np.isnan(convert_integer_labels(table.columns[name]).to_numbers()), table.is_present(name))


def _encode_comparable_values(table: ParsedTable, names: list[str], row_indices: np.ndarray, domain: str) -> np.ndarray:
    """Return numbers, or label codes that all `names` share, with NaN if missing, shape (column_count, row_count)."""
    code_by_label: dict[str | None, int] = {}
    encoded_columns = []
    for name in names:
        column = table.columns[name].take_rows(row_indices)
        if domain == "label":
            codes = np.array([code_by_label.setdefault(label, len(code_by_label)) for label in column.distinct_labels])
            encoded_columns.append(np.where(table.is_present(name)[row_indices], codes[column.value_indices], np.nan))
        elif isinstance(table.column_types[name], CategoryType):
            encoded_columns.append(convert_integer_labels(column).to_numbers())
        else:
            encoded_columns.append(column.to_numbers())
    return np.array(encoded_columns)


def _find_mode(numbers: np.ndarray) -> float:
    """Return the most frequent of `numbers` other than NaN, or NaN if there is none."""
    distinct_numbers, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    return float(distinct_numbers[counts.argmax()]) if len(counts) else np.nan


def _find_source_column(
    index: int, previous_values: np.ndarray, next_values: np.ndarray, allows_offset: bool
) -> tuple[int, float] | None:
    """Return the column whose previous value best determines the column `index`, and the offset, if significant.

    Args:
        index: The column to explain.
        previous_values: The earlier visit of each pair, shape (column_count, pair_count).
        next_values: The later visit, with the same shape.
        allows_offset: Whether the offset may be nonzero.
    """
    targets = next_values[index]
    is_changed = targets != previous_values[index]
    # Screening on the pairs in which the column changes keeps sparse columns from all matching each other.
    screening_pairs = np.flatnonzero(is_changed & ~np.isnan(targets))
    if len(screening_pairs) < MIN_EXPECTED_VIOLATION_COUNT:
        return None
    screening_pairs = screening_pairs[:: max(1, len(screening_pairs) // _SCREENING_PAIR_COUNT)]
    differences = targets[screening_pairs] - previous_values[:, screening_pairs]
    medians = np.sort(differences)[:, [len(screening_pairs) // 2]] if allows_offset else 0
    is_candidate = np.isclose(differences, medians).mean(1) >= _MIN_SCREENING_MATCH_FRACTION
    is_candidate[index] = False

    matches = []
    for source_index in np.flatnonzero(is_candidate).tolist():
        has_source = ~np.isnan(previous_values[source_index])
        sources = previous_values[source_index, has_source]
        offsets = compute_rounded_sum(targets[has_source], -sources)
        offset = _find_mode(offsets) if allows_offset else 0.0
        same_row_offsets = compute_rounded_sum(targets[has_source], -next_values[source_index, has_source])
        # The null hypotheses: the column persists, follows the source in its own row, or is independent of it.
        expected_count = min(
            np.sum(is_changed[has_source]),
            np.sum(same_row_offsets != (_find_mode(same_row_offsets) if offset else 0)),
            np.sum(compute_rounded_sum(targets[has_source], -np.random.default_rng(0).permutation(sources)) != offset),
        )
        violation_count = np.sum(offsets != offset)
        if _is_significant(violation_count, expected_count):
            matches.append((violation_count, abs(offset), source_index, offset))
    return min(matches)[2:] if matches else None


def find_follow_up_limit(table: ParsedTable, ordering: VisitOrdering, column_name: str) -> int | float | None:
    """Return the maximum of `column_name` in `table` if many histories in `ordering` end at it and none continues."""
    numbers = table.get_numbers(column_name)[ordering.row_indices]
    maximum = np.fmax.reduce(numbers)
    is_maximum = numbers == maximum
    min_count = max(MIN_EXPECTED_VIOLATION_COUNT, _MIN_LIMIT_FRACTION * len(ordering.visit_counts))
    if is_maximum.sum() < min_count or ordering.has_next_visit[is_maximum].mean() > MAX_EXCEPTION_RATIO:
        return None
    return _convert_to_cell_value(maximum)
