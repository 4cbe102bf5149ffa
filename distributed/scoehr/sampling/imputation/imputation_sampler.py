"""Complete given rows and impute missing values, in chunks that depend only on the seed and their index."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.common.seeding import RandomStream
from scoehr.models.noise import NoiseSource
from scoehr.sampling.batching import MICRO_BATCH_SIZE, split_range
from scoehr.sampling.conditions.noise_projection import LinearizedFlow
from scoehr.sampling.imputation.observed_features import ObservedTokenMasks
from scoehr.sampling.imputation.partial_table import PartialTable
from scoehr.sampling.imputation.patient_level_values import PatientLevelColumns
from scoehr.sampling.imputation.reconstruction import decode_with_observed_values, find_sampled_violations
from scoehr.sampling.imputation.resampling import AntitheticNoise, sample_unobserved_features
from scoehr.sampling.parsed_rows import concatenate_parsed_rows
from scoehr.sampling.rejection import AttemptResult, RejectionStatistics, RetryPolicy, retry_invalid_rows
from scoehr.sampling.row_sampler import RowSampler, SampledChunk
from scoehr.schema.constraints import ExpressionConstraint, ParsedTable

IMPUTATION_INDEX_COLUMN = "imputation"
ANTITHETIC_PAIR_COUNT = 16
_FORMULA_INPUT_STREAM = 1_000
"""A component of the noise key that differs from every round index."""
_MAX_CANDIDATES_PER_ROW = 16
_RETRY_BATCH_SIZE = 256
"""A batch of a few rows costs nearly as much as one of this size, so a retry samples several candidates per row."""
_RETRY_POLICY = RetryPolicy(
    max_attempts=8,
    get_candidates_per_row=lambda pending_count: min(_MAX_CANDIDATES_PER_ROW, 1 + _RETRY_BATCH_SIZE // pending_count),
    stop_without_progress=True,
)


@dataclass
class CompletionSampler(RowSampler):
    """Samples the unobserved values of a table. `row_count` is its length times the number of imputations."""

    partial_table: PartialTable
    is_imputation: bool = False
    """Whether a value that stays missing keeps its input representation."""
    use_point_estimate: bool = False

    @cached_property
    def linearized_flow(self) -> LinearizedFlow:
        return LinearizedFlow.from_model(self.conditional_model)

    def describe_request(self) -> dict[str, Any]:
        return super().describe_request() | {
            "sampler": "completion",
            "input": self.partial_table.describe_input(),
            "is_imputation": self.is_imputation,
            "use_point_estimate": self.use_point_estimate,
        }

    def _sample_row_range(self, row_range: range, chunk_index: int) -> SampledChunk:
        micro_batches = split_range(row_range, MICRO_BATCH_SIZE)
        tables, statistics = zip(*map(self._complete_micro_batch, micro_batches), strict=True)
        return pa.concat_tables(tables), sum(statistics, RejectionStatistics())

    def _complete_micro_batch(self, row_range: range) -> SampledChunk:
        input_row_count = len(self.partial_table.arrow_table)
        imputation_indices, source_indices = np.divmod(row_range, input_row_count)
        partial_rows = self.partial_table.parsed_table.take_rows(source_indices)
        key = (RandomStream.IMPUTATION, self.seed.value, row_range.start)
        if patient_columns := self._patient_level_columns:
            values = patient_columns.select_values(self._patient_level_values, imputation_indices, source_indices)
            columns, statistics = self._complete_rows(patient_columns.fill_static_columns(partial_rows, values), key)
            columns = patient_columns.replace_non_missing_values(columns, values)
        else:
            columns, statistics = self._complete_rows(partial_rows, key)
        table = self.partial_table.render_completed_rows(
            columns,
            source_indices,
            row_range,
            self.row_count,
            self.artifact.metadata.codec,
            self.seed,
            write_missing_values=not self.is_imputation,
        )
        if self.row_count > input_row_count:
            table = table.add_column(0, IMPUTATION_INDEX_COLUMN, [imputation_indices + 1])
        return table, statistics

    @cached_property
    def _patient_level_columns(self) -> PatientLevelColumns | None:
        return PatientLevelColumns.from_table(
            self.partial_table.arrow_table, self.partial_table.parsed_table, self.artifact.metadata.codec
        )

    @cached_property
    def _patient_level_values(self) -> ParsedColumns:
        """The values of all patients, sampled at once because one patient's rows can be in several chunks."""

        def complete_first_rows(table: ParsedTable) -> ParsedColumns:
            batches = []
            for batch_index, batch_range in enumerate(split_range(range(len(table)), MICRO_BATCH_SIZE)):
                key = (RandomStream.PATIENT_LEVEL_IMPUTATION, self.seed.value, batch_index)
                batches.append(self._complete_rows(table.take_rows(np.asarray(batch_range)), key)[0])
            return concatenate_parsed_rows(batches)

        assert self._patient_level_columns
        imputation_count = self.row_count // len(self.partial_table.arrow_table)
        return self._patient_level_columns.sample_values(imputation_count, complete_first_rows)

    def _complete_rows(self, table: ParsedTable, key: tuple[int, ...]) -> tuple[ParsedColumns, RejectionStatistics]:
        if not self.use_point_estimate:
            table = self._fix_formula_inputs(table, key)
        masks = ObservedTokenMasks.from_table(table, self.artifact.metadata.codec, self.partial_table.imputed_columns)
        if self.use_point_estimate:
            return table.columns | self._compute_point_estimates(table, masks, key), RejectionStatistics()
        columns, statistics = self._sample_unobserved_values(table, masks, key)
        return table.columns | columns, statistics

    def _fix_formula_inputs(self, table: ParsedTable, key: tuple[int, ...]) -> ParsedTable:
        """Return `table` with sampled values for the unobserved inputs of the observed results of numeric formulas.

        A result is not a feature, so the other columns can be conditioned on it only through its inputs.
        """
        codec = self.artifact.metadata.codec
        row_masks: dict[str, np.ndarray] = {}
        for constraint in reversed(codec.table_schema.rules):
            if isinstance(constraint, ExpressionConstraint) and constraint.when is None:
                has_result = ~np.isnan(table.columns[constraint.column].to_numbers())
                for name in constraint.input_columns:
                    is_required = has_result & table.columns[name].has_label(UNKNOWN_LABEL)
                    if is_required.any():
                        row_masks[name] = row_masks.get(name, False) | is_required
        if not row_masks:
            return table
        masks = ObservedTokenMasks.from_table(table, codec, self.partial_table.imputed_columns)
        columns, _ = self._sample_unobserved_values(table, masks, (*key, _FORMULA_INPUT_STREAM))
        completed_table = ParsedTable(columns, table.column_types)
        is_valid = ~find_sampled_violations(table, completed_table, codec)
        inputs = {
            name: table.columns[name].replace_rows(row_mask & is_valid, columns[name])
            for name, row_mask in row_masks.items()
        }
        return ParsedTable(table.columns | inputs, table.column_types)

    def _sample_candidates(
        self, table: ParsedTable, masks: ObservedTokenMasks, noise: NoiseSource
    ) -> tuple[ParsedColumns, np.ndarray]:
        """Return one completion of each row of `table`, and whether it violates a rule."""
        tokens, values = sample_unobserved_features(self.conditional_model, self.linearized_flow, masks, noise)
        return decode_with_observed_values(table, tokens, values, self.artifact.metadata.codec, noise.rng)

    def _sample_unobserved_values(
        self,
        table: ParsedTable,
        masks: ObservedTokenMasks,
        key: tuple[int, ...],
        noise_class: type[NoiseSource] = NoiseSource,
    ) -> tuple[ParsedColumns, RejectionStatistics]:
        """Complete each row of `table`. A row for which no valid completion is found keeps its first sample."""
        columns: ParsedColumns = {}

        def sample_candidates(row_indices: np.ndarray, round_index: int) -> AttemptResult:
            noise = noise_class((*key, round_index), len(row_indices), device=self.local_device)
            if round_index == 0:
                candidates, violation_mask = self._sample_candidates(table, masks, noise)
                columns.update(candidates)
                return AttemptResult(violation_mask)
            candidates, violation_mask = self._sample_candidates(
                table.take_rows(row_indices), masks.take_rows(row_indices), noise
            )
            selection = np.full(len(table), -1)
            selection[row_indices[~violation_mask]] = np.flatnonzero(~violation_mask)
            for name, column in columns.items():
                columns[name] = column.replace_rows(selection >= 0, candidates[name].take_rows(selection))
            return AttemptResult(violation_mask)

        resampled_indices, invalid_indices = retry_invalid_rows(np.arange(len(table)), sample_candidates, _RETRY_POLICY)
        return columns, RejectionStatistics(len(resampled_indices), len(invalid_indices))

    def _compute_point_estimates(
        self, table: ParsedTable, masks: ObservedTokenMasks, key: tuple[int, ...]
    ) -> ParsedColumns:
        """Return point estimates of the columns of `table` that have unobserved values, from antithetic pairs."""
        samples = concatenate_parsed_rows(
            [
                self._sample_unobserved_values(table, masks, (*key, pair_index), noise_class)[0]
                for pair_index in range(ANTITHETIC_PAIR_COUNT)
                for noise_class in (NoiseSource, AntitheticNoise)
            ]
        )
        return {
            name: _compute_central_values(samples[name])
            for name, column in table.columns.items()
            if column.has_label(UNKNOWN_LABEL).any()
        }


