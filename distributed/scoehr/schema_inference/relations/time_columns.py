"""Find the time column of a child table, and the columns of its parent that bound it."""

import re
from collections.abc import Collection
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.parsed_column import get_value_dtype, is_string_dtype
from scoehr.schema.column_types import DateType, OrderedType
from scoehr.schema.database_schema import TimeKind, TimeSpec
from scoehr.schema.event_times import parse_times
from scoehr.schema.parsed_table import SECONDS_PER_DAY
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.relations.key_columns import NO_ROW

MAX_OUTSIDE_FRACTION = 0.02
"""A column of the parent bounds a child's time if at most this fraction of the rows lie beyond it."""
MIN_BOUND_PRESENT_FRACTION = 0.9
_MIN_PRESENT_FRACTION = 0.5
_MIN_SECONDARY_CORRELATION = 0.3
_OFFSET_NAME_PATTERN = r"offset$|(^|_)(t|tstart|time|(day|minute|min|hour|hr|week|month|second)s?)($|_(since|from))"
_DURATION_NAME_PATTERN = r"length|duration|supply|birth|(^|_)(los|age|dob|per)(_|$)"
_SECONDARY_NAME_PATTERN = r"stop|store|enter|disch|death|out_?time|(^|_)end|end_?(date|time)|endtc"
_BOUND_NAME_PATTERN = r"offset|time|day|minute|hour|week|month|follow|length|duration|start|end|(^|_)los(_|$)"


def find_time_column(table: pa.Table, schema: Schema, excluded_columns: Collection[str] = ()) -> TimeSpec | None:
    """Return the column that most plausibly holds the time of each row, without bounds, or None.

    Args:
        table: The real rows.
        schema: The complete schema of `table`.
        excluded_columns: Columns that are not considered.
    """
    ranked_specs = []
    for name, column_type in schema.columns.items():
        normalized_name = normalize_column_name(name)
        if name in excluded_columns or re.search(_DURATION_NAME_PATTERN, normalized_name):
            continue
        kind = _get_time_kind(table, schema, name)
        if kind is None or (kind == "offset" and not re.search(_OFFSET_NAME_PATTERN, normalized_name)):
            continue
        present_fraction = np.isfinite(parse_times(table[name], column_type, kind)).mean()
        if present_fraction >= _MIN_PRESENT_FRACTION:
            is_primary = not re.search(_SECONDARY_NAME_PATTERN, normalized_name)
            resolution = column_type.unit_seconds if isinstance(column_type, DateType) else np.inf
            ranked_specs.append(((is_primary, round(present_fraction, 1), -resolution), name, kind))
    if not ranked_specs:
        return None
    _, name, kind = max(ranked_specs, key=lambda entry: entry[0])
    return TimeSpec(column=name, kind=kind)


def find_secondary_time_columns(table: pa.Table, schema: Schema, time_spec: TimeSpec) -> list[str]:
    """Return the other columns of `table`, with its complete `schema`, that hold times on the axis of `time_spec`."""
    assert time_spec.kind
    times = pd.Series(parse_times(table[time_spec.column], schema.columns[time_spec.column], time_spec.kind))
    names = []
    for name, column_type in schema.columns.items():
        if name == time_spec.column or _get_time_kind(table, schema, name) != time_spec.kind:
            continue
        normalized_name = normalize_column_name(name)
        if re.search(_DURATION_NAME_PATTERN, normalized_name):
            continue
        if time_spec.kind == "offset":
            if not re.search(f"{_OFFSET_NAME_PATTERN}|^t?(stop|end)$", normalized_name):
                continue
            ranks = pd.DataFrame({"time": times, "other": parse_times(table[name], column_type, "offset")}).rank()
            if not ranks.corr().iloc[0, 1] >= _MIN_SECONDARY_CORRELATION:
                continue
        names.append(name)
    return names


