"""Mine what holds at some levels of a category: two numbers are equal, or a measurement has or lacks one number."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from scoehr.schema.constraints import (
    AllowedCase,
    AllowedValuesConstraint,
    ExpressionConstraint,
    ForbiddenCombinationConstraint,
    OrderConstraint,
)
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.formulas.syntax import format_column_name, format_literal
from scoehr.schema.parsed_table import CellValue
from scoehr.schema_inference.constraints.arithmetic import MAX_NUMERIC_COLUMN_COUNT
from scoehr.schema_inference.constraints.miner import (
    MAX_VIOLATION_RATIO,
    SIGNIFICANCE_BITS,
    ConstraintMiner,
    count_set_bits,
    pack_bits,
)

MAX_LEVEL_COUNT = 40
MIN_MEASUREMENT_VALUE_COUNT = 13
"""A numeric column with fewer distinct numbers is a set of levels."""
_SUBSAMPLE_SIZE = 4_096
_TIE_SCREENING_ROW_COUNT = 500
_PREFILTER_WORD_COUNT = 4
_MIN_LEVEL_PATIENT_COUNT = 10
_LEVEL_SIGNIFICANCE_BITS = 7
_MIN_EVENT_FRACTION = 0.03
_MIN_SPIKE_RATIO = 5
"""A point mass is this many times as frequent as its neighbors, and a tie as frequent as between unrelated rows."""
_MAX_SPIKE_COUNT = 6
_DERIVED_CONDITION_WEIGHT = 0.7
"""A condition on a modeled column is preferred, because masks can enforce it without rejection."""
_MAX_UNEXPLAINED_TIE_FRACTION = 0.25
_TOLERATED_VIOLATION_COUNT = 4
_MAX_TOLERATED_VIOLATION_RATIO = 0.05


@dataclass(frozen=True)
class _LevelCondition:
    """The levels of one column at which an event always occurs."""

    column: str
    levels: list[CellValue]
    expected_violation_count: float
    """The rows of the whole sample at those levels that would lack the event by chance."""
    match_count: int
    """The rows of the subsample at those levels that have the event."""
    evidence_bits: float

    @property
    def tolerated_violation_count(self) -> int:
        return int(min(_MAX_TOLERATED_VIOLATION_RATIO * self.expected_violation_count, _TOLERATED_VIOLATION_COUNT))


class _LevelIndex:
    """The bitset of each frequent level of each column with few levels, on a subsample of `miner`."""

    def __init__(self, miner: ConstraintMiner) -> None:
        self.table = miner.get_subsample(_SUBSAMPLE_SIZE)
        self._miner = miner
        self._sample_ratio = miner.sample_size / len(self.table)
        self.levels: list[tuple[str, CellValue]] = []
        bitsets = []
        for name in miner.list_level_columns(MAX_LEVEL_COUNT):
            column = self.table.columns[name]
            if len(column.distinct_numbers) >= MIN_MEASUREMENT_VALUE_COUNT:
                continue
            counts = np.bincount(column.value_indices)
            values = miner.get_cell_values(name)
            indices = np.flatnonzero((counts >= _MIN_LEVEL_PATIENT_COUNT) & (counts < len(column)))
            self.levels += [(name, values[index]) for index in indices]
            bitsets.append(pack_bits(column.value_indices == indices[:, None]))
        self._bitsets = np.concatenate(bitsets) if bitsets else np.empty((0, 0), np.uint64)

    def find_condition(
        self, is_match: np.ndarray, is_mismatch: np.ndarray, event_columns: set[str]
    ) -> _LevelCondition | None:
        """Return the most significant levels of one column at which an event has almost no mismatch.

        Args:
            is_match: The rows of the subsample that have the event, shape (row_count,).
            is_mismatch: The rows that lack it. In the remaining rows it is undefined.
            event_columns: The columns that define the event, on which its condition must not depend.
        """
        if not self.levels or not is_match.any() or not is_mismatch.any():
            return None
        mismatch_fraction = is_mismatch.sum() / (is_match.sum() + is_mismatch.sum())
        mismatch_bits = pack_bits(is_mismatch)
        words = np.flatnonzero(mismatch_bits)[:_PREFILTER_WORD_COUNT]
        prefilter_counts = count_set_bits(self._bitsets[:, words] & mismatch_bits[words])
        indices = np.flatnonzero(
            prefilter_counts <= 2 + _MAX_TOLERATED_VIOLATION_RATIO * count_set_bits(mismatch_bits[words])
        )
        bitsets = self._bitsets[indices]
        match_counts = count_set_bits(bitsets & pack_bits(is_match))
        mismatch_counts = count_set_bits(bitsets & mismatch_bits)
        expected_counts = (match_counts + mismatch_counts) * mismatch_fraction
        # This bounds the binomial probability of so few mismatches: each may be in any of the rows.
        evidence_bits = -match_counts * math.log2(1 - mismatch_fraction) - mismatch_counts * np.log2(
            1 + expected_counts
        )
        tolerated_counts = np.minimum(_MAX_TOLERATED_VIOLATION_RATIO * expected_counts, _TOLERATED_VIOLATION_COUNT)
        is_pure = mismatch_counts <= np.maximum(MAX_VIOLATION_RATIO * expected_counts, tolerated_counts)
        is_supported = (match_counts >= _MIN_LEVEL_PATIENT_COUNT) & (evidence_bits >= _LEVEL_SIGNIFICANCE_BITS)
        positions_by_column = defaultdict(list)
        for position in np.flatnonzero(is_pure & is_supported):
            positions_by_column[self.levels[indices[position]][0]].append(position)
        conditions = [
            _LevelCondition(
                column=name,
                levels=[self.levels[index][1] for index in indices[positions]],
                expected_violation_count=expected_counts[positions].sum() * self._sample_ratio,
                match_count=match_counts[positions].sum(),
                evidence_bits=(evidence_bits[positions] - _LEVEL_SIGNIFICANCE_BITS).sum(),
            )
            for name, positions in positions_by_column.items()
            if event_columns.isdisjoint(self._miner.find_ancestor_columns([name]))
        ]

        def score_condition(condition: _LevelCondition) -> float:
            is_derived = condition.column in self._miner.derived_columns
            return condition.evidence_bits * (_DERIVED_CONDITION_WEIGHT if is_derived else 1)

        best = max(conditions, key=score_condition, default=None)
        return best if best and best.evidence_bits >= math.log2(len(self.levels)) + SIGNIFICANCE_BITS else None


def mine_level_conditions(miner: ConstraintMiner) -> None:
    """Add to `miner` the equalities, the fixed numbers and the excluded numbers at some levels of a category."""
    names = [
        name
        for name, column_type in miner.column_types.items()
        if is_numeric_type(column_type)
        and len(miner.sampled_table.columns[name].distinct_numbers) >= MIN_MEASUREMENT_VALUE_COUNT
    ][:MAX_NUMERIC_COLUMN_COUNT]
    if not names:
        return
    level_index = _LevelIndex(miner)
    _mine_conditional_equalities(miner, level_index, names)
    for name in names:
        if name not in miner.derived_columns:
            _mine_point_mass_conditions(miner, level_index, name, len(names))


def _mine_conditional_equalities(miner: ConstraintMiner, level_index: _LevelIndex, names: list[str]) -> None:
    values = np.array([level_index.table.get_numbers(name) for name in names])
    screened = values[:, :_TIE_SCREENING_ROW_COUNT]
    shifted = np.roll(screened, 1, axis=1)
    ordered_pairs = [set(rule.columns) for rule in miner.constraints if isinstance(rule, OrderConstraint)]
    for index, name in enumerate(names):
        tie_counts = np.count_nonzero(screened[:index] == screened[index], axis=1)
        for other_index in np.flatnonzero(tie_counts >= _MIN_LEVEL_PATIENT_COUNT).tolist():
            if tie_counts[other_index] < _MIN_SPIKE_RATIO * np.count_nonzero(shifted[other_index] == screened[index]):
                continue
            pair = {name, names[other_index]}
            differences = values[index] - values[other_index]
            is_tie = differences == 0
            is_mismatch = np.abs(differences) > 0
            condition = level_index.find_condition(is_tie, is_mismatch, pair)
            # An ordered pair has a token for its ties, which a rule that explains only some of them would replace.
            if not condition or (
                pair in ordered_pairs and condition.match_count < (1 - _MAX_UNEXPLAINED_TIE_FRACTION) * is_tie.sum()
            ):
                continue
            # The computed column is the one whose distribution the condition changes more.
            shifts = np.abs(
                np.median(values[[index, other_index]][:, is_mismatch], 1) - np.median(values[index, is_tie])
            )
            columns = [name, names[other_index]] if shifts[0] >= shifts[1] else [names[other_index], name]
            for column, reference in (columns, columns[::-1]):
                constraint = ExpressionConstraint(
                    column=column, formula=format_column_name(reference), when=_format_condition(condition)
                )
                if _evaluate_conditional_candidate(miner, constraint, condition, len(names) ** 2):
                    break


def _format_condition(condition: _LevelCondition) -> str:
    name = format_column_name(condition.column)
    literals = [
        format_literal(level if isinstance(level, str) else float(level))
        for level in condition.levels
        if level is not None
    ]
    clauses = [f"is_missing({name})"] if None in condition.levels else []
    if literals:
        clauses.append(f"{name} == {literals[0]}" if len(literals) == 1 else f"{name} in [{', '.join(literals)}]")
    return " or ".join(clauses)


def _evaluate_conditional_candidate(
    miner: ConstraintMiner,
    constraint: ExpressionConstraint | AllowedValuesConstraint | ForbiddenCombinationConstraint,
    condition: _LevelCondition,
    candidate_count: int,
) -> bool:
    return miner.evaluate_candidate(
        constraint,
        candidate_count,
        condition.expected_violation_count,
        condition.tolerated_violation_count,
        evidence_bits=condition.evidence_bits,
    )


def _find_point_masses(miner: ConstraintMiner, name: str) -> list[int]:
    """Return the value indices of the numbers of column `name` that are far more frequent than their neighbors."""
    counts = miner.value_counts[name][: len(miner.sampled_table.columns[name].distinct_numbers)]
    min_count = max(_MIN_LEVEL_PATIENT_COUNT, _MIN_EVENT_FRACTION * counts.sum())
    indices = []
    for index in np.argsort(-counts, kind="stable")[:_MAX_SPIKE_COUNT].tolist():
        neighbor_counts = np.concatenate([counts[max(index - 3, 0) : index], counts[index + 1 : index + 4]])
        if counts[index] >= max(min_count, _MIN_SPIKE_RATIO * np.median(neighbor_counts)):
            indices.append(index)
    return sorted(indices)


def _mine_point_mass_conditions(miner: ConstraintMiner, level_index: _LevelIndex, name: str, column_count: int) -> None:
    column = level_index.table.columns[name]
    has_number = column.value_indices < len(column.distinct_numbers)
    candidate_count = 2 * _MAX_SPIKE_COUNT * column_count
    fixed_levels: dict[str, list[CellValue]] = defaultdict(list)
    exclusions = []
    for value_index in _find_point_masses(miner, name):
        number = miner.get_cell_values(name)[value_index]
        is_equal = column.value_indices == value_index
        if condition := level_index.find_condition(is_equal, has_number & ~is_equal, {name}):
            case = AllowedCase(when=condition.levels, values=[number])
            fixed = AllowedValuesConstraint(column=name, by=condition.column, cases=[case])
            if _evaluate_conditional_candidate(miner, fixed, condition, candidate_count):
                fixed_levels[condition.column] += condition.levels
        if condition := level_index.find_condition(has_number & ~is_equal, is_equal, {name}):
            exclusions.append((number, condition))
    for number, condition in exclusions:
        levels = [level for level in condition.levels if level not in fixed_levels[condition.column]]
        if levels and miner.column_types[name].output_head == "score":
            excluded = ForbiddenCombinationConstraint(values={name: [number], condition.column: levels})
            _evaluate_conditional_candidate(miner, excluded, condition, candidate_count)
