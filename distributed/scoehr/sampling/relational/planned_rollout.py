"""The rollout of a child table: the visit rollout, with a context, a planned length and planned times."""

from collections.abc import Callable

import numpy as np

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.relational.plan import MAX_SHORT_STEP_COUNT
from scoehr.preprocessing.relational.sequence_state import SequenceState
from scoehr.preprocessing.relational.time_axis import TIMING_COLUMNS, SecondaryTime, TimeAxis
from scoehr.preprocessing.sequences.history_features import ArrayDict
from scoehr.sampling.parsed_rows import concatenate_parsed_rows, select_parsed_rows
from scoehr.sampling.rejection import AttemptResult, RejectionStatistics, RetryPolicy, retry_invalid_rows
from scoehr.sampling.sequences.patient_sequences import PatientSequences
from scoehr.sampling.sequences.rollout import MAX_VISIT_ATTEMPTS, RolloutState, SampleVisitsCallback, SequenceRollout
from scoehr.schema.parsed_table import ParsedTable

MAX_INTERVAL_RETRIES = 3
_MIN_DISTINCT_TIME_FRACTION = 0.8
_MIN_RATE_RATIO = 0.5

type FindViolationsCallback = Callable[[ParsedColumns, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps steps, their parents, their ticks and their indices within the parent to the mask of the invalid ones."""


class PlannedRollout(SequenceRollout):
    """Generates the steps of one chunk's parents. The rollout's patients are the parents that have steps.

    Args:
        codec: The codec of the steps.
        state: The initial state of all parents. The rollout advances it.
        parent_ends: The end of each parent, in the units of `parse_times`, or NaN.
        required_features: The features of which a step needs at least one, as the items of a long table do.
        find_rule_violations: Checks the rules that `codec` cannot express.
    """

    def __init__(
        self,
        codec: TableCodec,
        state: SequenceState,
        parent_ends: np.ndarray,
        required_features: list[str],
        find_rule_violations: FindViolationsCallback,
    ) -> None:
        super().__init__(codec)
        self.state = state
        self.parent_ends = parent_ends
        self.find_rule_violations = find_rule_violations
        self.parents = np.flatnonzero(state.plans.step_counts)
        self._required_series = state.reader.find_series(required_features)
        parent_count = len(state.times)
        self._attempt_counts = np.zeros(parent_count, int)
        self._invalid_step_count = 0
        self._next_times = np.full(parent_count, np.nan)
        self._accepted_parents: list[np.ndarray] = []
        self._accepted_times: list[np.ndarray] = []
        plans = state.plans
        is_series = plans.time_counts >= np.maximum(
            MAX_SHORT_STEP_COUNT, _MIN_DISTINCT_TIME_FRACTION * plans.step_counts
        )
        self._is_paced = is_series & bool(state.axis and not state.axis.after_column)
        self._planned_rates = (plans.time_counts - 1) / (plans.last_times - plans.first_times).clip(min=1)
        # A repeat decodes the last sampled value again, which gives exactly the same number.
        self._sampled_values = np.zeros((parent_count, state.reader.continuous_count), np.float32)
        self._last_values = self._sampled_values.copy()
        self._is_empty = np.zeros(parent_count, bool)

    def generate_steps(
        self, sample_visits: SampleVisitsCallback, rng: np.random.Generator
    ) -> tuple[PatientSequences, np.ndarray, RejectionStatistics]:
        """Return the steps of `parents`, the tick of each step, and the statistics.

        Args:
            sample_visits: Samples from the model.
            rng: The generator for decoding and encoding.
        """
        self._align_last_times(rng)
        id_batches = []
        step_batches = []

        def sample_first_steps(ids: np.ndarray, _round_index: int) -> AttemptResult:
            parents = self.parents[ids]
            callback = self._add_context(sample_visits, parents)
            steps, violation_mask = self._sample_first_visit_candidates(callback, len(ids), rng)
            steps, violation_mask = self._complete_steps(parents, steps, violation_mask, rng)
            id_batches.append(ids[~violation_mask])
            step_batches.append(select_parsed_rows(steps, ~violation_mask))
            return AttemptResult(violation_mask)

        resampled_ids, _ = retry_invalid_rows(
            np.arange(len(self.parents)), sample_first_steps, RetryPolicy(MAX_VISIT_ATTEMPTS)
        )
        first_steps = select_parsed_rows(concatenate_parsed_rows(step_batches), np.concatenate(id_batches).argsort())
        max_step_count = self.sequence_statistics.max_visit_count
        sequences = self.generate_visits(first_steps, sample_visits, rng, max_step_count, MAX_VISIT_ATTEMPTS)
        statistics = sequences.rejection_statistics + RejectionStatistics(len(resampled_ids), self._invalid_step_count)
        order = np.concatenate(self._accepted_parents).argsort(kind="stable")
        return sequences, np.concatenate(self._accepted_times)[order], statistics

    def _sample_next_visit(
        self, state: RolloutState, sample_visits: SampleVisitsCallback, rng: np.random.Generator
    ) -> tuple[ParsedColumns, np.ndarray]:
        parents = self.parents[state.patient_ids]
        steps, violation_mask = super()._sample_next_visit(state, self._add_context(sample_visits, parents), rng)
        return self._complete_steps(parents, steps, violation_mask, rng)

    def _has_next_visit(self, state: RolloutState, visits: ParsedColumns, max_visit_count: int) -> np.ndarray:
        return np.isfinite(self._next_times[self.parents[state.patient_ids]])

    def _encode_visits(self, state: RolloutState, visits: ParsedColumns, rng: np.random.Generator) -> ArrayDict:
        encoded_steps = super()._encode_visits(state, visits, rng)
        parents = self.parents[state.patient_ids]
        reader = self.state.reader
        rows, columns = reader.read_presence(encoded_steps["tokens"])[:, : reader.continuous_count].nonzero()
        self._last_values[parents[rows], columns] = self._sampled_values[parents[rows], columns]
        self.state.record_steps(parents, encoded_steps, self._next_times[parents])
        self._adjust_remaining_counts(parents[self._is_paced[parents]])
        return encoded_steps

    def _align_last_times(self, rng: np.random.Generator) -> None:
        """Move planned last times onto their sequence's grid, as often as the real ones are on it."""
        axis = self.state.axis
        if not axis or not axis.period:
            return
        plans = self.state.plans
        # Periods are counted back from the upper bound, and a time stays in its period.
        period_ends = plans.upper_bounds - (plans.upper_bounds - plans.last_times) // axis.period * axis.period
        grid_times = period_ends - (period_ends - plans.grid_origins) % axis.period
        is_aligned = rng.random(len(grid_times)) < axis.grid_end_fraction
        is_aligned &= (plans.time_counts > 1) & (grid_times >= plans.first_times + plans.time_counts - 1)
        plans.last_times[is_aligned] = grid_times[is_aligned]

    def _adjust_remaining_counts(self, parents: np.ndarray) -> None:
        """Keep the remaining steps of the long series of `parents` in proportion to their remaining time.

        Errors in the intervals accumulate. With an exact count, the surplus steps would crowd the end of the series.
        """
        state = self.state
        plans = state.plans
        remaining_durations = plans.last_times[parents] - state.times[parents]
        expected_counts = self._planned_rates[parents] * remaining_durations
        remaining_fractions = remaining_durations / (plans.last_times - plans.first_times)[parents]
        counts = state.count_remaining_times(parents)
        new_counts = counts.clip(
            np.floor(_MIN_RATE_RATIO * expected_counts), np.rint((1 + remaining_fractions) * expected_counts)
        )
        new_counts = new_counts.clip(remaining_durations > 0, remaining_durations)
        changes = np.minimum(new_counts - counts, self.sequence_statistics.max_visit_count - plans.step_counts[parents])
        plans.time_counts[parents] += changes
        plans.step_counts[parents] += changes.astype(np.int64)
        tied_counts = state.count_remaining_steps(parents) - 1 - state.count_remaining_times(parents)
        plans.step_counts[parents] -= (tied_counts - np.ceil(new_counts / 2)).clip(min=0).astype(np.int64)

    def _add_context(self, sample_visits: SampleVisitsCallback, parents: np.ndarray) -> SampleVisitsCallback:
        """Return a callback that conditions on the state of `parents`, and applies the repeat flags."""

        def sample_steps(history: ArrayDict, masks: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            tokens, values = sample_visits(history | self.state.compute_features(parents), masks)
            reader = self.state.reader
            if self._required_series:
                self._is_empty[parents] = ~reader.read_presence(tokens)[:, self._required_series].any(1)
            has_last_value = self.state.counts[parents, : reader.continuous_count] > 0
            values = np.where(reader.read_repeats(tokens) & has_last_value, self._last_values[parents], values)
            self._sampled_values[parents] = values
            return tokens, values

        return sample_steps

    def _complete_steps(
        self, parents: np.ndarray, steps: ParsedColumns, violation_mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[ParsedColumns, np.ndarray]:
        """Determine the next time of `parents`, and check their `steps` against the plan.

        The last attempt is accepted even if it is invalid, so that a sequence keeps its length and its ending.
        """
        state = self.state
        table = ParsedTable(steps, self.column_types)
        has_next_step = state.count_remaining_steps(parents) > 1
        must_end = self.visit_spec.is_terminal_visit(table)
        if self.sequence_statistics.requires_terminal_visit:
            violation_mask = violation_mask | ~(has_next_step | must_end)
        next_times = state.times[parents]
        retries_interval = np.zeros(len(parents), bool)
        if axis := state.axis:
            end_times = self._compute_end_times(axis, parents, steps)
            must_end = must_end | (end_times > state.plans.upper_bounds[parents])
            if axis.after_column and axis.limits:  # A stay that lasts until a death leaves no time for another.
                must_end |= (end_times == state.plans.upper_bounds[parents]) & np.isfinite(self.parent_ends[parents])
            next_times, is_too_late = self._compute_next_times(axis, parents, steps, end_times, rng)
            retries_interval = has_next_step & is_too_late & (self._attempt_counts[parents] < MAX_INTERVAL_RETRIES)
            origins = state.plans.grid_origins[parents]
            timing = axis.encode_next_times(end_times, np.where(has_next_step, next_times, np.nan), origins)
            steps = steps | {name: ParsedColumn.from_numbers(values) for name, values in timing.items()}
        violation_mask = violation_mask | (has_next_step & must_end) | self._is_empty[parents]
        self._next_times[parents] = np.where(has_next_step & ~must_end, next_times, np.nan)

        self._attempt_counts[parents] += 1
        violates_rule = self.find_rule_violations(steps, parents, state.times[parents], state.step_indices[parents])
        is_retried = violation_mask | violates_rule | retries_interval
        is_retried &= self._attempt_counts[parents] < MAX_VISIT_ATTEMPTS
        self._invalid_step_count += int(np.sum(violation_mask & ~is_retried))
        self._attempt_counts[parents[~is_retried]] = 0
        self._accepted_parents.append(parents[~is_retried])
        self._accepted_times.append(state.times[parents[~is_retried]])
        return steps, is_retried

    def _compute_end_times(self, axis: TimeAxis, parents: np.ndarray, steps: ParsedColumns) -> np.ndarray:
        """Return the tick from which each interval is measured."""
        ticks = self.state.times[parents]
        for secondary in axis.secondary_times:
            if secondary.column == axis.after_column:
                times = decode_secondary_times(secondary, steps, ticks * axis.tick, self.parent_ends[parents])
                return np.fmax(ticks, np.ceil(times / axis.tick - 1e-6))
        return ticks

    def _compute_next_times(
        self, axis: TimeAxis, parents: np.ndarray, steps: ParsedColumns, end_times: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the next times, and whether each sampled interval leaves no room for the remaining times.

        Such an interval is replaced by a uniform one.
        """
        state = self.state
        plans = state.plans
        timing = {name: steps[name].to_numbers() for name in TIMING_COLUMNS if name in steps}
        intervals = axis.decode_intervals(timing, end_times, plans.grid_origins[parents])
        remaining_steps = state.count_remaining_steps(parents) - 1
        if axis.after_column:
            # The durations are not planned, so the planned last time is only an input of the model.
            next_times = end_times + np.nan_to_num(intervals)
            limits = plans.upper_bounds[parents]
            uniform_times = end_times + np.floor((limits - end_times) * rng.beta(1, remaining_steps.clip(min=1)))
            return np.where(next_times <= limits, next_times, uniform_times), next_times > limits
        remaining_times = state.count_remaining_times(parents)
        limits = plans.last_times[parents] - (remaining_times - 1)
        fractions = rng.beta(1, (remaining_times - 1).clip(min=1))
        uniform_times = np.minimum(end_times + 1 + np.floor((limits - end_times) * fractions), limits)
        is_too_late = end_times + intervals > limits
        next_times = np.where((intervals > 0) & ~is_too_late, end_times + intervals, uniform_times)
        if axis.landmark is not None:
            is_ahead = plans.passes_landmark[parents] & (end_times < axis.landmark) & (axis.landmark <= limits)
            is_due = is_ahead & ((next_times > axis.landmark) | (remaining_times == 2))
            next_times = np.where(is_due, axis.landmark, next_times)
            is_too_late &= ~is_due
        next_times = np.where(remaining_times == 1, limits, next_times)
        advances = (remaining_times > 0) & (np.isfinite(intervals) | (remaining_times >= remaining_steps))
        return np.where(advances, next_times, end_times), is_too_late & (remaining_times > 1)


def decode_times(
    axis: TimeAxis, steps: ParsedColumns, times: np.ndarray, parent_ends: np.ndarray
) -> dict[str, np.ndarray]:
    """Return every time column of `axis` by name. See `decode_secondary_times` for `steps`, `times`, `parent_ends`."""
    return {axis.column: times} | {
        secondary.column: decode_secondary_times(secondary, steps, times, parent_ends)
        for secondary in axis.secondary_times
    }


def decode_secondary_times(
    secondary: SecondaryTime, steps: ParsedColumns, times: np.ndarray, parent_ends: np.ndarray
) -> np.ndarray:
    """Return a secondary time of `steps`, within its bounds and on the generated side of the step's own time.

    Args:
        secondary: The time to decode.
        steps: The generated steps.
        times: Each step's own time. All times are in the units of `parse_times`.
        parent_ends: The end of each step's parent, or NaN.
    """
    distances = np.rint(steps[secondary.column].to_numbers())
    own_times = secondary.compute_times(np.zeros(len(times)), times)
    unit = secondary.unit
    lower_bounds = np.minimum(np.ceil(secondary.bounds[0] / unit) * unit, own_times)
    upper_bounds = np.full(len(times), secondary.bounds[1])
    if secondary.is_within_parent:
        upper_bounds = np.where(np.isnan(parent_ends), upper_bounds, parent_ends)
    upper_bounds = np.maximum(np.floor(upper_bounds / unit + 1e-6) * unit, own_times)
    decoded_times = secondary.compute_times(distances, times).clip(lower_bounds, upper_bounds)
    if secondary.end_flag_column in steps:
        is_at_end = steps[secondary.end_flag_column].has_label("true") & np.isfinite(distances + parent_ends)
        decoded_times = np.where(is_at_end, np.maximum(parent_ends, own_times), decoded_times)
    return decoded_times
