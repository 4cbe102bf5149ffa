"""Detect non-patient rows at the start and end of a table: units, separators, totals and footnotes.

Detection is language-independent. Each cell is compared with its column, and a row is skipped only if it has the
structure of a summary and its numbers are statistics of the rows above it. A row that could be a patient is kept.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError
from scoehr.common.missing_values import is_placeholder_label
from scoehr.io.decimal_separators import parse_column_numbers, parse_number_candidates

MAX_LEADING_ROWS = 3
MAX_FOOTER_ROWS = 12

_SAMPLE_ROW_COUNT = 50
MIN_SUM_TERMS = 10
"""A cell that equals the sum of at least this many nonzero cells, and is far outside their range, is a total."""
_OUTLIER_FACTOR = 1.5
_MIN_SUMMARY_EVIDENCE = 3
"""The minimum evidence score at which a row is classified as a summary."""
_SEPARATOR_PATTERN = re.compile(r"[-=_*+#~–—─ ]+")
_NUMBER_PATTERN = re.compile(r"[-+]?[$€£]?\d[\d,. ]*([eE][-+]?\d+)?( ?[%€])?")
_LETTER_PATTERN = re.compile(r"[^\W\d_]|%")
_DIGIT_PATTERN = re.compile(r"\d")


class _CellRole(Enum):
    """The classification of a cell relative to the other cells of its column."""

    BLANK = auto()
    NUMBER = auto()
    """A number in a column of numbers."""
    PATIENT_VALUE = auto()
    """A level that the column has in other rows, or an identifier or date in the column's pattern."""
    LABEL = auto()
    """Words or symbols in a column of numbers, dates or identifiers."""
    UNSEEN_TEXT = auto()
    """Text that no other row of a text column has."""
    OTHER = auto()


def _get_character_pattern(cell: str) -> str:
    """Return `cell` with each run of letters as `a` and each run of digits as `9`."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", cell))


def _to_strings(column: pa.ChunkedArray) -> list[str]:
    return column.cast(pa.string()).fill_null("").to_pylist()


def count_decimals(cell: str) -> int:
    """Return the number of digits after the last point or comma in `cell`."""
    match = re.search(r"[.,](\d+)\D*$", cell)
    return len(match[1]) if match else 0


def compute_rounding_tolerance(decimal_count: int) -> float:
    """Return the maximum error of rounding to `decimal_count` decimals, plus a margin for floating-point error."""
    return 0.5001 * 10.0**-decimal_count


@dataclass
class _SampledColumn:
    """A column, and a sample of its cells from rows that are not being tested."""

    column: pa.ChunkedArray
    sample_cells: list[str]

    @cached_property
    def non_missing_cells(self) -> list[str]:
        return [cell for cell in self.sample_cells if not is_placeholder_label(cell)]

    @cached_property
    def character_patterns(self) -> set[str]:
        return set(map(_get_character_pattern, set(self.non_missing_cells)))

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most non-missing cells are numbers."""
        number_count = sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in self.non_missing_cells)
        return 2 * number_count > len(self.non_missing_cells)

    @cached_property
    def has_digits(self) -> bool:
        return bool(self.non_missing_cells) and all(map(_DIGIT_PATTERN.search, self.non_missing_cells))

    @cached_property
    def numeric_values(self) -> np.ndarray:
        return parse_column_numbers(self.column.cast(pa.string()))

    @property
    def is_complete(self) -> bool:
        return len(self.non_missing_cells) == len(self.sample_cells)

    @property
    def is_categorical(self) -> bool:
        return 2 * len(set(self.non_missing_cells)) <= len(self.non_missing_cells)

    def has_category(self, cell: str) -> bool:
        return cell in self.sample_cells and not is_placeholder_label(cell) and not self.is_numeric

    def get_cell_role(self, cell: str) -> _CellRole:
        if is_placeholder_label(cell):
            return _CellRole.BLANK
        if self.is_numeric and _NUMBER_PATTERN.fullmatch(cell):
            return _CellRole.NUMBER
        if self.has_category(cell) or (
            _DIGIT_PATTERN.search(cell) and _get_character_pattern(cell) in self.character_patterns
        ):
            return _CellRole.PATIENT_VALUE
        other_rows = self.column.slice(MAX_LEADING_ROWS, max(0, len(self.column) - MAX_LEADING_ROWS - MAX_FOOTER_ROWS))
        if cell in self.sample_cells or pc.index(other_rows.cast(pa.string()), cell).as_py() >= 0:
            return _CellRole.PATIENT_VALUE
        if not self.is_numeric and not self.has_digits:
            return _CellRole.UNSEEN_TEXT
        is_text = not _DIGIT_PATTERN.search(cell) or (_LETTER_PATTERN.search(cell) and re.search(r"[ =/:(]", cell))
        return _CellRole.LABEL if is_text and cell[0] not in "<>≤≥" else _CellRole.OTHER

    def is_outlier(self, cell: str, numbers: np.ndarray) -> bool:
        """Return whether the magnitude of `cell` exceeds `_OUTLIER_FACTOR` times the largest magnitude in `numbers`."""
        return bool(len(numbers)) and abs(parse_number_candidates(cell)[0]) > _OUTLIER_FACTOR * np.abs(numbers).max()

    def is_sample_outlier(self, cell: str) -> bool:
        numbers = [
            parse_number_candidates(value)[0]
            for value in set(self.non_missing_cells)
            if _NUMBER_PATTERN.fullmatch(value)
        ]
        return self.is_outlier(cell, np.array(numbers))


