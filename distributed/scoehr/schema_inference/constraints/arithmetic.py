"""Mine arithmetic constraints between numeric and date columns: elapsed times, equalities, sums and inequalities.

Each pass rejects most candidates on a small subsample, and tests the remainder on the miner's full sample.
"""

from collections.abc import Container, Iterator
from datetime import date
from itertools import permutations, product
from typing import Any

import numpy as np

from scoehr.schema.column_types import FlagType
from scoehr.schema.constraints import (
    ElapsedTimeConstraint,
    EqualityConstraint,
    OrderConstraint,
    ParsedTable,
    SumConstraint,
)
from scoehr.schema.constraints.arithmetic import SECONDS_PER_UNIT, is_numeric_type
from scoehr.schema.parsed_table import SECONDS_PER_DAY
from scoehr.schema_inference.constraints.miner import ConstraintMiner

MAX_NUMERIC_COLUMN_COUNT = 300
"""Numeric columns after this many are not searched."""
MAX_SUM_TERM_COUNT = 60
MAX_ORDER_CANDIDATE_COUNT = 200

_ELAPSED_TIME_SUBSAMPLE_SIZE = 2_000
_EQUALITY_SUBSAMPLE_SIZE = 500
_SUM_SUBSAMPLE_SIZE = 4_000
_ORDER_SUBSAMPLE_SIZE = 3_000
_MIN_MATCH_COUNT = 8
"""The minimum number of supporting rows for a candidate to pass a prefilter."""
_MIN_SIGN_CORRELATION = 0.85
_MAX_AGE_YEARS = 200
_MIN_NONZERO_TOTAL_COUNT = 15
_SUM_PREFILTER_ROW_COUNT = 24
_MAX_PAIR_TERM_COUNT = 100
_MAX_PAIR_CANDIDATE_COUNT = 5
_SUM_TOLERANCE = 1e-6
_MIN_DATE_PAIR_ROW_COUNT = 15
_MIN_ROW_COUNT_FOR_DATE_VIOLATION = 50
"""From this many rows, an inequality between dates tolerates at least one violation."""
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _get_numeric_columns(miner: ConstraintMiner) -> list[str]:
    """Return the underived numeric columns that are not constant."""
    column_names = [
        name
        for name in miner.underived_columns
        if is_numeric_type(miner.column_types[name]) and len(miner.sampled_table.columns[name].distinct_numbers) > 1
    ]
    return column_names[:MAX_NUMERIC_COLUMN_COUNT]


def _stack_numeric_columns(table: ParsedTable, column_names: list[str]) -> np.ndarray:
    """Return the values, with NaN where missing, shape (column_count, row_count)."""
    return np.array([table.get_numbers(name) for name in column_names]).reshape(len(column_names), len(table))


