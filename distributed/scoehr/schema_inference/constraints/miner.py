"""State shared by all mining passes: a patient sample, the accepted constraints and the significance test."""

import math
from functools import cached_property

import numpy as np
import pyarrow as pa

from scoehr.common.missing_values import is_blank_label
from scoehr.common.parsed_column import ParsedColumns
from scoehr.schema.column_types import CodeListType, DateType
from scoehr.schema.constraints import (
    AnyConstraint,
    CodeListConstraint,
    ExpressionConstraint,
    FormulaConstraint,
    FunctionalDependencyConstraint,
    OneHotConstraint,
    ParsedTable,
)
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.categorical import requires_code_set_transform
from scoehr.schema.parsed_table import CellValue
from scoehr.schema.table_schema import Schema

MAX_SAMPLE_PATIENT_COUNT = 50_000
MAX_VIOLATION_RATIO = 0.02
"""The maximum ratio of a constraint's observed violations to those expected if its columns were independent."""
NO_VIOLATIONS_REASON = "holds in every row"
SIGNIFICANCE_BITS = 10
"""The false discovery probability over all candidates of a pass is about 2 to the minus this power."""
MIN_SUPPORT_COUNT = 5
"""The number of patients that a value, an interval or a combination needs in order to appear in a mined constraint."""
_FORMULA_ERROR_LIMITS = ((0.03, math.inf), (0.05, 20), (0.1, 4))
"""A formula's data entry errors must be within one of these limits: a ratio to the expected violations, and a count."""
_MAX_EXCEPTION_FRACTION = 0.02
"""A column that changes, or decreases, in at most this fraction of consecutive visits is constant, or rising."""
_MIN_REPORTED_VIOLATION_COUNT = 10
_MAX_FULLY_PARSED_ROW_COUNT = 3 * MAX_SAMPLE_PATIENT_COUNT
"""Up to this size, parsing the whole table is faster than gathering the sampled rows first."""


def sample_one_row_per_patient(table: pa.Table, schema: Schema, max_patient_count: int) -> np.ndarray:
    """Sample one row per patient, because a patient's repeated visits are not independent evidence.

    Args:
        table: The real data.
        schema: Provides the patient IDs.
        max_patient_count: The maximum sample size.

    Returns:
        Row indices in a fixed random order, shape (sample_size,).
    """
    row_indices = np.random.default_rng(0).permutation(len(table))
    patient_ids = schema.compute_patient_ids(table)
    if patient_ids is not None:
        _, first_indices = np.unique(patient_ids[row_indices], return_index=True)
        row_indices = row_indices[np.sort(first_indices)]
    return row_indices[:max_patient_count]


def describe_violation_count(violation_count: int, row_count: int) -> str:
    """Return the `why` of a constraint that `violation_count` of `row_count` rows violate, omitting a small count."""
    if not violation_count:
        return NO_VIOLATIONS_REASON
    count_text = f"{violation_count:,}" if violation_count >= _MIN_REPORTED_VIOLATION_COUNT else "a few"
    return f"holds in all but {count_text} of {row_count:,} rows"


def pack_bits(mask: np.ndarray) -> np.ndarray:
    """Pack the boolean `mask`, shape (..., n), into uint64 bitsets, shape (..., ceil(n / 64))."""
    packed_bytes = np.packbits(mask, axis=-1)
    padding = [(0, 0)] * (packed_bytes.ndim - 1) + [(0, -packed_bytes.shape[-1] % 8)]
    return np.pad(packed_bytes, padding).view(np.uint64)


def count_set_bits(bitsets: np.ndarray) -> np.ndarray:
    """Return the population count of `bitsets`, shape (..., word_count), over the last axis."""
    return np.bitwise_count(bitsets).sum(-1, dtype=np.int64)


