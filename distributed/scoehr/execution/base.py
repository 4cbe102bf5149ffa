"""The interface through which training, sampling and evaluation run, locally or on Ray."""

from collections.abc import Iterator
from typing import Protocol

from scoehr.common.executor import TaskExecutor
from scoehr.common.storage import PathOrUri
from scoehr.sampling.row_sampler import RowSampler, SampledChunk
from scoehr.training.job import TrainingJob
from scoehr.training.monitor import TrainingMonitor


class Executor(TaskExecutor, Protocol):
    """A `TaskExecutor` that also trains and samples models."""

    def sample_chunks(self, sampler: RowSampler) -> Iterator[SampledChunk]:
        """Yield all chunks of `sampler`, in order."""

    def run_training(self, job: TrainingJob, monitor: TrainingMonitor, scratch_directory: PathOrUri | None) -> bytes:
        """Train a model and return its weights as safetensors.

        Args:
            job: The data and settings.
            monitor: Receives progress and checkpoints in the calling process, and supplies the checkpoint to resume.
            scratch_directory: A path at which workers may share temporary files, or None to use a local one.
        """
