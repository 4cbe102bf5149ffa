"""The protocol for sources of training batches, and its in-memory implementation."""

from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scoehr.models.batch import Batch

BLOCK_ROW_COUNT = 4096


class BatchSource(Protocol):
    """A deterministic source of batches: a batch depends only on the key and the step."""

    def __len__(self) -> int: ...

    def get_batch(self, key: tuple[int, ...], step: int, batch_size: int, local_slice: slice) -> Batch:
        """Return a worker's rows of one step.

        Args:
            key: The seed of the row order.
            step: The 0-based step.
            batch_size: The global batch size.
            local_slice: The worker's rows of the global batch.
        """

    def add_derived_features(self, feature_function: Callable[[Batch], Batch]) -> "BatchSource":
        """Return a source whose batches also contain the outputs of `feature_function`, such as latents."""


class InMemoryBatchSource:
    """A `BatchSource` for rows that fit on the device. It reshuffles them for each epoch."""

    def __init__(self, tensors: Batch) -> None:
        self.tensors = tensors

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> "InMemoryBatchSource":
        """Copy `arrays`, each with one entry per row, to `device`."""
        return cls({name: torch.tensor(array, device=device) for name, array in arrays.items()})

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def get_batch(self, key: tuple[int, ...], step: int, batch_size: int, local_slice: slice) -> Batch:
        """Return a worker's rows of one step. See `BatchSource.get_batch`."""
        row_indices = [
            _compute_epoch_permutation(key, epoch, len(self))[offsets]
            for epoch, offsets in split_batch_by_epoch(len(self), step, batch_size, local_slice)
        ]
        return self.select_rows(torch.from_numpy(np.concatenate(row_indices)))

    def select_rows(self, row_indices: Tensor | slice) -> Batch:
        """Return the rows at `row_indices`."""
        return {name: tensor[row_indices] for name, tensor in self.tensors.items()}

    def add_derived_features(self, feature_function: Callable[[Batch], Batch]) -> "InMemoryBatchSource":
        """Return a source that also holds the outputs of `feature_function`, computed once for all rows."""
        with torch.no_grad():
            blocks = [
                feature_function(self.select_rows(slice(start, start + BLOCK_ROW_COUNT)))
                for start in range(0, len(self), BLOCK_ROW_COUNT)
            ]
        features = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
        return InMemoryBatchSource(self.tensors | features)


def split_batch_by_epoch(
    row_count: int, step: int, batch_size: int, local_slice: slice
) -> list[tuple[int, np.ndarray]]:
    """Return each epoch that a worker's batch overlaps, with the offsets of the batch's rows within that epoch.

    Args:
        row_count: The number of rows per epoch.
        step: The 0-based step.
        batch_size: The global batch size.
        local_slice: The worker's rows of the global batch.
    """
    epochs, offsets = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size)[local_slice], row_count)
    return [(epoch, offsets[epochs == epoch]) for epoch in np.unique(epochs).tolist()]


@lru_cache(maxsize=2)
def _compute_epoch_permutation(key: tuple[int, ...], epoch: int, row_count: int) -> np.ndarray:
    return np.random.default_rng([*key, epoch]).permutation(row_count)
