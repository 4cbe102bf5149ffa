"""Parse numbers from text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.parsed_column import is_string_dtype

NUMBER_PATTERN = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"


def coerce_to_floats(values: pa.Array) -> np.ndarray:
    """Return `values` as float64, shape (value_count,), with NaN for each value that is not a finite number."""
    if pa.types.is_float32(values.type) or pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # the shortest round-trip text, so that 0.7 stays 0.7 in float64
    if is_string_dtype(values.type):
        values = pc.utf8_trim_whitespace(pc.if_else(pc.match_substring_regex(values, NUMBER_PATTERN), values, None))
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)
