"""Fit the date transforms: select the root date, which is encoded absolutely, and the anchors of the other dates."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal, cast

import numpy as np
from scipy.sparse.csgraph import shortest_path

from scoehr.preprocessing.transforms.base import FitContext
from scoehr.preprocessing.transforms.date_grid import DateGridTransform, find_grid_dates
from scoehr.preprocessing.transforms.dates import PREVIOUS_VISIT, DateAnchor, DateTransform
from scoehr.schema.column_types import DateType
from scoehr.schema.column_types.time_zones import count_steps
from scoehr.schema.constraints import Constraint, ElapsedTimeConstraint, OrderConstraint
from scoehr.schema.parsed_table import SECONDS_PER_DAY, extract_date_part

MAX_ANCHOR_COUNT = 3
_MAX_QUANTILE_SAMPLE_ROWS = 20_000
_MIN_RELATIVE_COMPLETENESS = 0.8
"""A date is deferred while it is present in fewer rows than this fraction of the most complete remaining date's."""
_MAX_ORDERED_SPREAD_RATIO = 1.25
_MAX_UNORDERED_SPREAD_RATIO = 0.8
"""The limits on an offset's spread, relative to the date's own, with and without an order constraint on the pair."""
_MAX_ROOT_SPREAD_RATIO = 1.5
_MIN_CONSTANT_OFFSET_FRACTION = 0.9
_HEAPED_DAY_COUNT = 3
_MIN_HEAPED_FRACTION = 0.6
_MIN_HEAPED_SPREAD_SECONDS = 60 * SECONDS_PER_DAY
_WEEK_SUPPORT_MULTIPLIER = 12
_MAX_DISCRETE_YEAR_COUNT = 24
_MAX_DISCRETE_OFFSET_COUNT = 24
_MIN_DISCRETE_OFFSET_FRACTION = 0.8
_MIN_WEEKDAY_OFFSET_SECONDS = 14 * SECONDS_PER_DAY
"""The median offset from which a date may be shifted by a few days to match a separately modeled weekday."""


def fit_date_transforms(context: FitContext, constraints: Sequence[Constraint]) -> list[DateTransform]:
    """Fit a transform for each date column that has minimum support.

    Dates are added greedily, as in Prim's algorithm: the next one is the date whose offset from an already added date
    has the smallest spread.

    Args:
        context: The real rows.
        constraints: The schema's constraints. Order and elapsed-time constraints link dates.

    Returns:
        The transforms, each after those of its anchors.
    """
    table = context.table
    date_types = {
        name: column_type for name, column_type in table.column_types.items() if isinstance(column_type, DateType)
    }
    timestamps = {name: table.get_numbers(name) for name in date_types}
    timestamps = {name: values for name, values in timestamps.items() if context.has_minimum_support(~np.isnan(values))}
    offset_signs = _infer_offset_signs(list(timestamps), constraints)
    grids = {name: find_grid_dates(name, date_types[name], context) for name in timestamps}
    # An offset in grid points keeps a date on its grid. One in days would move a heaped date off its day of the month.
    heaped_columns = {
        name
        for name in timestamps
        if not (grids[name] or date_types[name].precision) and _has_date_heaping(timestamps[name])
    }
    offset_spreads = _find_anchor_candidates(context, timestamps, offset_signs, constraints, heaped_columns)

    transforms: dict[str, DateTransform] = {}
    visit_date_columns = [name for name in table.previous_visit_bounds if name in timestamps]
    for name in visit_date_columns:
        anchor_signs = {} if name in heaped_columns else {PREVIOUS_VISIT: 1}
        visit_timestamps = timestamps | {PREVIOUS_VISIT: table.get_previous_visit_bound(name)}
        transforms[name] = _fit_date_transform(
            name, date_types[name].unit_seconds, anchor_signs, visit_timestamps, context
        )
    while remaining_columns := [name for name in timestamps if name not in transforms]:
        # A date that is often missing is a poor anchor, so the more complete dates are added first.
        completeness = {name: np.mean(~np.isnan(timestamps[name])) for name in remaining_columns}
        min_completeness = _MIN_RELATIVE_COMPLETENESS * max(completeness.values())
        candidates = [name for name in remaining_columns if completeness[name] >= min_completeness]
        edges = [
            (offset_spreads[name, anchor], name)
            for name in candidates
            for anchor in transforms
            if (name, anchor) in offset_spreads
        ]
        name = min(edges)[1] if edges else _select_root_date(candidates, timestamps, date_types)
        anchors = [anchor for anchor in transforms if (name, anchor) in offset_spreads]
        anchors.sort(key=lambda anchor: offset_spreads[name, anchor])
        anchor_signs = {anchor: offset_signs.get((anchor, name), 0) for anchor in anchors}
        transforms[name] = _fit_date_transform(name, date_types[name].unit_seconds, anchor_signs, timestamps, context)
    return [
        _convert_to_grid_transform(transform, grids[name], date_types[name]) for name, transform in transforms.items()
    ]


