"""Detect a long table, in which one column names an item and others hold that item's value."""

import math
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import factorize_column
from scoehr.schema.column_types import CategoryType, CountType, DateType, IdentifierType, OrderedType
from scoehr.schema.database_schema import LongFormat
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.relations.key_columns import is_scalar_column
from scoehr.schema_inference.relations.time_columns import find_time_column

_MAX_SAMPLE_ROW_COUNT = 200_000
_MIN_ROWS_PER_ENTITY = 1.5
_MIN_ROWS_PER_ITEM = 5
_MIN_PANEL_FRACTION = 0.3
"""The minimum fraction of rows that share their entity and time with another item, as evidence of panels."""
_MIN_EXPLAINED_VARIANCE = 0.5
_MIN_NAMED_EXPLAINED_VARIANCE = 0.1
_MAX_UNNAMED_VALUE_COLUMNS = 3
"""A table with more numeric columns is wide, unless the column names indicate an item and a value."""
_MIN_DETERMINED_FRACTION = 0.98
_MAX_VALUE_MODE_FRACTION = 0.9
_VALUE_NAME_PATTERN = r"value|result$|stres[nc]$|orres$|(^|_)(val|aval|reading|answer|response|measurement)$"
_ITEM_NAME_PATTERN = (
    r"item|test|param|analyte|variable|component|loinc|question|labname|label|(?<!type_)(?<!unit_)(?<!as_)concept"
    r"|(^|_)(lab|measure|measurement|vital|attribute|metric|code|name)(_|$)"
)


def detect_long_table(table: pa.Table, schema: Schema) -> LongFormat | None:
    """Return the layout of a single `table` with the complete `schema` if it is long, and otherwise None."""
    patient_ids = schema.compute_patient_ids(table)
    if patient_ids is None or len(table) < _MIN_ROWS_PER_ENTITY * len(np.unique(patient_ids)):
        return None
    time_spec = find_time_column(table, schema)
    return infer_long_format(table, schema, patient_ids, time_spec.column if time_spec else None)


def infer_long_format(
    table: pa.Table, schema: Schema, entity_ids: np.ndarray, time_column: str | None
) -> LongFormat | None:
    """Return the layout of `table` if it is long, and otherwise None.

    The item must explain much of the variance of the value's ranks. In addition, either rows with one entity and time
    have different items, or the column names indicate an item and a value.

    Args:
        table: The real rows.
        schema: The complete schema of `table`.
        entity_ids: Each row's patient or parent row, shape (row_count,).
        time_column: The column with each row's time, if any.
    """
    entity_codes, entities = pd.factorize(entity_ids)
    if len(table) < _MIN_ROWS_PER_ENTITY * len(entities):
        return None
    is_sampled = entity_codes % math.ceil(len(table) / _MAX_SAMPLE_ROW_COUNT) == 0
    table = table.filter(is_sampled)
    panels = entity_codes[is_sampled]
    if time_column:
        panels = _combine_codes(panels, factorize_column(table[time_column])[1])
    codes = {}
    numbers = {}
    for name, column_type in schema.columns.items():
        if name == time_column or isinstance(column_type, IdentifierType) or not is_scalar_column(table[name]):
            continue
        values, codes[name] = factorize_column(table[name])
        is_quantity = isinstance(column_type, OrderedType) or _matches_name(_VALUE_NAME_PATTERN, name)
        if is_quantity and not isinstance(column_type, DateType):
            numbers[name] = coerce_to_floats(values)[codes[name]]
    numbers = {name: column for name, column in numbers.items() if np.isfinite(column).mean() > 0.2}
    ranked_pairs = []
    for item, item_codes in codes.items():
        has_item_name = _matches_name(_ITEM_NAME_PATTERN, item) and not _matches_name(_VALUE_NAME_PATTERN, item)
        item_count = len(np.unique(item_codes))
        if not (has_item_name or isinstance(schema.columns[item], CategoryType | CountType)):
            continue
        if not 2 <= item_count <= len(table) / _MIN_ROWS_PER_ITEM:
            continue
        panel_fraction = _compute_panel_fraction(panels, item_codes)
        has_panels = panel_fraction >= _MIN_PANEL_FRACTION
        for value in numbers:
            has_value_name = _matches_name(_VALUE_NAME_PATTERN, value)
            if has_item_name and has_value_name:
                threshold = -np.inf if has_panels else _MIN_NAMED_EXPLAINED_VARIANCE
            elif has_panels and time_column and len(numbers) <= _MAX_UNNAMED_VALUE_COLUMNS and value != item:
                threshold = _MIN_EXPLAINED_VARIANCE
            else:
                continue
            if _compute_mode_fraction(item_codes, codes[value]) > _MAX_VALUE_MODE_FRACTION:
                continue
            explained_variance = _compute_explained_variance(item_codes, numbers[value])
            if explained_variance >= threshold:
                is_numeric = isinstance(schema.columns[value], OrderedType)
                rank = (has_value_name, has_item_name, round(panel_fraction, 1), is_numeric, explained_variance)
                ranked_pairs.append((rank, item, value))
    if not ranked_pairs:
        return None
    _, item, value = max(ranked_pairs, key=lambda entry: entry[0])
    return _assign_columns(item, value, codes, panels)


