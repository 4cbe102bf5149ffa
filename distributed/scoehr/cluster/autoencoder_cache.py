"""Share trained autoencoders between trials. The module imports no torch, which would delay the actor by seconds."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray

if TYPE_CHECKING:
    from scoehr.training.monitor import TrainingProgress

LEASE_DURATION_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.5


class AutoencoderCache:
    """An actor that stores autoencoder checkpoints by key, and leases the right to train a missing one.

    A lease expires unless it is renewed, so no trial waits indefinitely for one that was killed.
    """

    def __init__(self) -> None:
        self._checkpoints: dict[bytes, bytes | None] = {}
        self._lease_deadlines: dict[bytes, float] = {}

    def get_checkpoint(self, key: bytes) -> bytes | None:
        """Return the checkpoint stored under `key`, if there is one."""
        return self._checkpoints.get(key)

    def try_acquire(self, key: bytes) -> bool:
        """Return whether the caller may proceed: `key` has been stored, or its lease was free and is now taken."""
        if key in self._checkpoints:
            return True
        if self._lease_deadlines.get(key, 0) > time.monotonic():
            return False
        self.set_lease(key, LEASE_DURATION_SECONDS)
        return True

    def set_lease(self, key: bytes, seconds: float) -> None:
        """Make the lease on `key` expire in `seconds`."""
        self._lease_deadlines[key] = time.monotonic() + seconds

    def store_checkpoint(self, key: bytes, checkpoint: bytes | None) -> None:
        """Store `checkpoint` under `key`. None records that the model has no autoencoder to share."""
        self._checkpoints.setdefault(key, checkpoint)


class AutoencoderCacheMonitor:
    """A `TrainingMonitor` that resumes from the cached autoencoder, or else stores the one that is trained."""

    def __init__(self, cache: Any, key: bytes) -> None:
        self._cache = cache
        self._key = key
        while not ray.get(cache.try_acquire.remote(key)):
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._checkpoint: bytes | None = ray.get(cache.get_checkpoint.remote(key))
        self._is_training_autoencoder = self._checkpoint is None

    def load_checkpoint(self) -> bytes | None:
        return self._checkpoint

    def save_checkpoint(self, checkpoint: bytes) -> None:
        self._checkpoint = checkpoint

    def report_progress(self, progress: "TrainingProgress") -> None:
        from scoehr.training.job import is_reusable_checkpoint

        if not self._is_training_autoencoder:
            return
        self._cache.set_lease.remote(self._key, LEASE_DURATION_SECONDS)
        if progress.completed_steps >= progress.total_steps:  # the first stage has ended
            is_reusable = self._checkpoint is not None and is_reusable_checkpoint(self._checkpoint)
            self._cache.store_checkpoint.remote(self._key, self._checkpoint if is_reusable else None)
            self._is_training_autoencoder = False

    def release_lease(self) -> None:
        """Let another trial train the autoencoder, if this one did not finish it."""
        if self._is_training_autoencoder:
            self._cache.set_lease.remote(self._key, 0)


@contextmanager
def open_cache_monitor(cache: Any, key: bytes) -> Iterator[AutoencoderCacheMonitor]:
    """Yield the monitor for the autoencoder `key` in the `AutoencoderCache` actor `cache`."""
    monitor = AutoencoderCacheMonitor(cache, key)
    try:
        yield monitor
    finally:
        monitor.release_lease()
