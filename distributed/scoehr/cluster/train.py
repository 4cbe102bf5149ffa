"""Data-parallel training on Ray Train: all stages in one `TorchTrainer`, with NCCL on GPUs and gloo on CPUs.

Workers pass losses and checkpoints to `ray.train.report`. Ray Train restarts them from the latest checkpoint, and a
callback forwards each report to the monitor in the driver process.
"""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
import torch
from pyarrow.fs import FileType
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.train import (
    Checkpoint,
    CheckpointConfig,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    TrainingFailedError,
    UserCallback,
    WorkerGroupError,
)
from ray.train.torch import TorchTrainer, get_device, prepare_model
from ray.util.queue import Queue
from torch import nn

from scoehr.cluster.autoscaling import NODE_STARTUP_TIMEOUT_SECONDS, WorkerPlacement
from scoehr.cluster.runtime import get_driver_actor_options
from scoehr.common.errors import ScoehrError, UnrecoverableTrainingError, describe_exception, is_device_error
from scoehr.common.storage import PathOrUri, create_scratch_directory, get_file_type, resolve_filesystem
from scoehr.training.job import TrainingJob
from scoehr.training.monitor import TrainingMonitor, TrainingProgress
from scoehr.training.process_group import ProcessGroup, resolve_local_device

MAX_WORKER_RESTARTS = 3
MIN_REPORT_INTERVAL_SECONDS = 4
"""`ray.train.report` blocks until the controller has polled the previous report, which it does every two seconds."""
_CHECKPOINT_FILENAME = "checkpoint.safetensors"
_GPU_WAIT_NOTICE_SECONDS = 60
_RUN_NAME = "scoehr"


class RayProcessGroup(ProcessGroup):
    """The workers of a Ray Train run."""

    def __init__(self) -> None:
        context = ray.train.get_context()
        super().__init__(get_device(), context.get_world_rank(), context.get_world_size())

    def wrap_data_parallel(self, module: nn.Module) -> nn.Module:
        # Buffers are constants, or are set identically on every worker.
        ddp_options = {"broadcast_buffers": False, "gradient_as_bucket_view": True}
        return prepare_model(module, parallel_strategy_kwargs=ddp_options)

    def all_reduce_mean(self, *values: float) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        torch.distributed.all_reduce(sums)
        return (sums / self.world_size).tolist()


def train_on_ray(
    job: TrainingJob, placement: WorkerPlacement, monitor: TrainingMonitor, scratch_directory: PathOrUri | None
) -> bytes:
    """Run `job` on the workers of `placement`. See `Executor.run_training` for `monitor` and `scratch_directory`."""
    if placement.use_gpus:
        _require_usable_gpus(placement.worker_count)
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    # The default of one minute is shorter than the time that a cloud needs to replace a lost node.
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(NODE_STARTUP_TIMEOUT_SECONDS))
    # The directory starts empty, because Ray Train silently resumes any run that it finds under the same name.
    with create_scratch_directory(scratch_directory) as directory, _forward_reports(monitor) as callback:
        filesystem, storage_path = resolve_filesystem(directory)
        # Ray's annotations are those of Train V1, which lacks some of the arguments and results used here.
        run_config: Any = RunConfig(
            name=_RUN_NAME,
            storage_path=storage_path,
            storage_filesystem=filesystem,
            checkpoint_config=CheckpointConfig(num_to_keep=2),
            failure_config=FailureConfig(  # type: ignore[call-arg]
                max_failures=MAX_WORKER_RESTARTS, controller_failure_limit=1
            ),
            callbacks=[callback],  # type: ignore[list-item]
        )
        trainer = TorchTrainer(
            _run_training_worker,  # type: ignore[arg-type]
            train_loop_config={
                "job": ray.put(job),
                "initial_checkpoint": ray.put(monitor.load_checkpoint()),
                "run_directory": f"{directory}/{_RUN_NAME}",
            },
            scaling_config=ScalingConfig(num_workers=placement.worker_count, use_gpu=placement.use_gpus),
            run_config=run_config,
        )
        outcome = _fit_trainer(trainer)
    if isinstance(outcome, ScoehrError):
        raise outcome
    return outcome


def _require_usable_gpus(worker_count: int) -> None:
    """Raise if torch cannot use a worker's GPU. Ray Train would report that only as a failure to set up NCCL."""

    # Inside a Tune trial, the task would otherwise be confined to the trial's placement group, which has no GPU.
    @ray.remote(num_gpus=1, scheduling_strategy="DEFAULT")
    def find_device_error() -> str | None:
        try:
            torch.zeros(1, device=resolve_local_device("cuda"))
        except Exception as error:
            return f"On the node at {ray.util.get_node_ip_address()}: {describe_exception(error)}"
        return None

    results = [find_device_error.remote() for _ in range(worker_count)]
    _, pending = ray.wait(results, num_returns=worker_count, timeout=_GPU_WAIT_NOTICE_SECONDS)
    if pending:
        print("Waiting for GPUs that other jobs hold...", file=sys.stderr)
        _, pending = ray.wait(results, num_returns=worker_count, timeout=NODE_STARTUP_TIMEOUT_SECONDS)
    if pending:
        for result in pending:
            ray.cancel(result)
        raise ScoehrError(f"No GPU became free in {NODE_STARTUP_TIMEOUT_SECONDS // 60} minutes.")
    for message in ray.get(results):
        if message:
            raise ScoehrError(message)