def _convert_to_grid_transform(
    transform: DateTransform, grid_seconds: list[float], date_type: DateType
) -> DateTransform:
    """Return `transform` as a `DateGridTransform` if its column has few distinct dates or a `precision`."""
    if not grid_seconds and not date_type.precision:
        return transform
    fields = transform.model_dump(exclude={"step"}) | {
        "grid_seconds": grid_seconds,
        "precision": date_type.precision,
        "has_weekday_feature": False,
    }
    if grid_seconds:
        fields["calendar_encoding"] = transform.calendar_encoding and "whole"
    return DateGridTransform.model_validate(fields)


def _compute_interdecile_range(numbers: np.ndarray) -> float:
    numbers = numbers[~np.isnan(numbers)]
    stride = 1 + len(numbers) // _MAX_QUANTILE_SAMPLE_ROWS
    first_decile, last_decile = np.quantile(numbers[::stride], [0.1, 0.9])
    return float(last_decile - first_decile)


def _compute_top_value_fraction(numbers: np.ndarray, value_count: int) -> float:
    """Return the fraction of the non-NaN `numbers` that equal one of the `value_count` most frequent values."""
    counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)[1]
    return float(np.sort(counts)[-value_count:].sum() / counts.sum())


def _has_date_heaping(timestamps: np.ndarray) -> bool:
    """Return whether the dates were coarsened to the start, middle or end of a month."""
    return (
        _compute_top_value_fraction(extract_date_part(timestamps, "day"), _HEAPED_DAY_COUNT) > _MIN_HEAPED_FRACTION
        and _compute_interdecile_range(timestamps) > _MIN_HEAPED_SPREAD_SECONDS
    )


def _infer_offset_signs(names: list[str], constraints: Sequence[Constraint]) -> dict[tuple[str, str], int]:
    """Return 1 for (a, b) and -1 for (b, a) wherever a <= b is in the transitive closure of the order constraints."""
    if not names:
        return {}
    adjacency = np.zeros((len(names), len(names)))
    for constraint in constraints:
        if isinstance(constraint, OrderConstraint) and all(name in names for name in constraint.columns):
            adjacency[names.index(constraint.columns[0]), names.index(constraint.columns[1])] = 1
    is_reachable = np.isfinite(shortest_path(adjacency))
    ordered_pairs = [(names[earlier], names[later]) for earlier, later in np.argwhere(is_reachable)]
    return {(later, earlier): -1 for earlier, later in ordered_pairs} | dict.fromkeys(ordered_pairs, 1)


def _find_anchor_candidates(
    context: FitContext,
    timestamps: dict[str, np.ndarray],
    offset_signs: dict[tuple[str, str], int],
    constraints: Sequence[Constraint],
    heaped_columns: set[str],
) -> dict[tuple[str, str], float]:
    """Return the interdecile range of the offset for each eligible pair (date, anchor)."""
    elapsed_pairs = [
        {constraint.start, constraint.end}
        for constraint in constraints
        if isinstance(constraint, ElapsedTimeConstraint)
    ]
    date_spreads = {name: _compute_interdecile_range(values) for name, values in timestamps.items()}
    offset_spreads = {}
    for pair in combinations(timestamps, 2):
        offsets = timestamps[pair[1]] - timestamps[pair[0]]
        if not context.has_minimum_support(~np.isnan(offsets)):
            continue
        offset_spread = _compute_interdecile_range(offsets)
        # The offset between two independent dates has a greater spread than either date.
        max_spread_ratio = _MAX_ORDERED_SPREAD_RATIO if pair in offset_signs else _MAX_UNORDERED_SPREAD_RATIO
        for name, anchor in (pair, pair[::-1]):
            is_related = offset_spread <= max_spread_ratio * date_spreads[name] or set(pair) in elapsed_pairs
            if is_related and (
                name not in heaped_columns or _compute_top_value_fraction(offsets, 1) > _MIN_CONSTANT_OFFSET_FRACTION
            ):
                offset_spreads[name, anchor] = offset_spread
    return offset_spreads


