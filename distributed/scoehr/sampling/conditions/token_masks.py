"""Operations on token masks that `--where` and imputation have in common.

A mask has a leading token axis. It has shape (tokens,) for `--where`, and (tokens, rows) for imputation.
"""

from collections.abc import Callable, Iterator

import numpy as np

from scoehr.common.parsed_column import Label
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.column_encoder import ColumnEncoder


def build_token_mask(
    encoder: ColumnEncoder, numeric_mask: np.ndarray | bool, is_allowed_label: Callable[[Label], bool]
) -> np.ndarray:
    """Return a mask of shape (tokens,).

    Args:
        encoder: The feature's encoder, whose numeric tokens precede its labels.
        numeric_mask: Whether each numeric token is allowed, or one value for all of them.
        is_allowed_label: Whether a label is allowed.
    """
    label_mask = np.array([is_allowed_label(label) for label in encoder.labels], bool)
    return np.concatenate([np.broadcast_to(numeric_mask, encoder.numeric_token_count), label_mask])


def map_to_determinant_column(codec: TableCodec, feature_name: str, mask: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the sampled column of `codec` that determines `feature_name`, and the equivalent of `mask` for it."""
    if feature_name not in codec.dependent_columns:
        return feature_name, mask
    determinant_name, dependent_tokens = codec.dependent_columns[feature_name]
    return determinant_name, mask[dependent_tokens]


def iterate_constraint_arcs(codec: TableCodec) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each pairwise constraint of `codec` in both directions.

    Yields:
        The source column, the target column, and `is_compatible[source token, target token]`.
    """
    for (first_name, second_name), is_compatible in codec.pairwise_masks.items():
        yield first_name, second_name, is_compatible
        yield second_name, first_name, is_compatible.T
