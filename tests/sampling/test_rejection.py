"""The two rejection algorithms follow their schedules and exhaustion policies."""

import numpy as np

from scoehr.sampling.rejection import (
    AttemptResult,
    RejectionStatistics,
    RetryPolicy,
    collect_valid_rows,
    retry_invalid_rows,
)


def collect_half_valid_rows(required_count, max_round_count):
    def sample_valid_rows(batch_size, progress):
        accepted_count = min(batch_size // 2, progress.remaining_count)
        return ["valid"] * accepted_count, accepted_count

    def get_batch_size(progress):
        return 8 if progress.round_index < max_round_count else None

    return collect_valid_rows(required_count, sample_valid_rows, get_batch_size, lambda count: ["fallback"] * count)


def test_collection_stops_at_required_count():
    batches, statistics = collect_half_valid_rows(10, max_round_count=5)
    assert batches == [["valid"] * 4, ["valid"] * 4, ["valid"] * 2]
    assert statistics == RejectionStatistics(resampled_row_count=6)
    assert collect_half_valid_rows(0, max_round_count=5) == ([], RejectionStatistics())


def test_exhausted_collection_adds_fallback_rows():
    batches, statistics = collect_half_valid_rows(10, max_round_count=2)
    assert batches[-1] == ["fallback"] * 2
    assert statistics == RejectionStatistics(resampled_row_count=6, invalid_row_count=2)


def test_retry_counts_attempts_per_row_and_successor():
    requested_ids = []

    def sample_candidates(row_ids, round_index):
        requested_ids.append(row_ids.tolist())
        return AttemptResult(row_ids > 0, np.array([5]) if round_index == 0 else None)

    assert retry_invalid_rows(np.arange(2), sample_candidates, RetryPolicy(max_attempts=2)) == ([1, 5], [1, 5])
    assert requested_ids == [[0, 1], [5, 1], [5]]


def test_retry_repeats_rows_and_stops_without_progress():
    requested_ids = []

    def sample_candidates(row_ids, round_index):
        requested_ids.append(row_ids.tolist())
        violation_mask = np.ones(len(row_ids), bool)
        violation_mask[1] = round_index != 1
        return AttemptResult(violation_mask)

    policy = RetryPolicy(max_attempts=8, get_candidates_per_row=lambda _: 2, stop_without_progress=True)
    assert retry_invalid_rows(np.arange(2), sample_candidates, policy) == ([0, 1], [1])
    assert requested_ids == [[0, 1], [0, 0, 1, 1], [1, 1]]
