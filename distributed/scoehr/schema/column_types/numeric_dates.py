"""Dates stored as numbers: digits without separators, such as DDMMYYYY, and counts from an epoch."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scoehr.common.number_parsing import coerce_to_floats
from scoehr.schema.column_types.time_zones import to_epoch_seconds

_FIELD_PATTERNS = {
    "%Y": r"(18|19|20|21)\d\d",
    "%y": r"\d\d",
    "%m": r"0[1-9]|1[012]",
    "%d": r"0[1-9]|[12]\d|3[01]",
    "%H": r"[01]\d|2[0-3]",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
}
_FORMAT_TIERS = (
    *((f"%Y%m%d{time}",) for time in ("", "%H%M", "%H%M%S")),
    *((f"%m%d%Y{time}", f"%d%m%Y{time}") for time in ("", "%H%M", "%H%M%S")),
    ("%Y%m",),
    ("%m%Y",),
    ("%Y%m%d%H",),
    ("%y%m%d", "%m%d%y", "%d%m%y"),
)
"""The first tier with a matching format is used. Formats within one tier are equally plausible."""
_PLACEHOLDER_DATE_PATTERN = re.compile(
    r"-?\d|0+|8+|9+|9999\d{2,}|\d{1,4}9999\d*|0*10101(0{4,6})?|0?1010001|17530101|1011753"
)
"""Digits that denote a missing date, such as 0, 99999999, 99991231 and the earliest dates of databases."""
_MAX_TESTED_VALUE_COUNT = 2_000
_MIN_VALID_FRACTION = 0.98
_MIN_DIGIT_DATE = 1e4
_MAX_DIGIT_DATE = 1e14
"""A digit-only date has 5 to 14 digits."""


def get_digit_width(date_format: str) -> int | None:
    """Return the number of digits in `date_format`, or None if it has separators or non-numeric fields."""
    if not re.fullmatch(r"(%-?[YymdHMS]){2,}", date_format):
        return None
    return 2 * (date_format.count("%") + date_format.count("Y"))


def find_digit_formats(numbers: np.ndarray, row_counts: np.ndarray | None = None) -> list[str]:
    """Return the digit-only formats in which `numbers` are valid dates. Several formats mean that they are ambiguous.

    Args:
        numbers: A column's distinct numbers, shape (value_count,). NaN is ignored.
        row_counts: The weight of each number, shape (value_count,). By default all weights are equal.
    """
    is_number = ~np.isnan(numbers)
    stride = 1 + np.count_nonzero(is_number) // _MAX_TESTED_VALUE_COUNT
    weights = (np.ones(len(numbers)) if row_counts is None else row_counts)[is_number][::stride]
    numbers = numbers[is_number][::stride]
    if not len(numbers) or np.any(numbers % 1) or not _MIN_DIGIT_DATE <= numbers.max() < _MAX_DIGIT_DATE:
        return []
    weights_by_text = {
        text: weight
        for number, weight in zip(numbers.tolist(), weights.tolist(), strict=True)
        if not _PLACEHOLDER_DATE_PATTERN.fullmatch(text := str(int(number)))
    }

    def is_valid_format(date_format: str) -> bool:
        pattern = re.compile("".join(f"({_FIELD_PATTERNS[field]})" for field in re.findall("%.", date_format)))
        width = get_digit_width(date_format) or 0
        valid_weight = sum(weight for text, weight in weights_by_text.items() if pattern.fullmatch(text.zfill(width)))
        return valid_weight >= _MIN_VALID_FRACTION * sum(weights_by_text.values()) > 0

    for tier in _FORMAT_TIERS:
        if valid_formats := list(filter(is_valid_format, tier)):
            return valid_formats
    return []


@dataclass(frozen=True)
class Epoch:
    """A representation of dates as the number of units, of `unit_seconds` each, since `origin`."""

    origin: str
    unit_seconds: float
    plausible_range: tuple[float, float]
    """The epoch is inferred only if a column's 25th and 90th percentiles lie in this range."""

    @property
    def _origin_seconds(self) -> float:
        return float(to_epoch_seconds(np.array(self.origin, "datetime64[s]")))

    def read_seconds(self, values: pa.Array) -> np.ndarray:
        """Return `values` as seconds since 1970, with NaN for those outside the years 1 to 9999."""
        decimals = 3 if self.unit_seconds <= 1 else 0  # a count of days is too inexact for fractions of a second
        seconds = np.round(coerce_to_floats(values) * self.unit_seconds, decimals) + self._origin_seconds
        first, last = to_epoch_seconds(np.array(["0001-01-01", "9999-12-31T23:59:59"], "datetime64[s]"))
        return np.where((first <= seconds) & (seconds <= last), seconds, np.nan)

    def write_counts(self, seconds: np.ndarray, as_text: bool) -> pa.Array:
        """Return `seconds` since 1970 as counts from `origin`: as strings if `as_text` is true, otherwise as floats."""
        counts = ((seconds - self._origin_seconds) / self.unit_seconds).round(10)
        if self.unit_seconds < 1:
            counts = np.rint(counts)
        if as_text:
            return pa.array([np.format_float_positional(count, 8, trim="-") for count in counts], pa.string())
        return pa.array(counts)


EPOCHS = {
    "excel": Epoch("1899-12-30", 86_400, (7_306, 73_051)),  # 1920 to 2100
    "unix": Epoch("1970-01-01", 1, (3e8, 4.1e9)),  # 1979 to 2099
    "unix_ms": Epoch("1970-01-01", 1e-3, (3e11, 4.1e12)),
}


def find_epoch(numbers: np.ndarray) -> str | None:
    """Return the key of `EPOCHS` under which the distinct `numbers` are plausible dates, if there is one."""
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers):
        return None
    lower_quartile = np.quantile(numbers, 0.25, method="higher")
    upper_decile = np.quantile(numbers, 0.9, method="lower")
    for name, epoch in EPOCHS.items():
        low, high = epoch.plausible_range
        if low <= lower_quartile <= high and low <= upper_decile <= high:
            return name
    return None
