"""A bounded pilot run that tilts a cohort's proposal, and estimates the number of patients in the cohort."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from scoehr.common.parsed_column import ParsedColumns
from scoehr.common.seeding import RandomStream
from scoehr.models.noise import NoiseSource
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.batching import MICRO_BATCH_SIZE
from scoehr.sampling.conditional_model import ConditionalModel
from scoehr.sampling.conditions.predicates import Condition, ConditionRejectedError, format_conditions, merge_conditions
from scoehr.sampling.conditions.token_constraints import TokenConstraints
from scoehr.sampling.importance.exponential_tilting import ExponentialTilting, compute_relative_ess
from scoehr.sampling.importance.proposal import CandidateBatch, Proposal
from scoehr.schema.constraints import ParsedTable
from scoehr.serialization.artifact import ModelMetadata

MAX_PILOT_ROUNDS = 6
MAX_MICRO_BATCH_COUNT = 16
MIN_MATCH_COUNT = 100
"""A round ends when this many candidates are valid. One micro-batch suffices if every condition can be enforced."""
TARGET_RELATIVE_ESS = 0.8
MIN_VALID_WEIGHT_FRACTION = 0.9
"""If valid candidates have less of the weight, unconstrained columns also matter, so every block is guided."""
BIAS_BUDGET_PATIENTS = 40
"""To save candidates, a cohort of n patients may differ from the model's conditional by a total variation of this / n.

The model is more accurate for a larger cohort, so the same bias costs more there.
"""
MAX_TOTAL_VARIATION = 0.12
"""The upper bound of that budget."""
NEGLIGIBLE_TOTAL_VARIATION = 0.01
MIN_ACCEPTANCE_RATE = 1 / 12
TARGET_ACCEPTANCE_RATE = 0.5
_WEIGHT_CAP_GRID_SIZE = 100


@dataclass(frozen=True)
class Cohort:
    """Conditions, with everything that a worker needs to sample rows that satisfy them."""

    conditions: list[Condition]
    proposal: Proposal
    max_weight: float
    """A candidate is accepted with probability min(1, weight / max_weight)."""
    acceptance_rate: float
    """The estimated fraction of candidates that become output rows."""
    prevalence: float
    """The estimated fraction of the model's rows that satisfy the conditions."""
    total_variation: float
    """The estimated total variation distance from the model's conditional that `max_weight` causes."""

    @classmethod
    def from_conditions(cls, conditions: Sequence[Condition], metadata: ModelMetadata, model: ConditionalModel) -> Self:
        """Run the pilot. It uses fixed noise, so a user cannot avoid a rejection by trying other seeds.

        Args:
            conditions: The conditions that every row must satisfy.
            metadata: Supplies the codec, the number of training patients and the privacy threshold k.
            model: The trained model, on the CPU.

        Raises:
            ConditionRejectedError: If the conditions are unsatisfiable, or select an estimated fewer than k patients.
        """
        conditions = merge_conditions(conditions)
        proposal, weights = _fit_proposal(conditions, metadata.codec, model)
        prevalence = float(weights.mean())
        estimated_patient_count = prevalence * metadata.patient_count
        min_patient_count = metadata.config.privacy.k
        if estimated_patient_count < min_patient_count:
            raise ConditionRejectedError(
                f"by the model's estimate, fewer than {min_patient_count} patients "
                f"satisfy {format_conditions(conditions)}"
            )
        max_total_variation = min(BIAS_BUDGET_PATIENTS / estimated_patient_count, MAX_TOTAL_VARIATION)
        max_weight, total_variation = _select_weight_cap(weights[weights > 0], max_total_variation)
        acceptance_rate = float((weights / max_weight).clip(max=1).mean())
        return cls(conditions, proposal, max_weight, acceptance_rate, prevalence, total_variation)


