"""Sample rows under conditions, from one cohort or from a mixture of cohorts with fixed weights."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch

from scoehr.common.parsed_column import ParsedColumns
from scoehr.common.seeding import RandomStream
from scoehr.models.determinism import use_single_thread
from scoehr.models.noise import NoiseSource
from scoehr.sampling.batching import MICRO_BATCH_SIZE, split_range
from scoehr.sampling.conditional_model import get_conditional_model, require_conditioning_support
from scoehr.sampling.conditions.parser import ConditionSpec, parse_conditions
from scoehr.sampling.conditions.predicates import ConditionRejectedError, describe_condition, format_conditions
from scoehr.sampling.conditions.strata import BalanceSpec, assign_groups, parse_balance
from scoehr.sampling.importance.pilot import MAX_TOTAL_VARIATION, Cohort, decode_and_validate_candidates
from scoehr.sampling.importance.proposal import CandidateBatch
from scoehr.sampling.parsed_rows import concatenate_parsed_rows, select_parsed_rows
from scoehr.sampling.rejection import CollectionProgress, RejectionStatistics, collect_valid_rows
from scoehr.sampling.row_sampler import MessageCallback, RowSampler, SampledChunk
from scoehr.sampling.sequences.patient_sampler import PatientSampler
from scoehr.sampling.sequences.rollout import SampleVisitsCallback
from scoehr.serialization.artifact import ModelArtifact

MAX_OVERSAMPLING_FACTOR = 40
"""Sampling fails after this many times the expected number of candidates."""
MAX_CANDIDATES_PER_ROUND = 16 * MICRO_BATCH_SIZE
_FIRST_ROUND_FRACTION = 0.95
"""The pilot's acceptance rate is imprecise, so a large first round targets too few rows, and the next adds the rest."""


def create_conditional_sampler(
    base_sampler: RowSampler, where: ConditionSpec, balance: BalanceSpec | None, log_message: MessageCallback
) -> RowSampler:
    """Return the conditional version of a sampler.

    Args:
        base_sampler: The unconditional sampler, which supplies the model, row count, seed and device.
        where: The conditions that every row must satisfy.
        balance: The groups and their weights, or None for one group.
        log_message: Receives warnings for the user.
    """
    base_fields = {field.name: getattr(base_sampler, field.name) for field in fields(base_sampler)}
    cohort_mixture = CohortMixture.from_conditions(base_sampler.artifact, where, balance, log_message)
    if not isinstance(base_sampler, PatientSampler):
        return CohortRowSampler(**base_fields, cohort_mixture=cohort_mixture)
    log_message("The conditions apply to each patient's first visit. Later visits are generated from it.")
    return CohortPatientSampler(**base_fields, cohort_mixture=cohort_mixture)


@dataclass(frozen=True)
class CohortMixture:
    """Cohorts with unnormalized weights, which determine their exact row counts."""

    components: list[Cohort]
    mixture_weights: list[float]

    def describe_cohorts(self) -> list[dict[str, Any]]:
        """Return the conditions and weight of each cohort, from which the pilot run derives everything else."""
        return [
            {"conditions": [describe_condition(condition) for condition in cohort.conditions], "weight": weight}
            for cohort, weight in zip(self.components, self.mixture_weights, strict=True)
        ]

    @classmethod
    def from_conditions(
        cls, artifact: ModelArtifact, where: ConditionSpec, balance: BalanceSpec | None, log_message: MessageCallback
    ) -> Self:
        """Run the pilot of each group.

        Args:
            artifact: The trained model.
            where: The conditions that apply to every group.
            balance: The groups and their weights, or None for one group.
            log_message: Receives warnings about omitted groups and about bias.

        Raises:
            ConditionRejectedError: If an explicitly listed group is rejected, or every group is.
        """
        metadata = artifact.metadata
        require_conditioning_support(metadata.config)
        model = get_conditional_model(artifact.load_model())
        common_conditions = parse_conditions(where, metadata.codec)
        groups, is_explicit = parse_balance(balance, metadata.codec) if balance else ([([], 1.0)], True)
        cohorts = []
        weights = []
        errors = []
        with use_single_thread(), torch.inference_mode():
            for group_conditions, weight in groups:
                try:
                    cohorts.append(Cohort.from_conditions([*common_conditions, *group_conditions], metadata, model))
                    weights.append(weight)
                except ConditionRejectedError as error:
                    errors.append(error)
        if errors and (is_explicit or not cohorts):
            raise errors[0]
        for group_error in errors:
            log_message(f"Omitted a group from --balance. {group_error}")
        for cohort in cohorts:
            if cohort.total_variation > MAX_TOTAL_VARIATION:
                log_message(
                    f"All rows satisfy {format_conditions(cohort.conditions)}, "
                    f"but frequencies in other columns may be biased by up to {cohort.total_variation:.0%}."
                )
        return cls(cohorts, weights)

    def sample_rows(
        self, sampler: RowSampler, row_range: range, total_row_count: int, key: tuple[int, ...]
    ) -> ParsedColumns:
        """Sample each row from the cohort that it is assigned to.

        Args:
            sampler: Supplies the model, codec and device.
            row_range: The indices of the rows in the whole output.
            total_row_count: The number of rows in the whole output.
            key: Determines the noise.
        """
        group_indices = assign_groups(row_range, total_row_count, self.mixture_weights)
        batches: list[ParsedColumns] = []
        for group_index, row_count in enumerate(np.bincount(group_indices).tolist()):
            group_key = (RandomStream.COHORT_ROWS, *key, group_index)
            batches += _sample_cohort_rows(self.components[group_index], sampler, row_count, group_key)
        inverse_group_order = group_indices.argsort(kind="stable").argsort()
        return select_parsed_rows(concatenate_parsed_rows(batches), inverse_group_order)


