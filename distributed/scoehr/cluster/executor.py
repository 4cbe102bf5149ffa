"""Run work on Ray: training on Ray Train, and sampling and evaluation on Ray Data."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import pyarrow as pa
import ray
from ray.data import Dataset

from scoehr.cluster.autoscaling import WorkerPlacement, acquire_workers
from scoehr.cluster.data import create_actor_pool_dataset, map_on_actor_pool, map_on_task_pool
from scoehr.cluster.path_checks import require_shared_path
from scoehr.cluster.runtime import connect_to_ray
from scoehr.common.errors import ScoehrError, describe_exception
from scoehr.common.executor import DeviceName
from scoehr.common.storage import PathOrUri
from scoehr.config.compute import ComputeConfig
from scoehr.io.dataframes import decode_extension_columns

if TYPE_CHECKING:  # `scoehr evaluate` needs an executor but not torch, which takes seconds to import
    from scoehr.sampling.row_sampler import RowSampler, SampledChunk
    from scoehr.training.job import TrainingJob
    from scoehr.training.monitor import TrainingMonitor


class RayExecutor:
    """An `Executor` on the cluster of `compute`, or on an embedded Ray. It connects when it is first used."""

    def __init__(self, compute: ComputeConfig) -> None:
        self._compute = compute

    @cached_property
    def placement(self) -> WorkerPlacement:
        """The workers of model tasks. The first access waits for the cluster to scale up."""
        self._connect_to_cluster()
        return acquire_workers(self._compute)

    @property
    def worker_count(self) -> int:
        return self.placement.worker_count

    @property
    def worker_device(self) -> DeviceName:
        """Never `auto`, so that a GPU worker on which torch finds no GPU raises instead of using its CPU."""
        return "cuda" if self.placement.use_gpus else "cpu"

    def map_tasks[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        self._connect_to_cluster()
        if "placement" not in vars(self):  # otherwise the model tasks' nodes are running already
            acquire_workers(self._compute.model_copy(update={"device": "cpu"}))
        return map_on_task_pool(function, items, self._compute.workers)

    def map_model_tasks[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return map_on_actor_pool(function, items, self.placement)

    def sample_chunks(self, sampler: "RowSampler") -> Iterator["SampledChunk"]:
        sampler = replace(sampler, device=self.worker_device)
        return self.map_model_tasks(sampler.sample_chunk_single_threaded, range(sampler.chunk_count))

    def sample_dataset(self, sampler: "RowSampler") -> Dataset:
        """Return the rows of `sampler` as a lazy dataset."""
        sampler = replace(sampler, device=self.worker_device)
        return create_actor_pool_dataset(partial(_sample_block, sampler), sampler.chunk_count, self.placement)

    def run_training(
        self, job: "TrainingJob", monitor: "TrainingMonitor", scratch_directory: PathOrUri | None
    ) -> bytes:
        from scoehr.cluster.train import train_on_ray

        return train_on_ray(job, self.placement, monitor, scratch_directory)

    def check_shared_path(self, location: PathOrUri, display_name: PathOrUri | None = None) -> None:
        self._connect_to_cluster()
        require_shared_path(location, display_name or location)

    def _connect_to_cluster(self) -> None:
        worker_count = self._compute.workers or 1
        cpu_count = os.cpu_count() or 1
        if not self._compute.cluster_address and not ray.is_initialized() and worker_count > cpu_count:
            raise ScoehrError(f"{worker_count} workers need {worker_count} CPUs, but this machine has {cpu_count}.")
        connect_to_ray(self._compute.cluster_address)


def _sample_block(sampler: "RowSampler", chunk_index: int) -> pa.Table:
    try:
        table, _ = sampler.sample_chunk_single_threaded(chunk_index)
        return decode_extension_columns(table)
    except Exception as error:  # Ray Data logs the exception, and a library's own message may quote a cell
        raise ScoehrError(describe_exception(error)) from None