@dataclass(frozen=True)
class _StatisticComparison:
    """The result of comparing one number with the statistics of the numbers above it."""

    is_statistic: bool
    is_outlier: bool
    is_improbable: bool
    """Whether it is a statistic that no patient plausibly has: an outlier, or more precise than the column."""
    sum_term_count: int
    """The number of nonzero cells of which it is the sum, or 0."""


def _compare_with_statistics(sampled_column: _SampledColumn, cell: str, data_row_count: int) -> _StatisticComparison:
    """Compare `cell` with statistics of the column's first `data_row_count` rows, at the precision of `cell`."""
    numbers = sampled_column.numeric_values[:data_row_count]
    numbers = numbers[~np.isnan(numbers)]
    if len(numbers) < 2:
        return _StatisticComparison(False, False, False, 0)

    def matches_statistic(*statistics: float) -> bool:
        return any(
            np.isclose(candidate, statistics, rtol=1e-9, atol=compute_rounding_tolerance(count_decimals(cell))).any()
            or candidate in np.round(statistics)
            for candidate in parse_number_candidates(cell)
        )

    is_outlier = sampled_column.is_outlier(cell, numbers)
    is_sum = is_outlier and matches_statistic(numbers.sum())
    is_moment = matches_statistic(numbers.mean(), numbers.std(), numbers.std(ddof=1))
    has_more_decimals = count_decimals(cell) > max(map(count_decimals, sampled_column.non_missing_cells))
    return _StatisticComparison(
        is_statistic=is_moment
        or matches_statistic(numbers.sum(), len(numbers), *np.percentile(numbers, [0, 25, 50, 75, 100])),
        is_outlier=is_outlier,
        is_improbable=is_sum or (is_moment and has_more_decimals),
        sum_term_count=int(np.count_nonzero(numbers)) if is_sum else 0,
    )


