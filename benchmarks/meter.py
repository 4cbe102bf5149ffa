"""Measure the time and memory of a command, including all descendants of this process, such as Ray's."""

import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

POLL_INTERVAL_SECONDS = 0.5


class ResourceUsage(NamedTuple):
    """The resources that one command used."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    """The largest resident set size of any single process."""


def measure_python_command(*arguments: object, environment: Mapping[str, str] | None = None) -> ResourceUsage:
    """Run the Python interpreter with its output redirected to standard error, and exit if it fails.

    Args:
        arguments: The interpreter's command-line arguments.
        environment: The environment variables, or None to inherit them.
    """
    cpu_seconds_by_pid: dict[int, float] = {}
    peak_bytes = 0

    def poll_processes() -> None:
        nonlocal peak_bytes
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                cpu_seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])
                peak_bytes = max(peak_bytes, process.memory_info().rss)

    poll_processes()
    initial_cpu_seconds = sum(cpu_seconds_by_pid.values())
    start_time = time.monotonic()
    command = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=2)
    while command.poll() is None:
        poll_processes()
        with suppress(subprocess.TimeoutExpired):
            command.wait(POLL_INTERVAL_SECONDS)
    if command.returncode:
        sys.exit(f"Command exited with status {command.returncode}: {' '.join(map(str, arguments))}")
    return ResourceUsage(
        time.monotonic() - start_time, sum(cpu_seconds_by_pid.values()) - initial_cpu_seconds, peak_bytes / 1e6
    )
