"""The history features that summarize earlier visits. Training and sampling compute them with the same code."""

import numpy as np
from scipy.special import ndtri

from scoehr.preprocessing.codec import TableCodec

ArrayDict = dict[str, np.ndarray]
"""Named arrays that have the same number of rows."""

_QUANTILE_EPSILON = 1e-3
_MAX_STANDARDIZED_DATE = 4


def create_empty_history(codec: TableCodec, row_count: int, dtype: np.dtype | type = np.int16) -> ArrayDict:
    """Return the history features of first visits.

    Args:
        codec: Determines the number of columns.
        row_count: The number of visits.
        dtype: The integer type of the tokens.

    Returns:
        The arrays that `compute_next_history` describes, with the token -1, the visit number 1 and zero measurements.
    """
    token_shape = (row_count, len(codec.token_columns))
    return {
        "previous": np.full(token_shape, -1, dtype),
        "earlier": np.full(token_shape, -1, dtype),
        "visit": np.ones(row_count, np.int32),
        "measured": np.zeros((row_count, 2 * len(codec.gaussianized_columns) + 1), np.float32),
    }


def compute_next_history(
    codec: TableCodec, history: ArrayDict, encoded_visit: ArrayDict, next_visit_bounds: ArrayDict
) -> ArrayDict:
    """Compute the history features of each patient's next visit.

    Args:
        codec: A codec that has `sequence_statistics`.
        history: The history features of the current visit.
        encoded_visit: The current visit, as `TableCodec.encode_table` returns it.
        next_visit_bounds: The value that each non-decreasing column has reached, shape (row_count,).

    Returns:
        `previous`: the current visit's tokens, shape (row_count, token_column_count).
        `earlier`: the latest non-modal token before the current visit, or -1, with the same shape.
        `visit`: the number of the next visit, counting from 1, shape (row_count,).
        `measured`: the current visit's Gaussianized values, their running means and the standardized date, shape
        (row_count, 2 * gaussianized_column_count + 1). The date captures right censoring: near the end of the real
        table's period, patients stop returning.
    """
    assert codec.sequence_statistics
    modal_tokens = np.array([codec.column_encoders[name].modal_token for name in codec.token_columns])
    previous_tokens = history["previous"]
    is_non_modal = (previous_tokens >= 0) & (previous_tokens != modal_tokens)
    gaussianized_values = ndtri(encoded_visit["quantiles"].mean(2).clip(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON))
    previous_means = history["measured"][:, gaussianized_values.shape[1] : -1]
    running_means = previous_means + (gaussianized_values - previous_means) / history["visit"][:, None]
    standardized_dates = np.zeros(len(gaussianized_values))
    if date_statistics := codec.sequence_statistics.date_statistics:
        centered_dates = next_visit_bounds[date_statistics.column] - date_statistics.mean_seconds
        standardized_dates = np.nan_to_num(centered_dates / date_statistics.std_seconds)
        standardized_dates = standardized_dates.clip(-_MAX_STANDARDIZED_DATE, _MAX_STANDARDIZED_DATE)
    return {
        "previous": encoded_visit["tokens"].astype(previous_tokens.dtype),
        "earlier": np.where(is_non_modal, previous_tokens, history["earlier"]),
        "visit": history["visit"] + 1,
        "measured": np.column_stack([gaussianized_values, running_means, standardized_dates]).astype(np.float32),
    }


def select_array_rows(arrays: ArrayDict, row_indices: np.ndarray) -> ArrayDict:
    """Return the rows at `row_indices` of each of `arrays`."""
    return {name: array[row_indices] for name, array in arrays.items()}