def _select_root_date(names: list[str], timestamps: dict[str, np.ndarray], date_types: dict[str, DateType]) -> str:
    """Return the earliest of the dates with the finest resolution and smallest spread: admission, not birth."""
    names = [name for name in names if date_types[name].unit_seconds < SECONDS_PER_DAY] or names
    spreads = {name: _compute_interdecile_range(timestamps[name]) for name in names}
    candidates = [name for name in names if spreads[name] <= _MAX_ROOT_SPREAD_RATIO * min(spreads.values())]
    return min(candidates, key=lambda name: sum(np.sum(timestamps[name] > timestamps[other]) for other in candidates))


def _select_calendar_encoding(timestamps: np.ndarray, context: FitContext) -> Literal["week", "day", "whole"] | None:
    is_present = ~np.isnan(timestamps)
    if not context.has_minimum_support(is_present):
        return None
    if _has_date_heaping(timestamps):
        return "day"
    return "week" if context.has_minimum_support(is_present, _WEEK_SUPPORT_MULTIPLIER) else "whole"


def _has_weekday_pattern(local_timestamps: np.ndarray) -> bool:
    """Return whether the L1 distance of the weekday distribution from uniform exceeds 0.1 plus sampling noise."""
    weekdays = extract_date_part(local_timestamps, "weekday")
    weekdays = weekdays[~np.isnan(weekdays)]
    frequencies = np.bincount(weekdays.astype(int), minlength=7) / len(weekdays)
    return bool(np.abs(frequencies - 1 / 7).sum() > 0.1 + 4 / np.sqrt(len(weekdays)))


def _fit_date_transform(
    name: str,
    resolution_seconds: float,
    anchor_signs: dict[str, int],
    timestamps: dict[str, np.ndarray],
    context: FitContext,
) -> DateTransform:
    """Fit the transform of the date `name`. `anchor_signs` lists its candidate anchors in order of preference."""
    unanchored_timestamps = timestamps[name]
    offsets_by_anchor: dict[str, np.ndarray] = {}
    for anchor in anchor_signs:
        offsets = unanchored_timestamps - timestamps[anchor]
        if len(offsets_by_anchor) < MAX_ANCHOR_COUNT and context.has_minimum_support(~np.isnan(offsets)):
            offsets_by_anchor[anchor] = offsets
            unanchored_timestamps = np.where(np.isnan(offsets), unanchored_timestamps, np.nan)
    primary_offsets = next(iter(offsets_by_anchor.values()), timestamps[name])
    median_offset = float(np.nanmedian(np.abs(primary_offsets)))
    anchor_types = [
        cast(DateType, context.table.column_types[anchor]) for anchor in offsets_by_anchor if anchor != PREVIOUS_VISIT
    ]
    has_time_of_day_feature = (
        resolution_seconds == SECONDS_PER_DAY
        or median_offset >= SECONDS_PER_DAY
        or any(anchor_type.unit_seconds == SECONDS_PER_DAY for anchor_type in anchor_types)
    )
    offset_unit_seconds = SECONDS_PER_DAY if has_time_of_day_feature else resolution_seconds
    anchors = []
    for anchor, offsets in offsets_by_anchor.items():
        top_fraction = _compute_top_value_fraction(
            count_steps(offsets, offset_unit_seconds), _MAX_DISCRETE_OFFSET_COUNT
        )
        anchors.append(
            DateAnchor(
                column=anchor,
                offset_sign=cast(Literal[-1, 0, 1], anchor_signs[anchor]),
                has_discrete_offsets=top_fraction > _MIN_DISCRETE_OFFSET_FRACTION,
            )
        )
    has_weekday_feature = bool(
        anchors
        and median_offset >= _MIN_WEEKDAY_OFFSET_SECONDS
        and _has_weekday_pattern(context.table.get_local_numbers(name))
        # Shifting to a weekday would distort offsets that mostly take a few fixed values.
        and _compute_top_value_fraction(primary_offsets // SECONDS_PER_DAY, 3) < 0.5
    )
    year_count = len(np.unique(extract_date_part(unanchored_timestamps, "year")))
    return DateTransform(
        column=name,
        resolution_seconds=resolution_seconds,
        anchors=anchors,
        calendar_encoding=_select_calendar_encoding(unanchored_timestamps, context),
        has_continuous_year=year_count > _MAX_DISCRETE_YEAR_COUNT,
        has_time_of_day_feature=has_time_of_day_feature,
        has_weekday_feature=has_weekday_feature,
    )
