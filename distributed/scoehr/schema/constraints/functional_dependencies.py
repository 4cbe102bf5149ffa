"""Functional dependencies: constraints in which other columns determine a column through a lookup table."""

from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import UNKNOWN_LABEL, Label, ParsedColumn
from scoehr.schema.column_types import DateType, ModeledType
from scoehr.schema.constraints.base import Constraint, format_column_list
from scoehr.schema.parsed_table import ParsedTable, extract_date_part, is_elementwise_equal
from scoehr.schema.patient_groups import count_distinct_patients

MIN_ROWS_PER_KEY = 5
"""A key is checked only if this many rows of the reference table have it together with its modal value."""

_UNKNOWN_OUTPUT_INDEX = -1
"""The row of `UNKNOWN_LABEL` in `LookupTable._output_column`."""
_ANY_OF_KEY_LABELS = ("none", "some", None)


class LookupTable(FrozenModel):
    """A mapping from each key to its modal value, restricted to the pairs that enough patients have."""

    numeric_keys: list[float]
    """The keys that are numbers, in ascending order."""
    label_keys: list[Label]
    """The keys that are labels."""
    output_values: list[Label | float]
    """The distinct values to which keys map."""
    output_indices: list[int]
    """The index into `output_values` for each of `numeric_keys`, followed by each of `label_keys`."""

    @classmethod
    def fit_mapping(
        cls,
        key_column: ParsedColumn,
        value_column: ParsedColumn,
        patient_ids: np.ndarray | None,
        min_patient_count: int,
    ) -> Self:
        """Map each key to the value that it has in the most rows.

        Args:
            key_column: Each row's key.
            value_column: Each row's value.
            patient_ids: Each row's patient, shape (row_count,), or None if each row is one patient.
            min_patient_count: A key is omitted if fewer distinct patients have it together with its modal value.
        """
        values = [*value_column.distinct_numbers.tolist(), *value_column.distinct_labels]
        row_pairs = key_column.value_indices.astype(np.int64) * len(values) + value_column.value_indices
        pairs, pair_indices, row_counts = np.unique(row_pairs, return_inverse=True, return_counts=True)
        pair_key_indices, pair_value_indices = np.divmod(pairs, len(values))

        sort_order = np.lexsort([-row_counts, pair_key_indices])
        modal_pairs = sort_order[np.diff(pair_key_indices[sort_order], prepend=-1) != 0]
        patient_counts = count_distinct_patients(pair_indices, patient_ids, len(pairs))
        retained_pairs = modal_pairs[patient_counts[modal_pairs] >= min_patient_count]

        key_indices = pair_key_indices[retained_pairs]
        value_indices, output_indices = np.unique(pair_value_indices[retained_pairs], return_inverse=True)
        number_count = len(key_column.distinct_numbers)
        is_numeric_key = key_indices < number_count
        return cls(
            numeric_keys=key_column.distinct_numbers[key_indices[is_numeric_key]].tolist(),
            label_keys=[key_column.distinct_labels[index - number_count] for index in key_indices[~is_numeric_key]],
            output_values=[values[index] for index in value_indices],
            output_indices=output_indices.tolist(),
        )

    @cached_property
    def _output_column(self) -> ParsedColumn:
        """A column with one row for each of `output_values`, followed by `UNKNOWN_LABEL`."""
        values = [*self.output_values, UNKNOWN_LABEL]
        numbers = np.array([value if isinstance(value, float) else np.nan for value in values])
        labels = [None if isinstance(value, float) else value for value in values]
        return ParsedColumn.from_values(numbers, labels, np.arange(len(values)))

    @cached_property
    def _output_index_by_label(self) -> dict[Label, int]:
        return dict(zip(self.label_keys, self.output_indices[len(self.numeric_keys) :], strict=True))

    def find_keys_for_values(self, value_column: ParsedColumn) -> ParsedColumn:
        """Return a column with one row for each stored key that maps to a value in some row of `value_column`."""
        keys = ParsedColumn(np.array(self.numeric_keys), tuple(self.label_keys), np.arange(len(self.output_indices)))
        distinct_values = [*value_column.distinct_numbers.tolist(), *value_column.distinct_labels]
        target_values = {distinct_values[index] for index in np.unique(value_column.value_indices)}
        is_match = [self.output_values[index] in target_values for index in self.output_indices]
        return keys.take_rows(np.flatnonzero(is_match))

    def map_keys(self, key_column: ParsedColumn) -> ParsedColumn:
        """Return the value of each row of `key_column`, or `UNKNOWN_LABEL` if its key is not stored.

        A numeric key that is not stored takes the value of its nearest stored neighbors if they agree, as they do
        within an age band.
        """
        numbers = key_column.distinct_numbers
        number_outputs = np.full(len(numbers), _UNKNOWN_OUTPUT_INDEX)
        if self.numeric_keys:
            output_indices = np.array(self.output_indices)
            last_index = len(self.numeric_keys) - 1
            lower_neighbors = (np.searchsorted(self.numeric_keys, numbers, "right") - 1).clip(0, last_index)
            upper_neighbors = np.searchsorted(self.numeric_keys, numbers).clip(0, last_index)
            lower_outputs = output_indices[lower_neighbors]
            upper_outputs = output_indices[upper_neighbors]
            number_outputs = np.where(lower_outputs == upper_outputs, lower_outputs, _UNKNOWN_OUTPUT_INDEX)
        label_outputs = np.array(
            [self._output_index_by_label.get(label, _UNKNOWN_OUTPUT_INDEX) for label in key_column.distinct_labels],
            np.int64,
        )
        return self._output_column.take_rows(np.concatenate([number_outputs, label_outputs])[key_column.value_indices])


