"""The column type for dates and times, which are parsed to days, minutes, seconds or milliseconds since 1970."""

import re
from datetime import date
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_validator

from scoehr.common.errors import ScoehrError
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import Label, factorize_column, is_string_dtype
from scoehr.config.privacy import CalendarPrecision
from scoehr.schema.column_types import date_formats
from scoehr.schema.column_types.base import OutputHead
from scoehr.schema.column_types.numeric import OrderedType
from scoehr.schema.column_types.numeric_dates import EPOCHS, find_epoch
from scoehr.schema.column_types.sentinel_dates import DateRange, find_sentinel_dates
from scoehr.schema.column_types.time_zones import (
    convert_to_local,
    convert_to_utc,
    count_steps,
    detect_zone,
    parse_utc_offsets,
    scale_steps,
    to_epoch_seconds,
    to_timestamps,
)

PRECISION_DTYPES: dict[CalendarPrecision, str] = {"year": "datetime64[Y]", "month": "datetime64[M]"}
_SECONDS_PER_UNIT: dict[str, float] = {"day": 86_400, "minute": 60, "second": 1, "millisecond": 1e-3}
_SECONDS_PER_DAY = _SECONDS_PER_UNIT["day"]
_MAX_YEARS_AHEAD = 10
_MIN_WRAPAROUND_AGE_YEARS = 85


def truncate_seconds(seconds: np.ndarray, precision: CalendarPrecision | None) -> np.ndarray:
    """Return `seconds` since 1970 truncated to the calendar unit `precision`, or unchanged if it is None."""
    if precision is None:
        return seconds
    return to_epoch_seconds(to_timestamps(seconds).astype(PRECISION_DTYPES[precision]))


def shift_years(seconds: np.ndarray, years: int) -> np.ndarray:
    """Return `seconds` since 1970 shifted by whole `years`. February 29 becomes March 1 in a non-leap year."""
    timestamps = to_timestamps(seconds, "ms")
    months = timestamps.astype("datetime64[M]")
    return to_epoch_seconds(months + np.timedelta64(12 * years, "M") + (timestamps - months))