def mine_elapsed_time_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the columns that equal the time between two dates, or an age at a fixed reference date."""
    date_columns = miner.date_columns
    if not date_columns:
        return
    numeric_columns = _get_numeric_columns(miner)
    subsample = miner.get_subsample(_ELAPSED_TIME_SUBSAMPLE_SIZE)
    column_signs = np.sign(np.nan_to_num(np.diff(_stack_numeric_columns(subsample, numeric_columns))))
    for start_column, end_column in [*permutations(date_columns, 2), *product(date_columns, [None])]:
        end_times = 0 if end_column is None else subsample.get_numbers(end_column)
        duration_signs = np.sign(np.nan_to_num(np.diff(end_times - subsample.get_numbers(start_column))))
        # Only a column that is rank-correlated with the duration can measure it.
        net_concordant_counts = column_signs @ duration_signs
        untied_counts = np.abs(column_signs) @ np.abs(duration_signs)
        is_correlated = net_concordant_counts >= np.maximum(_MIN_SIGN_CORRELATION * untied_counts, _MIN_MATCH_COUNT)
        for column_index in np.flatnonzero(is_correlated):
            name = numeric_columns[column_index]
            candidates = list(_iterate_elapsed_time_candidates(subsample, name, start_column, end_column))
            best_candidate = min(candidates, key=lambda candidate: candidate.find_violations(subsample).sum())
            miner.evaluate_candidate(best_candidate, len(candidates) * len(numeric_columns))


def _iterate_elapsed_time_candidates(
    table: ParsedTable, name: str, start_column: str, end_column: str | None
) -> Iterator[ElapsedTimeConstraint]:
    """Yield each combination of unit, rounding and offset. The most common is first, because it wins ties."""
    column_fields: dict[str, Any] = {"column": name, "start": start_column, "end": end_column}
    if end_column is None:
        reference_date = _estimate_age_reference_date(table.get_numbers(start_column), table.get_numbers(name))
        yield ElapsedTimeConstraint(**column_fields, unit="years", until=reference_date)
        return
    numbers = table.columns[name].distinct_numbers
    decimals = next((digits for digits in range(7) if np.mean(np.round(numbers, digits) == numbers) > 0.98), 12)
    unit_options: list[dict[str, Any]] = [{"unit": unit} for unit in [*SECONDS_PER_UNIT, "years"]]
    unit_options += [{"unit": "years", "days_in_year": day_count} for day_count in (365.25, 365)]
    rounding_options: list[dict[str, Any]] = [
        {},
        {"count": "calendar"},
        {"count": "rounded", "decimals": decimals or None},
    ]
    for offset, rounding_fields, unit_fields in product((None, 1), rounding_options, unit_options):
        yield ElapsedTimeConstraint.model_validate(column_fields | unit_fields | rounding_fields | {"plus": offset})


def _estimate_age_reference_date(birth_timestamps: np.ndarray, ages: np.ndarray) -> date:
    """Return the date on which the most ages are correct.

    Among tied dates, the first or last day of a year or month is preferred, so that no birthday is disclosed.

    Args:
        birth_timestamps: Seconds since the Unix epoch, or NaN, shape (row_count,).
        ages: Ages in years, or NaN, shape (row_count,).
    """
    is_complete = ~np.isnan(birth_timestamps + ages)
    birth_dates = (birth_timestamps[is_complete] // SECONDS_PER_DAY).astype(np.int64).astype("datetime64[D]")
    birth_months = birth_dates.astype("datetime64[M]")
    day_offsets = birth_dates - birth_months
    age_months = (12 * ages[is_complete].clip(0, _MAX_AGE_YEARS).astype(np.int64)).astype("timedelta64[M]")
    last_birthdays = np.sort(birth_months + age_months + day_offsets)
    next_birthdays = np.sort(birth_months + age_months + np.timedelta64(12, "M") + day_offsets)
    dates = last_birthdays[len(last_birthdays) // 2] + np.arange(-366, 367).astype("timedelta64[D]")
    correct_counts = np.searchsorted(last_birthdays, dates, "right") - np.searchsorted(next_birthdays, dates, "right")
    best_dates = dates[correct_counts == correct_counts.max()]
    for shifted_dates, unit in product((best_dates, best_dates + np.timedelta64(1, "D")), ("Y", "M")):
        boundary_dates = best_dates[shifted_dates == shifted_dates.astype(f"datetime64[{unit}]")]
        if boundary_dates.size:
            return boundary_dates[0].item()
    return best_dates[len(best_dates) // 2].item()


def mine_equality_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the pairs of numeric columns that are equal wherever both are present."""
    column_names = _get_numeric_columns(miner)
    values = _stack_numeric_columns(miner.get_subsample(_EQUALITY_SUBSAMPLE_SIZE), column_names)
    is_present = ~np.isnan(values)
    for index, name in enumerate(column_names):
        equal_counts = (values[:index] == values[index]).sum(1)
        overlap_counts = (is_present[:index] & is_present[index]).sum(1)
        for other_index in np.flatnonzero((equal_counts >= 0.95 * overlap_counts) & (overlap_counts >= 10)):
            # Shifting one column by a row estimates how often the two would differ if they were independent.
            is_shifted_overlap = is_present[other_index] & np.roll(is_present[index], 1)
            expected_unequal_count = (values[other_index] != np.roll(values[index], 1))[is_shifted_overlap].sum()
            unequal_count = overlap_counts[other_index] - equal_counts[other_index]
            if expected_unequal_count <= 5 * unequal_count + 5:
                continue
            # The more complete column is the constrained one: it has its own values where the other is missing.
            if is_present[index].sum() >= is_present[other_index].sum():
                constraint = EqualityConstraint(column=name, to=column_names[other_index])
            else:
                constraint = EqualityConstraint(column=column_names[other_index], to=name)
            miner.evaluate_candidate(constraint, len(column_names) ** 2)


