"""Mine columns that are missing together, and pairs of values (or missing values) that never co-occur."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scoehr.common.missing_values import is_blank_label
from scoehr.schema.column_types import CategoryType, CountType
from scoehr.schema.constraints import (
    AllowedValuesConstraint,
    ConditionalPresenceConstraint,
    ForbiddenCombinationConstraint,
    FormulaConstraint,
    FunctionalDependencyConstraint,
    JointPresenceConstraint,
    OrderConstraint,
)
from scoehr.schema.parsed_table import CellValue
from scoehr.schema_inference.constraints.miner import MAX_VIOLATION_RATIO, ConstraintMiner, count_set_bits, pack_bits
from scoehr.schema_inference.constraints.structural_zeros import find_structural_zeros

MAX_EXCLUSION_CONSTRAINT_COUNT = 100
"""Weaker exclusions are left for the model to learn, so that the constraint list stays readable."""
MAX_VALUES_PER_COLUMN = 40
MAX_PREDICATE_COUNT = 4_000
MIN_PATIENT_COUNT = 20
MAX_COOCCURRENCE_RATIO = 0.002
"""Two values are compatible if they co-occur in more than this fraction of the expected count of patients, and in
more than `_TOLERATED_COOCCURRENCE_COUNT` patients."""
_TOLERATED_COOCCURRENCE_COUNT = 4
_TOLERATED_MISSINGNESS_VIOLATION_COUNT = 10
_MIN_PRESENCE_CLASS_SIZE = 5
"""The minimum number of both present and missing values for a column's missingness to be mined."""
_PREFILTER_WORD_COUNT = 64

type _ColumnPair = tuple[str, str]


@dataclass(frozen=True)
class _ValuePredicate:
    """Matches one value of a column, its missing values (`value` is None) or all of its non-missing values."""

    column: str
    value: CellValue = None
    matches_non_missing: bool = False

    @property
    def has_value(self) -> bool:
        return self.value is not None


class _ExclusiveValues(NamedTuple):
    """One value of each of two columns, and the number of rows in which they would co-occur under independence."""

    values: tuple[CellValue, CellValue]
    expected_count: float


@dataclass
class _PresenceConditions:
    """The values of a conditioning column at which another column is always present or always missing."""

    filled_at: list[CellValue] = field(default_factory=list)
    empty_at: list[CellValue] = field(default_factory=list)
    expected_violation_count: float = 0.0


def _compute_violation_limit(expected_count: float, patient_count: int) -> float:
    """Return the violation limit for a constraint between the missingness of two columns.

    Hundreds of violations are a pattern that the model should learn, however large `expected_count` is.
    """
    absolute_limit = max(_TOLERATED_MISSINGNESS_VIOLATION_COUNT, MAX_COOCCURRENCE_RATIO * patient_count)
    return min(MAX_VIOLATION_RATIO * expected_count, absolute_limit)


def _compute_presence_masks(miner: ConstraintMiner) -> dict[str, np.ndarray]:
    """Return the non-missing mask, shape (sample_size,), of each column whose missingness the model samples."""
    formula_columns = [
        constraint.column for constraint in miner.constraints if isinstance(constraint, FormulaConstraint)
    ]
    presence_masks = {
        name: miner.sampled_table.is_present(name)
        for name in miner.column_types
        if name not in miner.derived_columns or name in formula_columns
    }
    return {
        name: is_present
        for name, is_present in presence_masks.items()
        if _MIN_PRESENCE_CLASS_SIZE <= is_present.sum() <= miner.sample_size - _MIN_PRESENCE_CLASS_SIZE
    }


