"""Where a training job sends its progress, losses and checkpoints."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.common.errors import ScoehrError, describe_exception
from scoehr.common.progress import ProgressReporter
from scoehr.common.storage import PathOrUri, resolve_location, write_bytes


@dataclass(frozen=True)
class TrainingProgress:
    """The state of one training stage. It is equal on all workers."""

    stage_name: str
    completed_steps: int
    total_steps: int
    elapsed_seconds: float
    train_loss: float
    """The mean over the latest few steps."""
    validation_loss: float | None
    """The latest value, if the stage has validation rows and has evaluated them."""
    is_checkpoint_step: bool


class TrainingMonitor(Protocol):
    def load_checkpoint(self) -> bytes | None:
        """Return the checkpoint to resume from, if there is one."""

    def save_checkpoint(self, checkpoint: bytes) -> None:
        """Store `checkpoint`. Only the first worker calls it, before it reports that step's progress."""

    def report_progress(self, progress: TrainingProgress) -> None:
        """Receive `progress`. Every worker calls it, at the same steps."""


class LoggingMonitor:
    """The `TrainingMonitor` of the user's process.

    Args:
        checkpoint_store: Keeps the checkpoints.
        reporter: Shows the progress.
        log_directory: Receives a TensorBoard event file with the losses, or None to write none.
    """

    def __init__(
        self, checkpoint_store: CheckpointStore, reporter: ProgressReporter, log_directory: PathOrUri | None
    ) -> None:
        self._checkpoint_store = checkpoint_store
        self._reporter = reporter
        self._event_file = TensorBoardEventFile(log_directory) if log_directory else None

    def load_checkpoint(self) -> bytes | None:
        return self._checkpoint_store.load_checkpoint()

    def save_checkpoint(self, checkpoint: bytes) -> None:
        self._checkpoint_store.save_checkpoint(checkpoint)

    def report_progress(self, progress: TrainingProgress) -> None:
        task_name = f"Training the {progress.stage_name}"
        self._reporter.update_progress(task_name, progress.completed_steps, progress.total_steps)
        if self._event_file:
            try:
                self._event_file.add_losses(progress)
            except (OSError, ScoehrError) as error:  # the next write includes these losses
                self._reporter.log_message(f"Warning: could not write the loss log: {describe_exception(error)}")


class TensorBoardEventFile:
    """An event file in `directory` that is rewritten at each checkpoint, because an object store cannot append."""

    def __init__(self, directory: PathOrUri) -> None:
        self._path = f"{resolve_location(directory)}/events.out.tfevents.{time.time_ns()}.scoehr"
        self._events: list[bytes] = []
        self._write_events()  # raises before training if the directory cannot be written

    def add_losses(self, progress: TrainingProgress) -> None:
        """Record the training and validation losses of `progress`."""
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=progress.completed_steps)
        for name, loss in (("train_loss", progress.train_loss), ("validation_loss", progress.validation_loss)):
            if loss is not None:
                event.summary.value.add(tag=f"{progress.stage_name.replace(' ', '_')}/{name}", simple_value=loss)
        self._events.append(event.SerializeToString())
        if progress.is_checkpoint_step:
            self._write_events()

    def _write_events(self) -> None:
        from tensorboardX.record_writer import RecordWriter

        with tempfile.TemporaryDirectory(prefix="scoehr-") as directory:
            local_path = Path(directory, "events")
            writer = RecordWriter(str(local_path))
            for event in self._events:
                writer.write(event)
            writer.close()
            write_bytes(self._path, local_path.read_bytes())
