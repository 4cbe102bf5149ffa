"""Messages and progress on standard error: a bar in a terminal or notebook, and plain lines in a job's log."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 10


class ProgressReporter:
    """Shows the progress of one task at a time. With `quiet`, it prints nothing."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress_bar: Progress | None = None
        self._task_name = ""
        self._start_time = 0.0
        self._last_log_time = 0.0
        self._initial_completed = 0

    def log_message(self, message: str) -> None:
        """Print `message` as literal text."""
        self._console.print(message)

    def update_progress(self, task_name: str, completed: int, total: int) -> None:
        """Show that `completed` of `total` units of `task_name` are done. A new name starts a new task."""
        now = time.monotonic()
        if task_name != self._task_name:
            self._start_task(task_name, completed, now)
        if self._progress_bar:
            self._progress_bar.update(self._progress_bar.task_ids[0], completed=completed, total=total)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS and self._initial_completed < completed < total:
            seconds_per_unit = (now - self._start_time) / (completed - self._initial_completed)
            remaining_time = timedelta(seconds=round(seconds_per_unit * (total - completed)))
            self.log_message(f"{task_name}: {completed / total:.0%}, {remaining_time} left")
            self._last_log_time = now
        if completed >= total:
            self.close()

    def close(self) -> None:
        """End the current task."""
        if self._progress_bar:
            self._progress_bar.stop()
        self._progress_bar = None
        self._task_name = ""

    def _start_task(self, task_name: str, completed: int, now: float) -> None:
        self.close()
        self._task_name = task_name
        self._start_time = now
        self._last_log_time = now
        self._initial_completed = completed
        if not (self._console.is_terminal or self._console.is_jupyter):
            self.log_message(f"{task_name}...")
            return
        self._progress_bar = Progress(
            "{task.description}",
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
        )
        self._progress_bar.add_task(task_name)
        self._progress_bar.start()