def mine_co_missingness_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` a constraint for each group of columns that are present or missing together."""
    presence_masks = _compute_presence_masks(miner)
    column_names = list(presence_masks)
    bitsets = np.array([pack_bits(is_present) for is_present in presence_masks.values()])
    is_unassigned = np.ones(len(column_names), bool)
    for seed_index, name in enumerate(column_names):
        if not is_unassigned[seed_index]:
            continue
        is_unassigned[seed_index] = False
        present_fraction = presence_masks[name].mean()
        expected_count = 2 * present_fraction * (1 - present_fraction) * miner.sample_size
        violation_limit = _compute_violation_limit(expected_count, miner.sample_size)
        # The limit applies to the whole group, so columns are added in order of Hamming distance from the seed.
        hamming_distances = count_set_bits(bitsets ^ bitsets[seed_index])
        neighbor_indices = np.flatnonzero(is_unassigned & (hamming_distances <= violation_limit))
        member_indices = [seed_index]
        violations = np.zeros_like(bitsets[seed_index])
        for neighbor_index in sorted(neighbor_indices, key=lambda index: hamming_distances[index]):
            extended_violations = violations | (bitsets[neighbor_index] ^ bitsets[seed_index])
            if count_set_bits(extended_violations) <= violation_limit:
                member_indices.append(int(neighbor_index))
                violations = extended_violations
        if len(member_indices) < 2:
            continue
        constraint = JointPresenceConstraint(columns=[column_names[index] for index in sorted(member_indices)])
        if miner.evaluate_candidate(constraint, len(column_names) ** 2, expected_count):
            is_unassigned[member_indices] = False


def _get_missingness_representatives(miner: ConstraintMiner) -> dict[str, str]:
    """Map each column of a joint presence constraint to that constraint's first column."""
    return {
        name: constraint.columns[0]
        for constraint in miner.constraints
        if isinstance(constraint, JointPresenceConstraint)
        for name in constraint.columns
    }


def _build_predicate_bitsets(miner: ConstraintMiner) -> dict[_ValuePredicate, np.ndarray]:
    """Return the bitset of matching sampled rows for each of the `MAX_PREDICATE_COUNT` most frequent predicates."""
    representatives = _get_missingness_representatives(miner)
    bitsets: dict[_ValuePredicate, np.ndarray] = {}
    for name, is_present in _compute_presence_masks(miner).items():
        if representatives.get(name, name) == name:
            bitsets[_ValuePredicate(name)] = pack_bits(~is_present)
            bitsets[_ValuePredicate(name, matches_non_missing=True)] = pack_bits(is_present)
    dependent_columns = [
        constraint.column for constraint in miner.constraints if isinstance(constraint, FunctionalDependencyConstraint)
    ]
    for name in miner.underived_columns + dependent_columns:
        if not isinstance(miner.column_types[name], CategoryType | CountType):
            continue
        column = miner.sampled_table.columns[name]
        value_counts = miner.value_counts[name]
        numbers = [int(number) if number.is_integer() else number for number in column.distinct_numbers.tolist()]
        values = [*numbers, *column.distinct_labels]
        for value_index in np.sort(np.argsort(-value_counts, kind="stable")[:MAX_VALUES_PER_COLUMN]):
            has_support = MIN_PATIENT_COUNT <= value_counts[value_index] < miner.sample_size
            if has_support and (value_index < len(numbers) or not is_blank_label(values[value_index])):
                bitsets[_ValuePredicate(name, values[value_index])] = pack_bits(column.value_indices == value_index)
    ranked_predicates = sorted(bitsets, key=lambda predicate: -count_set_bits(bitsets[predicate]))
    frequent_predicates = set(ranked_predicates[:MAX_PREDICATE_COUNT])
    return {predicate: bitset for predicate, bitset in bitsets.items() if predicate in frequent_predicates}


def _find_exclusive_pairs(miner: ConstraintMiner) -> list[tuple[_ValuePredicate, _ValuePredicate, float]]:
    """Find pairs of predicates that almost never co-occur.

    Returns:
        Tuples of the rarer predicate, the more frequent predicate and their expected co-occurrence count.
    """
    predicate_bitsets = _build_predicate_bitsets(miner)
    predicates = sorted(predicate_bitsets, key=lambda predicate: -count_set_bits(predicate_bitsets[predicate]))
    if not predicates:
        return []
    bitsets = np.array([predicate_bitsets[predicate] for predicate in predicates])
    supports = count_set_bits(bitsets)
    transposed_bitsets = bitsets.T.copy()
    # A Poisson count is zero with probability exp(-expected). The first term is the Bonferroni correction.
    min_expected_count = 2 * math.log(len(predicates)) + 6
    exclusive_pairs = []
    for index, predicate in enumerate(predicates):
        expected_counts = supports[:index] * supports[index] / miner.sample_size
        # A few of the rows that match this predicate are enough to reject almost all of the more frequent ones.
        word_indices = np.flatnonzero(bitsets[index])[:_PREFILTER_WORD_COUNT]
        prefilter_words = bitsets[index, word_indices]
        prefilter_counts = count_set_bits((transposed_bitsets[word_indices, :index] & prefilter_words[:, None]).T)
        prefilter_fraction = count_set_bits(prefilter_words) / supports[index]
        prefilter_limits = 2 + 3 * MAX_VIOLATION_RATIO * prefilter_fraction * expected_counts
        is_candidate = find_structural_zeros(prefilter_counts, expected_counts, min_expected_count, prefilter_limits)
        other_indices = np.flatnonzero(is_candidate)
        observed_counts = count_set_bits(bitsets[other_indices] & bitsets[index])
        for other_index, observed_count in zip(other_indices, observed_counts, strict=True):
            other = predicates[other_index]
            expected_count = expected_counts[other_index]
            limit = _compute_cooccurrence_limit(predicate, other, expected_count, miner.sample_size)
            if observed_count <= limit and predicate.column != other.column:
                exclusive_pairs.append((predicate, other, expected_count))
    return exclusive_pairs


def _compute_cooccurrence_limit(
    first: _ValuePredicate, second: _ValuePredicate, expected_count: float, patient_count: int
) -> float:
    """Return the maximum co-occurrence count at which two predicates are considered mutually exclusive."""
    limit = MAX_VIOLATION_RATIO * expected_count
    if first.has_value and second.has_value:
        return min(limit, max(_TOLERATED_COOCCURRENCE_COUNT, MAX_COOCCURRENCE_RATIO * expected_count))
    if not first.has_value and not second.has_value:
        return _compute_violation_limit(expected_count, patient_count)
    return limit


def mine_exclusion_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the most significant conditional presence and forbidden combination constraints."""
    representatives = _get_missingness_representatives(miner)
    presence_conditions, exclusive_values = _classify_exclusive_pairs(miner, representatives)

    def get_empty_at_values(column: str, conditioning_column: str) -> list[CellValue]:
        conditions = presence_conditions.get((representatives.get(column, column), conditioning_column))
        return conditions.empty_at if conditions else []

    candidates: list[tuple[float, ForbiddenCombinationConstraint | ConditionalPresenceConstraint]] = []
    for (column, conditioning_column), conditions in presence_conditions.items():
        # If the column is present whenever the conditioning column is, every `filled_at` value is redundant.
        is_filled_at_implied = None in get_empty_at_values(conditioning_column, column)
        filled_at = [] if is_filled_at_implied else conditions.filled_at
        if conditioning_column in miner.derived_columns:
            # A column derived after sampling cannot be masked, so only an exact dependence on it is worth enforcing.
            is_useful = bool(conditions.filled_at and conditions.empty_at)
        else:
            is_useful = bool(filled_at or conditions.empty_at)
        if is_useful:
            constraint = ConditionalPresenceConstraint(
                column=column, when=conditioning_column, filled_at=filled_at, empty_at=conditions.empty_at
            )
            candidates.append((conditions.expected_violation_count, constraint))
    for column_pair, exclusions in exclusive_values.items():
        for side in (0, 1):
            # Where the other column must be missing, excluding its individual values is redundant.
            empty_at = get_empty_at_values(column_pair[1 - side], column_pair[side])
            exclusions = [exclusion for exclusion in exclusions if exclusion.values[side] not in empty_at]
        groupings = (_group_exclusive_pairs(column_pair, exclusions, side) for side in (0, 1))
        smallest_grouping = min(groupings, key=len)
        candidates += smallest_grouping
    max_constraint_count = len(miner.constraints) + MAX_EXCLUSION_CONSTRAINT_COUNT
    for expected_count, candidate in sorted(candidates, key=lambda scored_candidate: -scored_candidate[0]):
        if len(miner.constraints) < max_constraint_count:
            # `_find_exclusive_pairs` has already corrected for multiple testing.
            miner.evaluate_candidate(candidate, 1, expected_count)


def _classify_exclusive_pairs(
    miner: ConstraintMiner, representatives: dict[str, str]
) -> tuple[dict[_ColumnPair, _PresenceConditions], dict[_ColumnPair, list[_ExclusiveValues]]]:
    """Split the exclusive predicate pairs into those about missingness and those between two values.

    Returns:
        The presence conditions by (column, conditioning column), and the exclusive values by column pair.
    """
    constrained_column_pairs = [
        set(constraint.column_names)
        for constraint in miner.constraints
        if isinstance(constraint, OrderConstraint | AllowedValuesConstraint)
    ]
    presence_conditions: dict[_ColumnPair, _PresenceConditions] = defaultdict(_PresenceConditions)
    exclusive_values: dict[_ColumnPair, list[_ExclusiveValues]] = defaultdict(list)
    for first, second, expected_count in _find_exclusive_pairs(miner):
        if first.has_value and second.has_value:
            if (second.column, first.column) in exclusive_values:
                first, second = second, first
            column_pair = (first.column, second.column)
            if set(column_pair) not in constrained_column_pairs and miner.derived_columns.isdisjoint(column_pair):
                exclusive_values[column_pair].append(_ExclusiveValues((first.value, second.value), expected_count))
            continue
        if first.matches_non_missing and second.matches_non_missing:
            continue
        if representatives.get(first.column, first.column) == representatives.get(second.column, second.column):
            continue
        subject, condition = (first, second) if first.matches_non_missing or second.has_value else (second, first)
        conditions = presence_conditions[subject.column, condition.column]
        if subject.matches_non_missing:
            conditions.empty_at.append(condition.value)
        else:
            conditions.filled_at.append(condition.value)
        conditions.expected_violation_count += expected_count
    return presence_conditions, exclusive_values


def _group_exclusive_pairs(
    column_pair: _ColumnPair, exclusions: list[_ExclusiveValues], side: int
) -> list[tuple[float, ForbiddenCombinationConstraint]]:
    """Merge into one constraint all values of `column_pair[side]` that exclude the same values of the other column.

    Returns:
        Each constraint's expected violation count, and the constraint.
    """
    excluded_by_value = defaultdict(list)
    for exclusion in exclusions:
        excluded_by_value[exclusion.values[side]].append(exclusion.values[1 - side])
    values_by_excluded = defaultdict(list)
    for value, excluded_values in excluded_by_value.items():
        sorted_values = sorted(excluded_values, key=lambda excluded: (isinstance(excluded, str), excluded))
        values_by_excluded[tuple(sorted_values)].append(value)
    candidates: list[tuple[float, ForbiddenCombinationConstraint]] = []
    for other_values, values in values_by_excluded.items():
        expected_count = sum(exclusion.expected_count for exclusion in exclusions if exclusion.values[side] in values)
        value_lists = (list(other_values), values) if side else (values, list(other_values))
        constraint = ForbiddenCombinationConstraint(values=dict(zip(column_pair, value_lists, strict=True)))
        candidates.append((expected_count, constraint))
    return candidates