def mine_sum_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the columns that are the sum of a range of adjacent columns, or of any two numeric columns."""
    numeric_columns = _get_numeric_columns(miner)
    term_columns = [
        name
        for name, column_type in miner.column_types.items()
        if name in numeric_columns or isinstance(column_type, FlagType)
    ]
    values = _stack_numeric_columns(miner.get_subsample(_SUM_SUBSAMPLE_SIZE), term_columns)
    candidate_count = len(numeric_columns) * len(term_columns) * MAX_SUM_TERM_COUNT
    for total_column in numeric_columns:
        total_index = term_columns.index(total_column)
        nonzero_rows = np.flatnonzero(np.nan_to_num(values[total_index]) != 0)
        other_indices = np.delete(np.arange(len(term_columns)), total_index)
        other_columns = [name for name in term_columns if name != total_column]
        if len(nonzero_rows) < _MIN_NONZERO_TOTAL_COUNT or len(other_indices) < 2:
            continue
        prefilter_rows = nonzero_rows[:_SUM_PREFILTER_ROW_COUNT]
        terms = values[np.ix_(other_indices, prefilter_rows)]
        totals = values[total_index, prefilter_rows]
        summand_lists = []
        coarse_ranges = _find_summand_ranges(terms, totals)
        if len(coarse_ranges):
            # Rare flags are zero in all prefilter rows, so the full sample determines the ends of the range.
            range_columns = other_columns[coarse_ranges[:, 0].min() : coarse_ranges[:, 1].max()]
            refined_ranges = _find_summand_ranges(
                _stack_numeric_columns(miner.sampled_table, range_columns),
                miner.sampled_table.get_numbers(total_column),
            )
            summand_lists = [range_columns[start:end] for start, end in refined_ranges[:1]]
        numeric_indices = [index for index, name in enumerate(other_columns) if name in numeric_columns]
        numeric_indices = numeric_indices[:_MAX_PAIR_TERM_COUNT]
        for pair in _find_summand_pairs(terms[numeric_indices], totals):
            summand_lists.append([other_columns[numeric_indices[index]] for index in pair])
        for summands in summand_lists:
            miner.evaluate_candidate(SumConstraint(column=total_column, of=summands), candidate_count)


def _find_summand_pairs(terms: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Find pairs of nonzero `terms`, shape (term_count, row_count), that often sum to `totals`, shape (row_count,).

    Returns:
        Term indices, shape (pair_count, 2).
    """
    is_match = (np.abs(terms[:, None] + terms - totals) < _SUM_TOLERANCE) & (terms[:, None] * terms != 0)
    return np.argwhere(np.triu(is_match.sum(2) >= _MIN_MATCH_COUNT, 1))[:_MAX_PAIR_CANDIDATE_COUNT]


