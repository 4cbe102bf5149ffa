"""Convert between Arrow's temporal types and the numbers that SAS, SPSS and Stata store under a date format."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.io.file_metadata import FormatFamily

_SECONDS_PER_DAY = 86_400
_MICROSECONDS_PER_DAY = _SECONDS_PER_DAY * 10**6
_MAX_OFFSET_SECONDS = 1e12
"""A bound far outside the valid years that keeps microsecond offsets within int64."""
_STATA_WEEKS_PER_YEAR = 52
_STATA_DURATION_LIMIT_DAYS = 366
_NUMPY_EPOCH_YEAR = 1970
_EPOCHS = {"sas": "1960-01-01", "spss": "1582-10-14", "stata": "1960-01-01"}
_VALID_TIMESTAMP_RANGE = (np.datetime64("0001-01-01", "us"), np.datetime64("9999-12-31T23:59:59.999999", "us"))


@dataclass(frozen=True)
class TimeScale:
    """The unit of a stored number, which is an offset from the epoch of its format family."""

    temporal_type: Literal["date", "datetime", "time"]
    unit_seconds: float = 1
    periods_per_year: int = 0
    """If not 0, the number counts calendar periods: years, halves, quarters, months or Stata's 52 weeks."""
    epoch_year: int = 1960


