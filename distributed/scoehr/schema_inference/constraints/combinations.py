"""Mine the pairs of categories of which only some combinations occur, and the branching logic of forms.

Both pool cells of a contingency table that are each too small to be a significant exclusion.
"""

import math
from collections import defaultdict
from itertools import groupby

import numpy as np

from scoehr.schema.column_types import FlagType
from scoehr.schema.constraints import (
    AllowedCase,
    AllowedValuesConstraint,
    ConditionalPresenceConstraint,
    JointPresenceConstraint,
    ParsedTable,
)
from scoehr.schema.parsed_table import CellValue
from scoehr.schema_inference.constraints.level_conditions import MIN_MEASUREMENT_VALUE_COUNT
from scoehr.schema_inference.constraints.miner import MIN_SUPPORT_COUNT, ConstraintMiner

MAX_COMBINATION_LEVEL_COUNT = 500
_SUBSAMPLE_SIZE = 2_000
_MAX_MODAL_FRACTION = 0.85
_MIN_EXCLUDED_FRACTION = 0.1
"""Independent columns must put this fraction of the rows in the excluded cells."""
_MAX_RARE_RATIO = 0.08
_MAX_SINGLETON_RATIO = 0.02
"""Limits on the rows in rare cells and in cells of one row, relative to those expected in the excluded cells.

The rows in cells of one row are the Good-Turing estimate of the rows that a larger table would have in the empty cells.
"""
_MIN_EMPTY_TO_RARE_RATIO = 5
"""A merely strong association has about as many rare cells as empty ones."""
_MAX_NEVER_RULE_COUNT = 5
_MIN_SIGNIFICANT_CELL_COUNT = 20
_MIN_WEAK_FRACTION = 0.3
"""The fraction of the expected rows that must be in cells too small to be significant exclusions individually."""
_MAX_PARENT_DISTANCE = 12
"""A question follows the one that makes it visible within this many columns."""
_MAX_PARENT_LEVEL_COUNT = 12
_BRANCH_LEVEL_SIGNIFICANCE_BITS = 7
_CHECKBOX_SEPARATOR = "___"
"""REDCap exports each option of a checkbox question as a flag named `question___option`."""


