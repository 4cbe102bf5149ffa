"""Replace generated patients whose history ends early because no valid next visit was sampled."""

import math
from collections.abc import Callable

import numpy as np

from scoehr.sampling.sequences.patient_sequences import PatientSequences
from scoehr.sampling.sequences.rollout import MAX_VISIT_ATTEMPTS

MAX_REPLACEMENT_ROUNDS = 3
MIN_POOL_SIZE = 64
MAX_POOL_SIZE = 4096
POOL_OVERSAMPLING_FACTOR = 2

GeneratePatientsCallback = Callable[[int, int], PatientSequences]
"""Generates patients, given their count and the maximum number of attempts for each visit."""


def replace_incomplete_patients(
    patients: PatientSequences, generate_patients: GeneratePatientsCallback, get_strata: Callable[[int], np.ndarray]
) -> PatientSequences:
    """Replace each incomplete history with a complete one of the same stratum.

    An incomplete history would have had more visits, so its replacement is a random longer history. This preserves the
    length distribution, which discarding would bias toward short histories. If no longer history is generated, the
    longest complete one is used.

    Args:
        patients: The generated patients.
        generate_patients: Generates replacement candidates.
        get_strata: Maps a number of generated patients to the stratum index of each.
    """
    patient_count = len(patients.visit_counts)
    pending_indices = np.flatnonzero(patients.is_incomplete)
    if not len(pending_indices):
        return patients
    pending_indices = pending_indices[np.argsort(-patients.visit_counts[pending_indices], kind="stable")]
    selection = np.arange(patient_count)
    strata = get_strata(patient_count)
    is_available = np.zeros(patient_count, bool)
    pool = patients
    for round_index in range(MAX_REPLACEMENT_ROUNDS):
        pool_size = _estimate_pool_size(pool, patients.visit_counts[pending_indices])
        new_patients = generate_patients(pool_size, MAX_VISIT_ATTEMPTS << round_index)
        pool = PatientSequences.concatenate_sequences([pool, new_patients])
        strata = np.append(strata, get_strata(pool_size))
        is_available = np.append(is_available, ~new_patients.is_incomplete)
        for index in pending_indices:
            candidate_indices = np.flatnonzero(is_available & (strata == strata[index]))
            candidate_lengths = pool.visit_counts[candidate_indices]
            longer_indices = candidate_indices[candidate_lengths > pool.visit_counts[index]]
            if len(longer_indices):
                selection[index] = longer_indices[0]
            elif len(candidate_indices) and round_index == MAX_REPLACEMENT_ROUNDS - 1:
                selection[index] = candidate_indices[candidate_lengths.argmax()]
            is_available[selection[index]] = False
        pending_indices = pending_indices[selection[pending_indices] == pending_indices]
        if not len(pending_indices):
            break
    return pool.select_patients(selection)


def _estimate_pool_size(pool: PatientSequences, pending_lengths: np.ndarray) -> int:
    """Return how many patients to generate so that each of `pending_lengths`, which descend, has a longer history."""
    complete_lengths = np.sort(pool.visit_counts[~pool.is_incomplete])
    longer_counts = len(complete_lengths) - np.searchsorted(complete_lengths, pending_lengths, "right")
    longer_fractions = (longer_counts + 1) / (len(pool.visit_counts) + 1)
    required_size = np.max(np.arange(1, len(pending_lengths) + 1) / longer_fractions)
    max_size = max(MAX_POOL_SIZE, len(pool.visit_counts))
    return int(np.clip(math.ceil(POOL_OVERSAMPLING_FACTOR * required_size), MIN_POOL_SIZE, max_size))