def complete_time_spec(
    time_spec: TimeSpec,
    table: pa.Table,
    schema: Schema,
    parent_table: pa.Table,
    parent_schema: Schema,
    parent_indices: np.ndarray,
) -> TimeSpec:
    """Infer the kind and the bounds that `time_spec` omits.

    Args:
        time_spec: The declared or detected time column.
        table: The child's rows.
        schema: The child's complete schema.
        parent_table: The owning parent's rows.
        parent_schema: The parent's complete schema.
        parent_indices: Each child row's row in `parent_table`, or `NO_ROW`, shape (row_count,).

    Raises:
        ScoehrError: If `time_spec` names a column that is absent or holds no times.
    """
    require_columns([time_spec.column], schema.columns, "The schema's `time`")
    declared_bounds = [name for name in (time_spec.start, time_spec.end) if name]
    require_columns(declared_bounds, parent_schema.columns, "The schema's `time`, for the parent table,")
    kind = _get_time_kind(table, schema, time_spec.column)
    if kind is None or time_spec.kind not in (None, kind):
        raise ScoehrError(f"The schema's `time` column {time_spec.column!r} holds no {time_spec.kind or 'time'}s.")
    column_type = schema.columns[time_spec.column]
    times = parse_times(table[time_spec.column], column_type, kind)
    is_usable = np.isfinite(times) & (parent_indices != NO_ROW)
    times = times[is_usable]
    rows = parent_indices[is_usable]
    shuffled_rows = np.random.default_rng(0).permutation(len(parent_table))[rows]
    gaps: dict[int, dict[str, float]] = {1: {}, -1: {}}
    for name, bound_type in parent_schema.columns.items():
        if not len(times) or not is_bound_candidate(parent_table, parent_schema, name, kind):
            continue
        bounds = parse_times(parent_table[name], bound_type, kind)
        if np.isfinite(bounds[rows]).mean() < MIN_BOUND_PRESENT_FRACTION:
            continue
        has_day_unit = any(isinstance(each, DateType) and each.unit == "day" for each in (column_type, bound_type))
        compared_times = times - times % SECONDS_PER_DAY if has_day_unit else times
        bounds = bounds - bounds % SECONDS_PER_DAY if has_day_unit else bounds
        for sign, gap_by_column in gaps.items():
            distances = sign * (compared_times - bounds[rows])
            outside_fraction = (distances < 0).mean()
            chance_fraction = (sign * (compared_times - bounds[shuffled_rows]) < 0).mean()
            if is_bound_significant(outside_fraction, chance_fraction):
                gap_by_column[name] = float(np.nanmean(distances))
    return TimeSpec(
        column=time_spec.column,
        kind=kind,
        start=_select_bound(gaps[1]) if time_spec.start is None else time_spec.start,
        end=_select_bound(gaps[-1]) if time_spec.end is None else time_spec.end,
    )


def is_bound_candidate(table: pa.Table, schema: Schema, name: str, kind: TimeKind) -> bool:
    """Return whether the column `name` of `table`, with its complete `schema`, may bound times of `kind`."""
    if kind == "offset" and not re.search(_BOUND_NAME_PATTERN, normalize_column_name(name)):
        return False
    return _get_time_kind(table, schema, name) == kind


def is_bound_significant(outside_fraction: float, chance_fraction: float) -> bool:
    """Return whether a column bounds times, of which `outside_fraction` exceed it, and `chance_fraction` if shuffled.

    A column that also bounds the rows of other parents, such as one in another unit, is no evidence.
    """
    return outside_fraction <= MAX_OUTSIDE_FRACTION and chance_fraction > 2 * outside_fraction + 0.01


def _select_bound(gap_by_column: dict[str, float]) -> str | Literal[False]:
    return min(gap_by_column, key=gap_by_column.__getitem__) if gap_by_column else False


def _get_time_kind(table: pa.Table, schema: Schema, name: str) -> TimeKind | None:
    column_type = schema.columns[name]
    if isinstance(column_type, DateType) and not column_type.is_time_of_day:
        return "date"
    if is_string_dtype(get_value_dtype(table[name].type)):
        seconds = parse_times(table[name], column_type, "elapsed")
        if np.isfinite(seconds).mean() >= _MIN_PRESENT_FRACTION and np.nanmax(seconds) >= SECONDS_PER_DAY:
            return "elapsed"
    return "offset" if isinstance(column_type, OrderedType) and not isinstance(column_type, DateType) else None
