"""Split a column of per-row intervals, such as hospital stays, into two endpoint columns, and rejoin them."""

import pandas as pd

from scoehr.io.file_metadata import FileMetadata, PandasTypeMetadata

_MAX_BIN_COUNT = 50


def has_per_row_intervals(series: pd.Series) -> bool:
    """Return whether the intervals in `series` are per-row measurements, as opposed to a few shared bins."""
    if not isinstance(series.dtype, pd.IntervalDtype):
        return False
    intervals = pd.IntervalIndex(series.dropna().unique())
    return len(intervals) > _MAX_BIN_COUNT or (intervals.is_overlapping and 2 * len(intervals) > series.count())


def split_intervals(name: str, series: pd.Series) -> dict[str, tuple[pd.Series, PandasTypeMetadata]]:
    """Split the interval `series` into the columns `name`.left and `name`.right, with metadata for `join_intervals`."""
    pandas_type = PandasTypeMetadata(kind="endpoint", dtype=str(series.dtype), column=name)
    return {
        f"{name}.{side}": (pd.Series(getattr(series.array, side), index=series.index), pandas_type)
        for side in ("left", "right")
    }


def join_intervals(frame: pd.DataFrame, file_metadata: FileMetadata) -> pd.DataFrame:
    """Invert `split_intervals` for each endpoint pair of `frame` that `file_metadata` records.

    An endpoint remains a plain column if the other endpoint was dropped.
    """
    for left_name in list(frame.columns):
        pandas_type = file_metadata.get_column_metadata(left_name).pandas_type
        if not pandas_type or pandas_type.kind != "endpoint" or left_name != f"{pandas_type.column}.left":
            continue
        right_name = f"{pandas_type.column}.right"
        if right_name not in frame.columns:
            continue
        endpoints = frame[[left_name, right_name]]
        # pandas requires ordered, jointly missing endpoints. A small table has no mined constraint that ensures this.
        left = endpoints.min(axis="columns", skipna=False)
        right = endpoints.max(axis="columns", skipna=False)
        closed = pd.api.types.pandas_dtype(pandas_type.dtype).closed
        frame[left_name] = pd.arrays.IntervalArray.from_arrays(left, right, closed)
        frame = frame.drop(columns=right_name).rename(columns={left_name: pandas_type.column})
    return frame