def _fit_trainer(trainer: TorchTrainer) -> Any:
    """Return the first worker's return value."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        return trainer.fit().return_value  # type: ignore[attr-defined]
    except TrainingFailedError as error:
        raise ScoehrError(_describe_training_failure(error)) from error
    except SystemExit:  # Ray Train answers Ctrl-C with an exit status that means success
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, sigint_handler)  # Ray Train does not restore it


def _describe_training_failure(error: TrainingFailedError) -> str:
    if not isinstance(error, WorkerGroupError):
        # The controller holds no rows, so its messages are safe to show.
        return f"Ray Train could not start its workers: {getattr(error, 'controller_failure', error)}"
    # When one worker fails, the others lose their connections to it. Those errors are not the cause.
    causes = {rank: cause for rank, cause in error.worker_failures.items() if not _is_connection_error(cause)}
    rank, cause = min((causes or error.worker_failures).items())
    if isinstance(cause, ScoehrError):
        reason = str(cause)
    elif isinstance(getattr(cause, "health_check_failure", cause), RayActorError | OutOfMemoryError):
        reason = "its process died. Check the node's memory."
    else:
        reason = describe_exception(cause)
    return f"Training failed {MAX_WORKER_RESTARTS + 1} times. Worker {rank}: {reason} Pass --resume to continue."


def _is_connection_error(error: Exception) -> bool:
    return any(text in str(error) for text in ("closed by peer", "reset by peer", "remote process exited"))


def _run_training_worker(config: dict[str, Any]) -> bytes | ScoehrError:
    process_group = RayProcessGroup()
    can_see_storage = get_file_type(config["run_directory"]) == FileType.Directory
    is_storage_shared = process_group.all_reduce_mean(float(can_see_storage)) == [1]
    monitor = _WorkerMonitor(config["initial_checkpoint"], is_storage_shared)
    try:
        return ray.get(config["job"]).run_training(process_group, monitor)
    except UnrecoverableTrainingError as error:  # returned, so that Ray Train does not restart the workers
        return error
    except Exception as error:
        if _is_connection_error(error) and not is_device_error(error):
            raise
        # Ray logs the exception, and a library's own message may quote a cell.
        raise ScoehrError(describe_exception(error)) from None


class _WorkerMonitor:
    """The `TrainingMonitor` of a worker. All workers report at the same steps, as `ray.train.report` requires."""

    def __init__(self, initial_checkpoint_ref: ray.ObjectRef, is_storage_shared: bool) -> None:
        self._initial_checkpoint_ref = initial_checkpoint_ref
        self._is_storage_shared = is_storage_shared
        self._pending_checkpoint: bytes | None = None
        self._last_report: TrainingProgress | None = None

    def load_checkpoint(self) -> bytes | None:
        checkpoint = ray.train.get_checkpoint() if self._is_storage_shared else None
        return _read_checkpoint(checkpoint) if checkpoint else ray.get(self._initial_checkpoint_ref)

    def save_checkpoint(self, checkpoint: bytes) -> None:
        self._pending_checkpoint = checkpoint if self._is_storage_shared else None

    def report_progress(self, progress: TrainingProgress) -> None:
        previous = self._last_report
        if (
            previous
            and previous.stage_name == progress.stage_name
            and progress.elapsed_seconds - previous.elapsed_seconds < MIN_REPORT_INTERVAL_SECONDS
            and not progress.is_checkpoint_step
        ):
            return
        with tempfile.TemporaryDirectory(prefix="scoehr-") as directory:
            checkpoint = None
            if self._pending_checkpoint:
                Path(directory, _CHECKPOINT_FILENAME).write_bytes(self._pending_checkpoint)
                checkpoint = Checkpoint.from_directory(directory)
            ray.train.report(asdict(progress), checkpoint)
        self._pending_checkpoint = None
        self._last_report = progress


def _read_checkpoint(checkpoint: Checkpoint) -> bytes:
    filesystem: Any = checkpoint.filesystem
    with filesystem.open_input_stream(f"{checkpoint.path}/{_CHECKPOINT_FILENAME}") as stream:
        return stream.read()


class _QueueCallback(UserCallback):
    """Runs in Ray Train's controller, and puts the first worker's reports in a queue that the driver reads."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None) -> None:
        self._queue.put((TrainingProgress(**metrics[0]), checkpoint and _read_checkpoint(checkpoint)))


@contextmanager
def _forward_reports(monitor: TrainingMonitor) -> Iterator[UserCallback]:
    """Yield a callback whose reports a thread passes to `monitor`, while the main thread waits for the trainer."""
    queue = Queue(actor_options=get_driver_actor_options())

    def consume_reports() -> None:
        while report := queue.get():
            progress, checkpoint = report
            if checkpoint:
                monitor.save_checkpoint(checkpoint)
            monitor.report_progress(progress)

    thread = threading.Thread(target=consume_reports, daemon=True)
    thread.start()
    try:
        yield _QueueCallback(queue)
    finally:
        queue.put(None)
        thread.join()
        queue.shutdown(force=True)
