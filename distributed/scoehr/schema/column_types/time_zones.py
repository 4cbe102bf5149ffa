"""Convert between UTC and local time, and read and write UTC offsets. Times are seconds since 1970, or NaN."""

import re
import zoneinfo
from datetime import datetime
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

UTC_OFFSET_PATTERN = r"Z| ?UTC| ?[-+]\d\d(?::?\d\d)?"
_MAX_TESTED_TIMESTAMP_COUNT = 500
_MAX_TESTED_SECONDS = 1e10
"""About 300 years from 1970. A stray 9999-12-31 matches no zone and overflows `datetime`."""


def to_epoch_seconds(timestamps: np.ndarray) -> np.ndarray:
    """Return the `datetime64` array `timestamps` as seconds since 1970, to the millisecond, with NaN for NaT."""
    return np.where(np.isnat(timestamps), np.nan, timestamps.astype("datetime64[ms]").astype(np.int64) / 1000)


def count_steps(seconds: np.ndarray, step: float) -> np.ndarray:
    """Return `seconds` floor-divided by `step`. A millisecond is inexact in float64, so that quotient is rounded."""
    return np.rint(seconds / step) if step < 1 else np.floor(seconds / step)


def scale_steps(step_counts: np.ndarray, step: float) -> np.ndarray:
    """Return `step_counts` times `step`, rounded so that equal times in two columns are equal floats."""
    return np.round(step_counts * step, 3) if step < 1 else step_counts * step


def floor_to_step(seconds: np.ndarray, step: float) -> np.ndarray:
    """Return `seconds` rounded down to a multiple of `step`."""
    return scale_steps(count_steps(seconds, step), step)


def to_timestamps(seconds: np.ndarray, unit: Literal["s", "ms"] = "s") -> np.ndarray:
    """Return `seconds` since 1970 as `datetime64` with the resolution `unit`, with NaT for NaN."""
    milliseconds = np.rint(np.nan_to_num(seconds) * 1000).astype(np.int64)
    timestamps = milliseconds.astype("datetime64[ms]").astype(f"datetime64[{unit}]")
    return np.where(np.isnan(seconds), np.datetime64("NaT", "s"), timestamps)


def convert_to_local(utc_seconds: np.ndarray, zone: str | None) -> np.ndarray:
    """Return `utc_seconds` as local time in `zone`, or unchanged if `zone` is None."""
    if zone is None:
        return utc_seconds
    times = pd.DatetimeIndex(to_timestamps(utc_seconds, "ms"), tz="UTC")
    return to_epoch_seconds(times.tz_convert(zone).tz_localize(None).to_numpy())


def convert_to_utc(local_seconds: np.ndarray, zone: str | None) -> np.ndarray:
    """Return `local_seconds` in `zone` as UTC, or unchanged if `zone` is None.

    An ambiguous time is read as standard time, and a nonexistent time is shifted forward.
    """
    if zone is None:
        return local_seconds
    is_daylight_time = np.zeros(len(local_seconds), bool)
    times = pd.DatetimeIndex(to_timestamps(local_seconds, "ms"))
    return to_epoch_seconds(times.tz_localize(zone, is_daylight_time, "shift_forward").tz_convert(None).to_numpy())


def parse_utc_offsets(texts: pa.Array) -> np.ndarray:
    """Return the UTC offset of each of `texts` in seconds, or NaN where it has none."""
    matches = pc.extract_regex(pc.utf8_trim_whitespace(texts), rf":\d\d(?:\.\d+)?(?P<offset>{UTC_OFFSET_PATTERN})$")
    encoded = matches.flatten()[0].dictionary_encode(null_encoding="encode")
    offsets = [np.nan if text is None else _parse_offset(text) for text in encoded.dictionary.to_pylist()]
    return np.array(offsets, float)[encoded.indices.to_numpy()]


def _parse_offset(text: str) -> int:
    match = re.search(r"([-+])(\d\d):?(\d\d)?", text)
    if match is None:  # `Z` or `UTC`
        return 0
    sign, hours, minutes = match.groups()
    seconds = 3600 * int(hours) + 60 * int(minutes or 0)
    return -seconds if sign == "-" else seconds


def format_offset(seconds: int, example: str = "+00:00") -> str:
    """Return the UTC offset `seconds` in the notation of `example`, such as `Z`, `+01`, `+0100` or `+01:00`."""
    if not re.search(r"\d", example):
        return format_offset(seconds) if seconds else example
    hours, minutes = divmod(abs(seconds) // 60, 60)
    padding = " " if example.startswith(" ") else ""
    sign = "-" if seconds < 0 else "+"
    text = f"{padding}{sign}{hours:02}"
    if not minutes and len(example.strip()) == len("+01"):
        return text
    separator = ":" if ":" in example else ""
    return f"{text}{separator}{minutes:02}"


def detect_zone(utc_seconds: np.ndarray, offsets: np.ndarray) -> str:
    """Return an IANA zone that is consistent with the observed UTC offsets, or else the most frequent offset.

    Args:
        utc_seconds: The observed times, shape (time_count,).
        offsets: The UTC offset at each time, in seconds, shape (time_count,).
    """
    distinct_offsets, counts = np.unique(offsets, return_counts=True)
    pairs = np.column_stack([utc_seconds, offsets])[np.abs(utc_seconds) < _MAX_TESTED_SECONDS]
    if len(np.unique(pairs[:, 1])) > 1:
        examples = pairs[:: 1 + len(pairs) // _MAX_TESTED_TIMESTAMP_COUNT].tolist()
        for name in sorted(name for name in zoneinfo.available_timezones() if "/" in name):
            zone = zoneinfo.ZoneInfo(name)
            if all(_get_offset(time, zone) == offset for time, offset in examples):
                return name
    return format_offset(int(distinct_offsets[counts.argmax()]))


def _get_offset(utc_seconds: float, zone: zoneinfo.ZoneInfo) -> float | None:
    offset = datetime.fromtimestamp(utc_seconds, zone).utcoffset()
    return None if offset is None else offset.total_seconds()
