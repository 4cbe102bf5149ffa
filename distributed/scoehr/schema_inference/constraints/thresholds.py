"""Mine the columns that group a number by thresholds, such as a BMI class or a fever flag."""

import math
import re
from itertools import pairwise
from typing import Any

import numpy as np

from scoehr.common.rounding import get_exponent
from scoehr.schema.column_types import CodeListType, DateType
from scoehr.schema.constraints import ExpressionConstraint
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.formulas.syntax import format_column_name, format_literal
from scoehr.schema_inference.constraints.arithmetic import MAX_NUMERIC_COLUMN_COUNT
from scoehr.schema_inference.constraints.miner import MIN_SUPPORT_COUNT, ConstraintMiner
from scoehr.schema_inference.constraints.numeric_formulas import infer_decimals

MAX_INTERVAL_COUNT = 24
_MIN_INPUT_VALUE_COUNT = 13
"""A function of a column with fewer distinct numbers is left to a lookup table."""
_SUBSAMPLE_SIZE = 5_000
_SCREENING_ROW_COUNT = 1_000
_MIN_EXPECTED_CHANGE_COUNT = 8
_MAX_CHANGE_RATIO = 0.34
_MIN_POINT_MASS_FRACTION = 0.1
_MAX_SIGNIFICANT_DIGITS = 17
_NUMBER_PATTERN = re.compile(r"(>=|<=|[<>≤≥(]|over|above)?\s*(\d+(?:\.\d+)?)(\])?", re.IGNORECASE)


def mine_threshold_formulas(miner: ConstraintMiner) -> None:
    """Add to `miner` a formula for each column with few values that is a step function of a numeric column."""
    subsample = miner.get_subsample(_SUBSAMPLE_SIZE)
    group_names = [
        name
        for name in miner.underived_columns
        if not isinstance(miner.column_types[name], DateType | CodeListType)
        and 1 < np.count_nonzero(miner.value_counts[name]) <= MAX_INTERVAL_COUNT + 1
    ]
    input_names = [
        name
        for name, column_type in miner.column_types.items()
        if is_numeric_type(column_type) and len(subsample.columns[name].distinct_numbers) >= _MIN_INPUT_VALUE_COUNT
    ][:MAX_NUMERIC_COLUMN_COUNT]
    if not group_names or not input_names:
        return
    codes = np.column_stack([subsample.columns[name].value_indices.astype(np.uint8) for name in group_names])
    for input_name in input_names:
        numbers = subsample.get_numbers(input_name)
        rows = np.flatnonzero(~np.isnan(numbers))[:_SCREENING_ROW_COUNT]
        # In the order of its input, a step function changes far less often than in random order.
        expected_counts = _count_changes(codes[rows])
        change_counts = _count_changes(codes[rows[np.argsort(numbers[rows], kind="stable")]])
        is_candidate = (change_counts <= _MAX_CHANGE_RATIO * expected_counts) & (
            expected_counts >= _MIN_EXPECTED_CHANGE_COUNT
        )
        for group_index in np.flatnonzero(is_candidate):
            name = group_names[group_index]
            if name != input_name and name not in miner.derived_columns:
                _evaluate_step_function(miner, name, input_name, len(group_names) * len(input_names))


def _count_changes(codes: np.ndarray) -> np.ndarray:
    return (codes[1:] != codes[:-1]).view(np.uint8).sum(0, dtype=np.uint16)


