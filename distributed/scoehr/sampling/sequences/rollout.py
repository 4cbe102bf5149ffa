"""Autoregressive rollout of visit sequences: each step samples the next visit of every active patient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.sequence_statistics import HAS_NEXT_VISIT_COLUMN
from scoehr.preprocessing.sequences.history_features import (
    ArrayDict,
    compute_next_history,
    create_empty_history,
    select_array_rows,
)
from scoehr.sampling.parsed_rows import concatenate_parsed_rows, find_non_missing, select_parsed_rows
from scoehr.sampling.rejection import (
    AttemptResult,
    CollectionProgress,
    RejectionStatistics,
    RetryPolicy,
    collect_valid_rows,
    retry_invalid_rows,
)
from scoehr.sampling.sequences.determined_values import DeterminedValues, find_mismatches, substitute_values
from scoehr.sampling.sequences.patient_sequences import PatientSequences
from scoehr.schema.column_types import DateType
from scoehr.schema.column_types.time_zones import floor_to_step
from scoehr.schema.parsed_table import ParsedTable, is_elementwise_equal
from scoehr.schema.visit_spec import compute_ordinal_values

MAX_VISIT_ATTEMPTS = 8
_OVERSAMPLING_FACTOR = 1.2
_EXTRA_CANDIDATE_COUNT = 16
_MIN_ACCEPTANCE_RATE = 0.05

SampleVisitsCallback = Callable[[ArrayDict, dict[int, np.ndarray]], tuple[np.ndarray, np.ndarray]]
"""Maps histories and token masks to the tokens and Gaussianized values of the next visits, with new noise each call.

