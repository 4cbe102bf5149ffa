"""Kaplan-Meier curves of the training and synthetic rows, on a time grid that meets the disclosure threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from scoehr.metrics.data.analysis import Analysis
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.schema.patient_groups import count_distinct_patients

MAX_STRATUM_COUNT = 4
_MIN_STEPS_PER_STRATUM = 4
"""A stratum needs the events for this many steps, because the stratum with the fewest determines the grid."""


@dataclass(frozen=True)
class _Stratification:
    """A partition of the rows by the levels of one column."""

    column_index: int
    stratum_by_code: np.ndarray
    names: list[str]

    @classmethod
    def from_events(cls, event_rows: EncodedTable, column_index: int, min_patient_count: int) -> Self | None:
        """Return the strata of a column, or None unless two have `min_patient_count` patients in `event_rows`.

        Every level is in a stratum. Otherwise the overall curve minus the strata would disclose the remainder.
        """
        column = event_rows.columns[column_index]
        if column.scaler or column.type_name == "pseudonym":
            return None
        codes = event_rows.codes[column_index].astype(int)
        patient_counts = count_distinct_patients(codes, event_rows.patient_ids, len(column.code_frequencies))
        level_codes = np.flatnonzero(patient_counts[: column.other_code] >= min_patient_count)[:MAX_STRATUM_COUNT]
        names = [f"{column.name} = {column.get_label(code)}" for code in level_codes.tolist()]
        is_remainder = ~np.isin(np.arange(len(patient_counts)), level_codes)
        if len(np.unique(event_rows.patient_ids[is_remainder[codes]])) >= min_patient_count:
            names.append(f"{column.name} = {column.get_label(column.other_code)}")
        elif names and column.code_frequencies[is_remainder].any():
            names[-1] += " or other"
        if len(names) < 2:
            return None
        stratum_by_code = np.full(len(patient_counts), len(names) - 1)
        stratum_by_code[level_codes] = np.arange(len(level_codes))
        return cls(column_index, stratum_by_code, names)

    def assign_strata(self, table: EncodedTable) -> np.ndarray:
        return self.stratum_by_code[table.codes[self.column_index]]


def compare_survival_curves(
    analysis: Analysis,
    covariate_indices: Sequence[int],
    train: EncodedTable,
    synthetic: EncodedTable,
    min_patient_count: int,
) -> dict[str, Any]:
    """Return the grid as `times`, and the `curves`: for all rows, and then by the first categorical covariate.

    Args:
        analysis: The event and the follow-up time.
        covariate_indices: The candidates for the stratification.
        train: The training rows, which determine the grid and the strata.
        synthetic: The synthetic rows.
        min_patient_count: Each step of a training curve has no events or this many patients' events, and this many
            patients remain at risk after it.
    """
    time_index = analysis.time_index
    assert time_index is not None
    train, train_events = analysis.extract_outcomes(train)
    synthetic, synthetic_events = analysis.extract_outcomes(synthetic)
    event_rows = train.take_rows(np.flatnonzero(train_events))
    candidates = (
        _Stratification.from_events(event_rows, column_index, _MIN_STEPS_PER_STRATUM * min_patient_count)
        for column_index in covariate_indices
    )
    stratification = next(filter(None, candidates), None)
    train_strata = stratification.assign_strata(train) if stratification else np.zeros(len(train), int)
    grid = _build_time_grid(train, time_index, train_events == 1, train_strata, min_patient_count)
    if len(grid) < 2:
        raise UndefinedMetricError("too few patients have an event to draw a curve")

    names = ["All rows", *(stratification.names if stratification else ())]
    curves: list[dict[str, Any]] = [{"name": name} for name in names]
    for group, table, events in (("train", train, train_events), ("synthetic", synthetic, synthetic_events)):
        times = table.get_numbers(time_index)
        row_masks = [np.ones(len(table), bool)]
        if stratification:
            strata = stratification.assign_strata(table)
            row_masks += [strata == stratum for stratum in range(len(stratification.names))]
        for curve, row_mask in zip(curves, row_masks, strict=True):
            curve[group] = _estimate_survival(times[row_mask], events[row_mask], grid)
    return {"time": train.columns[time_index].name, "times": grid, "curves": curves}


def _build_time_grid(
    train: EncodedTable, time_index: int, is_event: np.ndarray, strata: np.ndarray, min_patient_count: int
) -> np.ndarray:
    """Return the round times at which every stratum meets the threshold. All curves share them."""
    scaler = train.columns[time_index].scaler
    assert scaler is not None
    edges = scaler.bin_edges
    times = train.get_numbers(time_index)
    stratum_count = strata.max(initial=0) + 1

    def count_by_stratum(row_mask: np.ndarray) -> np.ndarray:
        return count_distinct_patients(strata[row_mask], train.patient_ids[row_mask], stratum_count)

    grid: list[float] = []
    for time in np.union1d(edges, (edges + np.append(0, edges)[:-1]) / 2):
        if count_by_stratum(times > time).min() < min_patient_count:
            break
        event_counts = count_by_stratum(is_event & (times <= time) & (times > max(grid, default=-1)))
        if time > 0 and ((event_counts == 0) | (event_counts >= min_patient_count)).all():
            grid.append(time)
    return np.array(grid)


def _estimate_survival(times: np.ndarray, events: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the Kaplan-Meier estimate at each time of `grid`. It is NaN after the end of follow-up."""
    from statsmodels.duration.survfunc import SurvfuncRight  # statsmodels is slow to import

    probabilities = np.ones(len(grid))
    if events.any():
        curve = SurvfuncRight(times, events)
        probabilities = np.append(1, curve.surv_prob)[np.searchsorted(curve.surv_times, grid, "right")]
    return np.where((grid <= times.max(initial=-1)) | (probabilities == 0), probabilities, np.nan)
