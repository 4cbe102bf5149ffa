"""Detect dates that are stored as numbers: digit strings such as 20200131, and offsets from an epoch."""

from itertools import combinations

import numpy as np
import pyarrow as pa

from scoehr.schema.column_types import AnyColumnType, ContinuousType, DateType
from scoehr.schema.column_types.numeric_dates import find_digit_formats, find_epoch, get_digit_width
from scoehr.schema_inference.column_types.profile import ColumnProfile, format_reason

_DATE_NAME_PATTERN = (
    r"(?<!candi)(?<!man)(?<!vali)(date|datum|datetime|timestamp|dttm|dtm)\d*(_|$)"
    r"|(^|_)(date|fecha|(dt|dat|do[abds]|ts)\d*(_|$))"
)
_BIRTH_NAME_PATTERN = r"(^|_)(birth|birthday|born)$"
_EVENT_NAME_PATTERN = (
    r"(^|_)(admit|admitted|admission|discharged?|death|died|onset|enrolled|diagnosed|visit|seen"
    r"|start|end|stop|month|period|ym|yyyymm)(_|$)|_(at|on)$|^data_"
)
_QUANTITY_NAME_PATTERN = (
    r"(^|_)(id|key|no|nr|nbr|num|number|code|zip|costs?|charges?|amount|fee|price|total|count|weight|income|salary"
    r"|age|days|hours|minutes|seconds|offset)(_|$)"
)
_MIN_UNNAMED_DISTINCT_VALUES = 6
_MIN_LINKED_ROWS = 20
_MAX_COMPARED_ROWS = 5_000
_RECENT_EXCEL_SERIAL_RANGE = (29_221, 54_789)
"""The Excel serial numbers of 1980-01-01 and 2050-01-01."""
_MIN_NUMERIC_DATE = 1e4
"""A column whose maximum is below this value is not tested for dates."""


def detect_numeric_date(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `DateType` if `profile` has digits in a date format, or epoch offsets and a name that suggests a date."""
    is_number = ~np.isnan(profile.numeric_values)
    if (
        profile.value_counts[is_number].sum() < 0.9 * profile.value_counts.sum()
        or np.nanmax(profile.numeric_values) < _MIN_NUMERIC_DATE
        or profile.variable_metadata.coded
    ):
        return None
    has_quantity_name = profile.matches_name(_QUANTITY_NAME_PATTERN)
    has_temporal_name = not has_quantity_name and profile.matches_name(
        f"{_DATE_NAME_PATTERN}|{_BIRTH_NAME_PATTERN}|{_EVENT_NAME_PATTERN}"
    )
    formats = find_digit_formats(profile.numeric_values, profile.value_counts)
    if formats and (
        has_temporal_name or _is_conclusive_date_format(formats[0], profile.cardinality, has_quantity_name)
    ):
        return DateType(why="digits match a date format", format=formats[0] if len(formats) == 1 else None)
    epoch = None if has_quantity_name else find_epoch(profile.numeric_values)
    if epoch and profile.matches_name(_DATE_NAME_PATTERN):
        return DateType(why="column name indicates a date, and the values are serial dates", format=epoch)
    if epoch and _suggests_serial_dates(profile, epoch):
        reason = format_reason("column name indicates an event, and the values resemble serial dates")
        return DateType(why=reason, format=epoch)
    return None


def _suggests_serial_dates(profile: ColumnProfile, epoch: str) -> bool:
    """Return whether a column whose name has no word for date contains offsets from `epoch`.

    A column named `visit` may instead contain sequential identifiers.
    """
    if epoch != "excel":
        return profile.matches_name(r"time(_|$)|epoch|ed_(at|on)$")
    low, high = np.nanquantile(profile.numeric_values, [0.1, 0.9])
    if profile.is_integer_valued and profile.distinct_fraction > 0.99 and high - low < 2 * profile.cardinality:
        return False
    has_recent_events = _is_recent_serial_range(low, high) and profile.matches_name(_EVENT_NAME_PATTERN)
    return has_recent_events or profile.matches_name(_BIRTH_NAME_PATTERN)


def _is_recent_serial_range(low: float, high: float) -> bool:
    return _RECENT_EXCEL_SERIAL_RANGE[0] <= low and high <= _RECENT_EXCEL_SERIAL_RANGE[1]


def _is_conclusive_date_format(date_format: str, distinct_count: int, has_quantity_name: bool) -> bool:
    """Return whether matching `date_format` is sufficient evidence of a date, without a date-like column name."""
    if date_format.startswith("%Y%m%d") and date_format != "%Y%m%d%H":
        return True
    if "%y" in date_format or distinct_count < _MIN_UNNAMED_DISTINCT_VALUES:
        return False
    return (get_digit_width(date_format) or 0) > len("YYYYMM") or not has_quantity_name


def infer_paired_serial_dates(table: pa.Table, column_types: dict[str, AnyColumnType]) -> dict[str, AnyColumnType]:
    """Convert to `DateType` each inferred continuous column that forms an interval with another Excel serial column.

    Args:
        table: The real data. Only the first `_MAX_COMPARED_ROWS` rows are compared.
        column_types: The type of each column.

    Returns:
        The updated type of each column.
    """
    table = table.slice(0, _MAX_COMPARED_ROWS)
    serials_by_column = {}
    for name, column_type in column_types.items():
        if isinstance(column_type, ContinuousType) and column_type.why:
            serials = _parse_recent_excel_serials(table[name], column_type)
            if serials is not None:
                serials_by_column[name] = serials
    if not serials_by_column:
        return column_types
    candidate_columns = set(serials_by_column)
    for name, column_type in column_types.items():
        if isinstance(column_type, DateType) and column_type.format == "excel":
            serials_by_column[name] = ContinuousType().parse_column(table[name]).to_numbers()
    paired_columns: set[str] = set()
    for first_name, second_name in combinations(serials_by_column, 2):
        if _is_date_interval(serials_by_column[first_name], serials_by_column[second_name]):
            paired_columns.update((first_name, second_name))
    reason = format_reason("recent Excel serial dates, close to those of another column")
    return column_types | dict.fromkeys(paired_columns & candidate_columns, DateType(why=reason, format="excel"))


def _parse_recent_excel_serials(column: pa.ChunkedArray, column_type: ContinuousType) -> np.ndarray | None:
    """Return the values, shape (row_count,), if all are in `_RECENT_EXCEL_SERIAL_RANGE`."""
    if pa.types.is_temporal(column.type):
        return None
    # The first value rejects most columns without parsing them.
    first_value = column.drop_null().slice(0, 1).combine_chunks()
    if not np.any(column_type.to_numbers(first_value) >= _RECENT_EXCEL_SERIAL_RANGE[0]):
        return None
    serials = column_type.parse_column(column).to_numbers()
    return serials if _is_recent_serial_range(np.nanmin(serials), np.nanmax(serials)) else None


def _is_date_interval(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the difference of two columns has a consistent sign, and varies far less than they do."""
    differences = (second - first)[~np.isnan(first + second)]
    if len(differences) < _MIN_LINKED_ROWS or min(np.mean(differences < 0), np.mean(differences > 0)) > 0.01:
        return False
    return bool(0 < np.std(differences) < 0.5 * np.nanstd(first))
