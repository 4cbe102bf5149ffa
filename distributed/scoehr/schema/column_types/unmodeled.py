"""Column types that are excluded from the model: identifiers, which are regenerated, and text, which is withheld."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import NonNegativeInt

from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype
from scoehr.common.seeding import SampleSeed
from scoehr.schema.column_types.base import UnmodeledType
from scoehr.schema.column_types.identifier_ranges import (
    EXACT_INTEGER_LIMIT,
    compute_round_bound,
    find_unused_range,
    get_exact_integer_limit,
)

WITHHELD_LABEL = "(withheld)"
DEFAULT_IDENTIFIER_PREFIX = "SYN-"

_PREFERRED_IDENTIFIER_LIMIT = 10**10
_SPAN_PER_IDENTIFIER = 10**6
"""Identifiers stay below `_PREFERRED_IDENTIFIER_LIMIT` unless that leaves fewer numbers than this per identifier.

The identifiers of two random seeds then overlap with a probability of at most 2 in a million.
"""
_MAX_INT64 = 2**63 - 1


class IdentifierType(UnmodeledType):
    """An identifier, such as a patient key or a record number. The model never reads its values.

    The output has consecutive integers from a range that contains no real identifier, at an offset that depends on the
    sampling seed. The output type is widened if the input type cannot hold enough distinct values.
    """

    kind: Literal["identifier"] = "identifier"
    start: NonNegativeInt = 0
    """The lowest number that `unused` may be inferred to contain.

    Inference raises it to a bound with one significant digit above every real identifier. A sample that does not fit
    in `unused` is numbered from this bound upward.
    """
    prefix: str | None = None
    """In a string column, the text before the number. Inferred as `SYN-`, or as empty if the values are numbers."""
    unused: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The first and last number of a range that fits the column's type and contains no real identifier.

    Inferred by default. A format 1 model has None, and is numbered from `start` for every explicit seed.
    """

    def infer_parameters(self, column: pa.ChunkedArray) -> Self:
        values = factorize_column(column)[0].drop_null()
        prefix = self.prefix
        if not is_string_dtype(values.type):
            prefix = None
        elif prefix is None:
            is_number = pc.match_substring_regex(values, r"^-?\d{1,15}(\.0)?$")
            is_placeholder = pc.match_substring_regex(values, PLACEHOLDER_PATTERN)
            prefix = "" if pc.all(is_number.filter(pc.invert(is_placeholder))).as_py() else DEFAULT_IDENTIFIER_PREFIX
        numbers = _parse_numbers(values, prefix)
        start = max(self.start, compute_round_bound(numbers))
        limit = get_exact_integer_limit(column.type)
        # A range from an earlier call covers real values that `column` may lack, so it is only narrowed.
        candidates = range(self.unused[0], min(self.unused[1] + 1, limit)) if self.unused else range(self.start, limit)
        unused_range = find_unused_range(numbers, candidates) or range(start, start + 1)
        return self.model_copy(update={"prefix": prefix, "start": start, "unused": (unused_range[0], unused_range[-1])})

    def exclude_values(self, value_arrays: Sequence[pa.Array], minimum_count: int) -> Self:
        """Return a copy that generates none of the values in `value_arrays`, which come from other columns.

        `unused` is kept if fewer than `minimum_count` numbers would remain in it: the column's type takes precedence.
        """
        numbers = np.concatenate([[], *(_parse_numbers(values, self.prefix) for values in value_arrays)])
        # No sample reaches larger numbers, and numbering above them would not be exact in a double.
        numbers = numbers[numbers < max(EXACT_INTEGER_LIMIT, 10 * self.start)]
        update: dict[str, object] = {"start": max(self.start, compute_round_bound(numbers))}
        if self.unused:
            unused_range = find_unused_range(numbers, range(self.unused[0], self.unused[1] + 1))
            if len(unused_range) >= max(minimum_count, 1):
                update["unused"] = (unused_range[0], unused_range[-1])
        return self.model_copy(update=update)

    def generate_values(
        self,
        row_range: range,
        total_row_count: int,
        dtype: pa.DataType,
        seed: SampleSeed | None = None,
        column_name: str = "",
    ) -> pa.Array:
        dtype = get_value_dtype(dtype)
        first_number = self.start
        if seed and (self.unused or not seed.is_explicit):
            candidates = self._select_range(total_row_count, dtype)
            offset_count = candidates.stop - candidates.start - total_row_count + 1
            first_number = candidates.start + seed.compute_offset(column_name, offset_count)
        if is_string_dtype(dtype) or first_number + total_row_count > _MAX_INT64:
            texts = [f"{self.prefix or ''}{first_number + row_index}" for row_index in row_range]
            return pa.array(texts, dtype if is_string_dtype(dtype) else pa.string())
        numbers = pa.array(np.arange(row_range.start, row_range.stop) + first_number)
        try:
            pa.scalar(first_number + total_row_count - 1).cast(dtype)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return numbers  # the input type overflows, and a wider type is preferable to duplicate identifiers
        return numbers.cast(dtype)

    def _select_range(self, total_row_count: int, dtype: pa.DataType) -> range:
        """Return a range of at least `total_row_count` unused numbers, in the narrowest type that has one."""
        limits = (
            get_exact_integer_limit(dtype),
            EXACT_INTEGER_LIMIT,
            _MAX_INT64,
            self.start + _SPAN_PER_IDENTIFIER * total_row_count,
        )
        ranges = [range(self.start, limit) for limit in limits]
        if self.unused:
            ranges.insert(0, range(self.unused[0], self.unused[1] + 1))
        selected = next(candidate for candidate in ranges if candidate.stop - candidate.start >= total_row_count)
        min_span = max(selected.start, _SPAN_PER_IDENTIFIER * total_row_count)
        preferred_stop = max(_PREFERRED_IDENTIFIER_LIMIT, selected.start + min_span)
        return range(selected.start, min(selected.stop, preferred_stop))


def _parse_numbers(values: pa.Array, prefix: str | None) -> np.ndarray:
    """Return the numbers that would equal one of `values` when written after `prefix`, with NaN for other values."""
    if prefix:
        if not is_string_dtype(values.type):
            return np.empty(0)
        values = pc.utf8_slice_codeunits(values.filter(pc.starts_with(values, prefix)), len(prefix))
    return coerce_to_floats(values)


class TextType(UnmodeledType):
    """Names, contact details or free text. The model never reads its values.

    The output has `(withheld)` instead of each value, or null if the column does not have a string type.
    """

    kind: Literal["text"] = "text"

    def generate_values(
        self,
        row_range: range,
        total_row_count: int,
        dtype: pa.DataType,
        seed: SampleSeed | None = None,
        column_name: str = "",
    ) -> pa.Array:
        if is_string_dtype(get_value_dtype(dtype)):
            return pa.repeat(WITHHELD_LABEL, len(row_range)).cast(dtype)
        return pa.nulls(len(row_range), dtype)