def decode_and_validate_candidates(
    candidates: CandidateBatch, conditions: Sequence[Condition], codec: TableCodec, rng: np.random.Generator
) -> tuple[ParsedColumns, np.ndarray]:
    """Decode `candidates` with `codec` and `rng`.

    Returns:
        The table's columns, and whether each row satisfies `conditions` and the schema rules, shape (rows,).
    """
    columns, violation_mask = codec.reconstruct_columns(candidates.tokens, candidates.gaussianized_values, rng)
    table = ParsedTable(columns, codec.table_schema.modeled_columns)
    condition_masks = [condition.match_rows(table) for condition in conditions]
    return columns, np.logical_and.reduce([~violation_mask, *condition_masks])


def _fit_proposal(
    conditions: list[Condition], codec: TableCodec, model: ConditionalModel
) -> tuple[Proposal, np.ndarray]:
    """Return the tilted proposal, and the weights of its last pilot round, which are 0 for invalid candidates."""
    proposal = Proposal.from_constraints(TokenConstraints(conditions, codec), codec, model)
    tilting = ExponentialTilting(model)
    block_count = len(model.feature_spec.column_blocks)
    for round_index in range(MAX_PILOT_ROUNDS):
        unchecked_weights, is_valid, gradients = _run_pilot_round(proposal, conditions, codec, model, round_index)
        weights = unchecked_weights * is_valid
        is_mostly_valid = weights.sum() >= MIN_VALID_WEIGHT_FRACTION * unchecked_weights.sum()
        is_last_round = round_index == MAX_PILOT_ROUNDS - 1
        if round_index == 0 and not is_mostly_valid and proposal.guided_block_count < block_count:
            proposal = replace(proposal, guided_block_count=block_count)
        elif not is_last_round and weights.any() and compute_relative_ess(weights) <= TARGET_RELATIVE_ESS:
            proposal = tilting(proposal, weights, gradients)
        else:
            break
    return proposal, weights


def _run_pilot_round(
    proposal: Proposal, conditions: list[Condition], codec: TableCodec, model: ConditionalModel, round_index: int
) -> tuple[np.ndarray, np.ndarray, list[Tensor]]:
    """Sample candidates, and return their weights, their validity mask and their log-proposal gradients."""
    weight_batches = []
    validity_batches = []
    gradient_batches = []
    match_count = 0
    for batch_index in range(MAX_MICRO_BATCH_COUNT):
        noise = NoiseSource((RandomStream.COHORT_PILOT, round_index, batch_index), MICRO_BATCH_SIZE)
        candidates, gradients = proposal.sample_pilot_candidates(model, noise)
        _, is_valid = decode_and_validate_candidates(candidates, conditions, codec, noise.rng)
        weight_batches.append(candidates.importance_weights)
        validity_batches.append(is_valid)
        gradient_batches.append(gradients.half())
        match_count += int(np.count_nonzero(candidates.importance_weights * is_valid))
        if match_count >= MIN_MATCH_COUNT:
            break
    return np.concatenate(weight_batches), np.concatenate(validity_batches), gradient_batches


def _select_weight_cap(weights: np.ndarray, max_total_variation: float) -> tuple[float, float]:
    """Select the importance-weight cap for rejection sampling.

    Args:
        weights: Positive importance weights, shape (candidates,).
        max_total_variation: The bias limit. Bias is accepted only to reach `TARGET_ACCEPTANCE_RATE`, and exceeds the
            limit only if the acceptance rate would otherwise fall below `MIN_ACCEPTANCE_RATE`.

    Returns:
        The cap, and the total variation distance between the capped and uncapped weights.
    """
    for cap in np.geomspace(weights.mean() / 2, weights.max(), _WEIGHT_CAP_GRID_SIZE):
        capped_weights = weights.clip(max=cap)
        total_variation = np.abs(capped_weights / capped_weights.sum() - weights / weights.sum()).sum() / 2
        min_acceptance_rate = TARGET_ACCEPTANCE_RATE if total_variation <= max_total_variation else MIN_ACCEPTANCE_RATE
        if total_variation <= NEGLIGIBLE_TOTAL_VARIATION or capped_weights.mean() / cap <= min_acceptance_rate:
            break
    return float(cap), float(total_variation)