class DateType(OrderedType):
    """A date, a time of day or both, stored as an Arrow temporal type, as strings or as numbers.

    The output has the type and format of the input. Cells that are not dates are modeled as labels.
    """

    kind: Literal["date"] = "date"
    format: str | None = None
    """The format of a string or numeric column, in `strftime` codes. `%-d` omits a leading zero; `%^b` is upper case.

    `excel` denotes days since 1899-12-30, and `unix` and `unix_ms` denote seconds and milliseconds since 1970. The
    format is inferred by default, and is required if the order of day and month is ambiguous.
    """
    unit: Literal["day", "minute", "second", "millisecond"] | None = None
    """The resolution of the column. Inferred as the coarsest unit that represents every value exactly."""
    precision: CalendarPrecision | None = None
    """Truncates output dates to the first day of the `month` or `year`. Inferred if all real dates are such days."""
    zone: str | None = None
    """The time zone of the column: an IANA name such as `Europe/Paris`, or a UTC offset such as `+01:00`.

    Inferred from the Arrow type or from the offsets in the strings. With a zone, times are parsed to UTC. A column
    whose `unit` is `day` has no zone.
    """
    missing: list[date | DateRange] | None = None
    """Sentinel dates, or inclusive ranges of them, such as 9999-12-31. Each is modeled as a label.

    By default, repeated dates far from all others, and frequent epoch dates such as 1970-01-01, are inferred. An empty
    list disables the inference.
    """
    sentinels_are_missing: bool | None = None
    """Whether constraints treat the `missing` dates, and digits such as 00000000, as missing values.

    Inferred as true if the column has any. The constraints of a model saved by 0.1.0 were fitted without it.
    """
    last_year: int | None = None
    """The latest year that a two-digit year (`%y`) denotes.

    Inferred as ten years after the year of fitting, or as that year itself if the column has both future years and
    years at least 85 years back, as misread births do. It is saved, so a model parses a date identically on any day.
    """

    output_head: ClassVar[OutputHead] = "score"

    @field_validator("zone")
    @classmethod
    def _validate_zone(cls, zone: str | None) -> str | None:
        try:
            pd.Timestamp(0, tz=zone)
        except (KeyError, ValueError):
            raise ValueError("expected an IANA time zone such as Europe/Paris, or an offset such as +01:00") from None
        return zone

    @property
    def unit_seconds(self) -> float:
        """The number of seconds in one `unit`."""
        return _SECONDS_PER_UNIT[self.unit or "second"]

    @property
    def is_time_of_day(self) -> bool:
        """Whether `format` has a time of day and no date."""
        if not self.format or self.format in EPOCHS:
            return False
        return re.fullmatch(r"([^%]|%[-^]?[HIMSpfz])*", self.format) is not None

    def is_missing(self, label: Label) -> bool:
        return super().is_missing(label) or bool(self.sentinels_are_missing and re.search(r"\d", label or ""))

    def infer_parameters(self, column: pa.ChunkedArray) -> Self:
        values, value_indices = factorize_column(column)
        row_counts = np.bincount(value_indices, minlength=len(values))[values.is_valid().to_numpy(zero_copy_only=False)]
        values = values.drop_null()
        if not len(values):
            return self.model_copy(update={"unit": self.unit or "day"})
        column_type = self.detect_unknown_labels(column)._detect_format(values)
        try:
            seconds = column_type._read_local_seconds(values)
        except (ValueError, re.error):
            raise ScoehrError(f"its `format` {column_type.format!r} is not made of strftime codes") from None
        if np.isnan(seconds).all():
            raise ScoehrError(f"none of its cells is a date in the format {column_type.format}")
        column_type = column_type._refine_format(values)._detect_last_year(seconds)
        has_fractional_seconds = re.search(date_formats.FRACTIONAL_SECONDS_PATTERN, column_type.format or "")
        if has_fractional_seconds or column_type.last_year != self.last_year:
            seconds = column_type._read_local_seconds(values)
        column_type = column_type._detect_sentinels(seconds, row_counts)
        is_date = ~np.isnan(seconds) & ~column_type._is_sentinel(seconds)
        labels = column_type.to_labels(values.filter(~is_date))
        has_sentinels = pc.any(pc.match_substring_regex(labels, r"\d")).as_py()
        if has_sentinels and column_type.sentinels_are_missing is None:
            column_type = column_type.model_copy(update={"sentinels_are_missing": True})
        column_type = column_type._detect_resolution(seconds[is_date])
        return column_type._detect_zone(values.filter(is_date), seconds[is_date])

    def _detect_format(self, values: pa.Array) -> Self:
        if self.format is not None or pa.types.is_temporal(values.type):
            return self
        formats = date_formats.infer_date_formats(values)
        if not formats and (epoch_name := find_epoch(coerce_to_floats(values))):
            formats = [epoch_name]
        if not formats and not is_string_dtype(values.type):
            raise ScoehrError("its numbers can be parsed as dates only with a `format`, such as '%Y%m%d'")
        if len(formats) != 1:
            cause = f"could be {' or '.join(formats)}" if formats else "are in no known format"
            raise ScoehrError(f"its dates {cause}. Set its `format` in a schema file (--schema)")
        return self.model_copy(update={"format": formats[0]})

    def _refine_format(self, values: pa.Array) -> Self:
        """Add the details of the strings in `values` to `format`, unless it ends in a literal, `%f` or `%z`."""
        if self.format and is_string_dtype(values.type) and re.search(r"%[a-eg-yA-Z]$", self.format):
            return self.model_copy(update={"format": date_formats.refine_format(self.format, values)})
        return self

    def _detect_last_year(self, seconds: np.ndarray) -> Self:
        """Store the century window of a two-digit year format, so that later parsing is independent of the date."""
        if self.last_year is not None or "%y" not in (self.format or ""):
            return self
        current_year = date.today().year
        last_year = current_year + _MAX_YEARS_AHEAD
        parsed_years = pd.DatetimeIndex(to_timestamps(seconds[~np.isnan(seconds)])).year.to_numpy()
        years = last_year - (last_year - parsed_years) % 100
        # Years at both ends of the window, as in a column of births, have wrapped around from the previous century.
        if years.max() > current_year and years.min() <= current_year - _MIN_WRAPAROUND_AGE_YEARS:
            last_year = current_year
        return self.model_copy(update={"last_year": last_year})

    def _detect_sentinels(self, seconds: np.ndarray, row_counts: np.ndarray) -> Self:
        if self.missing is not None:
            return self
        is_date = ~np.isnan(seconds)
        days, day_indices = np.unique((seconds[is_date] // _SECONDS_PER_DAY).astype(np.int64), return_inverse=True)
        sentinels = find_sentinel_dates(days, np.bincount(day_indices, row_counts[is_date]))
        return self.model_copy(update={"missing": sentinels or None})

    def _detect_resolution(self, seconds: np.ndarray) -> Self:
        exact_units = (unit for unit, unit_seconds in _SECONDS_PER_UNIT.items() if not np.any(seconds % unit_seconds))
        detected_unit = next(exact_units, "millisecond")
        unit = self.unit or detected_unit
        precision = self.precision
        if precision is None and len(seconds) > 2:
            exact_precisions = (
                candidate for candidate in PRECISION_DTYPES if np.all(truncate_seconds(seconds, candidate) == seconds)
            )
            precision = next(exact_precisions, None)
        return self.model_copy(update={"unit": "day" if precision else unit, "precision": precision})

    def _detect_zone(self, values: pa.Array, local_seconds: np.ndarray) -> Self:
        if self.unit == "day":  # a date without a time of day is the same in every zone
            return self.model_copy(update={"zone": None})
        zone = self.zone or getattr(values.type, "tz", None)
        if zone is None and is_string_dtype(values.type):
            offsets = parse_utc_offsets(values)
            has_offset = ~np.isnan(offsets)
            if has_offset.any():
                zone = detect_zone((local_seconds - offsets)[has_offset], offsets[has_offset])
        return self.model_copy(update={"zone": zone})

    def _read_local_seconds(self, values: pa.Array) -> np.ndarray:
        """Return the local time of each of `values` in seconds since 1970, or NaN if it is not a date."""
        if pa.types.is_temporal(values.type):
            arrow_timestamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("ms"))
            return to_epoch_seconds(pc.local_timestamp(arrow_timestamps).to_numpy(zero_copy_only=False))
        if self.format in EPOCHS:
            return EPOCHS[self.format].read_seconds(values)
        date_format = self.format or date_formats.ISO_FORMAT
        last_year = self.last_year or date_formats.DEFAULT_LAST_YEAR
        return to_epoch_seconds(date_formats.parse_dates(values, date_format, last_year))

    def _is_sentinel(self, local_seconds: np.ndarray) -> np.ndarray:
        days = to_timestamps(local_seconds).astype("datetime64[D]")
        days = days.clip(np.datetime64(date.min), np.datetime64(date.max))  # local time can exceed either limit
        is_sentinel = np.zeros(len(days), bool)
        for sentinel in self.missing or ():
            first_day, last_day = sentinel if isinstance(sentinel, tuple) else (sentinel, sentinel)
            is_sentinel |= (np.datetime64(first_day) <= days) & (days <= np.datetime64(last_day))
        return is_sentinel

    def to_labels(self, values: pa.Array) -> pa.Array:
        if getattr(values.type, "tz", None):  # in local time, 9999-12-31 can reach a year that Arrow cannot parse
            values = values.cast(pa.timestamp(values.type.unit, "UTC"))
        return super().to_labels(values)

    def to_numbers(self, values: pa.Array) -> np.ndarray:
        local_seconds = self._read_local_seconds(values)
        local_seconds[self._is_sentinel(local_seconds)] = np.nan
        if self.zone and getattr(values.type, "tz", None):
            utc_seconds = to_epoch_seconds(values.to_numpy(zero_copy_only=False))
            return count_steps(np.where(np.isnan(local_seconds), np.nan, utc_seconds), self.unit_seconds)
        seconds = convert_to_utc(local_seconds, self.zone)
        if self.zone and is_string_dtype(values.type):
            offsets = parse_utc_offsets(values)
            seconds = np.where(np.isnan(offsets), seconds, local_seconds - offsets)
        return count_steps(seconds, self.unit_seconds)

    def from_numbers(self, numbers: np.ndarray, dtype: pa.DataType) -> pa.Array:
        seconds = truncate_seconds(scale_steps(np.rint(numbers), self.unit_seconds), self.precision)
        unit: Literal["s", "ms"] = "ms" if self.unit_seconds < 1 else "s"
        dtype_zone = getattr(dtype, "tz", None)
        if dtype_zone and self.zone:
            return pa.array(to_timestamps(seconds, unit), pa.timestamp(unit, dtype_zone))
        local_seconds = convert_to_local(seconds, self.zone)
        timestamps = to_timestamps(local_seconds, unit)
        if dtype_zone:
            return pc.assume_timezone(pa.array(timestamps), dtype_zone, ambiguous="latest", nonexistent="latest")
        if pa.types.is_temporal(dtype):
            return pa.array(timestamps)
        if self.format in EPOCHS:
            return EPOCHS[self.format].write_counts(local_seconds, is_string_dtype(dtype))
        utc_offsets = np.rint(local_seconds - seconds) if self.zone else None
        return date_formats.format_dates(timestamps, self.format or date_formats.ISO_FORMAT, utc_offsets)