@dataclass
class _CandidateRow:
    """A row at the start or end of the table that may not be a patient row."""

    sampled_columns: list[_SampledColumn]
    cells: tuple[str, ...]

    @cached_property
    def cell_roles(self) -> list[_CellRole]:
        return [
            sampled_column.get_cell_role(cell)
            for sampled_column, cell in zip(self.sampled_columns, self.cells, strict=True)
        ]

    def select_cells(self, role: _CellRole) -> list[tuple[_SampledColumn, str]]:
        cells = zip(self.sampled_columns, self.cells, self.cell_roles, strict=True)
        return [(sampled_column, cell) for sampled_column, cell, cell_role in cells if cell_role == role]

    @cached_property
    def first_nonblank_role(self) -> _CellRole:
        return next((role for role in self.cell_roles if role != _CellRole.BLANK), _CellRole.BLANK)

    @cached_property
    def unexpected_blank_count(self) -> int:
        return sum(sampled_column.is_complete for sampled_column, _ in self.select_cells(_CellRole.BLANK))

    @cached_property
    def has_patient_value(self) -> bool:
        # The sample is conclusive for nearly every row, which avoids scanning the columns.
        has_known_category = any(map(_SampledColumn.has_category, self.sampled_columns, self.cells))
        return has_known_category or _CellRole.PATIENT_VALUE in self.cell_roles

    @property
    def is_separator(self) -> bool:
        nonempty_cells = [cell for cell in self.cells if cell]
        is_punctuation = bool(nonempty_cells) and all(map(_SEPARATOR_PATTERN.fullmatch, nonempty_cells))
        return is_punctuation and any(
            sampled_column.is_complete and sampled_column.has_digits for sampled_column in self.sampled_columns
        )

    @property
    def is_annotation(self) -> bool:
        """Whether the row has no data: it is a separator, a row of units or a footnote."""
        if self.is_separator:
            return True
        if self.has_patient_value or _CellRole.NUMBER in self.cell_roles or self.first_nonblank_role == _CellRole.OTHER:
            return False
        unseen_texts = self.select_cells(_CellRole.UNSEEN_TEXT)
        if any(
            not sampled_column.is_categorical and _get_character_pattern(cell) in sampled_column.character_patterns
            for sampled_column, cell in unseen_texts
        ):
            return False  # a name in a column of names
        has_sentence = any(len(cell.split()) > 2 or ":" in cell for _, cell in unseen_texts)
        return _CellRole.LABEL in self.cell_roles or (
            bool(unseen_texts) and self.unexpected_blank_count + has_sentence >= 2
        )

    @property
    def is_ambiguous_annotation(self) -> bool:
        """Whether the row would be a row of units, except for a cell that could be a patient's name."""
        has_data = self.has_patient_value or _CellRole.NUMBER in self.cell_roles
        return not has_data and self.cell_roles.count(_CellRole.LABEL) >= 2 and not self.is_annotation

    @property
    def is_summary_candidate(self) -> bool:
        """A necessary condition for `is_summary` that parses no whole column."""
        if self.has_patient_value:
            return False
        if self.first_nonblank_role in (_CellRole.LABEL, _CellRole.UNSEEN_TEXT) or self.unexpected_blank_count:
            return True
        return any(
            sampled_column.is_sample_outlier(cell)
            or count_decimals(cell) > max(map(count_decimals, sampled_column.non_missing_cells))
            for sampled_column, cell in self.select_cells(_CellRole.NUMBER)
        )

    def compare_with_statistics(self, data_row_count: int) -> list[_StatisticComparison]:
        return [
            _compare_with_statistics(sampled_column, cell, data_row_count)
            for sampled_column, cell in self.select_cells(_CellRole.NUMBER)
        ]

    def is_total(self, data_row_count: int) -> bool:
        """Return whether a cell is the sum of its column over the first `data_row_count` rows."""
        return any(
            comparison.sum_term_count >= MIN_SUM_TERMS for comparison in self.compare_with_statistics(data_row_count)
        )

    def is_summary(self, data_row_count: int) -> bool:
        """Return whether the row contains statistics of the table's first `data_row_count` rows."""
        if self.unexpected_blank_count >= 2 and list(filter(None, self.cells)) == [str(data_row_count)]:  # a row count
            return True
        comparisons = self.compare_with_statistics(data_row_count)
        statistic_count = sum(comparison.is_statistic for comparison in comparisons)
        improbable_count = sum(comparison.is_improbable for comparison in comparisons)
        if any(comparison.sum_term_count >= MIN_SUM_TERMS for comparison in comparisons):
            return True
        if not comparisons or not all(comparison.is_statistic or comparison.is_outlier for comparison in comparisons):
            return False
        # Each term is independent evidence that the row is not a patient's. Any one of them can occur by chance.
        label_weight = 2 if self.first_nonblank_role == _CellRole.LABEL else int(self._has_unseen_category)
        evidence = label_weight + min(self.unexpected_blank_count, 1) + statistic_count + improbable_count
        return evidence >= _MIN_SUMMARY_EVIDENCE and bool(label_weight or improbable_count)

    @property
    def _has_unseen_category(self) -> bool:
        unseen_texts = self.select_cells(_CellRole.UNSEEN_TEXT)
        return self.first_nonblank_role == _CellRole.UNSEEN_TEXT and unseen_texts[0][0].is_categorical


