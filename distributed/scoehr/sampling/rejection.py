"""The two rejection sampling algorithms, and their statistics.

`collect_valid_rows` is for interchangeable rows: it samples batches until enough candidates are valid.
`retry_invalid_rows` is for rows that each have their own context, such as a history or observed values: it resamples
exactly the rows that failed.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scoehr.common.seeding import SampleSeed
from scoehr.preprocessing.codec import TableCodec

MAX_REJECTION_ROUNDS = 6
_MAX_CANDIDATES_PER_ROUND = 16_384
_MIN_ACCEPTANCE_RATE = 0.01

SampleRowsCallback = Callable[[int, int], tuple[np.ndarray, np.ndarray]]
"""Maps a row count and a round index to tokens and Gaussianized values. Each round uses independent noise."""


@dataclass(frozen=True)
class RejectionStatistics:
    """Counters of rejection sampling. The statistics of chunks can be added."""

    resampled_row_count: int = 0
    """Rows whose first sample violated a constraint or a protected bound."""
    invalid_row_count: int = 0
    """Resampled rows for which no valid sample was found. They are within bounds, but may violate a constraint."""
    truncated_patient_count: int = 0
    """Patients whose history ends early, because no valid next visit was found."""
    row_count_difference: int = 0
    """Generated minus requested rows, which differ because patients are generated whole. It may be negative."""
    removed_row_count: int = 0
    """Rows of a child table that were removed, because they still violated a rule after resampling."""

    def __add__(self, other: "RejectionStatistics") -> "RejectionStatistics":
        return RejectionStatistics(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def format_summary(self, requested_row_count: int) -> str | None:
        """Return a message about a request for `requested_row_count` rows, or None if there is nothing to report."""
        row_count = requested_row_count + self.row_count_difference
        sentences = []
        if self.resampled_row_count:
            sentences.append(
                f"Resampled {self.resampled_row_count:,} of {row_count:,} rows, "
                "which violated a rule or a protected bound."
            )
        if self.invalid_row_count:
            sentences.append(
                f"No valid sample was found for {self.invalid_row_count:,} rows: "
                "they are within the bounds, but may break a rule."
            )
        if self.removed_row_count:
            sentences.append(f"Removed {self.removed_row_count:,} rows, which still violated a rule.")
        if self.truncated_patient_count:
            sentences.append(
                f"No valid next visit was found for {self.truncated_patient_count:,} patients, "
                "so their histories are truncated."
            )
        if self.row_count_difference < 0:
            sentences.append(f"The output has {row_count:,} rows in total, so that every patient is complete.")
        return " ".join(sentences) or None


@dataclass
class CollectionProgress:
    """The completed rounds of `collect_valid_rows`."""

    required_count: int
    batch_sizes: list[int] = field(default_factory=list)
    """The number of candidates in each round."""
    accepted_counts: list[int] = field(default_factory=list)
    """The number of rows accepted in each round."""

    @property
    def round_index(self) -> int:
        """The index of the next round."""
        return len(self.batch_sizes)

    @property
    def candidate_count(self) -> int:
        return sum(self.batch_sizes)

    @property
    def remaining_count(self) -> int:
        return self.required_count - sum(self.accepted_counts)


def collect_valid_rows[Batch](
    required_count: int,
    sample_valid_rows: Callable[[int, CollectionProgress], tuple[Batch, int]],
    get_batch_size: Callable[[CollectionProgress], int | None],
    handle_exhaustion: Callable[[int], Batch],
) -> tuple[list[Batch], RejectionStatistics]:
    """Sample batches of candidates until `required_count` rows are accepted.

    Args:
        required_count: The number of rows to return.
        sample_valid_rows: Samples the given number of candidates. It returns the valid rows, at most
            `remaining_count` of them, and their count.
        get_batch_size: The schedule. It returns the size of the next batch, or None when the budget is exhausted.
        handle_exhaustion: The exhaustion policy. It returns the given number of fallback rows, or raises an error.

    Returns:
        Batches with `required_count` rows in total, and the statistics. The resampled rows are the last rows, and the
        fallback rows are the last of those.
    """
    progress = CollectionProgress(required_count)
    batches = []
    while progress.remaining_count:
        batch_size = get_batch_size(progress)
        if batch_size is None:
            batches.append(handle_exhaustion(progress.remaining_count))
            break
        batch, accepted_count = sample_valid_rows(batch_size, progress)
        batches.append(batch)
        progress.batch_sizes.append(batch_size)
        progress.accepted_counts.append(accepted_count)
    resampled_count = required_count - sum(progress.accepted_counts[:1])
    return batches, RejectionStatistics(resampled_count, progress.remaining_count)


class AttemptResult(NamedTuple):
    """The outcome of one round of `retry_invalid_rows`."""

    violation_mask: np.ndarray
    """Whether each candidate is invalid, shape (candidates,)."""
    successor_ids: np.ndarray | None = None
    """Rows that now require a first attempt, such as the next visits of patients whose visit was accepted."""


@dataclass(frozen=True)
class RetryPolicy:
    """The batch-size schedule and the stopping rule of `retry_invalid_rows`."""

    max_attempts: int
    """The number of rounds in which one row may be sampled."""
    get_candidates_per_row: Callable[[int], int] = lambda pending_count: 1
    """Maps the number of pending rows to the number of candidates for each, in every round after the first."""
    stop_without_progress: bool = False
    """Whether every pending row is exhausted when a round after the first accepts no candidate."""


def retry_invalid_rows(
    row_ids: np.ndarray, sample_candidates: Callable[[np.ndarray, int], AttemptResult], policy: RetryPolicy
) -> tuple[list[int], list[int]]:
    """Sample each row until it is valid or its attempts are exhausted.

    Args:
        row_ids: The integer IDs of the rows that require a first attempt, shape (rows,).
        sample_candidates: Receives the row ID of each candidate and the round index, and stores the valid candidates.
            The successors from the previous round precede its failed rows, and both keep their order.
        policy: The schedule and the stopping rule.

    Returns:
        The IDs of the rows whose first attempt failed, and those of the exhausted rows, for the caller to handle.
    """
    attempt_counts = np.zeros(len(row_ids), int)
    resampled_ids: list[int] = []
    exhausted_ids: list[int] = []
    round_index = 0
    while len(row_ids):
        is_retry_round = round_index > 0
        candidates_per_row = policy.get_candidates_per_row(len(row_ids)) if is_retry_round else 1
        violation_mask, successor_ids = sample_candidates(np.repeat(row_ids, candidates_per_row), round_index)
        has_failed = violation_mask.reshape(len(row_ids), candidates_per_row).all(1)
        attempt_counts += 1
        resampled_ids += row_ids[has_failed & (attempt_counts == 1)].tolist()

        is_stalled = policy.stop_without_progress and is_retry_round and bool(has_failed.all())
        is_exhausted = has_failed & (is_stalled | (attempt_counts >= policy.max_attempts))
        exhausted_ids += row_ids[is_exhausted].tolist()
        row_ids = row_ids[has_failed & ~is_exhausted]
        attempt_counts = attempt_counts[has_failed & ~is_exhausted]
        if successor_ids is not None:
            row_ids = np.concatenate([successor_ids, row_ids])
            attempt_counts = np.concatenate([np.zeros(len(successor_ids), int), attempt_counts])
        round_index += 1
    return resampled_ids, exhausted_ids


def sample_rows_with_rejection(
    codec: TableCodec,
    sample_rows: SampleRowsCallback,
    row_range: range,
    total_row_count: int,
    rng: np.random.Generator,
    seed: SampleSeed | None = None,
) -> tuple[pa.Table, RejectionStatistics]:
    """Sample and decode independent rows. After `MAX_REJECTION_ROUNDS`, fill the rest with unchecked rows.

    Args:
        codec: Decodes and validates the samples.
        sample_rows: Samples from the model.
        row_range: The indices of the rows in the whole output, which determine their identifiers.
        total_row_count: The number of rows in the whole output.
        rng: The generator for decoding.
        seed: The seed of the identifiers.
    """
    first_tokens, first_values = sample_rows(len(row_range), 0)

    def sample_valid_rows(batch_size: int, progress: CollectionProgress) -> tuple[pa.Table, int]:
        round_index = progress.round_index
        tokens, values = sample_rows(batch_size, round_index) if round_index else (first_tokens, first_values)
        remaining_rows = row_range[-progress.remaining_count :]
        table = codec.decode_valid_rows(tokens, values, remaining_rows, total_row_count, rng, seed)
        return table, len(table)

    def decode_unchecked_rows(row_count: int) -> pa.Table:
        return codec.decode_table(
            first_tokens[:row_count], first_values[:row_count], row_range[-row_count:], total_row_count, rng, seed
        )

    tables, statistics = collect_valid_rows(len(row_range), sample_valid_rows, _get_batch_size, decode_unchecked_rows)
    return pa.concat_tables(tables), statistics


def _get_batch_size(progress: CollectionProgress) -> int | None:
    """Return enough candidates to nearly always finish in this round, and more after each round that did not."""
    if progress.round_index == 0:
        return progress.required_count
    if progress.round_index == MAX_REJECTION_ROUNDS:
        return None
    acceptance_rate = max(progress.accepted_counts[0] / progress.required_count, _MIN_ACCEPTANCE_RATE)
    target_count = progress.remaining_count + 3 * math.sqrt(progress.remaining_count) + 8
    return min(math.ceil(progress.round_index * target_count / acceptance_rate), _MAX_CANDIDATES_PER_ROUND)