def _sample_cohort_rows(
    cohort: Cohort, sampler: RowSampler, row_count: int, key: tuple[int, ...]
) -> list[ParsedColumns]:
    """Return batches with `row_count` rows in total, or raise `ConditionRejectedError` if too few are accepted."""
    model = sampler.conditional_model
    codec = sampler.artifact.metadata.codec

    def get_batch_size(progress: CollectionProgress) -> int | None:
        if progress.candidate_count > MAX_OVERSAMPLING_FACTOR * (row_count + 1) / cohort.acceptance_rate:
            return None
        if progress.round_index == 0 and row_count >= MICRO_BATCH_SIZE:
            target_count = _FIRST_ROUND_FRACTION * row_count
        else:
            target_count = progress.remaining_count + 3 * math.sqrt(progress.remaining_count) + 4
        return min(math.ceil(target_count / cohort.acceptance_rate), MAX_CANDIDATES_PER_ROUND)

    def sample_valid_rows(batch_size: int, progress: CollectionProgress) -> tuple[ParsedColumns, int]:
        candidate_range = range(progress.candidate_count, progress.candidate_count + batch_size)
        micro_batches = []
        for batch_range in split_range(candidate_range, MICRO_BATCH_SIZE):
            noise = NoiseSource((*key, batch_range.start), len(batch_range), device=sampler.local_device)
            micro_batches.append(cohort.proposal.sample_accepted_candidates(model, noise, cohort.max_weight))
        candidates = CandidateBatch.concatenate_batches(micro_batches)
        if not len(candidates.importance_weights):
            return {}, 0
        columns, is_valid = decode_and_validate_candidates(candidates, cohort.conditions, codec, noise.rng)
        accepted_indices = np.flatnonzero(is_valid)[: progress.remaining_count]
        return select_parsed_rows(columns, accepted_indices), len(accepted_indices)

    def reject_conditions(_remaining_count: int) -> ParsedColumns:
        raise ConditionRejectedError(
            f"the model generates too few rows that satisfy {format_conditions(cohort.conditions)}"
        )

    batches, _ = collect_valid_rows(row_count, sample_valid_rows, get_batch_size, reject_conditions)
    return [batch for batch in batches if batch]


@dataclass(kw_only=True)
class CohortRowSampler(RowSampler):
    """Samples independent rows from a cohort mixture."""

    cohort_mixture: CohortMixture

    def describe_request(self) -> dict[str, Any]:
        return super().describe_request() | {"cohorts": self.cohort_mixture.describe_cohorts()}

    def _sample_row_range(self, row_range: range, chunk_index: int) -> SampledChunk:
        columns = self.cohort_mixture.sample_rows(self, row_range, self.row_count, (self.seed.value, chunk_index))
        table = self.artifact.metadata.codec.render_table(columns, row_range, self.row_count, self.seed)
        return table, RejectionStatistics()


@dataclass(kw_only=True)
class CohortPatientSampler(PatientSampler):
    """Samples patients whose first visits come from a cohort mixture."""

    cohort_mixture: CohortMixture

    def describe_request(self) -> dict[str, Any]:
        return super().describe_request() | {"cohorts": self.cohort_mixture.describe_cohorts()}

    def sample_first_visits(
        self, sample_visits: SampleVisitsCallback, patient_count: int, rng: np.random.Generator
    ) -> tuple[ParsedColumns, RejectionStatistics]:
        key = (int(rng.integers(2**63)),)
        return self.cohort_mixture.sample_rows(self, range(patient_count), patient_count, key), RejectionStatistics()

    def get_strata(self, patient_count: int) -> np.ndarray:
        return assign_groups(range(patient_count), patient_count, self.cohort_mixture.mixture_weights)