def _build_candidate_rows(
    table: pa.Table, start: int, stop: int, sample_start: int, sample_stop: int
) -> list[_CandidateRow]:
    """Return rows `start` to `stop`, with column samples from both ends of rows `sample_start` to `sample_stop`."""
    sample = table.slice(sample_start, sample_stop - sample_start)
    if len(sample) > 2 * _SAMPLE_ROW_COUNT:
        sample = pa.concat_tables([sample.slice(0, _SAMPLE_ROW_COUNT), sample.slice(len(sample) - _SAMPLE_ROW_COUNT)])
    sampled_columns = list(map(_SampledColumn, table.columns, map(_to_strings, sample.columns)))
    columns = map(_to_strings, table.slice(start, stop - start).columns)
    return [_CandidateRow(sampled_columns, cells) for cells in zip(*columns, strict=True)]


def count_leading_rows(table: pa.Table) -> int:
    """Return the number of rows of units or separators at the start of `table`."""
    candidate_count = min(MAX_LEADING_ROWS, len(table) // 3)
    if table.num_columns < 2 or not candidate_count:
        return 0
    sample_stop = len(table) - min(MAX_FOOTER_ROWS, len(table) // 3)
    rows = _build_candidate_rows(table, 0, candidate_count, candidate_count, sample_stop)
    if rows[0].is_ambiguous_annotation:
        raise ScoehrError(
            "the row below the header has text in numeric columns, so it could be a second header row or a patient. "
            "Remove the row, or move it further down"
        )
    return next((index for index, row in enumerate(rows) if not row.is_annotation), candidate_count)


def has_leading_total(table: pa.Table) -> bool:
    """Return whether the first row of `table` contains the sum of the other rows in some column."""
    other_row_count = len(table) - 1
    if table.num_columns < 2 or other_row_count < MIN_SUM_TERMS:
        return False
    rotated_table = pa.concat_tables([table.slice(1), table.slice(0, 1)])
    [row] = _build_candidate_rows(rotated_table, other_row_count, len(table), 0, other_row_count)
    return row.is_summary_candidate and row.is_total(other_row_count)


def count_footer_rows(table: pa.Table) -> int:
    """Return the number of rows of totals, other statistics and footnotes at the end of `table`."""
    candidate_count = min(MAX_FOOTER_ROWS, len(table) // 2, len(table) - 2)
    if table.num_columns < 2 or candidate_count < 1:
        return 0
    start = len(table) - candidate_count
    rows = _build_candidate_rows(table, start, len(table), 0, start)
    footer_rows: list[_CandidateRow] = []
    for row in reversed(rows):
        if not row.is_annotation and not row.is_summary_candidate:
            break
        footer_rows.insert(0, row)
    while footer_rows and not _is_footer(footer_rows, len(table) - len(footer_rows)):
        del footer_rows[0]
    return len(footer_rows)


def _is_footer(rows: list[_CandidateRow], data_row_count: int) -> bool:
    """Return whether none of `rows`, which follow the table's first `data_row_count` rows, can be a patient row."""
    if all(row.is_annotation or row.is_summary(data_row_count) for row in rows):
        return True
    # A total that includes every row above `rows` and none of them shows where the patients end.
    totals = [row for row in rows if not row.is_annotation and row.is_total(data_row_count)]
    return bool(totals) and all(
        row.is_annotation
        or row.is_summary(data_row_count)
        or (row.first_nonblank_role != _CellRole.NUMBER and row is not rows[0])
        for row in rows
    )