_SAS_DATETIME_PATTERN = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|[BE]8601D[NTXZ]|[BE]8601LX|IS8601D[NTZ]"
    r"|NLDATM(?!TM|TZ)[A-Z]*|[A-Z]{3}DFDT"
)
_SAS_DATE_PATTERN = (
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|PDJUL[GI]|MONNAME|MONTH|MONYY|QTRR?|WEEKDAT[EX]|WEEKDAY|WEEK[UVW]|WORDDAT[EX]"
    r"|YEAR|YYMON|YYWEEK[UVW]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|([BE]|IS)8601DA|NLDATE[A-Z]*|MINGUO|NENGO"
    r"|HE?B?DATE|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_TIME_PATTERN = r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|([BE]|IS)8601(T[MXZ]|LZ)|NLTIM(E|AP)"
_FORMAT_WIDTH_PATTERN = r"\d*\.?\d*"
_TIME_SCALES_BY_FORMAT_FAMILY: dict[FormatFamily, list[tuple[str, TimeScale]]] = {
    "sas": [
        (rf"(?i)({_SAS_DATETIME_PATTERN}){_FORMAT_WIDTH_PATTERN}", TimeScale("datetime")),
        (rf"(?i)({_SAS_DATE_PATTERN}){_FORMAT_WIDTH_PATTERN}", TimeScale("date", _SECONDS_PER_DAY)),
        (rf"(?i)({_SAS_TIME_PATTERN}){_FORMAT_WIDTH_PATTERN}", TimeScale("time")),
    ],
    "spss": [
        (rf"(DATETIME|YMDHMS){_FORMAT_WIDTH_PATTERN}", TimeScale("datetime")),
        (rf"([AEJS]?DATE|QYR|MOYR|WKYR){_FORMAT_WIDTH_PATTERN}", TimeScale("date")),
        (rf"[DM]?TIME{_FORMAT_WIDTH_PATTERN}", TimeScale("time")),
    ],
    "stata": [
        (r"%-?t[cC]([Hh][Hh]|MM|mm|SS|ss|\.s+|[AaPp]\.?[Mm]\.?|[:._!])+", TimeScale("time", 0.001)),
        (r"%-?t[cC].*", TimeScale("datetime", 0.001)),
        (r"%-?t?d.*", TimeScale("date", _SECONDS_PER_DAY)),
        (r"%-?tw.*", TimeScale("date", periods_per_year=_STATA_WEEKS_PER_YEAR)),
        (r"%-?tm.*", TimeScale("date", periods_per_year=12)),
        (r"%-?tq.*", TimeScale("date", periods_per_year=4)),
        (r"%-?th.*", TimeScale("date", periods_per_year=2)),
        (r"%-?ty.*", TimeScale("date", periods_per_year=1, epoch_year=0)),
    ],
}
_DEFAULT_DISPLAY_FORMATS = {
    "sas": {"date": "DATE9", "datetime": "DATETIME20", "time": "TIME8"},
    "spss": {"date": "DATE11", "datetime": "DATETIME20", "time": "TIME8"},
    "stata": {"date": "%td", "datetime": "%tc", "time": "%tcHH:MM:SS"},
}


def get_time_scale(format_family: FormatFamily, display_format: str | None) -> TimeScale | None:
    """Return the time scale of `display_format` in `format_family`, or None if the format is not temporal."""
    for pattern, time_scale in _TIME_SCALES_BY_FORMAT_FAMILY[format_family]:
        if re.fullmatch(pattern, display_format or ""):
            return time_scale
    return None


def decode_temporal_values(numbers: np.ndarray, format_family: FormatFamily, time_scale: TimeScale) -> pa.Array | None:
    """Convert stored numbers to dates, timestamps, times or durations.

    Args:
        numbers: The stored numbers, shape (row_count,), with NaN for missing values.
        format_family: The format family, which determines the epoch.
        time_scale: The unit of `numbers`.

    Returns:
        The temporal values, or None if any is outside the years 1 to 9999.
    """
    is_missing = np.isnan(numbers)
    numbers = np.where(is_missing, 0 if time_scale.epoch_year else 1, numbers)
    if np.abs(numbers * time_scale.unit_seconds).max(initial=0) > _MAX_OFFSET_SECONDS:
        return None
    epoch = np.datetime64(_EPOCHS[format_family], "us")
    if time_scale.periods_per_year:
        timestamps = _get_period_starts(np.floor(numbers).astype(np.int64), time_scale)
    else:
        # A double resolves about 2 microseconds at this distance from SPSS's epoch.
        timestamps = epoch + np.rint(numbers * time_scale.unit_seconds * 1e3).astype("timedelta64[ms]")
    if np.any((timestamps < _VALID_TIMESTAMP_RANGE[0]) | (timestamps > _VALID_TIMESTAMP_RANGE[1])):
        return None
    offsets = (timestamps - epoch).astype(np.int64)
    day_offsets = offsets // _MICROSECONDS_PER_DAY
    if time_scale.temporal_type == "time" and not day_offsets.any():
        return pa.array(offsets, pa.time64("us"), mask=is_missing)
    # Stata has no durations, and a clock format there can hide the date of a timestamp.
    if time_scale.temporal_type == "time" and (
        format_family != "stata" or np.abs(day_offsets).max() < _STATA_DURATION_LIMIT_DAYS
    ):
        return pa.array(offsets, pa.duration("us"), mask=is_missing)
    is_date = time_scale.temporal_type == "date" and not np.any(offsets % _MICROSECONDS_PER_DAY)
    return pa.array(timestamps.astype("datetime64[D]" if is_date else "datetime64[us]"), mask=is_missing)


def encode_temporal_values(
    column: pa.ChunkedArray, format_family: FormatFamily, display_format: str | None
) -> tuple[np.ndarray, str]:
    """Convert a temporal column to the numbers that a file stores.

    Args:
        column: Dates, timestamps, times or durations.
        format_family: The format family, which determines the epoch.
        display_format: Determines the unit. If it is None or not temporal, the default for the column's type is used.

    Returns:
        The numbers, shape (row_count,), with NaN for missing values, and the display format that was used.
    """
    is_time_or_duration = pa.types.is_time(column.type) or pa.types.is_duration(column.type)
    time_scale = get_time_scale(format_family, display_format)
    if not display_format or not time_scale:
        calendar_type = "date" if pa.types.is_date(column.type) else "datetime"
        temporal_type = "time" if is_time_or_duration else calendar_type
        return encode_temporal_values(column, format_family, _DEFAULT_DISPLAY_FORMATS[format_family][temporal_type])
    if is_time_or_duration:
        ticks = column.cast(pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us"), safe=False)
        return ticks.cast(pa.int64()).to_numpy() / (time_scale.unit_seconds * 1e6), display_format
    if pa.types.is_timestamp(column.type):
        column = pc.local_timestamp(column)
    timestamps = column.cast(pa.timestamp("us"), safe=False).to_numpy()
    if time_scale.periods_per_year:
        return _round_to_periods(timestamps, time_scale), display_format
    unit = np.timedelta64(round(time_scale.unit_seconds * 1e3), "ms")
    offsets = timestamps - np.datetime64(_EPOCHS[format_family], "us")
    return offsets.astype("timedelta64[ms]") / unit, display_format


def _get_period_starts(periods: np.ndarray, time_scale: TimeScale) -> np.ndarray:
    years, period_indices = np.divmod(periods, time_scale.periods_per_year)
    year_starts = (years + time_scale.epoch_year - _NUMPY_EPOCH_YEAR).astype("datetime64[Y]")
    if time_scale.periods_per_year == _STATA_WEEKS_PER_YEAR:
        return (year_starts + period_indices.astype("timedelta64[W]").astype("timedelta64[D]")).astype("datetime64[us]")
    months = (period_indices * (12 // time_scale.periods_per_year)).astype("timedelta64[M]")
    return (year_starts + months).astype("datetime64[us]")


def _round_to_periods(timestamps: np.ndarray, time_scale: TimeScale) -> np.ndarray:
    """Return the periods whose starts are nearest. Truncating would move every sampled date earlier."""
    is_present = ~np.isnat(timestamps)
    numbers = np.full(len(timestamps), np.nan)
    if is_present.any():
        years = (
            timestamps[is_present].astype("datetime64[Y]").astype(np.int64) + _NUMPY_EPOCH_YEAR - time_scale.epoch_year
        )
        periods = np.arange(
            years.min() * time_scale.periods_per_year, (years.max() + 1) * time_scale.periods_per_year + 1
        )
        starts = _get_period_starts(periods, time_scale).astype(np.int64)
        numbers[is_present] = np.rint(np.interp(timestamps[is_present].astype(np.int64), starts, periods))
    return numbers