The masks are keyed by token column index, and have shape (rows, tokens).
"""


@dataclass(frozen=True)
class RolloutState:
    """The patients who have a next visit, with one row for each."""

    patient_ids: np.ndarray
    history: ArrayDict
    previous_values: ArrayDict
    """The lower bound of each non-decreasing column."""
    static_values: ParsedColumns
    continued_values: ParsedColumns
    """The next value of each column that continues the previous visit, or `UNKNOWN_LABEL` where it is free."""

    def take_rows(self, row_mask: np.ndarray) -> "RolloutState":
        return RolloutState(
            self.patient_ids[row_mask],
            select_array_rows(self.history, row_mask),
            select_array_rows(self.previous_values, row_mask),
            select_parsed_rows(self.static_values, row_mask),
            select_parsed_rows(self.continued_values, row_mask),
        )

    def __add__(self, other: "RolloutState") -> "RolloutState":
        return RolloutState(
            np.append(self.patient_ids, other.patient_ids),
            _concatenate_arrays(self.history, other.history),
            _concatenate_arrays(self.previous_values, other.previous_values),
            concatenate_parsed_rows([self.static_values, other.static_values]),
            concatenate_parsed_rows([self.continued_values, other.continued_values]),
        )


def _concatenate_arrays(first: ArrayDict, second: ArrayDict) -> ArrayDict:
    return {name: np.concatenate([array, second[name]]) for name, array in first.items()}


def _get_first_visit_batch_size(progress: CollectionProgress) -> int | None:
    """Return the size of the next batch, from the acceptance rate of the previous one."""
    if progress.round_index == 0:
        return progress.required_count
    if progress.round_index == MAX_VISIT_ATTEMPTS:
        return None
    rejection_rate = (progress.batch_sizes[-1] - progress.accepted_counts[-1]) / progress.batch_sizes[-1]
    acceptance_rate = max(1 - rejection_rate, _MIN_ACCEPTANCE_RATE)
    candidate_count = int(_OVERSAMPLING_FACTOR * progress.remaining_count / acceptance_rate)
    return min(progress.required_count, candidate_count) + _EXTRA_CANDIDATE_COUNT


class SequenceRollout:
    """Generates visits that satisfy the constraints between the visits of a patient.

    Attributes:
        static_columns: The modeled columns that are constant within a patient.
        copied_columns: The static columns that are copied from the previous visit. The others are only validated.
    """

    def __init__(self, codec: TableCodec) -> None:
        assert codec.sequence_statistics and codec.table_schema.visits
        self.codec = codec
        self.sequence_statistics = codec.sequence_statistics
        self.visit_spec = codec.table_schema.visits
        self.column_types = codec.table_schema.modeled_columns
        self.static_columns = [name for name in self.visit_spec.fixed if name in self.column_types]
        self.copied_columns = set(filter(self._can_copy_column, self.static_columns))
        self.determined_values = DeterminedValues(codec)

    def _can_copy_column(self, column_name: str) -> bool:
        """Return false for a column that is derived from varying columns, because a copy would violate its rule."""
        transform = self.codec.transform_pipeline.transform_by_column.get(column_name)
        if not transform or transform.supports_value_copy:
            return True
        return {*transform.source_columns, *transform.dependency_columns} <= set(self.static_columns)

    @cached_property
    def _transition_masks(self) -> dict[int, np.ndarray]:
        """By token column index, `is_allowed[previous token, token]`. The last row applies to a first visit."""
        masks = {}
        event_column_indices = self.sequence_statistics.event_column_indices
        transformed_columns = self.codec.transform_pipeline.transform_by_column
        for column_index, name in enumerate(self.codec.token_columns):
            encoder = self.codec.column_encoders[name]
            token_count = len(encoder.token_frequencies)
            if column_index in event_column_indices:
                transitions = np.array(self.sequence_statistics.allowed_transitions)
                previous_tokens, next_tokens = transitions[..., event_column_indices.index(column_index)].T
                is_allowed = np.zeros((token_count + 1, token_count), bool)
                is_allowed[previous_tokens, next_tokens] = True
                if not is_allowed[-1].any():
                    is_allowed[-1] = True
            elif name in self.copied_columns:
                is_allowed = np.eye(token_count + 1, token_count, dtype=bool)
                is_allowed[-1] = True
            elif name in self.visit_spec.rising and name not in transformed_columns:
                lower_bounds, upper_bounds = encoder.compute_bin_bounds()
                token_values = ParsedColumn(lower_bounds, tuple(encoder.labels), np.arange(token_count))
                ranks = compute_ordinal_values(ParsedTable({name: token_values}, self.column_types), name)
                is_allowed = ~(ranks < np.append(ranks, np.nan)[:, None])
                if name in self.sequence_statistics.strictly_increasing_columns:
                    single_number_tokens = np.flatnonzero(lower_bounds == upper_bounds)
                    is_allowed[single_number_tokens, single_number_tokens] = False
            else:
                continue
            masks[column_index] = is_allowed
        return masks

    def get_token_masks(self, history: ArrayDict) -> dict[int, np.ndarray]:
        """Return the tokens that may follow `history`, by token column index, with shape (rows, tokens)."""
        previous_tokens = history["previous"]
        masks = {index: is_allowed[previous_tokens[:, index]] for index, is_allowed in self._transition_masks.items()}
        for index, mask in self.determined_values.get_token_masks(previous_tokens):
            masks[index] = masks.get(index, True) & mask
        return masks

    def sample_first_visits(
        self, sample_visits: SampleVisitsCallback, patient_count: int, rng: np.random.Generator
    ) -> tuple[ParsedColumns, RejectionStatistics]:
        """Sample first visits by rejection. After `MAX_VISIT_ATTEMPTS` rounds, fill the rest with invalid visits.

        Args:
            sample_visits: Samples from the model.
            patient_count: The number of visits to return.
            rng: The generator for decoding.
        """
        first_visits, first_violation_mask = self._sample_first_visit_candidates(sample_visits, patient_count, rng)

        def sample_valid_visits(batch_size: int, progress: CollectionProgress) -> tuple[ParsedColumns, int]:
            visits, violation_mask = (
                self._sample_first_visit_candidates(sample_visits, batch_size, rng)
                if progress.round_index
                else (first_visits, first_violation_mask)
            )
            accepted_indices = np.flatnonzero(~violation_mask)[: progress.remaining_count]
            return select_parsed_rows(visits, accepted_indices), len(accepted_indices)

        def select_invalid_visits(visit_count: int) -> ParsedColumns:
            return select_parsed_rows(first_visits, np.flatnonzero(first_violation_mask)[:visit_count])

        batches, statistics = collect_valid_rows(
            patient_count, sample_valid_visits, _get_first_visit_batch_size, select_invalid_visits
        )
        return concatenate_parsed_rows(batches), statistics

    def _sample_first_visit_candidates(
        self, sample_visits: SampleVisitsCallback, candidate_count: int, rng: np.random.Generator
    ) -> tuple[ParsedColumns, np.ndarray]:
        """Return `candidate_count` first visits, and whether each violates a constraint."""
        history = create_empty_history(self.codec, candidate_count)
        tokens, values = sample_visits(history, self.get_token_masks(history))
        first_columns = self._build_copyable_first_columns(candidate_count)
        visits, violation_mask = self.codec.reconstruct_columns(
            tokens, values, rng, lambda name, column: first_columns.get(name, column)
        )
        for name, column in self.determined_values.build_first_columns(candidate_count).items():
            violation_mask |= find_mismatches(visits[name], column)
        return visits, violation_mask | ~self._is_allowed_transition(history, visits)

    def _build_copyable_first_columns(self, row_count: int) -> ParsedColumns:
        """Return the first-visit constants of the columns that no rule computes. The others are only validated."""
        first_columns = self.determined_values.build_first_columns(row_count)
        return {name: column for name, column in first_columns.items() if self._can_copy_column(name)}

    def generate_visits(
        self,
        first_visits: ParsedColumns,
        sample_visits: SampleVisitsCallback,
        rng: np.random.Generator,
        max_visit_count: int,
        max_attempts: int,
    ) -> PatientSequences:
        """Extend first visits to whole sequences, resampling each visit that violates a constraint.

        Args:
            first_visits: One row for each patient.
            sample_visits: Samples from the model.
            rng: The generator for decoding and encoding.
            max_visit_count: The maximum length of a sequence.
            max_attempts: The number of invalid samples of a visit after which its history is marked incomplete.
        """
        patient_count = len(first_visits[HAS_NEXT_VISIT_COLUMN])
        # A conditional sampler decodes first visits without these constants.
        first_visits = first_visits | self._build_copyable_first_columns(patient_count)
        bounded_columns = self.visit_spec.compute_next_visit_bounds(ParsedTable(first_visits, self.column_types))
        initial_state = RolloutState(
            patient_ids=np.arange(patient_count),
            history=create_empty_history(self.codec, patient_count),
            previous_values=dict.fromkeys(bounded_columns, np.full(patient_count, np.nan)),
            static_values={},
            continued_values={},
        )
        patient_id_batches = [initial_state.patient_ids]
        visit_batches = [first_visits]
        state = self._advance_state(initial_state, first_visits, rng, max_visit_count)

        def sample_next_visits(pending_ids: np.ndarray, _round_index: int) -> AttemptResult:
            nonlocal state
            if len(pending_ids) < len(state.patient_ids):  # remove the patients whose attempts are exhausted
                state = state.take_rows(np.isin(state.patient_ids, pending_ids))
            visits, violation_mask = self._sample_next_visit(state, sample_visits, rng)
            accepted_state = state.take_rows(~violation_mask)
            accepted_visits = select_parsed_rows(visits, ~violation_mask)
            patient_id_batches.append(accepted_state.patient_ids)
            visit_batches.append(accepted_visits)
            successor_state = self._advance_state(accepted_state, accepted_visits, rng, max_visit_count)
            state = successor_state + state.take_rows(violation_mask)
            return AttemptResult(violation_mask, successor_state.patient_ids)

        resampled_indices, incomplete_indices = retry_invalid_rows(
            state.patient_ids, sample_next_visits, RetryPolicy(max_attempts)
        )
        patient_ids = np.concatenate(patient_id_batches)
        ordered_visits = select_parsed_rows(concatenate_parsed_rows(visit_batches), patient_ids.argsort(kind="stable"))
        return PatientSequences.from_visits(
            ordered_visits, np.bincount(patient_ids), resampled_indices, incomplete_indices
        )

    def _sample_next_visit(
        self, state: RolloutState, sample_visits: SampleVisitsCallback, rng: np.random.Generator
    ) -> tuple[ParsedColumns, np.ndarray]:
        """Return one visit for each patient of `state`, and whether it violates a constraint."""

        def copy_previous_values(name: str, column: ParsedColumn) -> ParsedColumn:
            if name in state.continued_values:
                return substitute_values(column, state.continued_values[name])
            if name in self.sequence_statistics.nullable_static_columns:
                static_column = state.static_values[name]
                return column.replace_rows(find_non_missing(column) & find_non_missing(static_column), static_column)
            return state.static_values[name] if name in self.copied_columns else column

        tokens, values = sample_visits(state.history, self.get_token_masks(state.history))
        visits, violation_mask = self.codec.reconstruct_columns(
            tokens, values, rng, copy_previous_values, state.previous_values
        )
        table = ParsedTable(visits, self.column_types)
        for name, lower_bounds in state.previous_values.items():
            column_type = self.column_types[name]
            if isinstance(column_type, DateType):
                lower_bounds = floor_to_step(lower_bounds, column_type.unit_seconds)
            violation_mask |= compute_ordinal_values(table, name) < lower_bounds
            if name in self.sequence_statistics.strictly_increasing_columns:
                violation_mask |= table.get_numbers(name) == lower_bounds
        for name, continued_values in state.continued_values.items():
            violation_mask |= find_mismatches(visits[name], continued_values)
            if transform := self.codec.transform_pipeline.transform_by_column.get(name):
                violation_mask |= transform.find_violations(table)
        if self.sequence_statistics.requires_terminal_visit:
            is_at_limit = state.history["visit"] == self.sequence_statistics.max_visit_count
            violation_mask |= is_at_limit & ~self.visit_spec.is_terminal_visit(table)
        for name in self.static_columns:
            if visits[name] is not state.static_values[name]:
                violation_mask |= ~is_elementwise_equal(visits[name], state.static_values[name])
        return visits, violation_mask | ~self._is_allowed_transition(state.history, visits)

    def _is_allowed_transition(self, history: ArrayDict, visits: ParsedColumns) -> np.ndarray:
        """Return whether each visit's event may follow the previous one.

        Token masks are insufficient: each covers one column, and the repair of a rule violation can override it.
        """
        event_column_indices = self.sequence_statistics.event_column_indices
        if not event_column_indices:
            return np.ones(len(history["visit"]), bool)
        previous_events = history["previous"][:, event_column_indices].T
        transitions = pd.MultiIndex.from_arrays([*previous_events, *self._encode_events(visits)])
        return transitions.isin([(*source, *target) for source, target in self.sequence_statistics.allowed_transitions])

    def _encode_events(self, visits: ParsedColumns) -> list[np.ndarray]:
        """Return the tokens of each event column, shape (rows,)."""
        names = [self.codec.token_columns[index] for index in self.sequence_statistics.event_column_indices]
        return [
            self.codec.column_encoders[name].encode_values(visits[name])[0][visits[name].value_indices]
            for name in names
        ]

    def _has_next_visit(self, state: RolloutState, visits: ParsedColumns, max_visit_count: int) -> np.ndarray:
        has_next_visit = (
            visits[HAS_NEXT_VISIT_COLUMN].has_label("yes") | self.sequence_statistics.requires_terminal_visit
        )
        final_events = self.sequence_statistics.allowed_final_events
        if self.sequence_statistics.event_column_indices and final_events:
            events = pd.MultiIndex.from_arrays(self._encode_events(visits))
            has_next_visit |= ~events.isin(list(map(tuple, final_events)))
        is_terminal = self.visit_spec.is_terminal_visit(ParsedTable(visits, self.column_types))
        return has_next_visit & (state.history["visit"] < max_visit_count) & ~is_terminal

    def _encode_visits(self, state: RolloutState, visits: ParsedColumns, rng: np.random.Generator) -> ArrayDict:
        """Encode the accepted `visits` of the patients in `state`, all of whom have a next visit."""
        return self.codec.encode_table(visits, len(state.patient_ids), state.previous_values, rng)

    def _advance_state(
        self, state: RolloutState, visits: ParsedColumns, rng: np.random.Generator, max_visit_count: int
    ) -> RolloutState:
        """Return the state of the patients who have another visit after `visits`.

        The history is encoded from the decoded rows, as it is in training.
        """
        has_next_visit = self._has_next_visit(state, visits, max_visit_count)
        state = state.take_rows(has_next_visit)
        visits = select_parsed_rows(visits, has_next_visit)
        patient_count = len(state.patient_ids)
        static_values = {name: visits[name] for name in self.static_columns}
        for name in self.sequence_statistics.nullable_static_columns:
            is_missing = ~find_non_missing(visits[name])
            static_values[name] = visits[name].replace_rows(is_missing, state.static_values.get(name))
        table = ParsedTable(visits, self.column_types)
        continued_values = {
            name: entry.compute_next_values(table, name) for name, entry in self.visit_spec.continues.items()
        }
        if not patient_count:
            return replace(state, static_values=static_values, continued_values=continued_values)

        visit_bounds = self.visit_spec.compute_next_visit_bounds(table)
        lower_bounds = {name: np.fmax(bounds, visit_bounds[name]) for name, bounds in state.previous_values.items()}
        encoded_visits = self._encode_visits(state, visits, rng)
        history = compute_next_history(self.codec, state.history, encoded_visits, lower_bounds)
        has_allowed_tokens = np.ones(patient_count, bool)
        for mask in self.get_token_masks(history).values():
            has_allowed_tokens &= mask.any(1)
        next_state = RolloutState(state.patient_ids, history, lower_bounds, static_values, continued_values)
        return next_state.take_rows(has_allowed_tokens)
