"""Encode the pandas labels and dtypes that Arrow or the model does not support as plain types, and decode them."""

from collections.abc import Callable, Hashable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.io.file_metadata import PandasTypeMetadata, SerializedScalar

_MAX_DECIMAL128_DIGITS = 38
_MAX_DECIMAL256_DIGITS = 76
_SCALAR_TYPES: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "bool": (bool | np.bool_, "True".__eq__),
    "int": (int | np.integer, int),
    "float": (float | np.floating, float),
    "datetime": (datetime, pd.Timestamp),
    "date": (date, date.fromisoformat),
    "none": (type(None), lambda _: None),
    "str": (object, str),
}
"""The Python types of each tag, and its parser. The first match is used."""


def encode_scalar(value: Hashable) -> SerializedScalar:
    """Serialize `value` as a type tag and its text."""
    return next((tag, str(value)) for tag, (types, _) in _SCALAR_TYPES.items() if isinstance(value, types))


def decode_scalar(value: SerializedScalar) -> Any:
    """Parse a `value` that `encode_scalar` serialized."""
    tag, text = value
    return _SCALAR_TYPES[tag][1](text)


def build_integer_array(values: Sequence[int | None]) -> pa.Array:
    """Return `values` exactly, as int64 if they fit, and otherwise as decimals or text."""
    max_magnitude = max((abs(value) for value in values if value is not None), default=0)
    if max_magnitude < 2**63:
        return pa.array(values, pa.int64())
    if max_magnitude < 10**_MAX_DECIMAL128_DIGITS:
        return pa.array(values, pa.decimal128(_MAX_DECIMAL128_DIGITS))
    if max_magnitude < 10**_MAX_DECIMAL256_DIGITS:
        return pa.array(values, pa.decimal256(_MAX_DECIMAL256_DIGITS))
    return pa.array([None if value is None else str(value) for value in values])


def encode_series(series: pd.Series) -> tuple[pd.Series, PandasTypeMetadata | None]:
    """Return `series` in a dtype that can be modeled, and the metadata for `decode_series` if the dtype changed."""
    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        fill_value = encode_scalar(np.nan if pd.isna(dtype.fill_value) else dtype.fill_value)
        return series.sparse.to_dense(), PandasTypeMetadata(
            kind="sparse", dtype=str(dtype.subtype), fill_value=fill_value
        )
    if isinstance(dtype, pd.PeriodDtype):
        return series.dt.start_time, PandasTypeMetadata(kind="period", dtype=str(dtype))
    if isinstance(dtype, pd.IntervalDtype):
        categorical = series.astype("category").cat.rename_categories(str)
        return categorical, PandasTypeMetadata(kind="interval", dtype=str(dtype))
    if isinstance(dtype, pd.CategoricalDtype) and isinstance(dtype.categories, pd.IntervalIndex | pd.PeriodIndex):
        return series.cat.rename_categories(str), PandasTypeMetadata(kind="category", dtype=str(dtype.categories.dtype))
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_string_view(dtype.pyarrow_dtype):
        # Not restored, because pandas cannot compute with this dtype.
        return _wrap_array(pa.array(series).cast(pa.large_string()), series), None
    if pd.api.types.is_object_dtype(dtype) and pd.api.types.infer_dtype(series) in ("integer", "integer-na"):
        integers = build_integer_array([None if pd.isna(value) else int(value) for value in series])
        if integers.type != pa.int64():
            return _wrap_array(integers, series), PandasTypeMetadata(kind="integer")
    return series, None


def decode_series(series: pd.Series, pandas_type: PandasTypeMetadata) -> pd.Series:
    """Restore `series` to the dtype that `pandas_type` records. A label outside it, such as `(rare)`, becomes null."""
    match pandas_type.kind:
        case "sparse":
            fill_value = decode_scalar(pandas_type.fill_value or encode_scalar(np.nan))
            return series.astype(pd.SparseDtype(series.to_numpy().dtype, fill_value))
        case "period":
            return _round_to_periods(series, pd.api.types.pandas_dtype(pandas_type.dtype))
        case "interval":
            categorical = _parse_categories(series, pandas_type.dtype).array
            # As for any integers, pandas converts integer endpoints to floats if some are missing.
            return pd.Series(categorical.categories.array.take(categorical.codes, allow_fill=True), index=series.index)
        case "category":
            return _parse_categories(series, pandas_type.dtype)
        case "endpoint":  # `join_intervals` needs both columns
            return series
        case "integer":
            values = [_parse_integer(value) for value in series.astype(object)]
            return pd.Series(values, index=series.index, dtype=object)


def _wrap_array(array: pa.Array, template: pd.Series) -> pd.Series:
    return pd.Series(pd.arrays.ArrowExtensionArray(array), index=template.index)


def _parse_integer(value: Any) -> int | None:
    is_integer = isinstance(value, int | Decimal) or str(value).removeprefix("-").isdecimal()
    return int(value) if is_integer else None


def _round_to_periods(timestamps: pd.Series, dtype: pd.PeriodDtype) -> pd.Series:
    """Return the periods whose starts are nearest. Truncating would move every sampled date earlier."""
    timestamps = pd.to_datetime(timestamps, errors="coerce")
    periods = timestamps.dt.to_period(dtype.freq)
    is_nearer_next = (periods + 1).dt.start_time - timestamps < timestamps - periods.dt.start_time
    return periods.mask(is_nearer_next, periods + 1)


def _parse_categories(series: pd.Series, dtype_name: str) -> pd.Series:
    """Return `series` as a categorical whose categories are intervals or periods, in ascending order."""
    dtype = pd.api.types.pandas_dtype(dtype_name)
    series = series.astype("category")
    labels = series.cat.categories.astype(str)
    is_interval = isinstance(dtype, pd.IntervalDtype)
    labels = labels[labels.str.contains(", " if is_interval else r"^\d")]
    if is_interval:
        endpoints = [label[1:-1].split(", ") for label in labels]
        left = pd.Index([pair[0] for pair in endpoints], dtype=object).astype(dtype.subtype)
        right = pd.Index([pair[1] for pair in endpoints], dtype=object).astype(dtype.subtype)
        categories = pd.IntervalIndex.from_arrays(left, right, dtype.closed)
    else:
        categories = pd.PeriodIndex(labels, dtype=dtype)
    return (
        series.cat.set_categories(labels)
        .cat.rename_categories(categories)
        .cat.reorder_categories(categories.sort_values())
    )