def _evaluate_step_function(miner: ConstraintMiner, name: str, input_name: str, candidate_count: int) -> None:
    sample = miner.sampled_table
    column = sample.columns[name]
    values: list[Any] = [*column.distinct_numbers.tolist(), *column.distinct_labels]
    all_numbers = sample.get_numbers(input_name)
    has_value = ~np.isnan(column.to_numbers()) if len(column.distinct_numbers) else sample.is_present(name)
    is_complete = has_value & ~np.isnan(all_numbers)
    numbers, number_indices = np.unique(all_numbers[is_complete], return_inverse=True)
    if len(numbers) < _MIN_INPUT_VALUE_COUNT:
        return
    counts = np.zeros((len(numbers), len(values)), np.int64)
    np.add.at(counts, (number_indices, column.value_indices[is_complete]), 1)
    value_counts = counts.sum(0)
    rare_row_count = int(value_counts[value_counts < MIN_SUPPORT_COUNT].sum())
    counts[:, value_counts < MIN_SUPPORT_COUNT] = 0
    runs = _find_runs(counts)
    if not 1 < len(runs) <= MAX_INTERVAL_COUNT:
        return
    point_mass_counts = [counts[start].sum() for _, start, stop in runs if stop - start == 1]
    if len(point_mass_counts) >= len(runs) - 1 and min(point_mass_counts) >= _MIN_POINT_MASS_FRACTION * counts.sum():
        return  # The levels fix the number, as a trial's arm fixes its dose, and must stay in the model.
    decimals = infer_decimals(sample.columns[input_name])
    patient_counts = np.bincount(number_indices)
    rare_numbers = set(numbers[patient_counts < MIN_SUPPORT_COUNT].tolist())
    arguments = []
    for (lower_value, start, _), (upper_value, _, stop) in pairwise(runs):
        # The cut follows the number up to which the lower value leads the upper one by the most rows.
        leads = np.cumsum(counts[start : stop - 1, lower_value] - counts[start : stop - 1, upper_value])
        cut_index = start + int(leads.argmax())
        comparison = _format_comparison(
            (float(numbers[cut_index]), float(numbers[cut_index + 1])),
            (str(values[lower_value]), str(values[upper_value])) if not len(column.distinct_numbers) else ("", ""),
            decimals,
            rare_numbers,
        )
        arguments += [f"{format_column_name(input_name)} {comparison}", format_literal(values[lower_value])]
    formula = f"if({', '.join([*arguments, format_literal(values[runs[-1][0]])])})"
    constraint = ExpressionConstraint(column=name, formula=formula)
    # Each threshold is a free parameter, which can fit any one of the rows.
    miner.evaluate_formula_candidate(constraint, candidate_count * len(numbers) ** (len(runs) - 1), rare_row_count)


def _find_runs(counts: np.ndarray) -> list[tuple[int, int, int]]:
    """Split the sorted numbers into runs with one modal value, ignoring the runs of too few patients.

    Args:
        counts: The number of patients with each number and each value, shape (number_count, value_count).

    Returns:
        Each run's value index, and its half-open range of number indices.
    """
    if not counts.size:
        return []
    modal_values = counts.argmax(1)
    starts = np.flatnonzero(np.diff(modal_values, prepend=-1))
    stops = np.append(starts[1:], len(counts))
    is_supported = np.add.reduceat(counts.max(1), starts) >= MIN_SUPPORT_COUNT
    runs: list[tuple[int, int, int]] = []
    for start, stop in zip(starts[is_supported].tolist(), stops[is_supported].tolist(), strict=True):
        value_index = int(modal_values[start])
        if runs and runs[-1][0] == value_index:
            start = runs.pop()[1]
        runs.append((value_index, start, stop))
    return runs


def _format_comparison(
    gap: tuple[float, float], labels: tuple[str, str], decimals: int | None, rare_numbers: set[float]
) -> str:
    """Return a comparison, such as `< 25`, that separates two adjacent groups.

    The threshold is a number that their labels state, or else the roundest one.

    Args:
        gap: The greatest number of the lower group and the least number of the upper group.
        labels: The labels of the lower and the upper group.
        decimals: The precision of the numbers, or None if they are unrounded.
        rare_numbers: The numbers that too few patients have. One is chosen only if it is rounder than `decimals`.
    """
    lower, upper = gap
    for label, inclusive_signs in ((labels[1], (">", "(", "over", "above")), (labels[0], ("<=", "≤"))):
        for sign, text, bracket in _NUMBER_PATTERN.findall(label):
            if lower <= float(text) <= upper:
                is_inclusive = float(text) == lower or (
                    float(text) < upper and (sign.lower() in inclusive_signs or bracket)
                )
                return f"{'<=' if is_inclusive else '<'} {format_literal(float(text))}"
    first_digits = -get_exponent(max(abs(lower), abs(upper))) - 1
    for digits in range(first_digits, first_digits + _MAX_SIGNIFICANT_DIGITS):
        for step in (10.0**-digits, 5 * 10.0 ** -(digits + 1)):
            is_round = decimals is not None and step > 1.5 * 10.0**-decimals
            middle_index = (lower + upper) / 2 / step
            for multiple in (math.ceil(middle_index), math.floor(middle_index)):
                threshold = round(multiple * step, digits + 1)
                if lower <= threshold <= upper and (is_round or threshold not in rare_numbers):
                    return f"{'<=' if threshold == lower else '<'} {format_literal(threshold)}"
    return f"< {format_literal((lower + upper) / 2)}"