def _compute_central_values(samples: ParsedColumn) -> ParsedColumn:
    """Return each row's modal label or, if numbers are more frequent, the sampled number nearest to their mean.

    Args:
        samples: The concatenation of `2 * ANTITHETIC_PAIR_COUNT` samples of the column.
    """
    distinct_numbers = samples.distinct_numbers
    value_indices = samples.value_indices.reshape(2 * ANTITHETIC_PAIR_COUNT, -1)  # shape (samples, rows)
    numbers = ParsedColumn(distinct_numbers, samples.distinct_labels, value_indices).to_numbers()
    is_number = value_indices < len(distinct_numbers)
    categories = np.where(is_number, -1, value_indices.astype(np.int64))  # all numbers count as one category
    modal_sample_indices = (categories[:, None] == categories).sum(0).argmax(0)
    central_indices = value_indices[modal_sample_indices, np.arange(value_indices.shape[1])]
    # Every sampled number is on the column's grid, and those of all rows are a finer subset than one row's.
    grid = distinct_numbers[np.unique(value_indices[is_number])]
    if len(grid):
        means = np.nansum(numbers, 0) / is_number.sum(0).clip(min=1)
        midpoints = (grid[1:] + grid[:-1]) / 2
        nearest_indices = np.searchsorted(distinct_numbers, grid[np.searchsorted(midpoints, means)])
        central_indices = np.where(central_indices < len(distinct_numbers), nearest_indices, central_indices)
    return ParsedColumn(distinct_numbers, samples.distinct_labels, central_indices)