def _find_summand_ranges(terms: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Find, using prefix sums, the ranges of adjacent terms that sum to the total in 90% of the complete rows.

    Args:
        terms: Shape (term_count, row_count).
        totals: Shape (row_count,).

    Returns:
        Half-open (start, end) term indices, shape (range_count, 2), sorted by mismatch count and then by length.
    """
    padding = [(1, 0), (0, 0)]
    prefix_sums = np.cumsum(np.pad(np.nan_to_num(terms), padding), 0)
    prefix_missing_counts = np.cumsum(np.pad(np.isnan(terms), padding), 0)
    scored_ranges = []
    for length in range(2, min(MAX_SUM_TERM_COUNT, len(terms)) + 1):
        is_complete = (prefix_missing_counts[length:] == prefix_missing_counts[:-length]) & ~np.isnan(totals)
        is_equal = np.abs(prefix_sums[length:] - prefix_sums[:-length] - totals) < _SUM_TOLERANCE
        complete_counts = is_complete.sum(1)
        match_counts = (is_complete & is_equal).sum(1)
        for start in np.flatnonzero((match_counts >= 0.9 * complete_counts) & (match_counts >= _MIN_MATCH_COUNT)):
            scored_ranges.append((complete_counts[start] - match_counts[start], length, start))
    return np.array([(start, start + length) for _, length, start in sorted(scored_ranges)]).reshape(-1, 2)


def mine_order_constraints(miner: ConstraintMiner) -> None:
    """Add to `miner` the inequalities between two columns, except those implied by transitivity.

    An inequality between numeric columns is accepted only if independent columns would often violate it. One between
    dates is accepted whenever enough rows support it.
    """
    date_candidates = _find_date_order_candidates(miner)
    numeric_columns = _get_numeric_columns(miner)
    max_numeric_count = MAX_ORDER_CANDIDATE_COUNT - len(date_candidates)
    numeric_candidates = _find_numeric_order_candidates(miner, numeric_columns, max_numeric_count)
    candidates = dict.fromkeys([*date_candidates, *numeric_candidates])
    presence_masks = {name: miner.sampled_table.is_present(name) for pair in candidates for name in pair}

    def find_intermediate_columns(pair: tuple[str, str], pairs: Container[tuple[str, str]]) -> list[str]:
        return [name for name in presence_masks if (pair[0], name) in pairs and (name, pair[1]) in pairs]

    valid_pairs: set[tuple[str, str]] = set()
    # Pairs with the fewest intermediate columns are tested first, so that implied pairs can be omitted.
    for pair in sorted(candidates, key=lambda pair: len(find_intermediate_columns(pair, candidates))):
        is_complete = presence_masks[pair[0]] & presence_masks[pair[1]]
        constraint = OrderConstraint(columns=list(pair))
        if any(presence_masks[name][is_complete].all() for name in find_intermediate_columns(pair, valid_pairs)):
            is_valid = True
        elif pair in date_candidates:
            tolerated_count = int(miner.sample_size >= _MIN_ROW_COUNT_FOR_DATE_VIOLATION)
            is_valid = miner.evaluate_candidate(constraint, 1, date_candidates[pair], tolerated_count)
        else:
            is_valid = miner.evaluate_candidate(constraint, len(numeric_columns) ** 2)
        if is_valid:
            valid_pairs.add(pair)


def _find_date_order_candidates(miner: ConstraintMiner) -> dict[tuple[str, str], float]:
    """Return the expected violation count of each (earlier, later) pair of date columns that is almost always valid."""
    sample = miner.sampled_table
    candidates: dict[tuple[str, str], float] = {}
    for earlier, later in permutations(miner.date_columns, 2):
        overlap_count = int((~np.isnan(sample.get_numbers(earlier) + sample.get_numbers(later))).sum())
        if (later, earlier) in candidates or overlap_count < _MIN_DATE_PAIR_ROW_COUNT:
            continue
        violation_count = OrderConstraint(columns=[earlier, later]).find_violations(sample).sum()
        reverse_violation_count = OrderConstraint(columns=[later, earlier]).find_violations(sample).sum()
        violation_limit = max(0.01 * overlap_count, int(overlap_count >= _MIN_ROW_COUNT_FOR_DATE_VIOLATION))
        if violation_count <= min(reverse_violation_count, violation_limit):
            candidates[earlier, later] = max(overlap_count / 2, 20)
    return candidates


def _find_numeric_order_candidates(
    miner: ConstraintMiner, column_names: list[str], max_candidate_count: int
) -> list[tuple[str, str]]:
    """Return (lower, upper) pairs of `column_names` with far fewer violations than after a row permutation."""
    values = _stack_numeric_columns(miner.get_subsample(_ORDER_SUBSAMPLE_SIZE), column_names)
    values = values.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
    permuted_values = np.roll(values, values.shape[1] // 2, axis=1)
    candidates: list[tuple[str, str]] = []
    for lower_index, lower in enumerate(column_names):
        violation_counts = (values[lower_index] > values).sum(1)
        expected_counts = (values[lower_index] > permuted_values).sum(1)
        for upper_index in np.flatnonzero((violation_counts <= 0.04 * expected_counts) & (expected_counts >= 5)):
            upper = column_names[upper_index]
            if len(candidates) < max_candidate_count and upper != lower and (upper, lower) not in candidates:
                candidates.append((lower, upper))
    return candidates
