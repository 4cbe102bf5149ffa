"""Run all work in the calling process."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from scoehr.common.executor import DeviceName
from scoehr.common.storage import PathOrUri

if TYPE_CHECKING:  # `scoehr evaluate` needs an executor but not torch, which takes seconds to import
    from scoehr.sampling.row_sampler import RowSampler, SampledChunk
    from scoehr.training.job import TrainingJob
    from scoehr.training.monitor import TrainingMonitor


class LocalExecutor:
    """An `Executor` with one worker: this process."""

    def __init__(self, device: DeviceName) -> None:
        self.worker_device = device
        self.worker_count = 1

    def map_tasks[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)

    def map_model_tasks[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return map(function, items)

    def sample_chunks(self, sampler: "RowSampler") -> Iterator["SampledChunk"]:
        return sampler.sample_chunks_locally()

    def run_training(
        self, job: "TrainingJob", monitor: "TrainingMonitor", scratch_directory: PathOrUri | None
    ) -> bytes:
        from scoehr.training.process_group import ProcessGroup, resolve_local_device

        return job.run_training(ProcessGroup(resolve_local_device(self.worker_device)), monitor)

    def check_shared_path(self, location: PathOrUri, display_name: PathOrUri | None = None) -> None:
        """The only worker is the caller, which can see its own paths."""
