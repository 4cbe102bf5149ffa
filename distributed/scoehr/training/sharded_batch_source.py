"""A batch source for tables that exceed memory. It reads small shard files, one shuffle window at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import safetensors.numpy
import torch

from scoehr.common.storage import read_bytes
from scoehr.models.batch import Batch
from scoehr.training.batch_source import split_batch_by_epoch

SHARDS_PER_SHUFFLE_WINDOW = 48
"""The number of shards shuffled together. They are chosen at random, as the table may be sorted by date or site."""
_READER_THREAD_COUNT = 8
"""Object stores have high latency, but serve many requests concurrently."""


@dataclass(frozen=True)
class ShardedBatchSource:
    """A `BatchSource` that permutes the shards for each epoch, and the rows within each shuffle window."""

    shard_paths: list[str]
    shard_row_counts: np.ndarray
    checksum: bytes
    device: torch.device | None = None
    feature_functions: tuple[Callable[[Batch], Batch], ...] = ()
    _window_cache: dict[tuple[int, ...], dict[str, np.ndarray]] = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self.shard_row_counts.sum())

    def get_batch(self, key: tuple[int, ...], step: int, batch_size: int, local_slice: slice) -> Batch:
        """Return a worker's rows of one step. See `BatchSource.get_batch`."""
        chunks = []
        for epoch, offsets in split_batch_by_epoch(len(self), step, batch_size, local_slice):
            shard_order = np.random.default_rng([*key, epoch]).permutation(len(self.shard_paths))
            shard_starts = np.cumsum([0, *self.shard_row_counts[shard_order].tolist()])[:-1]
            window_starts = shard_starts[::SHARDS_PER_SHUFFLE_WINDOW]
            windows = np.searchsorted(window_starts, offsets, "right") - 1
            for window in np.unique(windows).tolist():
                shard_indices = shard_order[window * SHARDS_PER_SHUFFLE_WINDOW :][:SHARDS_PER_SHUFFLE_WINDOW]
                arrays = self._load_shuffle_window((*key, epoch, window + 1), shard_indices)
                row_indices = offsets[windows == window] - window_starts[window]
                chunks.append({name: array[row_indices] for name, array in arrays.items()})
        batch = {name: torch.tensor(array, device=self.device) for name, array in _concatenate_arrays(chunks).items()}
        with torch.no_grad():
            for feature_function in self.feature_functions:
                batch |= feature_function(batch)
        return batch

    def add_derived_features(self, feature_function: Callable[[Batch], Batch]) -> "ShardedBatchSource":
        """Return a source that applies `feature_function` to each batch.

        A large table is trained on for about one epoch, so caching the results would save nothing.
        """
        return replace(self, feature_functions=(*self.feature_functions, feature_function))

    def _load_shuffle_window(self, key: tuple[int, ...], shard_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the shuffled rows of the shards at `shard_indices`. Only the latest window is cached."""
        if key not in self._window_cache:
            self._window_cache.clear()
            with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
                arrays = _concatenate_arrays(list(pool.map(self._load_shard, shard_indices)))
            row_order = np.random.default_rng(key).permutation(self.shard_row_counts[shard_indices].sum())
            self._window_cache[key] = {name: array[row_order] for name, array in arrays.items()}
        return self._window_cache[key]

    def _load_shard(self, shard_index: int) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(read_bytes(self.shard_paths[shard_index]))


def _concatenate_arrays(chunks: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
