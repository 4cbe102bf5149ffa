"""Random numbers that depend only on a key and a row's index in the global batch, not on the worker."""

import numpy as np
import torch
from torch import Tensor

CPU_DEVICE = torch.device("cpu")


class NoiseSource:
    """A seeded generator whose values do not depend on the worker count.

    Every worker generates values for the whole global batch and keeps its own rows.

    Args:
        key: The seed.
        global_row_count: The number of rows over all workers.
        local_slice: This worker's rows.
        device: The device of the returned tensors.
    """

    def __init__(
        self,
        key: tuple[int, ...],
        global_row_count: int,
        local_slice: slice = slice(None),
        device: torch.device = CPU_DEVICE,
    ) -> None:
        # The length distinguishes keys that differ only in trailing zeros, which NumPy's seeding ignores.
        self.rng = np.random.Generator(np.random.SFC64([len(key), *key]))
        self.global_row_count = global_row_count
        self.local_slice = local_slice
        self.device = device
        self.row_count = len(range(global_row_count)[local_slice])

    def sample_normal(self, *shape: int) -> Tensor:
        """Return standard normal values of shape (rows, *shape)."""
        return self._select_local_rows(self.rng.standard_normal((self.global_row_count, *shape), np.float32))

    def sample_uniform(self, *shape: int) -> Tensor:
        """Return uniform values in [0, 1) of shape (rows, *shape)."""
        return self._select_local_rows(self.rng.random((self.global_row_count, *shape), np.float32))

    def spawn_for_first_rows(self, fraction: float) -> "NoiseSource":
        """Return an independent source for the local rows within the leading `fraction` of the global batch.

        Those rows are always the leading local rows.
        """
        key = tuple(self.rng.integers(2**32, size=2).tolist())
        return NoiseSource(key, int(fraction * self.global_row_count), self.local_slice, self.device)

    def _select_local_rows(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values[self.local_slice]).to(self.device)
