"""The dense features of a row, on which the tables below it are conditioned."""

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from scoehr.common.parsed_column import RARE_LABEL
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.relational.series import REPEAT_SUFFIX
from scoehr.preprocessing.relational.time_axis import TIMING_COLUMNS

MIN_LABEL_FREQUENCY = 0.02
"""Rarer labels have no indicator, because it would mostly identify the parent."""
_QUANTILE_EPSILON = 1e-3


def compute_row_features(codec: TableCodec, table: pa.Table) -> np.ndarray:
    """Return the Gaussianized numbers and the centered indicators of frequent labels, shape (row_count, size).

    Args:
        codec: The codec of the parent's model.
        table: Real or generated rows, with the columns that `codec` encodes.
    """
    column_types = codec.table_schema.modeled_columns
    columns = {
        name: column_types[name].parse_column(table[name]) for name in table.column_names if name in column_types
    }
    features = codec.transform_table(columns, len(table))
    blocks = [np.empty((len(table), 0))]
    for name, encoder in codec.column_encoders.items():
        if name in TIMING_COLUMNS or name.endswith(REPEAT_SUFFIX):
            continue
        tokens, intervals = encoder.encode_values(features[name])
        values = []
        if encoder.output_head == "score" or encoder.numeric_token_count > 1:
            values.append(ndtri(intervals.mean(1).clip(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON)))
        if name in codec.token_columns:
            frequencies = encoder.token_frequencies
            for token, label in enumerate(encoder.labels, encoder.numeric_token_count):
                is_complement = len(frequencies) == 2 and token == 0
                if MIN_LABEL_FREQUENCY <= frequencies[token] < 1 and label != RARE_LABEL and not is_complement:
                    values.append((tokens == token) - frequencies[token])
        if values:
            blocks.append(np.column_stack(values)[features[name].value_indices])
    return np.hstack(blocks).astype(np.float16)
