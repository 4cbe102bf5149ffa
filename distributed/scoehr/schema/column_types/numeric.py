"""Numeric column types. Non-numeric cells, such as `?` or `<0.01`, are kept as labels."""

from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import NonNegativeInt

from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import ParsedColumn, factorize_column, get_value_dtype, is_string_dtype
from scoehr.schema.column_types.annotated import AnnotatedColumnType
from scoehr.schema.column_types.base import OutputHead, expand_distinct_values
from scoehr.schema.column_types.missing_codes import MISSING_CODES, find_missing_codes

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MIN_POSITIONAL_MAGNITUDE = 1e-4
_MAX_POSITIONAL_MAGNITUDE = 1e16
"""Outside these two bounds, Python's `repr` switches to scientific notation."""


def _is_time_or_duration(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a time of day or a duration. Both are modeled as seconds."""
    return bool(pa.types.is_time(dtype) or pa.types.is_duration(dtype))


class OrderedType(AnnotatedColumnType):
    """Base class of the column types whose values map to real numbers. Other values are kept as labels."""

    def to_numbers(self, values: pa.Array) -> np.ndarray:
        """Return `values` as floats, shape (value_count,), with NaN for the values that are labels."""
        raise NotImplementedError

    def from_numbers(self, numbers: np.ndarray, dtype: pa.DataType) -> pa.Array:
        """Return `numbers` as an array that can be cast to `dtype`. This inverts `to_numbers`."""
        raise NotImplementedError

    def to_labels(self, values: pa.Array) -> pa.Array:
        """Return the labels of the non-numeric `values`. Casting the labels back gives the values."""
        return values.cast(pa.string())

    def parse_column(self, column: pa.ChunkedArray) -> ParsedColumn:
        values, value_indices = factorize_column(column)
        numbers = self.to_numbers(values)
        label_indices = np.flatnonzero(np.isnan(numbers))
        labels = np.full(len(values), None)
        labels[label_indices] = self.to_labels(values.take(label_indices)).to_pylist()
        return ParsedColumn.from_values(numbers, labels.tolist(), value_indices)

    def render_column(self, parsed_column: ParsedColumn, dtype: pa.DataType) -> pa.Array:
        value_dtype = pa.string() if pa.types.is_null(dtype) else get_value_dtype(dtype)
        numbers = self.from_numbers(parsed_column.distinct_numbers, value_dtype).cast(value_dtype)
        labels = pa.array(parsed_column.distinct_labels, pa.string()).cast(value_dtype)
        return expand_distinct_values(pa.concat_arrays([numbers, labels]), parsed_column, dtype)


class ContinuousType(OrderedType):
    """A measurement, an amount or a duration.

    The output preserves its point masses, quantization step and digit preference. Non-numeric cells, such as `?` or
    `<0.01`, are modeled as labels. Arrow times of day and durations are modeled as seconds.
    """

    kind: Literal["continuous"] = "continuous"
    decimals: NonNegativeInt | None = None
    """In a string column, the minimum number of digits after the decimal point. Inferred by default."""
    scientific: bool | None = None
    """In a string column, whether magnitudes below 1e-4 or from 1e16 are written in scientific notation.

    If `decimals` is unset too, it is inferred as true when a real value has an exponent.
    """
    prefix: str | None = None
    """In a string column, the text before each number, such as `$`."""
    suffix: str | None = None
    """In a string column, the text after each number, such as ` kg`."""
    missing: list[float | tuple[float, float]] | None = None
    """Numbers, or inclusive ranges of numbers, that encode a missing value, such as 999. Each is modeled as a label.

    By default, conventional codes far outside the other values are inferred. An empty list disables the inference.
    """
    maximum: float | None = None
    """The upper bound to which output values are clipped. `privacy.age_cap` sets it for age columns."""

    output_head: ClassVar[OutputHead] = "score"

    def infer_parameters(self, column: pa.ChunkedArray) -> Self:
        return self.detect_unknown_labels(column)._detect_notation(column)._detect_missing_codes(column)

    def _detect_missing_codes(self, column: pa.ChunkedArray) -> Self:
        dtype = get_value_dtype(column.type)
        if self.missing is not None or pa.types.is_temporal(dtype) or column.null_count == len(column):
            return self
        if pa.types.is_integer(column.type) or pa.types.is_float64(column.type):
            extremes = pc.min_max(column).as_py().values()
            if MISSING_CODES.isdisjoint(extremes):  # much faster than counting values, on a wide table
                return self
        values, row_counts = column.cast(dtype).value_counts().flatten()
        numbers = self.to_numbers(values)
        is_number = ~np.isnan(numbers)
        codes = find_missing_codes(numbers[is_number], row_counts.to_numpy()[is_number])
        return self.model_copy(update={"missing": sorted(set(codes)) or None})

    def _detect_notation(self, column: pa.ChunkedArray) -> Self:
        if self.decimals is not None or not is_string_dtype(get_value_dtype(column.type)):
            return self
        values = self._strip_affixes(factorize_column(column)[0])
        numeric_texts = pc.utf8_trim_whitespace(values.filter(~np.isnan(coerce_to_floats(values))))
        has_exponent = pc.match_substring(numeric_texts, "e", ignore_case=True)
        positional_texts = numeric_texts.filter(pc.invert(has_exponent))
        fractional_digits = pc.replace_substring_regex(positional_texts, r"^[^.]*\.?", "")
        decimals = pc.min(pc.utf8_length(fractional_digits)).as_py() or 0
        scientific = self.scientific
        if scientific is None and len(positional_texts) < len(numeric_texts):
            scientific = True
        return self.model_copy(update={"decimals": decimals, "scientific": scientific})

    def _strip_affixes(self, values: pa.Array) -> pa.Array:
        """Return `values` without `prefix` and `suffix`."""
        if not is_string_dtype(values.type) or not (self.prefix or self.suffix):
            return values
        return pc.replace_substring_regex(values, rf"^\Q{self.prefix or ''}\E(.*)\Q{self.suffix or ''}\E$", r"\1")

    def to_numbers(self, values: pa.Array) -> np.ndarray:
        if _is_time_or_duration(values.type):
            ticks = values.view(f"int{values.type.bit_width}").to_numpy(zero_copy_only=False)
            return ticks / _TICKS_PER_SECOND[values.type.unit]
        numbers = coerce_to_floats(self._strip_affixes(values))
        for missing_code in self.missing or ():
            low, high = missing_code if isinstance(missing_code, tuple) else (missing_code, missing_code)
            numbers[(low <= numbers) & (numbers <= high)] = np.nan
        return numbers

    def render_column(self, parsed_column: ParsedColumn, dtype: pa.DataType) -> pa.Array:
        if not _is_time_or_duration(dtype):
            return super().render_column(parsed_column, dtype)
        seconds, _ = parsed_column.get_distinct_values()
        ticks = pa.array(np.rint(seconds * _TICKS_PER_SECOND[dtype.unit]), from_pandas=True)
        return ticks.cast(f"int{dtype.bit_width}").view(dtype).take(parsed_column.value_indices)

    def from_numbers(self, numbers: np.ndarray, dtype: pa.DataType) -> pa.Array:
        if self.maximum is not None:
            numbers = np.minimum(numbers, self.maximum)
        if pa.types.is_integer(dtype):
            return pa.array(np.rint(numbers)).cast(dtype, safe=False)
        if not is_string_dtype(dtype):
            return pa.array(numbers)
        texts = map(self._format_number, numbers)
        return pa.array([f"{self.prefix or ''}{text}{self.suffix or ''}" for text in texts], dtype)

    def _format_number(self, number: float) -> str:
        if self.scientific and number and not _MIN_POSITIONAL_MAGNITUDE <= abs(number) < _MAX_POSITIONAL_MAGNITUDE:
            return np.format_float_scientific(number, trim="-")
        # Adding 0.0 converts -0.0 to 0.0.
        return np.format_float_positional(
            number + 0.0, min_digits=self.decimals or 0, trim="k" if self.decimals else "-"
        )


class CountType(ContinuousType):
    """Integers that are concentrated on a few values, such as a number of prior admissions.

    The decoder samples the value as a token, instead of decoding it from a diffused number. The settings are those of
    `continuous`.
    """

    kind: Literal["count"] = "count"  # type: ignore[assignment]

    output_head: ClassVar[OutputHead] = "choice"
