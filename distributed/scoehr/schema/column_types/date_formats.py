"""Infer, parse and write `strftime` date formats."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import is_string_dtype
from scoehr.schema.column_types.numeric_dates import find_digit_formats, get_digit_width
from scoehr.schema.column_types.time_zones import UTC_OFFSET_PATTERN, format_offset

ISO_FORMAT = "%Y-%m-%d"
DEFAULT_LAST_YEAR = 2036
"""The latest year that a two-digit year denotes if the column has no `last_year`, as in a model saved by 0.1.0.

It is a constant so that parsing does not depend on the current date.
"""
FRACTIONAL_SECONDS_PATTERN = r"(?<=%S\.)(0+|%f)"
"""Matches the fractional seconds of a format."""

_YEAR_CODES = ("%Y", "%y")
_UNAMBIGUOUS_FORMATS = (ISO_FORMAT, "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d %B %Y")
_MONTH_ABBREVIATION_FORMATS = tuple(
    separator.join(["%d", "%b", year]) for year in _YEAR_CODES for separator in ("-", " ", "", "/")
)
_DAY_FIRST_FORMATS = tuple(separator.join(["%d", "%m", year]) for year in _YEAR_CODES for separator in "/-.")
_MONTH_FIRST_FORMATS = tuple(separator.join(["%m", "%d", year]) for year in _YEAR_CODES for separator in "/-")
_DATE_FORMATS = _UNAMBIGUOUS_FORMATS + _MONTH_ABBREVIATION_FORMATS + _MONTH_FIRST_FORMATS + _DAY_FIRST_FORMATS

_TIME_OF_DAY_PATTERN = r"(?i)([ T:]|, )\d\d?:\d\d(:\d\d)?( ?[AP]M)?$"
"""Matches the time of day in a text. Its groups are the separator, the seconds and the AM/PM marker."""
_TIME_SUFFIX_PATTERN = rf"(:\d\d)(\.\d+)?({UTC_OFFSET_PATTERN})?$"
"""Matches the end of a time of day. Its groups are the last field, the fractional seconds and the UTC offset."""
_FORMAT_FLAGS = (("d", "-"), ("m", "-"), ("HI", "-"), ("bB", "^"))
"""The `strftime` codes that can take a flag: `-` omits the leading zero, and `^` writes upper case."""
_UNPADDED_FIELD_MARKER = "\1"

_MAX_CANDIDATE_SAMPLE_SIZE = 40
_MAX_INFERENCE_SAMPLE_SIZE = 20_000
_MAX_REFINEMENT_SAMPLE_SIZE = 500
_MIN_PARSED_FRACTION = 0.9
_MIN_NON_NUMERIC_FRACTION = 0.5
"""A string column with a smaller fraction of non-numeric values is tested only for digit-only formats."""


def parse_dates(values: pa.Array, date_format: str, last_year: int = DEFAULT_LAST_YEAR) -> np.ndarray:
    """Parse dates as local times, ignoring UTC offsets.

    Args:
        values: Strings, or numbers whose digits are dates.
        date_format: The primary format. Milliseconds are read only if it has fractional seconds.
        last_year: Two-digit years denote the 100 years that end with this one.

    Returns:
        A `datetime64` array with NaT for invalid values, shape (value_count,).
    """
    timestamps = _parse_with_fallback_formats(_strip_time_suffix(values), date_format, last_year)
    if not re.search(FRACTIONAL_SECONDS_PATTERN, date_format) or not is_string_dtype(values.type):
        return timestamps
    digits = pc.extract_regex(values, r":\d\d:\d\d\.(?P<digits>\d{1,3})").flatten()[0].fill_null("0")
    milliseconds = pc.utf8_rpad(digits, 3, "0").cast(pa.int64()).to_numpy()
    return timestamps + milliseconds.astype("timedelta64[ms]")


def infer_date_formats(values: pa.Array) -> list[str]:
    """Return the format that parses the most of the distinct `values`.

    The result is empty unless 90% of the values are dates. It has several formats if the field order is ambiguous.
    """
    numbers = coerce_to_floats(values)
    if not is_string_dtype(values.type) or np.mean(np.isnan(numbers)) < _MIN_NON_NUMERIC_FRACTION:
        return find_digit_formats(numbers)
    texts = _strip_time_suffix(_take_evenly_spaced(values, _MAX_INFERENCE_SAMPLE_SIZE))
    parsed_counts = {
        date_format: np.sum(~np.isnat(_parse_timestamps(texts, date_format)))
        for date_format in _find_candidate_formats(texts)
    }
    max_parsed_count = max(parsed_counts.values(), default=0)
    best_format_by_order: dict[int, str] = {}
    for date_format, parsed_count in parsed_counts.items():
        if parsed_count == max_parsed_count:
            best_format_by_order.setdefault(_get_day_month_order(date_format), date_format)
    valid_formats = [
        date_format
        for date_format in best_format_by_order.values()
        if np.mean(~np.isnat(_parse_with_fallback_formats(texts, date_format))) >= _MIN_PARSED_FRACTION
    ]
    return sorted(valid_formats, reverse=True)


def refine_format(date_format: str, values: pa.Array) -> str:
    """Return `date_format` extended with the details that are needed to reproduce the strings in `values`.

    These are omitted leading zeros, upper-case month names, fractional seconds and the UTC offset.
    """
    texts = _strip_time_suffix(values)
    timestamps = _parse_timestamps(texts, date_format)
    valid_indices = np.flatnonzero(~np.isnat(timestamps))
    sample_indices = valid_indices[:: 1 + len(valid_indices) // _MAX_REFINEMENT_SAMPLE_SIZE]
    texts = texts.take(sample_indices)
    timestamps = timestamps[sample_indices]

    def count_exact_matches(variant: str) -> int:
        return int(pc.sum(pc.equal(_format_timestamps(timestamps, variant), texts)).as_py() or 0)

    variants = [date_format]
    for codes, flag in _FORMAT_FLAGS:
        variants += [re.sub(f"%([{codes}])", rf"%{flag}\1", variant) for variant in variants]
    best_variant = max(dict.fromkeys(variants), key=count_exact_matches)

    suffix_counts: Counter[str] = Counter()
    for text in values.take(sample_indices).to_pylist():
        if match := re.search(_TIME_SUFFIX_PATTERN, text):
            _, fraction, utc_offset = match.groups("")
            suffix_counts[re.sub(r"\d", "0", fraction) + utc_offset] += 1
    return best_variant + max(sorted(suffix_counts), key=suffix_counts.__getitem__, default="")


def format_dates(timestamps: np.ndarray, date_format: str, utc_offsets: np.ndarray | None) -> pa.Array:
    """Write local times as strings.

    Args:
        timestamps: A `datetime64` array, shape (value_count,).
        date_format: The format, which may end in a UTC offset.
        utc_offsets: Each time's offset in seconds, shape (value_count,). It replaces the offset in `date_format`.
    """
    match = re.search(rf"(%[MSf]|\.0+)({UTC_OFFSET_PATTERN}| ?%z)$", date_format)
    if utc_offsets is None or match is None:
        return _format_timestamps(timestamps, date_format)
    distinct_offsets, offset_indices = np.unique(utc_offsets.astype(int), return_inverse=True)
    example_offset = match[2].replace("%z", "+0000")
    suffixes = [format_offset(offset, example_offset) for offset in distinct_offsets.tolist()]
    texts = _format_timestamps(timestamps, date_format[: match.start(2)])
    return pc.binary_join_element_wise(texts, pa.array(suffixes, pa.string()).take(offset_indices), "")


def _take_evenly_spaced(values: pa.Array, max_count: int) -> pa.Array:
    return values.take(np.linspace(0, len(values) - 1, min(len(values), max_count)).astype(int))


def _strip_format_flags(date_format: str) -> str:
    return re.sub(r"%[-^]", "%", date_format)


def _strip_time_suffix(values: pa.Array) -> pa.Array:
    """Return `values` as trimmed strings without fractional seconds and UTC offsets."""
    if pa.types.is_floating(values.type):  # a 14-digit float would be cast to scientific notation
        values = values.cast(pa.int64(), safe=False)
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(values.cast(pa.string())), r"^(\d+)\.0+$", r"\1")
    return pc.replace_substring_regex(texts, _TIME_SUFFIX_PATTERN, r"\1")


def _parse_timestamps(texts: pa.Array, date_format: str, last_year: int = DEFAULT_LAST_YEAR) -> np.ndarray:
    """Parse the output of `_strip_time_suffix` as `datetime64[s]`, with NaT for texts not in `date_format`."""
    parser_format = re.sub(r"(%[MS])(\.0+)?(Z| ?UTC| ?[-+][\d:]+)?$", r"\1", _strip_format_flags(date_format))
    parser_format = parser_format.replace("%z", "").replace(".%f", "")
    digit_width = get_digit_width(parser_format)
    if digit_width and not parser_format.startswith("%Y"):  # restore the leading zeros that an integer has lost
        texts = pc.utf8_lpad(texts, digit_width, "0")
    parsed = pd.to_datetime(texts.to_pandas(), format=parser_format, errors="coerce")
    timestamps = parsed.to_numpy("datetime64[s]", copy=True)
    return _shift_to_century(timestamps, last_year) if "%y" in parser_format else timestamps


def _shift_to_century(timestamps: np.ndarray, last_year: int) -> np.ndarray:
    """Shift `timestamps` by whole centuries into the 100 years that end with `last_year`.

    pandas uses the POSIX window of 1969 to 2068, which would put a birth in 1950 in the future.
    """
    months = timestamps.astype("datetime64[M]")
    years = np.where(np.isnat(timestamps), last_year, timestamps.astype("datetime64[Y]").astype(np.int64) + 1970)
    year_offsets = (last_year - years) // 100 * 100
    return months + (12 * year_offsets).astype("timedelta64[M]") + (timestamps - months)


def _parse_with_fallback_formats(texts: pa.Array, date_format: str, last_year: int = DEFAULT_LAST_YEAR) -> np.ndarray:
    """Parse `texts` in `date_format`, and the remainder in any known format without the opposite day-month order.

    A text on which two fallback formats disagree is NaT.
    """
    timestamps = _parse_timestamps(texts, date_format, last_year)
    has_digits = pc.match_substring_regex(texts, r"\d\d").fill_null(False).to_numpy(zero_copy_only=False)
    unparsed_indices = np.flatnonzero(np.isnat(timestamps) & has_digits)
    if not len(unparsed_indices):
        return timestamps
    unparsed_texts = texts.take(unparsed_indices)
    day_month_order = _get_day_month_order(date_format)
    resolved = np.full(len(unparsed_indices), np.datetime64("NaT", "s"))
    is_ambiguous = np.zeros(len(unparsed_indices), bool)
    for fallback_format in _find_candidate_formats(unparsed_texts):
        if _get_day_month_order(fallback_format) * day_month_order < 0:
            continue
        candidates = _parse_timestamps(unparsed_texts, fallback_format, last_year)
        is_ambiguous |= ~np.isnat(resolved) & ~np.isnat(candidates) & (resolved != candidates)
        resolved = np.where(np.isnat(resolved), candidates, resolved)
    timestamps[unparsed_indices[~is_ambiguous]] = resolved[~is_ambiguous]
    return timestamps


def _find_candidate_formats(texts: pa.Array) -> list[str]:
    """Return the formats that parse at least one value in a small sample of `texts`."""
    dates_by_time_format: dict[str, list[str]] = {}
    for text in _take_evenly_spaced(texts, _MAX_CANDIDATE_SAMPLE_SIZE).drop_null().to_pylist():
        date_text, time_format = _split_time_of_day(text)
        dates_by_time_format.setdefault(time_format, []).append(date_text)
    return [
        date_format + time_format
        for time_format, date_texts in dates_by_time_format.items()
        for date_format in _DATE_FORMATS
        if not np.isnat(_parse_timestamps(pa.array(date_texts), date_format)).all()
    ]


def _split_time_of_day(text: str) -> tuple[str, str]:
    """Return the date part of `text`, and the format of its time of day, which is empty if it has none."""
    match = re.search(_TIME_OF_DAY_PATTERN, text)
    if match is None:
        return text, ""
    separator, seconds, meridiem = match.groups()
    hour_code = "%I" if meridiem else "%H"
    second_code = ":%S" if seconds else ""
    meridiem_code = f"{meridiem[:-2]}%p" if meridiem else ""
    return text[: match.start()], f"{separator}{hour_code}:%M{second_code}{meridiem_code}"


def _get_day_month_order(date_format: str) -> int:
    """Return 1 for a numeric day-first format, -1 for a numeric month-first format, and 0 for an unambiguous one."""
    base_format = _strip_format_flags(date_format)
    return int(base_format.startswith(_DAY_FIRST_FORMATS)) - int(base_format.startswith(_MONTH_FIRST_FORMATS))


def _format_timestamps(timestamps: np.ndarray, date_format: str) -> pa.Array:
    """Write `timestamps` in `date_format`.

    Arrow's `strftime` lacks the flags `-` and `^` and fractional seconds of arbitrary width, so they are applied here.
    """
    arrow_format = date_format.replace("%-", f"{_UNPADDED_FIELD_MARKER}%").replace("%^", "%")
    arrow_format = arrow_format.replace("%f", "000000").replace("%z", "+0000")
    whole_seconds = timestamps.astype("datetime64[s]")
    arrow_timestamps = pa.array(whole_seconds, pa.timestamp("s"))
    fraction_match = re.search(FRACTIONAL_SECONDS_PATTERN, arrow_format)
    if fraction_match:
        digit_count = len(fraction_match[0])
        milliseconds = pa.array((timestamps - whole_seconds).astype("timedelta64[ms]").astype(np.int64))
        digits = pc.utf8_rpad(pc.utf8_lpad(milliseconds.cast(pa.string()), 3, "0"), digit_count, "0")
        digits = pc.utf8_slice_codeunits(digits, 0, digit_count)
        prefixes = pc.strftime(arrow_timestamps, arrow_format[: fraction_match.start()])
        suffixes = pc.strftime(arrow_timestamps, arrow_format[fraction_match.end() :])
        texts = pc.binary_join_element_wise(prefixes, digits, suffixes, "")
    else:
        texts = pc.strftime(arrow_timestamps, arrow_format)
    if "%-" in date_format:
        texts = pc.replace_substring_regex(texts, f"{_UNPADDED_FIELD_MARKER}0?", "")
    return pc.utf8_upper(texts) if "%^" in date_format else texts