class FunctionalDependencyConstraint(Constraint):
    """Base class of the constraints in which rows with the same key have the same value of `column`.

    The constraint contains no values. The mapping is read from the data.
    """

    column: str
    """The dependent column. It cannot be a date."""

    def compute_key(self, table: ParsedTable) -> ParsedColumn:
        """Return the key of each row of `table`."""
        raise NotImplementedError

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        key_column = self.compute_key(table)
        reference_table = table.reference_table or table
        reference_keys = key_column if reference_table is table else self.compute_key(reference_table)
        lookup = LookupTable.fit_mapping(reference_keys, reference_table.columns[self.column], None, MIN_ROWS_PER_KEY)
        expected = lookup.map_keys(key_column)
        return ~expected.has_label(UNKNOWN_LABEL) & ~is_elementwise_equal(expected, table.columns[self.column])

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        return "`column` cannot be a date" if isinstance(column_types[self.column], DateType) else None


class DeterminedByConstraint(FunctionalDependencyConstraint):
    """`column` is a function of the column `by`, such as an age band of an age. The mapping is read from the data."""

    rule: Literal["determined"] = "determined"
    by: str
    """The column that determines `column`."""
    part: Literal["year", "month", "weekday", "hour"] | None = None
    """If `by` is a date, the local calendar field that determines `column`. The default is the whole value."""

    def __str__(self) -> str:
        determinant = f"the {self.part} of {self.by}" if self.part else self.by
        return f"{self.column} follows from {determinant}"

    @property
    def column_names(self) -> list[str]:
        return [self.column, self.by]

    def compute_key(self, table: ParsedTable) -> ParsedColumn:
        if self.part is None:
            return table.columns[self.by]
        return ParsedColumn.from_numbers(extract_date_part(table.get_local_numbers(self.by), self.part))

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        if self.part and not isinstance(column_types[self.by], DateType):
            return "`part` requires a column of dates"
        return super().validate_column_types(column_types)


class AnyOfConstraint(FunctionalDependencyConstraint):
    """`column` is the logical OR of the columns `of`.

    A missing value, zero and a false label such as `no` or `none` count as false. Any other value counts as true.
    """

    rule: Literal["any"] = "any"
    of: list[str] = Field(min_length=1)
    """The operand columns."""

    def __str__(self) -> str:
        return f"{self.column} means any of {format_column_list(self.of)}"

    @property
    def column_names(self) -> list[str]:
        return [self.column, *self.of]

    def compute_key(self, table: ParsedTable) -> ParsedColumn:
        key_indices = np.any([table.is_truthy(name) for name in self.of], axis=0).astype(np.uint8)
        is_any_present = np.any([table.is_present(name) for name in self.of], axis=0)
        key_indices[~is_any_present] = _ANY_OF_KEY_LABELS.index(None)
        return ParsedColumn(np.empty(0), _ANY_OF_KEY_LABELS, key_indices)

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        return table.is_truthy(self.column) != self.compute_key(table).has_label("some")


class SummaryConstraint(FunctionalDependencyConstraint):
    """`column` is a function of how many of the columns `of` have each label: none, one or several.

    Missing and false labels are not counted. An example is a flag that is set if any drug's dose is `Up` or `Down`.
    """

    rule: Literal["summary"] = "summary"
    of: list[str] = Field(min_length=2)
    """The categorical columns to summarize, which use the same labels."""

    def __str__(self) -> str:
        return f"{self.column} follows from how many of {format_column_list(self.of)} have each level"

    @property
    def column_names(self) -> list[str]:
        return [self.column, *self.of]

    def compute_key(self, table: ParsedTable) -> ParsedColumn:
        columns = [table.columns[name] for name in self.of]
        labels = sorted({str(label) for name in self.of for label in table.get_truthy_labels(name)})
        key_indices = np.zeros(len(table), np.int64)
        key_labels = [""]
        for label in labels:
            # Append the clipped count as a base-3 digit, then renumber the keys so that they cannot overflow.
            suffixes = ("", f"one {label};", f"several {label};")
            counts = np.sum([column.has_label(label) for column in columns], axis=0).clip(max=2)
            extended_keys, key_indices = np.unique(key_indices * 3 + counts, return_inverse=True)
            key_labels = [key_labels[key // 3] + suffixes[key % 3] for key in extended_keys]
        return ParsedColumn.from_labels(key_labels, key_indices)