def mine_allowed_combinations(miner: ConstraintMiner) -> None:
    """Add to `miner` the pairs of columns with few levels whose contingency table is mostly structural zeros."""
    subsample = miner.get_subsample(_SUBSAMPLE_SIZE)
    codes_by_name = {}
    for name in miner.list_level_columns(MAX_COMBINATION_LEVEL_COUNT):
        column = subsample.columns[name]
        if name in miner.derived_columns or len(column.distinct_numbers) >= MIN_MEASUREMENT_VALUE_COUNT:
            continue
        is_present = subsample.is_present(name)
        if np.bincount(column.value_indices[is_present], minlength=1).max() < _MAX_MODAL_FRACTION * is_present.sum():
            codes_by_name[name] = np.where(is_present, column.value_indices.astype(np.int64) + 1, 0)
    level_counts = {name: np.count_nonzero(np.bincount(codes)[1:]) for name, codes in codes_by_name.items()}
    names = sorted(codes_by_name, key=level_counts.__getitem__)
    for index, name in enumerate(names):
        if level_counts[name] < 3:
            continue
        width = codes_by_name[name].max() + 1
        for other in names[:index]:
            cells = codes_by_name[other] * width + codes_by_name[name]
            counts = np.bincount(cells, minlength=(cells.max() // width + 1) * width).reshape(-1, width)[1:, 1:]
            empty_count = (counts.sum(1) @ (counts == 0) @ counts.sum(0)) / max(counts.sum(), 1)
            if empty_count > 0.7 * _MIN_EXCLUDED_FRACTION * counts.sum():
                _evaluate_combinations(miner, name, other, len(names) ** 2)


def _evaluate_combinations(miner: ConstraintMiner, name: str, by: str, candidate_count: int) -> None:
    sample = miner.sampled_table
    is_complete = sample.is_present(name) & sample.is_present(by)
    levels = miner.get_cell_values(by)
    values = miner.get_cell_values(name)
    cells = sample.columns[by].value_indices.astype(np.int64) * len(values) + sample.columns[name].value_indices
    counts = np.bincount(cells[is_complete], minlength=len(levels) * len(values)).reshape(len(levels), len(values))
    # A rare combination is excluded like an absent one, because listing it would disclose its patients.
    is_allowed = counts >= MIN_SUPPORT_COUNT
    is_excluded = ~is_allowed & is_allowed.any(1)[:, None]
    expected_count = (counts.sum(1) @ (is_excluded & is_allowed.any(0)) @ counts.sum(0)) / counts.sum()
    rare_counts = counts[is_excluded & (counts > 0)]
    if (
        expected_count < _MIN_EXCLUDED_FRACTION * counts.sum()
        or rare_counts.sum() > _MAX_RARE_RATIO * expected_count
        or (rare_counts == 1).sum() > _MAX_SINGLETON_RATIO * expected_count
        or (is_excluded & is_allowed.any(0) & (counts == 0)).sum() < _MIN_EMPTY_TO_RARE_RATIO * (rare_counts > 1).sum()
    ):
        return
    levels_by_values = defaultdict(list)
    for level_index in np.flatnonzero((is_excluded & is_allowed.any(0)).any(1)):
        levels_by_values[tuple(np.flatnonzero(is_allowed[level_index]))].append(levels[level_index])
    cases = [
        AllowedCase(when=case_levels, values=[values[index] for index in value_indices])
        for value_indices, case_levels in levels_by_values.items()
    ]
    expected_counts = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    weak_count = expected_counts[is_excluded & (expected_counts < _MIN_SIGNIFICANT_CELL_COUNT)].sum()
    if len(cases) <= _MAX_NEVER_RULE_COUNT and weak_count < _MIN_WEAK_FRACTION * expected_count:
        return  # A few `never` rules state the same, and exclude no cell that is merely rare.
    # Each excluded cell was selected from the data, which costs up to one bit of evidence for every cell.
    evidence_bits = expected_count - 4 * rare_counts.sum() - is_allowed.any(1).sum() * is_allowed.any(0).sum() / 2
    constraint = AllowedValuesConstraint(column=name, by=by, cases=cases)
    tolerated_count = int(_MAX_RARE_RATIO * expected_count)
    miner.evaluate_candidate(constraint, candidate_count, expected_count, tolerated_count, evidence_bits=evidence_bits)


def mine_branching_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the questions that are answered only at some levels of a preceding question.

    The test is exact and uses only the rows that have the preceding answer, so it finds these in small tables too.
    """
    subsample = miner.get_subsample(_SUBSAMPLE_SIZE)
    column_names = list(miner.column_types)
    parent_names = set(miner.list_level_columns(_MAX_PARENT_LEVEL_COUNT))
    questions = [list(names) for _, names in groupby(column_names, lambda name: _get_question_name(miner, name))]
    representatives = {
        name: rule.columns[0]
        for rule in miner.constraints
        if isinstance(rule, JointPresenceConstraint)
        for name in rule.columns
    }
    covered_pairs = {
        (representatives.get(rule.column, rule.column), rule.when)
        for rule in miner.constraints
        if isinstance(rule, ConditionalPresenceConstraint) and any(value is not None for value in rule.empty_at)
    }
    for names in questions:
        is_checkbox = len(names) > 1
        if not is_checkbox and (
            names[0] in miner.derived_columns or representatives.get(names[0], names[0]) != names[0]
        ):
            continue
        is_answered = (
            np.any([subsample.is_truthy(name) for name in names], 0) if is_checkbox else subsample.is_present(names[0])
        )
        if is_answered.all() or is_answered.sum() < MIN_SUPPORT_COUNT:
            continue
        position = column_names.index(names[0])
        branches = [
            (*_find_closed_levels(subsample, parent, is_answered), parent)
            for parent in column_names[max(position - _MAX_PARENT_DISTANCE, 0) : position]
            if parent in parent_names
        ]
        evidence_bits, expected_count, level_indices, parent = max(
            branches, key=lambda branch: branch[0], default=(0, 0, [], "")
        )
        if not level_indices or (not is_checkbox and (names[0], parent) in covered_pairs):
            continue
        levels = [miner.get_cell_values(parent)[index] for index in level_indices]
        expected_count *= miner.sample_size / len(subsample)
        for constraint in _build_branch_constraints(miner, names, parent, levels):
            candidate_count = len(questions) * _MAX_PARENT_DISTANCE
            miner.evaluate_candidate(
                constraint, candidate_count, expected_count / len(names), evidence_bits=evidence_bits
            )


def _get_question_name(miner: ConstraintMiner, name: str) -> tuple[str, bool]:
    """Return a key that the options of one checkbox question share, and that no other column has."""
    is_option = _CHECKBOX_SEPARATOR in name and isinstance(miner.column_types[name], FlagType)
    return (name.rpartition(_CHECKBOX_SEPARATOR)[0] if is_option else name), is_option


def _find_closed_levels(table: ParsedTable, parent: str, is_answered: np.ndarray) -> tuple[float, float, list[int]]:
    """Find the levels of the column `parent` at which a question is never answered.

    Returns:
        The evidence in bits from Fisher's exact test, the answers expected at those levels, and their value indices.
    """
    is_present = table.is_present(parent)
    codes = table.columns[parent].value_indices[is_present]
    row_counts = np.bincount(codes)
    answer_counts = np.bincount(codes, is_answered[is_present])
    answer_count = int(answer_counts.sum())
    open_row_count = int(row_counts[answer_counts > 0].sum())
    level_indices = [
        index
        for index in np.flatnonzero((answer_counts == 0) & (row_counts >= MIN_SUPPORT_COUNT)).tolist()
        if _compute_exact_evidence(answer_count, open_row_count, int(row_counts[index]))
        >= _BRANCH_LEVEL_SIGNIFICANCE_BITS
    ]
    closed_row_count = int(row_counts[level_indices].sum())
    evidence_bits = _compute_exact_evidence(answer_count, len(codes) - closed_row_count, closed_row_count)
    return (
        evidence_bits - np.count_nonzero(row_counts),
        answer_count * closed_row_count / max(len(codes), 1),
        level_indices,
    )


def _compute_exact_evidence(answer_count: int, open_row_count: int, closed_row_count: int) -> float:
    """Return minus log2 of the probability that `answer_count` random rows are all among the open rows."""
    row_count = open_row_count + closed_row_count
    log_probability = (
        math.lgamma(open_row_count + 1)
        - math.lgamma(open_row_count - answer_count + 1)
        - math.lgamma(row_count + 1)
        + math.lgamma(row_count - answer_count + 1)
    )
    return -log_probability / math.log(2)


def _build_branch_constraints(
    miner: ConstraintMiner, names: list[str], parent: str, levels: list[CellValue]
) -> list[ConditionalPresenceConstraint | AllowedValuesConstraint]:
    """Return the constraints that leave the question with the columns `names` unanswered at `levels` of `parent`."""
    sample = miner.sampled_table
    if len(names) > 1:
        constraints: list[ConditionalPresenceConstraint | AllowedValuesConstraint] = []
        for name in names:
            checked_labels = sample.get_truthy_labels(name)
            unchecked_values = [value for value in miner.get_cell_values(name) if value not in [*checked_labels, None]]
            if checked_labels and name not in miner.derived_columns:
                case = AllowedCase(when=levels, values=unchecked_values or [None])
                constraints.append(AllowedValuesConstraint(column=name, by=parent, cases=[case]))
        return constraints
    is_parent_missing = ~sample.is_present(parent)
    if is_parent_missing.any() and not sample.is_present(names[0])[is_parent_missing].any():
        levels = [*levels, None]
    return [ConditionalPresenceConstraint(column=names[0], when=parent, empty_at=levels)]
