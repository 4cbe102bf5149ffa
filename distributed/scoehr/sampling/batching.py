"""Split row ranges into chunks and micro-batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

MICRO_BATCH_SIZE = 2048
"""The number of rows in one forward pass: small enough for the activations to stay in the CPU cache."""


def get_batch_range(row_range: range, batch_size: int, batch_index: int) -> range:
    """Return the batch `batch_index` of `row_range`. Every batch but the last has `batch_size` rows."""
    return row_range[batch_index * batch_size : (batch_index + 1) * batch_size]


def split_range(row_range: range, batch_size: int) -> list[range]:
    """Split `row_range` into consecutive ranges of at most `batch_size` rows."""
    return [row_range[start : start + batch_size] for start in range(0, len(row_range), batch_size)]


def sample_in_micro_batches(
    sample_micro_batch: Callable[[range], tuple[Tensor, Tensor]], row_count: int, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample rows in micro-batches, and concatenate them on the CPU.

    Args:
        sample_micro_batch: Maps a range of row indices to their tokens and Gaussianized values.
        row_count: The total number of rows, at least 1.
        batch_size: The maximum number of rows in a micro-batch.

    Returns:
        Tokens, shape (rows, token columns), and Gaussianized values, shape (rows, Gaussianized columns).
    """
    token_batches, value_batches = zip(*map(sample_micro_batch, split_range(range(row_count), batch_size)), strict=True)
    return torch.cat(token_batches).cpu().numpy(), torch.cat(value_batches).cpu().numpy()