def _assign_columns(item: str, value: str, codes: dict[str, np.ndarray], panels: np.ndarray) -> LongFormat:
    """Classify the remaining columns. Those that are constant within a panel describe the panel and are not listed."""
    values = [value]
    attributes = []
    for name, column_codes in codes.items():
        if name in (item, value) or np.ptp(column_codes) == 0:
            continue
        # Relative to the column's own mode, so that a rare flag does not count as determined by the item.
        unexplained_fraction = 1 - _compute_mode_fraction(codes[item], column_codes)
        varying_fraction = 1 - np.bincount(column_codes).max() / len(column_codes)
        varies_in_panels = 1 - _compute_mode_fraction(panels, column_codes) > 0.02 * varying_fraction
        if unexplained_fraction <= (1 - _MIN_DETERMINED_FRACTION) * varying_fraction:
            attributes.append(name)
        elif varies_in_panels or _matches_name(f"{_VALUE_NAME_PATTERN}|flag|unit|range", name):
            values.append(name)
    return LongFormat(item=item, values=values, attributes=attributes)


def _matches_name(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, normalize_column_name(name)))


def _combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.factorize(first.astype(np.int64) * (int(second.max()) + 1) + second)[0]


def _compute_panel_fraction(panels: np.ndarray, item_codes: np.ndarray) -> float:
    """Return the fraction of rows whose item occurs once in a panel of several rows."""
    cells = _combine_codes(panels, item_codes)
    return float(np.mean((np.bincount(panels)[panels] > 1) & (np.bincount(cells)[cells] == 1)))


def _compute_mode_fraction(groups: np.ndarray, codes: np.ndarray) -> float:
    """Return the fraction of rows that have the most frequent code of their group."""
    cells = _combine_codes(groups, codes)
    mode_counts = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(mode_counts, groups, np.bincount(cells)[cells])
    return float(mode_counts.sum() / len(groups))


def _compute_explained_variance(groups: np.ndarray, numbers: np.ndarray) -> float:
    """Return the adjusted fraction of the variance of the ranks of `numbers` that `groups` explain."""
    is_number = np.isfinite(numbers)
    ranks = pd.Series(numbers[is_number]).rank()
    grouped_ranks = ranks.groupby(groups[is_number])
    residual_sum = ((ranks - grouped_ranks.transform("mean")) ** 2).sum()
    degrees_of_freedom = len(ranks) - grouped_ranks.ngroups
    return float(1 - residual_sum / degrees_of_freedom / ranks.var()) if degrees_of_freedom and ranks.var() else 0.0