class ConstraintMiner:
    """Tests candidate constraints on a sample of one row per patient, and collects those that are significant.

    Args:
        table: The real data.
        schema: Provides the column types, the patient IDs and the initial constraints.
    """

    def __init__(self, table: pa.Table, schema: Schema) -> None:
        self.column_types = schema.modeled_columns
        self._table = table
        self._schema = schema
        self._parsed_full_table = ParsedColumns()
        sample_indices = sample_one_row_per_patient(table, schema, MAX_SAMPLE_PATIENT_COUNT)
        self.sample_size = len(sample_indices)
        if len(table) <= _MAX_FULLY_PARSED_ROW_COUNT:
            self._parsed_full_table = schema.parse_table(table)
            self.sampled_table = ParsedTable(self._parsed_full_table, self.column_types).take_rows(sample_indices)
        else:
            sorted_indices = np.sort(sample_indices)
            sorted_sample = ParsedTable(schema.parse_table(table.take(sorted_indices)), self.column_types)
            self.sampled_table = sorted_sample.take_rows(np.searchsorted(sorted_indices, sample_indices))
        self.constraints: list[AnyConstraint] = []
        self.derived_columns: set[str] = set()
        """Columns that a constraint has removed from the model."""
        self.code_set_columns: set[str] = set()
        """Columns of unordered code lists. A code's position in the list is meaningless to other constraints."""
        self._column_dependencies: dict[str, list[str]] = {}
        for constraint in schema.rules:
            self._add_constraint(constraint)

    @property
    def underived_columns(self) -> list[str]:
        """The modeled columns that are not in `derived_columns`."""
        return [name for name in self.column_types if name not in self.derived_columns]

    @property
    def date_columns(self) -> list[str]:
        """The modeled columns of type `DateType`."""
        return [name for name, column_type in self.column_types.items() if isinstance(column_type, DateType)]

    @cached_property
    def value_counts(self) -> dict[str, np.ndarray]:
        """For each column, the number of sampled patients with each distinct value, shape (value_count,)."""
        return {
            name: np.bincount(
                column.value_indices, minlength=len(column.distinct_numbers) + len(column.distinct_labels)
            )
            for name, column in self.sampled_table.columns.items()
        }

    def get_subsample(self, max_row_count: int) -> ParsedTable:
        """Return the first `max_row_count` rows of the shuffled sample."""
        return self.sampled_table.take_rows(np.arange(min(max_row_count, self.sample_size)))

    def list_level_columns(self, max_level_count: int) -> list[str]:
        """Return the columns, other than dates and code lists, that have 2 to `max_level_count` sampled values."""
        return [
            name
            for name, column_type in self.column_types.items()
            if not isinstance(column_type, DateType | CodeListType)
            and name not in self.code_set_columns
            and 1 < np.count_nonzero(self.value_counts[name]) <= max_level_count
        ]

    def get_cell_values(self, name: str) -> list[CellValue]:
        """Return each distinct value of the column `name` as a constraint states it. A blank label is None."""
        column = self.sampled_table.columns[name]
        numbers = [int(number) if number.is_integer() else number for number in column.distinct_numbers.tolist()]
        return [*numbers, *(None if is_blank_label(label) else label for label in column.distinct_labels)]

    def evaluate_formula_candidate(
        self, constraint: ExpressionConstraint, candidate_count: int, ignored_violation_count: int = 0
    ) -> bool:
        """Call `evaluate_candidate`, with a tolerance for data entry errors.

        Args:
            constraint: The candidate.
            candidate_count: The number of candidates considered, for the Bonferroni correction.
            ignored_violation_count: The number of sampled rows that are known to violate it, for a rare value.
        """
        expected_count = self._count_permuted_violations(constraint)
        tolerated_count = int(max(min(ratio * expected_count, count) for ratio, count in _FORMULA_ERROR_LIMITS))
        # The evidence is a bound on the binomial probability of so few violations.
        row_count = int(constraint.find_applicable_rows(self.sampled_table).sum())
        violation_count = self._count_violations(constraint, self.sampled_table.columns)
        chance_match_rate = max(1 - expected_count / (row_count + 2), 1 / (row_count + 2))
        evidence_bits = -(row_count - violation_count) * math.log2(chance_match_rate)
        evidence_bits -= violation_count * math.log2(max(math.e * expected_count / max(violation_count, 1), 1))
        return self.evaluate_candidate(
            constraint, candidate_count, expected_count, tolerated_count + ignored_violation_count, evidence_bits
        )

    def evaluate_candidate(
        self,
        constraint: AnyConstraint,
        candidate_count: int,
        expected_violation_count: float | None = None,
        tolerated_violation_count: int = 0,
        evidence_bits: float | None = None,
    ) -> bool:
        """Accept `constraint` if it has significantly fewer violations than expected under independence.

        A spurious constraint has no violations with a probability of about `2 ** -expected_violation_count`.

        Args:
            constraint: The candidate.
            candidate_count: The number of candidates considered, for the Bonferroni correction.
            expected_violation_count: The number of sampled rows that would violate the constraint by chance. If None,
                it is estimated by permuting the constraint's `repair_column`.
            tolerated_violation_count: The number of violations in the sample that is allowed even if it exceeds
                `MAX_VIOLATION_RATIO`.
            evidence_bits: Minus log2 of the probability of the constraint by chance, if the caller has a more exact
                one than `expected_violation_count`.

        Returns:
            Whether the constraint was added to `constraints`.
        """
        if isinstance(constraint, FormulaConstraint | FunctionalDependencyConstraint) and (
            constraint.column in self.derived_columns or self._has_circular_dependency(constraint)
        ):
            return False
        if self._is_declared(constraint):
            return False
        if expected_violation_count is None:
            expected_violation_count = self._count_permuted_violations(constraint)
        if evidence_bits is None:
            evidence_bits = expected_violation_count
        if evidence_bits < math.log2(max(candidate_count, 1)) + SIGNIFICANCE_BITS:
            return False
        violation_limit = max(MAX_VIOLATION_RATIO * expected_violation_count, tolerated_violation_count)
        violation_count = self._count_violations(constraint, self.sampled_table.columns)
        if violation_count <= violation_limit and len(self._table) > self.sample_size:
            # Confirm the constraint on the full table.
            self._parsed_full_table |= {
                name: self.column_types[name].parse_column(self._table[name])
                for name in constraint.column_names
                if name not in self._parsed_full_table
            }
            violation_count = self._count_violations(constraint, self._parsed_full_table)
            violation_limit *= len(self._table) / self.sample_size
        is_accepted = violation_count <= violation_limit and not self._conflicts_with_visits(constraint)
        if is_accepted:
            reason = describe_violation_count(violation_count, len(self._table))
            self._add_constraint(constraint.model_copy(update={"why": reason}))
        return is_accepted

    def _count_permuted_violations(self, constraint: AnyConstraint) -> int:
        """Count the sampled rows that violate `constraint` after its `repair_column` is permuted."""
        permutation = np.roll(np.arange(self.sample_size), self.sample_size // 2)
        columns = {name: self.sampled_table.columns[name] for name in constraint.column_names}
        columns[constraint.repair_column] = columns[constraint.repair_column].take_rows(permutation)
        return self._count_violations(constraint, columns)

    @cached_property
    def _consecutive_visit_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The earlier and the later row, in file order, of each pair of consecutive rows of one patient."""
        patient_ids = self._schema.compute_patient_ids(self._table)
        if patient_ids is None:
            return np.empty(0, int), np.empty(0, int)
        sort_order = np.argsort(patient_ids, kind="stable")
        is_same_patient = patient_ids[sort_order[1:]] == patient_ids[sort_order[:-1]]
        return sort_order[:-1][is_same_patient], sort_order[1:][is_same_patient]

    def _conflicts_with_visits(self, constraint: AnyConstraint) -> bool:
        """Return whether computing the number in `constraint` would keep it from staying constant or rising.

        A patient's constant can be copied to the next visit only if its inputs are constant too. A rising column needs
        its increment transform in the rows to which a conditional formula does not apply.
        """
        if not isinstance(constraint, ExpressionConstraint) or not is_numeric_type(
            self.column_types[constraint.column]
        ):
            return False
        earlier_rows, later_rows = self._consecutive_visit_rows
        if not len(earlier_rows):
            return False
        table = ParsedTable(self._parsed_full_table, self.column_types)

        def is_constant(name: str) -> bool:
            value_indices = table.columns[name].value_indices
            is_present = table.is_present(name)
            is_complete = is_present[earlier_rows] & is_present[later_rows]
            is_changed = is_complete & (value_indices[earlier_rows] != value_indices[later_rows])
            return bool(is_changed.sum() <= _MAX_EXCEPTION_FRACTION * is_complete.sum())

        if is_constant(constraint.column):
            return not all(map(is_constant, constraint.column_names[1:]))
        numbers = table.get_numbers(constraint.column)
        decrease_fraction = np.mean(numbers[later_rows] < numbers[earlier_rows])
        return constraint.when is not None and bool(decrease_fraction <= _MAX_EXCEPTION_FRACTION)

    def _is_declared(self, constraint: AnyConstraint) -> bool:
        """Return whether the user declared a constraint of the same type on the same columns."""
        return any(
            constraint.rule == other.rule and constraint.column_names == other.column_names and other.why is None
            for other in self.constraints
        )

    def _count_violations(self, constraint: AnyConstraint, columns: ParsedColumns) -> int:
        return int(constraint.find_violations(ParsedTable(columns, self.column_types)).sum())

    def _add_constraint(self, constraint: AnyConstraint) -> None:
        self.constraints.append(constraint)
        if isinstance(constraint, FormulaConstraint | FunctionalDependencyConstraint):
            self.derived_columns.add(constraint.column)
            self._column_dependencies[constraint.column] = constraint.column_names[1:]
        elif isinstance(constraint, OneHotConstraint):
            self.derived_columns.update(constraint.columns)
        elif isinstance(constraint, CodeListConstraint) and requires_code_set_transform(constraint, self.sampled_table):
            self.derived_columns.update(constraint.columns)
            self.code_set_columns.update(constraint.columns)

    def _has_circular_dependency(self, constraint: FormulaConstraint | FunctionalDependencyConstraint) -> bool:
        return constraint.column in self.find_ancestor_columns(constraint.column_names[1:])

    def find_ancestor_columns(self, column_names: list[str]) -> set[str]:
        """Return `column_names` and every column from which one of them is derived, by breadth-first search."""
        visited: set[str] = set()
        frontier = column_names
        while frontier:
            visited.update(frontier)
            dependencies = {dependency for name in frontier for dependency in self._column_dependencies.get(name, ())}
            frontier = list(dependencies - visited)
        return visited
