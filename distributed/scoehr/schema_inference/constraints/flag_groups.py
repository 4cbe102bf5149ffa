"""Mine constraints on groups of flags: one-hot groups, and columns that summarize a group."""

import math
import re
from collections import defaultdict

import numpy as np

from scoehr.common.missing_values import is_truthy_label
from scoehr.common.parsed_column import Label
from scoehr.schema.column_types import CategoryType, CountType, FlagType
from scoehr.schema.constraints import AnyOfConstraint, OneHotConstraint, SummaryConstraint
from scoehr.schema_inference.constraints.functional_dependencies import evaluate_dependency_candidate
from scoehr.schema_inference.constraints.miner import ConstraintMiner, count_set_bits, pack_bits

MAX_ANY_OF_CARDINALITY = 8
_PREFILTER_WORD_COUNT = 32
_MAX_SEED_COLUMN_COUNT = 60
_MIN_POSITIVE_ROW_COUNT = 20
_MIN_ONE_HOT_COVERAGE = 0.995
"""Below this fraction of non-missing rows with a set flag, a one-hot group also allows all flags to be unset."""
_MAX_PRESENCE_MISMATCH_FRACTION = 0.002
_MAX_SUMMARY_LABEL_COUNT = 4


def mine_one_hot_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` mutually exclusive flags with a common name prefix, and any flags of which exactly one is set."""
    flag_columns = [name for name in miner.underived_columns if isinstance(miner.column_types[name], FlagType)]
    if len(flag_columns) < 2:
        return
    bitsets = np.array([pack_bits(miner.sampled_table.is_truthy(name)) for name in flag_columns])
    presence_bitsets = np.array([pack_bits(miner.sampled_table.is_present(name)) for name in flag_columns])
    supports = count_set_bits(bitsets)
    # In a checkbox column that is either set or missing, missing means unset. Other flags must be missing together.
    presence_bitsets[count_set_bits(presence_bitsets) == supports] = pack_bits(np.ones(miner.sample_size, bool))

    def evaluate_group(member_indices: list[int], has_common_prefix: bool) -> None:
        column_names = [flag_columns[index] for index in member_indices]
        any_present = np.bitwise_or.reduce(presence_bitsets[member_indices])
        all_present = np.bitwise_and.reduce(presence_bitsets[member_indices])
        row_count = int(count_set_bits(any_present))
        covered_count = count_set_bits(np.bitwise_or.reduce(bitsets[member_indices]))
        is_exhaustive = covered_count >= _MIN_ONE_HOT_COVERAGE * row_count
        if (
            count_set_bits(any_present ^ all_present) <= _MAX_PRESENCE_MISMATCH_FRACTION * miner.sample_size
            and (is_exhaustive or has_common_prefix)
            and supports[member_indices].sum() <= 1.02 * row_count
            and miner.derived_columns.isdisjoint(column_names)
        ):
            # A group without a common prefix is selected from all subsets of its size.
            subset_count = math.comb(len(flag_columns), len(member_indices))
            candidate_count = len(flag_columns) if has_common_prefix else subset_count
            expected_count = row_count * _compute_multi_hot_probability(supports[member_indices] / row_count)
            constraint = OneHotConstraint(columns=column_names, or_none=not is_exhaustive)
            miner.evaluate_candidate(constraint, candidate_count, expected_count)

    indices_by_prefix = defaultdict(list)
    for index, name in enumerate(flag_columns):
        for separator in re.finditer(r"[_.:= -]+", name):
            indices_by_prefix[name[: separator.end()]].append(index)
    for prefix_indices in sorted(indices_by_prefix.values(), key=len, reverse=True):
        if len(prefix_indices) > 2:
            evaluate_group(prefix_indices, has_common_prefix=True)

    # From each seed, greedily add the most frequent flag that is almost disjoint from the rows covered so far.
    ranked_indices = np.argsort(-supports, kind="stable")[: np.count_nonzero(supports)]
    for seed_index in ranked_indices[:_MAX_SEED_COLUMN_COUNT]:
        required_count = _MIN_ONE_HOT_COVERAGE * count_set_bits(presence_bitsets[seed_index])
        selected_indices: list[int] = []
        covered_rows = np.zeros_like(bitsets[seed_index])
        remaining = np.append(seed_index, ranked_indices)
        while len(remaining) and count_set_bits(covered_rows) + supports[remaining].sum() >= required_count:
            selected_indices.append(int(remaining[0]))
            covered_rows = covered_rows | bitsets[remaining[0]]
            remaining = remaining[1:]
            remaining = remaining[count_set_bits(bitsets[remaining] & covered_rows) <= 0.02 * supports[remaining]]
        if len(selected_indices) > 1:
            evaluate_group(sorted(selected_indices), has_common_prefix=False)


def _compute_multi_hot_probability(probabilities: np.ndarray) -> float:
    """Return the probability that at least two independent flags with `probabilities`, shape (flag_count,), are set."""
    complements = (1 - probabilities).clip(min=1e-9)
    return float(1 - complements.prod() * (1 + (probabilities / complements).sum()))


def mine_any_of_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the binary columns that are the logical OR of other columns, and summaries of those columns."""
    sample = miner.sampled_table
    column_names = [
        name
        for name, column_type in miner.column_types.items()
        if name not in miner.code_set_columns
        and (
            isinstance(column_type, CountType)
            or (isinstance(column_type, CategoryType) and len(miner.value_counts[name]) <= MAX_ANY_OF_CARDINALITY)
        )
    ]
    if len(column_names) < 3:
        return
    bitsets = np.array([pack_bits(sample.is_truthy(name)) for name in column_names])
    supports = count_set_bits(bitsets)
    prefilter_bitsets = np.ascontiguousarray(bitsets[:, :_PREFILTER_WORD_COUNT])
    prefilter_limits = 1 + 0.02 * count_set_bits(prefilter_bitsets)
    for target_index, target_column in enumerate(column_names):
        target_bitset = bitsets[target_index]
        target_support = supports[target_index]
        if (
            target_column in miner.derived_columns
            or len(sample.columns[target_column].distinct_numbers)
            or len(sample.get_truthy_labels(target_column)) != 1
            or not _MIN_POSITIVE_ROW_COUNT <= target_support < miner.sample_size
        ):
            continue
        # Find the columns whose set rows are a subset of the target's, first on the prefilter rows and then on all.
        prefilter_target = prefilter_bitsets[target_index]
        outside_counts = count_set_bits(prefilter_bitsets & ~prefilter_target)
        subset_indices = np.flatnonzero((outside_counts <= prefilter_limits) & (supports < target_support))
        if _count_covered_rows(prefilter_bitsets[subset_indices], prefilter_target) < 0.9 * count_set_bits(
            prefilter_target
        ):
            continue
        word_indices = np.flatnonzero(target_bitset)
        overlap_counts = count_set_bits(bitsets[np.ix_(subset_indices, word_indices)] & target_bitset[word_indices])
        subset_indices = subset_indices[overlap_counts >= 0.98 * supports[subset_indices]]
        if _count_covered_rows(bitsets[subset_indices], target_bitset) < 0.95 * target_support:
            continue
        member_indices = _find_minimal_set_cover(bitsets, subset_indices, target_bitset)
        # A rare column can be a subset by chance, so the evidence must exceed the cost of selecting each member.
        evidence_nats = -target_support * math.log(target_support / miner.sample_size)
        if len(member_indices) < 2 or evidence_nats < len(member_indices) * math.log(len(column_names)) + 10:
            continue
        column_labels = [sample.columns[name].distinct_labels for name in column_names]
        member_indices = _include_adjacent_columns(member_indices, set(subset_indices), column_labels)
        member_columns = [column_names[index] for index in member_indices]
        if miner.evaluate_candidate(AnyOfConstraint(column=target_column, of=member_columns), len(column_names)):
            _mine_summary_constraints(miner, member_columns, column_names)


def _count_covered_rows(bitsets: np.ndarray, target_bitset: np.ndarray) -> np.ndarray:
    """Count the rows of `target_bitset` that are set in any of `bitsets`, shape (column_count, word_count)."""
    return count_set_bits(np.bitwise_or.reduce(bitsets) & target_bitset)


def _find_minimal_set_cover(bitsets: np.ndarray, subset_indices: np.ndarray, target_bitset: np.ndarray) -> list[int]:
    """Return, in column order, those of `subset_indices` that are necessary to cover the rows of `target_bitset`."""
    member_indices = list(subset_indices)
    for index in sorted(subset_indices, key=lambda index: -count_set_bits(bitsets[index])):
        covered_by_others = np.bitwise_or.reduce(bitsets[[other for other in member_indices if other != index]])
        if not count_set_bits(bitsets[index] & target_bitset & ~covered_by_others):
            member_indices.remove(index)
    return member_indices


def _include_adjacent_columns(
    member_indices: list[int], subset_indices: set[int], column_labels: list[tuple[Label, ...]]
) -> list[int]:
    """Add columns that are too rare to be necessary for the cover, based on their position in the table.

    A column in `subset_indices` is added if it lies between members, or is adjacent to them and uses their labels.
    """
    first_index = member_indices[0]
    last_index = member_indices[-1]
    if last_index - first_index > 3 * len(member_indices):
        return member_indices
    member_labels = {label for index in member_indices for label in column_labels[index]}
    # All plain flags have the same labels, so those labels are not evidence of membership.
    has_distinctive_labels = sum(map(is_truthy_label, member_labels)) > 1
    if has_distinctive_labels:
        while last_index + 1 in subset_indices and member_labels.issuperset(column_labels[last_index + 1]):
            last_index += 1
        while first_index - 1 in subset_indices and member_labels.issuperset(column_labels[first_index - 1]):
            first_index -= 1
    return [index for index in range(first_index, last_index + 1) if index in subset_indices]


def _mine_summary_constraints(miner: ConstraintMiner, member_columns: list[str], target_columns: list[str]) -> None:
    """Add those of `target_columns` that summarize `member_columns`, such as whether any dose was changed."""
    sample = miner.sampled_table
    truthy_labels = {label for name in member_columns for label in sample.get_truthy_labels(name)}
    if not 1 <= len(truthy_labels) <= _MAX_SUMMARY_LABEL_COUNT:
        return
    key_indices = SummaryConstraint(column=member_columns[0], of=member_columns).compute_key(sample).value_indices
    sort_order = np.argsort(key_indices, kind="stable")
    key_count = len(np.unique(key_indices))
    for target_column in target_columns:
        value_indices = sample.columns[target_column].value_indices
        within_key_change_count = np.count_nonzero(np.diff(value_indices[sort_order])) - key_count
        expected_change_count = np.count_nonzero(np.diff(value_indices))
        if target_column not in member_columns and within_key_change_count <= 0.1 * expected_change_count:
            constraint = SummaryConstraint(column=target_column, of=member_columns)
            evaluate_dependency_candidate(miner, constraint, len(target_columns))
