"""History lengths: the limit on them, and the groups of visit numbers for which their distribution is calibrated."""

import numpy as np

from scoehr.config.privacy import PrivacyConfig
from scoehr.schema.visit_order import VisitOrdering

TAIL_FRACTION = 0.25
"""The fraction of a truncated history that comes from the end of the real one."""
GROUP_GROWTH_FACTOR = 1.1
"""The ratio between the first visit numbers of consecutive groups, before sparse groups are merged."""


def compute_max_history_length(ordering: VisitOrdering, privacy_config: PrivacyConfig) -> int:
    """Return the maximum number of visits per patient in `ordering` that `privacy_config` allows.

    A length is clipped like any other extreme value, to that of the k-th longest history.
    """
    max_length = int(np.sort(ordering.visit_counts)[-privacy_config.k if privacy_config.clip_extremes else -1])
    max_row_count = privacy_config.max_rows_per_patient
    return min(max_length, max_row_count) if isinstance(max_row_count, int) else max_length


def truncate_histories(ordering: VisitOrdering, max_length: int) -> VisitOrdering:
    """Remove consecutive visits from the middle of each history in `ordering` that is longer than `max_length`."""
    tail_length = max(1, int(TAIL_FRACTION * max_length))
    head_length = max_length - tail_length
    removed_count = (ordering.visit_counts - max_length).clip(min=0)[ordering.patient_indices]
    in_head = ordering.visit_indices < head_length
    is_retained = in_head | (ordering.visit_indices >= head_length + removed_count)
    visit_indices = np.where(in_head, ordering.visit_indices, ordering.visit_indices - removed_count)
    return VisitOrdering(ordering.row_indices[is_retained], visit_indices[is_retained])


def group_visit_numbers(lengths: np.ndarray, k: int) -> list[int]:
    """Return the first visit number, counting from 1, of each group of consecutive visit numbers.

    The first visit, the last, and each of `lengths` that `k` patients have are groups of their own. The other
    bounds come from a fixed geometric grid, so none is the length of one patient's history.
    """
    max_length = int(lengths.max())
    length_counts = np.bincount(lengths)
    common_lengths = np.flatnonzero(length_counts >= k)
    grid = np.ceil(GROUP_GROWTH_FACTOR ** np.arange(np.log(max_length) / np.log(GROUP_GROWTH_FACTOR))).astype(int)
    candidates = np.unique([1, *grid, *common_lengths, *(common_lengths + 1), max_length])
    candidates = candidates[candidates <= max_length]
    group_starts = []
    ended_count = k
    for start, patient_count in zip(
        candidates.tolist(), np.add.reduceat(length_counts, candidates).tolist(), strict=True
    ):
        if ended_count >= k or patient_count >= k or start in (2, max_length):
            group_starts.append(start)
            ended_count = 0
        ended_count += patient_count
    return group_starts
